//! The limits of each generation of cards, from the table of compute capabilities in CUDA's programming guide.

use std::num::NonZeroU32;

use crate::Kernel;
use crate::ptx::WARP_SIZE;

/// By default the virtual card has few multiprocessors, so that even a small grid does not fit at once.
const MULTIPROCESSORS: u32 = 16;

pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
pub const MAX_BLOCK_THREADS: u32 = 1024;
pub const MAX_THREAD_REGISTERS: u32 = 255;
pub const MULTIPROCESSOR_REGISTERS: u32 = 65_536;

/// The shared memory that a block may use unless its function has asked for more.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// The driver keeps this much of each block's shared memory.
pub const RESERVED_SHARED_BYTES: u32 = 1 << 10;

/// A generation of cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arch {
    capability: u32,
    multiprocessor: Resources,
    pub(crate) multiprocessors: u32,
}

/// The resources that a multiprocessor has, or that one block takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    blocks: u32,
    threads: u32,
    registers: u32,
    shared_bytes: u32,
}

impl Arch {
    /// An A100.
    pub const SM_80: Self = Self::new(80, 32, 2048, 164);
    /// An H100.
    pub const SM_90: Self = Self::new(90, 32, 2048, 228);

    const ALL: [Self; 7] = [
        Self::SM_80,
        Self::new(86, 16, 1536, 100),
        Self::new(87, 16, 1536, 164),
        Self::new(89, 24, 1536, 100),
        Self::SM_90,
        Self::new(100, 32, 2048, 228),
        Self::new(120, 24, 1536, 100),
    ];

    const fn new(capability: u32, blocks: u32, threads: u32, shared_kib: u32) -> Self {
        let (registers, shared_bytes) = (MULTIPROCESSOR_REGISTERS, shared_kib << 10);
        let multiprocessor = Resources { blocks, threads, registers, shared_bytes };
        Self { capability, multiprocessor, multiprocessors: MULTIPROCESSORS }
    }

    /// The generation of a compute capability, such as 90 for sm_90.
    pub fn of(capability: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|arch| arch.capability == capability)
    }

    /// A card of this generation with `count` multiprocessors.
    pub(crate) fn with_multiprocessors(self, count: NonZeroU32) -> Self {
        Self { multiprocessors: count.get(), ..self }
    }

    pub(crate) fn capability(self) -> u32 {
        self.capability
    }

    pub(crate) fn multiprocessor(self) -> Resources {
        self.multiprocessor
    }

    pub(crate) fn max_block_shared_bytes(self) -> u32 {
        self.multiprocessor.shared_bytes - RESERVED_SHARED_BYTES
    }
}

impl Resources {
    /// The resources that one block takes. Threads are allocated in whole warps, and registers in multiples of eight.
    pub fn of_block(kernel: &Kernel, threads: u32, dynamic_shared_bytes: u32) -> Self {
        let threads = threads.next_multiple_of(WARP_SIZE as u32);
        Self {
            blocks: 1,
            threads,
            registers: threads * kernel.registers.next_multiple_of(8),
            shared_bytes: (RESERVED_SHARED_BYTES + kernel.shared_bytes).saturating_add(dynamic_shared_bytes),
        }
    }

    /// How many such blocks fit in these resources.
    pub fn room_for(self, block: Self) -> u32 {
        let counts = [
            self.blocks / block.blocks,
            self.threads / block.threads,
            self.registers / block.registers,
            self.shared_bytes / block.shared_bytes,
        ];
        counts.into_iter().fold(u32::MAX, u32::min)
    }

    pub fn take(&mut self, block: Self) {
        self.combine(block, |free, taken| free - taken);
    }

    pub fn give_back(&mut self, block: Self) {
        self.combine(block, |free, taken| free + taken);
    }

    fn combine(&mut self, other: Self, operation: fn(u32, u32) -> u32) {
        self.blocks = operation(self.blocks, other.blocks);
        self.threads = operation(self.threads, other.threads);
        self.registers = operation(self.registers, other.registers);
        self.shared_bytes = operation(self.shared_bytes, other.shared_bytes);
    }
}
