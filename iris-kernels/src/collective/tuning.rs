//! The sizes by which collectives choose their grids, protocols and cache modifiers, for each device.

use iris::kernel::Queue;
use iris::lang::StoreCache;
use iris::{Context, DeviceKind, Result};

use super::barrier::group_barrier;

const MAX_CHANNELS: usize = 64;

/// The most blocks of a collective on a GPU. They keep enough bytes in flight to fill NVLink, and leave most
/// multiprocessors to other streams.
const MAX_GPU_PROGRAMS: usize = 32;

/// About how many one-warp programs fit on a multiprocessor.
const SMALL_PROGRAMS_PER_MULTIPROCESSOR: usize = 32;

/// The least [`Tuning::capacity`]. To keep it within the workspace, a large group gets fewer channels.
const MIN_CAPACITY: usize = 4 << 10;

/// The most bytes that go to one peer as packets. Packets double the bytes, so beyond this a fence costs less.
const MAX_PACKET_BYTES: usize = 32 << 10;

/// The kinds of device for which the collectives differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hardware {
    Cpu,
    /// It runs a GPU's protocols, so that the race checker sees them, with the shorter loops of `cpu`.
    Reference,
    /// A GPU, or `simt`.
    Gpu,
}

impl Hardware {
    pub fn of(device: DeviceKind) -> Self {
        match device {
            DeviceKind::Cpu => Self::Cpu,
            DeviceKind::Reference => Self::Reference,
            _ => Self::Gpu,
        }
    }

    /// Whether the protocols are those for GPUs: each member has links of its own to fill, a fence takes microseconds,
    /// and a store to a peer is cheaper than a load from it. On `cpu` none of that holds.
    #[inline]
    pub fn has_links(self) -> bool {
        self != Self::Cpu
    }
}

/// What the loops of a kernel are compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Style {
    pub hardware: Hardware,
    /// The cache modifier with which results are stored.
    pub store: StoreCache,
}

impl Style {
    /// For data that a peer reads at once, and that must therefore stay in the cache.
    pub fn cached(self) -> Self {
        Self { store: StoreCache::Default, ..self }
    }
}

/// A group's sizes. They are the same on every member.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub hardware: Hardware,
    /// The least [`programs_at_once`](Self::programs_at_once) of any rank.
    pub resident_programs: usize,
    /// How many programs of one grid can synchronize with their peers.
    pub channels: usize,
    /// The largest grid of the library's collectives. On a GPU it leaves at least half of the multiprocessors to the
    /// rank's other streams.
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
    /// The most bytes that a call sends to one peer as packets, and that one of its programs does.
    pub max_packet_bytes: usize,
    pub packet_capacity: usize,
    /// From the first size in bytes on, a result overflows a core's own caches, and from the second the shared one.
    cache_limits: [usize; 2],
}

impl Tuning {
    /// For a group of `size` members, each of which can run `programs` at once.
    pub fn new(device: DeviceKind, size: usize, programs: usize) -> Self {
        let (workspace, capacity, grain, small, packet_capacity, cache_limits) = match device {
            DeviceKind::Cpu => (4 << 20, 128 << 10, 17, 2 << 10, 64, [256 << 10, 8 << 20]),
            _ if device.is_gpu() => (16 << 20, 128 << 10, 14, 512 << 10, 2 << 10, [usize::MAX; 2]),
            // Small sizes let the tests on these slow devices reach every path with little data.
            _ => (1 << 20, MIN_CAPACITY, 13, 1 << 10, 128, [usize::MAX; 2]),
        };
        let channels = programs.min(workspace / (2 * size * MIN_CAPACITY)).clamp(1, MAX_CHANNELS);
        let collective_programs = match device.is_gpu() {
            true => (programs / 2).clamp(1, channels.min(MAX_GPU_PROGRAMS)),
            false => channels,
        };
        let slot = (workspace / (2 * size * collective_programs)).max(MIN_CAPACITY);
        let hardware = Hardware::of(device);
        let max_packet_bytes = match size > 1 && hardware.has_links() {
            true => MAX_PACKET_BYTES.min(small / (size - 1)),
            false => 0,
        };
        Self {
            hardware,
            resident_programs: programs,
            channels,
            collective_programs,
            capacity: capacity.min(1 << slot.ilog2()),
            grain,
            transfer_grain: if device == DeviceKind::Cpu { 20 } else { grain },
            small,
            max_packet_bytes,
            packet_capacity: max_packet_bytes
                .div_ceil(collective_programs)
                .next_power_of_two()
                .max(packet_capacity),
            cache_limits,
        }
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

    /// Whether `bytes` for each peer can go as packets. An empty call cannot, since only a packet frees a slot.
    #[inline]
    pub fn fits_packets(&self, bytes: usize) -> bool {
        (1..=self.max_packet_bytes).contains(&bytes)
    }

    /// The grid that sends `bytes` to each peer as packets.
    pub fn packet_programs(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.packet_capacity)
    }

    /// Whether `bytes` for each of `peers` are faster through the workspace, even from a symmetric buffer.
    #[inline]
    pub fn is_small(&self, bytes: usize, peers: usize) -> bool {
        bytes * peers <= self.small
    }

    /// Every style that [`style`](Self::style) can return.
    pub fn styles(&self) -> [Style; 3] {
        [0, self.cache_limits[0], self.cache_limits[1]].map(|bytes| self.style(bytes.min(usize::MAX - 1)))
    }

    /// The style for a result of `bytes`.
    #[inline]
    pub fn style(&self, bytes: usize) -> Style {
        let store = match self.cache_limits {
            [_, shared] if bytes >= shared => StoreCache::Streaming,
            [own, _] if bytes >= own => StoreCache::WriteBack,
            _ => StoreCache::Default,
        };
        Style { hardware: self.hardware, store }
    }
}
