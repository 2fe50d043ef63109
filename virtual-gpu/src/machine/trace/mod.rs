//! Traces what decides the speed of work on several GPUs: its critical path, and the load on each link.
//!
//! Each thread carries a [`Depth`]. It passes along program order, barriers and streams, and from a strong write to the
//! loads that read it. Weak accesses pass nothing on, because in a right program one of those already orders them.
//! docs/links.md has the rules in full.

mod accesses;
mod threads;
mod writes;

use serde::Serialize;

pub use accesses::BlockTrace;
pub use threads::WarpTrace;
use writes::StrongWrites;

/// About what a link has in flight during one round trip. The order of transfers within this many bytes does not matter.
const WINDOW_BYTES: u64 = 1 << 20;

/// The longest chains of dependent steps that lead to some point. Each field may come from another chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Depth {
    /// Kernels that ran one after another.
    pub launches: u32,
    /// Fences and releases of system scope.
    pub system_fences: u32,
    /// Trips over a link. A store to a peer makes one, and a load from a peer makes two.
    pub crossings: u32,
}

impl Depth {
    /// Makes this point also come after `other`.
    #[inline]
    pub(crate) fn join(&mut self, other: Self) {
        self.launches = self.launches.max(other.launches);
        self.system_fences = self.system_fences.max(other.system_fences);
        self.crossings = self.crossings.max(other.crossings);
    }

    fn crossed(self, times: u32) -> Self {
        Self { crossings: self.crossings + times, ..self }
    }
}

/// What some launches did together. The GPUs hang on one switch, so a *link* is one GPU's port in one direction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Summary {
    /// The critical path.
    pub depth: Depth,
    /// The bytes on the busiest link. The repeated polls of a wait count once.
    pub link_bytes: u64,
    /// How long the transfers take, in the bytes that a link could move meanwhile. It equals `link_bytes` if the busiest
    /// link never waits for another. Launches and system fences cut the work into phases, which do not overlap.
    pub phased_link_bytes: u64,
    /// The bytes that all GPUs stored to their peers.
    pub stored_bytes: u64,
    /// Those of `stored_bytes` that a system fence or a bulk wait awaited before their thread began its next product.
    pub stalling_bytes: u64,
    /// The floating-point operations of matrix instructions, on the GPU that had the most.
    pub matrix_flops: u64,
    /// The fewest crossings before a matrix instruction, on the GPU where that number is greatest.
    pub crossings_before_product: Option<u32>,
    /// The blocks of the largest grid.
    pub max_blocks: u64,
}

/// The state of a trace that all GPUs share.
#[derive(Default)]
pub struct Trace {
    /// The fields that need no reduction over links or GPUs.
    totals: Summary,
    writes: StrongWrites,
    /// Bytes by phase, by window within the phase, and by link. GPU `g` sends on link `2g` and receives on `2g + 1`.
    phases: Vec<Vec<Vec<u64>>>,
    gpus: Vec<Products>,
}

/// The matrix instructions of one GPU.
#[derive(Default)]
struct Products {
    flops: u64,
    fewest_crossings: Option<u32>,
}

impl Trace {
    pub fn end_launch(&mut self, depth: Depth, blocks: u64) {
        self.totals.depth.join(depth);
        self.totals.max_blocks = self.totals.max_blocks.max(blocks);
    }

    pub fn summary(self) -> Summary {
        let mut links = Vec::new();
        self.phases.iter().flatten().for_each(|window| add(&mut links, window));
        Summary {
            link_bytes: links.into_iter().max().unwrap_or(0),
            phased_link_bytes: self.phases.iter().map(|windows| duration(windows)).sum(),
            matrix_flops: self.gpus.iter().map(|gpu| gpu.flops).max().unwrap_or(0),
            crossings_before_product: self.gpus.iter().filter_map(|gpu| gpu.fewest_crossings).max(),
            ..self.totals
        }
    }

    /// Counts a transfer that `block` starts at `depth`.
    fn transfer(&mut self, block: &mut BlockTrace, depth: Depth, [from, to]: [usize; 2], bytes: usize) {
        let phase = (depth.launches + depth.system_fences) as usize;
        // The blocks of a grid are taken to move their bytes at the same pace.
        let moved = grown(&mut block.moved_bytes, phase);
        let window = (*moved * block.grid_blocks / WINDOW_BYTES) as usize;
        *moved += bytes as u64;
        let links = grown(grown(&mut self.phases, phase), window);
        *grown(links, 2 * from) += bytes as u64;
        *grown(links, 2 * to + 1) += bytes as u64;
    }
}

fn add(links: &mut Vec<u64>, window: &[u64]) {
    window.iter().enumerate().for_each(|(link, bytes)| *grown(links, link) += bytes);
}

/// How long a phase takes, in the bytes that a link could move meanwhile. A window starts once no link has more than
/// [`WINDOW_BYTES`] of the earlier ones left, and the phase ends once all links are idle.
fn duration(windows: &[Vec<u64>]) -> u64 {
    let (mut backlog, mut elapsed) = (Vec::new(), 0);
    let longest = |backlog: &[u64]| backlog.iter().copied().max().unwrap_or(0);
    for window in windows {
        let wait = longest(&backlog).saturating_sub(WINDOW_BYTES);
        backlog.iter_mut().for_each(|bytes| *bytes = bytes.saturating_sub(wait));
        add(&mut backlog, window);
        elapsed += wait;
    }
    elapsed + longest(&backlog)
}

/// Item number `index`, after adding default items if there are too few.
#[inline]
fn grown<T: Default>(items: &mut Vec<T>, index: usize) -> &mut T {
    if items.len() <= index {
        items.resize_with(index + 1, T::default);
    }
    &mut items[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_overlap_only_within_what_is_in_flight() {
        let windows = |loads: &[[u64; 2]]| {
            duration(&Vec::from_iter(loads.iter().map(|links| links.map(|it| it * WINDOW_BYTES).to_vec())))
                / WINDOW_BYTES
        };
        assert_eq!(windows(&[[1, 1]; 4]), 4);
        assert_eq!(windows(&[[1, 0], [0, 1]].repeat(4)), 4);
        assert_eq!(windows(&[[4, 0], [0, 4]]), 7);
    }
}
