//! Chooses a product's tile size and the rest of its style from the device and the shape.

use iris::DeviceKind;
use iris::kernel::Queue;
use iris::prelude::*;

/// From this size on, cached stores of a result on `cpu` would only evict the factors.
const STREAMING_BYTES: usize = 8 << 20;

/// What a product's kernel is compiled for, apart from its types and its tile size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Style {
    /// The sums over a group ignore this, because only their kernels learn whether any member has a bias.
    pub(crate) has_bias: bool,
    /// How many rows of tiles form a band. Programs work through one band after another.
    pub(crate) band: usize,
    pub(crate) store: StoreCache,
    /// Whether this member has posted its factors for a shallow sum, in which case the ring may have nothing to do.
    pub(crate) has_posted: bool,
}

impl Style {
    /// The style in which the library writes a result of `bytes` on `device`.
    pub fn new(device: DeviceKind, bytes: usize, has_bias: bool) -> Self {
        let is_cpu = device == DeviceKind::Cpu;
        Self {
            has_bias,
            has_posted: false,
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
    Gpu,
    /// For results too small to keep the device busy with larger tiles.
    Small,
}

impl Tiling {
    /// The tiling for `count` results of this size. On `cpu`, `threads` threads share the work.
    pub fn choose(device: DeviceKind, threads: usize, [rows, cols]: [usize; 2], count: usize) -> Self {
        let tiles = |tiling: Self| tiling.tiles([rows, cols]) * count;
        let is_large = tiles(Self::Cpu) >= 4 || rows.min(cols) > Self::Cpu.side() / 2;
        match device {
            DeviceKind::Cpu if is_large && tiles(Self::Cpu) >= threads => Self::Cpu,
            _ if device.is_gpu() && rows.min(cols) > Self::Small.side() && tiles(Self::Gpu) >= 64 => {
                Self::Gpu
            }
            _ => Self::Small,
        }
    }

    /// The tiling of a large result on `device`.
    pub fn largest(device: DeviceKind) -> Self {
        Self::choose(device, 1, [1 << 16; 2], 1)
    }

    /// How many tiles cover a matrix of this size.
    pub fn tiles(self, [rows, cols]: [usize; 2]) -> usize {
        rows.div_ceil(self.side()) * cols.div_ceil(self.side())
    }

    /// The number of rows of a result's tile, which is also its number of columns.
    pub fn side(self) -> usize {
        match self {
            Self::Cpu => 256,
            Self::Gpu => 128,
            Self::Small => 64,
        }
    }
}

/// Calls a kernel's `launch` or `kernel` with the generic arguments `<T, U, M, N, K>`, where `T` and `U` are in scope and
/// `tiling` gives the tile size. rustc compiles the kernel once for each arm, so `on_host` leaves out the GPUs' arms.
macro_rules! with_tile {
    (on_host $tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::Cpu => $($function)::+::<T, U, 256, 256, 128>($($argument)*),
            Tiling::Gpu | Tiling::Small => $($function)::+::<T, U, 64, 64, 32>($($argument)*),
        }
    };
    ($tiling:expr, $($function:ident)::+($($argument:tt)*)) => {
        match $tiling {
            Tiling::Gpu if const { size_of::<T>() == 4 } => $($function)::+::<T, U, 128, 128, 16>($($argument)*),
            Tiling::Gpu => $($function)::+::<T, U, 128, 128, 32>($($argument)*),
            tiling => with_tile!(on_host tiling, $($function)::+($($argument)*)),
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
}
