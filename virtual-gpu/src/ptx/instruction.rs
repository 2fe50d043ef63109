//! Decoded instructions: all that the machine sees of PTX.

use super::Format;
use crate::tensor_map::Field;

pub const WARP_SIZE: usize = 32;

/// One register's value in each thread of a warp. Bits above the width of the last write are unspecified, so each
/// instruction extends its operands itself.
pub type Lanes = [u64; WARP_SIZE];

/// Computes one result from up to four operands.
pub type Function = Box<dyn Fn([&Lanes; 4], &mut Lanes) + Send + Sync>;

/// Gives an atomic's new value from the old one and its operands.
pub type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

/// Where each state space appears among generic addresses.
pub const SHARED_WINDOW: u64 = 0xe1 << 56;
pub const LOCAL_WINDOW: u64 = 0xe2 << 56;
pub const PARAMETER_WINDOW: u64 = 0xe3 << 56;
pub const TABLE_WINDOW: u64 = 0xe4 << 56;
pub const VARIABLE_WINDOW: u64 = 0xe5 << 56;

/// Where an operand's value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Register(u32),
    /// An index into the kernel's constants.
    Constant(u32),
}

pub struct Instruction {
    /// The predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub op: Op,
    pub results: Vec<Slot>,
    pub operands: Vec<Slot>,
    pub line: u32,
    /// The file and line of the latest `.loc`.
    pub origin: Option<(u32, u32)>,
    /// Whether it is not a `wgmma`, but uses a register that a `wgmma` has as its accumulator or its factor.
    pub touches_wgmma_registers: bool,
}

impl Instruction {
    pub fn new(op: Op, results: Vec<Slot>, operands: Vec<Slot>) -> Self {
        Self { guard: None, op, results, operands, line: 0, origin: None, touches_wgmma_registers: false }
    }
}

/// Operands are in the order of the PTX text. An address is one operand, with its offset in the `Op`.
pub enum Op {
    /// One function for each result.
    Compute(Vec<Function>),
    /// One target, or a table that the operand indexes.
    Branch(Vec<u32>),
    /// A hint, or a fence that has nothing to order here.
    Nothing,
    Exit,
    Trap,
    Sleep,
    /// Reads the time in nanoseconds.
    Clock,
    ActiveMask,
    Load(Access),
    Store(Access),
    /// `atom`, or `red` if there is no result.
    Atomic(Access, Update),
    Fence(Order),
    CopyAsync(AsyncCopy),
    CommitCopies,
    /// Waits for the thread's groups of copies, except this many of the latest. With `None`, it also waits for
    /// uncommitted copies.
    AwaitCopies(Option<usize>),
    CopyBulk(BulkCopy),
    CommitBulkCopies,
    /// Waits for the thread's groups of bulk copies, except the `latest` ones.
    AwaitBulkCopies {
        latest: usize,
        /// `.read`: it waits only until the copies have read their sources.
        only_reads: bool,
    },
    ProxyFence(ProxyFence),
    /// `tensormap.replace`. The second operand is the field's value, in the bits of `mask`.
    EditMap {
        address: Address,
        field: Field,
        mask: u64,
    },
    /// Its operands are the barrier's number, the count of threads or 0 for all, and a reduction's predicate.
    Barrier(Barrier),
    /// A warp-wide instruction. It runs once all the threads in its mask have reached it.
    Collective(Collective),
    Mbarrier(Address, Mbarrier),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub space: Space,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub address: Address,
    /// The size of each element.
    pub bytes: usize,
    pub is_signed: bool,
    pub strength: Strength,
}

/// How an access takes part in the memory model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strength {
    Weak,
    /// `ld.global.nc`, which need not see any store made during the kernel.
    NonCoherent,
    Strong(Order),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Order {
    pub acquires: bool,
    pub releases: bool,
    pub scope: Scope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Block,
    Gpu,
    System,
}

#[derive(Clone, Copy)]
pub struct AsyncCopy {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
    pub extent: Extent,
}

/// `cp.async.bulk`. In either direction, its operands are the address in shared memory, the one in global memory, the
/// size or the coordinates, and any barrier.
#[derive(Clone, Copy)]
pub struct BulkCopy {
    pub shared: Address,
    /// The data, or the tensor map.
    pub global: Address,
    /// The number of coordinates, if the copy has a tensor map.
    pub rank: Option<usize>,
    /// The `mbarrier` of a copy into shared memory. A copy out of it has none.
    pub barrier: Option<Address>,
}

#[derive(Clone, Copy)]
pub enum ProxyFence {
    /// `fence.proxy.async`, for one state space or for all.
    Async(Option<Space>),
    ReleaseMaps,
    AcquireMap(Address),
}

/// How much of a copy is read from its source. The rest is zeros.
#[derive(Clone, Copy)]
pub enum Extent {
    Whole,
    /// The third operand counts the bytes.
    Counted,
    /// Nothing is read if the third operand, a predicate, has this value.
    IgnoredIf(bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Barrier {
    /// False for `bar.arrive`.
    pub waits: bool,
    /// Whether all threads of a warp must be at the same instruction.
    pub is_aligned: bool,
    /// For `bar.red`, the reduction and whether its predicate is negated.
    pub reduction: Option<(Vote, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Vote {
    All,
    Any,
    Uniform,
    Ballot,
    Count,
}

/// A warp-wide instruction. Its last operand is the mask of the threads that take part.
#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    Sync,
    Shuffle(Shuffle),
    /// The kind of vote, and whether its predicate is negated.
    Vote(Vote, bool),
    Reduce(Reduction),
    Elect,
    LoadMatrix {
        address: Address,
        is_transposed: bool,
    },
    StoreMatrix {
        address: Address,
        is_transposed: bool,
    },
    /// `mma.sync` of 16 by 8 by `depth`, with 16-bit factors and an `f32` accumulator.
    Mma {
        factors: Format,
        depth: usize,
    },
    /// `tensormap.cp_fenceproxy`.
    PublishMap {
        to: Address,
        from: Address,
    },
    Warpgroup(Warpgroup),
}

/// An instruction that all four warps of a warpgroup must execute.
#[derive(Clone, Copy, PartialEq)]
pub enum Warpgroup {
    Fence,
    Mma(Wgmma),
    Commit,
    /// Waits for the groups of `wgmma`s, except this many of the latest.
    Wait(usize),
    /// `setmaxnreg`.
    SetRegisters {
        count: u32,
        increases: bool,
    },
}

/// `wgmma.mma_async` of 64 by `columns` by 16, with 16-bit factors and an `f32` accumulator. Its results are the
/// accumulator. Its operands start with A's four registers or its descriptor, B's descriptor, and `scale-d`.
#[derive(Clone, Copy, PartialEq)]
pub struct Wgmma {
    pub factors: Format,
    pub columns: usize,
    pub is_a_in_registers: bool,
    /// The value of `scale-d` for which the product is added to the accumulator, and does not replace it.
    pub accumulates_if: bool,
    pub is_negated: bool,
    /// Whether A is M-major, and whether B is N-major. Otherwise they are K-major.
    pub is_transposed: [bool; 2],
}

impl Wgmma {
    pub fn factor_registers(self, instruction: &Instruction) -> &[Slot] {
        &instruction.operands[..if self.is_a_in_registers { 4 } else { 0 }]
    }
}

/// What `redux` does with 32-bit integers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    Add,
    Min { is_signed: bool },
    Max { is_signed: bool },
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub enum Mbarrier {
    Init,
    Invalidate,
    /// The second operand is the count. With `drops`, later phases expect that many fewer.
    Arrive {
        drops: bool,
        /// False for `.noComplete`.
        may_complete: bool,
        /// `.expect_tx`: the count is of bytes to expect, and there is one arrival.
        expects_bytes: bool,
    },
    ExpectBytes,
    CompleteBytes,
    /// Arrives once the thread's earlier `cp.async`s have landed. With `increments`, the phase first expects one more.
    ArriveAfterCopies {
        increments: bool,
    },
    /// Whether a phase is over. The second operand is its parity, or else what an arrival gave.
    Test {
        by_parity: bool,
    },
}

/// A special register that does not change while a thread runs. The grid's and the block's registers have an axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    /// A mask of lanes. The flags say whether it includes the lanes below this one, this lane, and the lanes above.
    LaneMask([bool; 3]),
    Multiprocessor,
    DynamicSharedBytes,
}
