//! What compiled code and the runtime agree on.
//!
//! A kernel takes a pointer to an [`Environment`], then its parameters. The launcher holds each parameter
//! in the low bytes of one `u64`.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// The version of this interface. A bundle's code runs only under the version that it was compiled for. Increase it
/// with any change that old code would misread: here, in the ring's records or in the host's services.
pub const VERSION: u32 = 3;

/// The most ranks on one host.
pub const MAX_RANKS: usize = 256;

/// The largest tile whose bytes can become other elements. On a GPU it passes through shared memory at once.
pub const MAX_REPACKED_BYTES: usize = 32 << 10;

/// The most ranks in a world that spans hosts. A power of two, so that a translation can index its table before the
/// rank has been checked.
pub const MAX_WORLD_SIZE: usize = 16_384;

/// The most lanes in a tile.
pub const MAX_TILE_LANES: usize = 65_536;

/// The widest access that one thread of a GPU makes. Every heap's address is a multiple of it.
pub const WIDE_ACCESS_BYTES: u32 = 16;

/// The most programs along each axis of a grid: what every supported GPU can launch.
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

/// How long a wait lasts before it sets [`Status::long_wait`].
pub const LONG_WAIT_NS: u64 = 300_000_000;

/// How long a wait lasts before Iris warns of it, unless half of its deadline is less. See [`warning_after_ns`].
pub const WARNING_NS: u64 = 60_000_000_000;

/// How often the host advances [`Status::host_clock_ns`].
pub const HOST_CLOCK_PERIOD_NS: u64 = 100_000_000;

/// How much less than a wait's true length [`Status::host_clock_ns`] may show. A kernel first reads that clock after
/// [`LONG_WAIT_NS`], and the clock moves in steps.
pub const HOST_CLOCK_SLACK_NS: u64 = LONG_WAIT_NS + 2 * HOST_CLOCK_PERIOD_NS;

/// How long a wait with this deadline lasts before Iris warns of it.
pub fn warning_after_ns(timeout_ns: u64) -> u64 {
    WARNING_NS.min(timeout_ns / 2)
}

/// The hidden first argument of every kernel. Each rank has one, in the device's memory.
#[repr(C)]
#[derive(Debug)]
pub struct Environment {
    /// The rank that runs the kernel.
    pub rank: u64,
    /// The number of ranks.
    pub world_size: u64,
    /// How long one wait may last, in nanoseconds.
    pub timeout_ns: u64,
    /// Ticks of the GPU's wall clock in a millisecond. Only AMD code reads it; other clocks count nanoseconds.
    pub clock_khz: u64,
    /// The device's address of this rank's [`Status`].
    pub status: u64,
    /// The device's address of the ring that log lines and trace records go to, in host memory.
    pub ring: u64,
    /// Zero until a fault claims the [`Status`]. It is in device memory because not every bus carries atomic updates.
    pub fault_claim: AtomicU32,
    /// Indexed by rank. The entry is zero for a rank on another host, and for an index past the world's size.
    pub peers: [Peer; MAX_WORLD_SIZE],
    /// The counters that the ring's writers update atomically. Like `fault_claim`, they must be in device memory.
    pub ring_counters: [AtomicU64; 3],
}

impl Environment {
    /// An environment of zeros. It is boxed because it is too large for a stack. Unwritten pages cost no memory.
    pub fn zeroed() -> Box<Self> {
        // SAFETY: it holds nothing but integers.
        unsafe { Box::new_zeroed().assume_init() }
    }
}

/// How a kernel reaches one rank's heap: an offset that is a multiple of four, with two flags in its low bits. It is
/// one word so that a kernel reads it with one load.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer(u64);

impl Peer {
    /// The flag of a peer on this host.
    pub const IS_HERE: u64 = 1;
    /// The flag of a peer whose link carries no atomic operations.
    pub const LACKS_ATOMICS: u64 = 2;
    /// The mask of both flags.
    pub const FLAGS: u64 = Self::IS_HERE | Self::LACKS_ATOMICS;

    /// A rank of this host, with this [`heap_offset`](Self::heap_offset).
    pub fn at(heap_offset: u64) -> Self {
        assert!(heap_offset & Self::FLAGS == 0, "heaps are aligned");
        Self(heap_offset | Self::IS_HERE)
    }

    /// The same rank, behind a link on which an atomic update could be lost. A kernel that tries one faults.
    pub fn without_atomics(self) -> Self {
        Self(self.0 | Self::LACKS_ATOMICS)
    }

    /// Whether the rank is on this host.
    #[inline]
    pub fn is_here(self) -> bool {
        self.0 & Self::IS_HERE != 0
    }

    /// Whether the link to the rank carries atomic updates.
    #[inline]
    pub fn has_atomics(self) -> bool {
        self.0 & Self::LACKS_ATOMICS == 0
    }

    /// What to add, wrapping, to an address in this rank's heap to reach the same place in the peer's.
    #[inline]
    pub fn heap_offset(self) -> u64 {
        self.0 & !Self::FLAGS
    }

    /// [`MAX_WORLD_SIZE`] for a peer on this host, and otherwise zero. So the one test `rank < reach` refuses both a rank
    /// that is out of range and a rank on another host.
    pub fn reach(self) -> usize {
        (self.0 & Self::IS_HERE) as usize * MAX_WORLD_SIZE
    }
}

/// The words that the host and running kernels share, in host memory that the device maps.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Status {
    /// The host sets this to make every waiting program leave.
    pub abort: AtomicU32,
    /// One more than the index of the first fault in [`Kernel::faults`](crate::ir::Kernel::faults), or zero.
    /// Stored last, with release ordering.
    pub fault: AtomicU32,
    /// The [`Kernel::fingerprint`](crate::ir::Kernel::fingerprint) of the kernel that faulted.
    pub kernel: AtomicU64,
    /// The two values that the fault's [`Cause`](crate::ir::Cause) describes.
    pub details: [AtomicU64; 2],
    /// A wait that has lasted [`LONG_WAIT_NS`] sets this repeatedly. The host clears it.
    pub long_wait: AtomicU32,
    /// Like `long_wait`, for a wait that has a deadline and has lasted [`warning_after_ns`].
    pub overdue_wait: AtomicU32,
    /// The time for which the host's process has been running. A GPU's own clock keeps running while the job is
    /// suspended, so a wait on a GPU times out only once this clock has passed the deadline too.
    pub host_clock_ns: AtomicU64,
}
