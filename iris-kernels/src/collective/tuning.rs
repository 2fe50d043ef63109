//! The sizes by which collectives choose their grids, protocols and cache modifiers, for each device.

use iris::kernel::Queue;
use iris::lang::StoreCache;
use iris::{Context, DeviceKind, Result};

use super::barrier::group_barrier;

const MAX_CHANNELS: usize = 64;

/// About how many one-thread programs fit on a multiprocessor.
const SMALL_PROGRAMS_PER_MULTIPROCESSOR: usize = 32;

/// The least [`Tuning::capacity`]. To keep it within the workspace, a large group gets fewer channels.
const MIN_CAPACITY: usize = 4 << 10;

/// A group's sizes. They are the same on every member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// How many programs of one grid can synchronize with their peers.
    pub channels: usize,
    /// The largest grid of the library's collectives. On a GPU each program takes a whole multiprocessor, so this leaves
    /// half of them to the rank's other streams.
    pub collective_programs: usize,
    /// The bytes that one round carries to one peer.
    pub capacity: usize,
    /// A grid has one program for every `1 << grain` bytes.
    pub grain: u32,
    /// The grain of `send` and `receive`. It is coarser on `cpu`, where their cooperative launches start threads.
    transfer_grain: u32,
    /// Up to this many bytes for all peers together, a copy through the workspace costs less than the direct protocol's
    /// second round.
    small: usize,
    /// From the first size in bytes on, a result overflows a core's own caches, and from the second the shared one.
    cache_limits: [usize; 2],
}

impl Tuning {
    /// For a group of `size` members, each of which can run `programs` at once.
    pub fn new(device: DeviceKind, size: usize, programs: usize) -> Self {
        let (workspace, capacity, grain, small, cache_limits) = match device {
            DeviceKind::Cpu => (4 << 20, 128 << 10, 17, 2 << 10, [256 << 10, 8 << 20]),
            _ if device.is_gpu() => (16 << 20, 128 << 10, 14, 512 << 10, [usize::MAX; 2]),
            // Small sizes let the tests on these slow devices reach every path with little data.
            _ => (1 << 20, MIN_CAPACITY, 13, 1 << 10, [usize::MAX; 2]),
        };
        let channels = programs.min(workspace / (2 * size * MIN_CAPACITY)).clamp(1, MAX_CHANNELS);
        let capacity = capacity.min(1 << (workspace / (2 * size * channels)).max(MIN_CAPACITY).ilog2());
        let transfer_grain = if device == DeviceKind::Cpu { 20 } else { grain };
        let collective_programs = if device.is_gpu() { (programs / 2).clamp(1, channels) } else { channels };
        Self { channels, collective_programs, capacity, grain, transfer_grain, small, cache_limits }
    }

    /// The sizes for `send` and `receive`.
    pub fn for_transfers(self) -> Self {
        Self { grain: self.transfer_grain, ..self }
    }

    /// For a group that spans hosts: the most bytes of one message, and of the staging buffer.
    pub fn message_limits(device: DeviceKind) -> (usize, usize) {
        match device {
            DeviceKind::Cpu => (2 << 20, 16 << 20),
            _ if device.is_gpu() => (2 << 20, 64 << 20),
            _ => (1 << 10, 1 << 20),
        }
    }

    /// How many programs this rank can run at once, while each peer runs as many.
    pub fn programs_at_once(ctx: &Context) -> Result<usize> {
        Ok(match ctx.device() {
            DeviceKind::Cpu => ctx.threads(),
            // One for each multiprocessor. With more, a peer that shares the GPU might find no room to run.
            device if device.is_gpu() => {
                let small_programs = ctx.default_stream().cooperative_limit(group_barrier::kernel()?)?;
                small_programs / SMALL_PROGRAMS_PER_MULTIPROCESSOR
            }
            _ => 3,
        })
    }

    /// The grid for `bytes`. It must match `Channel::programs_for`, which kernels use.
    #[inline]
    pub fn programs(&self, bytes: usize) -> usize {
        (bytes >> self.grain).max(1).min(self.collective_programs)
    }

    /// Whether `bytes` for each of `peers` are faster through the workspace, even from a symmetric buffer.
    #[inline]
    pub fn is_small(&self, bytes: usize, peers: usize) -> bool {
        bytes * peers <= self.small
    }

    /// Every modifier that [`store`](Self::store) can return.
    pub fn stores(&self) -> [StoreCache; 3] {
        [0, self.cache_limits[0], self.cache_limits[1]].map(|bytes| self.store(bytes.min(usize::MAX - 1)))
    }

    /// The cache modifier for a result of `bytes`.
    #[inline]
    pub fn store(&self, bytes: usize) -> StoreCache {
        match self.cache_limits {
            [_, shared] if bytes >= shared => StoreCache::Streaming,
            [own, _] if bytes >= own => StoreCache::WriteBack,
            _ => StoreCache::Default,
        }
    }
}
