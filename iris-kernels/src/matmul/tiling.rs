//! Chooses a product's tile size and the rest of its style from the device and the shape.

use iris::DeviceKind;
use iris::compiler::{Gpu, Sm};
use iris::kernel::Queue;
use iris::prelude::*;

use super::PartialSums;

/// From this size on, cached stores of a result on `cpu` would only evict the factors.
const STREAMING_BYTES: usize = 8 << 20;

/// The size of a result that gets the largest tiles on any device.
pub(crate) const HUGE: [usize; 2] = [1 << 16; 2];

/// What a product's kernel is compiled for, apart from its types and its tile size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Style {
    /// The sums over a group ignore this, because only their kernels learn whether any member has a bias.
    pub(crate) has_bias: bool,
    /// How many rows of tiles form a band. Programs work through one band after another.
    pub(crate) band: usize,
    pub(crate) store: StoreCache,
    /// Whether this member has posted its factors for a shallow sum, in which case no partial sums may be needed.
    pub(crate) has_posted: bool,
    /// Whether a peer's memory is behind a link, and not in the same caches. `reference` and `simt` say so too, so that
    /// they test what a GPU runs.
    pub(crate) has_links: bool,
    pub(crate) partial_sums: PartialSums,
}

impl Style {
    /// The style in which the library writes a result of `bytes` on `device`.
    pub fn new(device: DeviceKind, bytes: usize, has_bias: bool) -> Self {
        let is_cpu = device == DeviceKind::Cpu;
        Self {
            has_bias,
            has_posted: false,
            has_links: !is_cpu,
            partial_sums: PartialSums::F32,
            // On `cpu` a core works along a row of tiles, so that it reuses the pages that it has just touched.
            band: if is_cpu { 1 } else { 8 },
            store: match (is_cpu, bytes >= STREAMING_BYTES) {
                (true, true) => StoreCache::Streaming,
                // The hardware does not prefetch from one row of a tile to the next.
                (true, false) => StoreCache::WriteBack,
                (false, _) => StoreCache::Default,
            },
        }
    }

    pub(super) fn for_result<U: Factor>(stream: &Stream, out: &Buffer<U>, has_bias: bool) -> Self {
        Self::new(stream.device(), out.len() * size_of::<U>(), has_bias)
    }
}

/// The tile sizes. [`with_tile!`] has their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tiling {
    /// The accumulator and a packed tile of `b` together fill half of a core's L2 cache.
    Cpu,
    /// The same on all GPUs, because the members of a sum must agree on it.
    Gpu,
    /// Twice as wide, so that it loads a quarter less for each sum. The accumulator takes half of a thread's registers,
    /// which leaves too few for the fused products.
    WideGpu,
    /// For results too small to keep the device busy with larger tiles.
    Small,
}

impl Tiling {
    /// The tiling for `count` results of this size. On `cpu`, `threads` threads share the work.
    pub fn choose(device: DeviceKind, threads: usize, [rows, cols]: [usize; 2], count: usize) -> Self {
        let tiles = |tiling: Self| tiling.tiles([rows, cols]) * count;
        let is_large = tiles(Self::Cpu) >= 4 || rows.min(cols) > Self::Cpu.size()[0] / 2;
        match (device, busy_grid(device)) {
            (DeviceKind::Cpu, _) if is_large && tiles(Self::Cpu) >= threads => Self::Cpu,
            (_, Some(grid)) if rows.min(cols) > Self::Small.size()[0] && tiles(Self::Gpu) >= grid / 2 => {
                Self::Gpu
            }
            _ => Self::Small,
        }
    }

    /// The tiling of a large result on `device`.
    pub fn largest(device: DeviceKind) -> Self {
        Self::choose(device, 1, HUGE, 1)
    }

    /// The tiling that takes this one's place in a product on one rank, with factors of type `T` and a result of `size`.
    pub fn widened<T>(self, device: DeviceKind, gpu: Option<Gpu>, size: [usize; 2]) -> Self {
        let is_busy = busy_grid(device).is_some_and(|grid| Self::WideGpu.tiles(size) >= grid);
        let is_wide = size[1] > Self::Gpu.size()[1] && gpu.is_some_and(has_room_for_wide_tiles);
        if self == Self::Gpu && size_of::<T>() == 2 && is_wide && is_busy { Self::WideGpu } else { self }
    }

    /// The tiling that takes this one's place in a kernel that only host devices run.
    pub fn on_host(self) -> Self {
        if self == Self::Cpu { self } else { Self::Small }
    }

    /// How many tiles cover a matrix of this size.
    pub fn tiles(self, [rows, cols]: [usize; 2]) -> usize {
        let [tile_rows, tile_cols] = self.size();
        rows.div_ceil(tile_rows) * cols.div_ceil(tile_cols)
    }

    /// The rows and the columns of a result's tile.
    pub fn size(self) -> [usize; 2] {
        match self {
            Self::Cpu => [256, 256],
            Self::Gpu => [128, 128],
            Self::WideGpu => [128, 256],
            Self::Small => [64, 64],
        }
    }
}

/// About how many programs it takes to keep a GPU busy. On `simt` they are few, so that tests reach the large tiles.
fn busy_grid(device: DeviceKind) -> Option<usize> {
    match device {
        _ if device.is_gpu() => Some(128),
        _ if device.is_simt() => Some(4),
        _ => None,
    }
}

/// Whether shared memory holds three stages of [`Tiling::WideGpu`]'s factors, at 48 KiB each.
fn has_room_for_wide_tiles(gpu: Gpu) -> bool {
    use Sm::*;
    matches!(gpu, Gpu::Nvidia(Sm80 | Sm87 | Sm90 | Sm100 | Sm103 | Sm110))
}

/// Calls a kernel's `launch` or `kernel` with the generic arguments `<T, U, M, N, K>`, where `T` and `U` are in scope and
/// `tiling` gives the tile size. rustc compiles the kernel once for each arm, so only `on_one_rank` has the arm for
/// [`Tiling::WideGpu`], `on_host` leaves out the GPUs' arms, and `with_links` leaves out that of `cpu`.
macro_rules! with_tile {
    (on_host $tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::Cpu => $($function)::+::<T, U, 256, 256, 128>($($argument)*),
            _ => $($function)::+::<T, U, 64, 64, 32>($($argument)*),
        }
    };
    (with_links $tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::Gpu if const { size_of::<T>() == 4 } => $($function)::+::<T, U, 128, 128, 16>($($argument)*),
            Tiling::Gpu => $($function)::+::<T, U, 128, 128, 64>($($argument)*),
            _ => $($function)::+::<T, U, 64, 64, 32>($($argument)*),
        }
    };
    (on_one_rank $tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::WideGpu if const { size_of::<T>() == 2 } => $($function)::+::<T, U, 128, 256, 64>($($argument)*),
            tiling => with_tile!(tiling, $($function)::+($($argument)*)),
        }
    };
    ($tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::Cpu => with_tile!(on_host Tiling::Cpu, $($function)::+($($argument)*)),
            tiling => with_tile!(with_links tiling, $($function)::+($($argument)*)),
        }
    };
}
pub(crate) use with_tile;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_tiles_are_for_results_that_keep_the_threads_busy() {
        let cases = [
            (1, [128, 128], Tiling::Small),
            (1, [256, 256], Tiling::Cpu),
            (1, [1, 1024], Tiling::Cpu),
            (2, [256, 256], Tiling::Small),
            (16, [512, 512], Tiling::Small),
            (16, [1024, 1024], Tiling::Cpu),
            (24, [1024, 1024], Tiling::Small),
        ];
        for (threads, size, tiling) in cases {
            assert_eq!(Tiling::choose(DeviceKind::Cpu, threads, size, 1), tiling, "{size:?} on {threads}");
        }
    }

    #[test]
    fn wide_tiles_are_for_large_products_of_halves_on_gpus_with_room() {
        let (h100, l40) = (Gpu::Nvidia(Sm::Sm90), Gpu::Nvidia(Sm::Sm89));
        let cases = [
            (DeviceKind::Cuda, h100, [4096, 4096], Tiling::WideGpu),
            (DeviceKind::Cuda, h100, [1024, 2048], Tiling::Gpu),
            (DeviceKind::Cuda, h100, [65536, 128], Tiling::Gpu),
            (DeviceKind::Cuda, h100, [64, 65536], Tiling::Small),
            (DeviceKind::Cuda, h100, [512, 512], Tiling::Small),
            (DeviceKind::Cuda, l40, [4096, 4096], Tiling::Gpu),
            (DeviceKind::SimtAs(h100), h100, [130, 264], Tiling::WideGpu),
            (DeviceKind::SimtAs(h100), h100, [72, 136], Tiling::Gpu),
        ];
        for (device, gpu, size, expected) in cases {
            let tiling = Tiling::choose(device, 1, size, 1);
            assert_eq!(tiling.widened::<bf16>(device, Some(gpu), size), expected, "{size:?} on {gpu:?}");
            assert_eq!(tiling.widened::<f32>(device, Some(gpu), size), tiling);
        }
    }
}
