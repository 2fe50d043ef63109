//! The sizes at which collectives change their ways, for each device.

use iris::kernel::Queue;
use iris::lang::StoreCache;
use iris::{Context, DeviceKind, Result};

use super::barrier::group_barrier;

/// The most channels of a group.
const MAX_CHANNELS: usize = 64;

/// A multiprocessor holds about this many programs of one thread, and at least one of any kernel.
const SMALL_PROGRAMS: usize = 32;

/// A round carries at least this many bytes to a peer, so a large group gets fewer channels.
const LEAST_CAPACITY: usize = 4 << 10;

/// What a group goes by. All sizes are bytes, and the same on every member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    /// How many programs of one grid can meet their peers.
    pub channels: usize,
    /// The most programs of the library's collectives. On a GPU each takes a whole multiprocessor, so they leave half
    /// of the rank's multiprocessors to its other streams.
    pub collective_programs: usize,
    /// What one round carries to one peer.
    pub capacity: usize,
    /// The logarithm of the bytes that are worth a program of their own.
    pub grain: u32,
    transfer_grain: u32,
    /// Up to this much for all peers together, copying through the workspace costs less than a second round.
    small: usize,
    /// From the first size on, a result is past a core's own caches. From the second, it would only push itself out of
    /// the shared one.
    far: [usize; 2],
}

impl Tuning {
    /// For a group of `size` members, each of which can run `programs` at once.
    pub fn new(device: DeviceKind, size: usize, programs: usize) -> Self {
        let (workspace, capacity, grain, small, far) = match device {
            DeviceKind::Cpu => (4 << 20, 128 << 10, 17, 2 << 10, [256 << 10, 8 << 20]),
            _ if device.is_gpu() => (16 << 20, 128 << 10, 14, 512 << 10, [usize::MAX; 2]),
            // Small, so that tests on these slow devices reach every path with little data.
            _ => (1 << 20, LEAST_CAPACITY, 13, 1 << 10, [usize::MAX; 2]),
        };
        let channels = programs.min(workspace / (2 * size * LEAST_CAPACITY)).clamp(1, MAX_CHANNELS);
        let fitting = (workspace / (2 * size * channels)).max(LEAST_CAPACITY);
        let transfer_grain = if device == DeviceKind::Cpu { 20 } else { grain };
        let collective_programs = if device.is_gpu() { (programs / 2).clamp(1, channels) } else { channels };
        Self {
            channels,
            collective_programs,
            capacity: capacity.min(1 << fitting.ilog2()),
            grain,
            transfer_grain,
            small,
            far,
        }
    }

    /// Between hosts: the most bytes of a message, and of the room in which a group stages them.
    pub fn messages(device: DeviceKind) -> (usize, usize) {
        match device {
            DeviceKind::Cpu => (2 << 20, 16 << 20),
            _ if device.is_gpu() => (2 << 20, 64 << 20),
            _ => (1 << 10, 1 << 20),
        }
    }

    /// How many programs this rank can run at once, while its peers run as many.
    pub fn programs_at_once(ctx: &Context) -> Result<usize> {
        Ok(match ctx.device() {
            DeviceKind::Cpu => ctx.threads(),
            // One for each multiprocessor. More could crowd out the peer that they wait for, if it shares the GPU.
            device if device.is_gpu() => {
                ctx.default_stream().cooperative_limit(group_barrier::kernel()?)? / SMALL_PROGRAMS
            }
            _ => 3,
        })
    }

    /// The grid for `bytes`, as `Channel::programs_for` has it.
    #[inline]
    pub fn programs(&self, bytes: usize) -> usize {
        (bytes >> self.grain).max(1).min(self.collective_programs)
    }

    /// Whether `bytes` for each of `peers` had better go through the workspace, wherever they are.
    #[inline]
    pub fn is_small(&self, bytes: usize, peers: usize) -> bool {
        bytes * peers <= self.small
    }

    /// The same for a `send` or a `receive`. `send_receive` may launch those cooperatively, for which `cpu` starts threads.
    pub fn for_transfers(self) -> Self {
        Self { grain: self.transfer_grain, ..self }
    }

    /// Every answer of [`store`](Self::store).
    pub fn stores(&self) -> [StoreCache; 3] {
        [0, self.far[0], self.far[1]].map(|bytes| self.store(bytes.min(usize::MAX - 1)))
    }

    /// How to write a result of `bytes`.
    #[inline]
    pub fn store(&self, bytes: usize) -> StoreCache {
        match self.far {
            [_, streaming] if bytes >= streaming => StoreCache::Streaming,
            [prefetching, _] if bytes >= prefetching => StoreCache::WriteBack,
            _ => StoreCache::Default,
        }
    }
}
