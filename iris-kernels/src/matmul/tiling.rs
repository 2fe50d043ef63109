//! Chooses a product's tile size and the rest of its style from the device and the shape.

use iris::DeviceKind;
use iris::prelude::*;

/// From this size on, a result on `cpu` would only push the factors out of the caches.
const STREAMING_BYTES: usize = 8 << 20;

/// What a product's kernel is compiled for, apart from its types and its tile size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Style {
    /// The two sums ignore it: only their kernels learn whether any member has a bias.
    pub(super) has_bias: bool,
    /// How many rows of tiles are worked on together.
    pub(super) band: usize,
    pub(super) store: StoreCache,
    /// Whether this member has posted its factors, so that the ring may have nothing to do.
    pub(super) has_posted: bool,
}

impl Style {
    /// The style in which the library writes a result of `bytes` on `device`.
    pub fn new(device: DeviceKind, bytes: usize, has_bias: bool) -> Self {
        let is_cpu = device == DeviceKind::Cpu;
        Self {
            has_bias,
            has_posted: false,
            // One core works along the rows of the result, whose pages it has just touched.
            band: if is_cpu { 1 } else { 8 },
            store: match (is_cpu, bytes >= STREAMING_BYTES) {
                (true, true) => StoreCache::Streaming,
                // The hardware does not prefetch from one row of a tile to the next.
                (true, false) => StoreCache::WriteBack,
                (false, _) => StoreCache::Default,
            },
        }
    }
}

/// The tile sizes. [`with_tile!`] has their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tiling {
    /// The sums and a packed tile of `b` fill half of a core's second-level cache.
    Cpu,
    Gpu,
    /// For results too small to keep the device busy with larger tiles.
    Small,
}

impl Tiling {
    /// For `count` results of this size, which on `cpu` so many `threads` share.
    pub fn choose(device: DeviceKind, threads: usize, [rows, cols]: [usize; 2], count: usize) -> Self {
        let tiles = |tiling: Self| rows.div_ceil(tiling.side()) * cols.div_ceil(tiling.side()) * count;
        let is_large = tiles(Self::Cpu) >= 4 || rows.min(cols) > Self::Cpu.side() / 2;
        match device {
            DeviceKind::Cpu if is_large && tiles(Self::Cpu) >= threads => Self::Cpu,
            _ if device.is_gpu() && rows.min(cols) > Self::Small.side() && tiles(Self::Gpu) >= 64 => {
                Self::Gpu
            }
            _ => Self::Small,
        }
    }

    /// What a large result has on `device`.
    pub fn largest(device: DeviceKind) -> Self {
        Self::choose(device, 1, [1 << 16; 2], 1)
    }

    /// The lanes of a tile of sums.
    pub fn lanes(self) -> usize {
        self.side().pow(2)
    }

    /// The rows of a tile of sums, and its columns.
    fn side(self) -> usize {
        match self {
            Self::Cpu => 256,
            Self::Gpu => 128,
            Self::Small => 64,
        }
    }
}

/// Evaluates `body` with the constants `M`, `N` and `K` set to the tile size of `tiling` for elements of type `T`.
/// rustc instantiates a kernel for each arm, so one that only the host runs says `on_host`, and has no GPU's arm.
macro_rules! with_tile {
    (on_host $tiling:expr, $body:expr) => {
        match $tiling {
            Tiling::Cpu => with_tile!(256 x 256 x 128, $body),
            Tiling::Gpu | Tiling::Small => with_tile!(64 x 64 x 32, $body),
        }
    };
    ($tiling:expr, $body:expr) => {
        match $tiling {
            Tiling::Cpu => with_tile!(256 x 256 x 128, $body),
            Tiling::Gpu if const { size_of::<T>() == 4 } => with_tile!(128 x 128 x 16, $body),
            Tiling::Gpu => with_tile!(128 x 128 x 32, $body),
            Tiling::Small => with_tile!(64 x 64 x 32, $body),
        }
    };
    ($m:literal x $n:literal x $k:literal, $body:expr) => {{
        const M: usize = $m;
        const N: usize = $n;
        const K: usize = $k;
        $body
    }};
}
pub(super) use with_tile;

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
