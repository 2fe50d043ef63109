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
    /// The sum, over the phases of the work, of the bytes on each phase's busiest link. It equals `link_bytes` if no link
    /// has to wait for another. A phase ends at a launch, at a system fence, and when a GPU has moved 1 MiB.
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
    /// Bytes by stage, by window within the stage, and by link. GPU `g` sends on link `2g` and receives on `2g + 1`.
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
        let (mut links, mut phased_link_bytes) = (Vec::<u64>::new(), 0);
        for phase in self.phases.iter().flatten() {
            phased_link_bytes += phase.iter().max().unwrap_or(&0);
            phase.iter().enumerate().for_each(|(link, bytes)| *grown(&mut links, link) += bytes);
        }
        Summary {
            link_bytes: links.into_iter().max().unwrap_or(0),
            phased_link_bytes,
            matrix_flops: self.gpus.iter().map(|gpu| gpu.flops).max().unwrap_or(0),
            crossings_before_product: self.gpus.iter().filter_map(|gpu| gpu.fewest_crossings).max(),
            ..self.totals
        }
    }

    /// Counts a transfer that `block` starts at `depth`.
    fn transfer(&mut self, block: &mut BlockTrace, depth: Depth, [from, to]: [usize; 2], bytes: usize) {
        let stage = (depth.launches + depth.system_fences) as usize;
        // The blocks of a grid are taken to move their bytes at the same pace.
        let moved = grown(&mut block.moved_bytes, stage);
        let window = (*moved * block.grid_blocks / WINDOW_BYTES) as usize;
        *moved += bytes as u64;
        let links = grown(grown(&mut self.phases, stage), window);
        *grown(links, 2 * from) += bytes as u64;
        *grown(links, 2 * to + 1) += bytes as u64;
    }
}

/// Item number `index`, after adding default items if there are too few.
#[inline]
fn grown<T: Default>(items: &mut Vec<T>, index: usize) -> &mut T {
    if items.len() <= index {
        items.resize_with(index + 1, T::default);
    }
    &mut items[index]
}
