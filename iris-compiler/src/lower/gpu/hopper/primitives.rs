//! The instructions that only Hopper has, and the objects that they work on.

use super::swizzle::Major;
use crate::ir::Scalar;
use crate::lower::Val;

/// The threads that run a `wgmma` together, and that change their registers together.
pub const WARPGROUP: u32 = 128;
pub const WARP: u32 = 32;

/// A barrier of 8 bytes in shared memory, by its address.
///
/// It goes through *phases*. A phase ends when the barrier has had all its arrivals, and all the bytes that it was told
/// to expect. A thread waits for a phase by its parity, and a new barrier acts as if an odd phase had just ended.
#[derive(Clone, Copy)]
pub struct Mbarrier<'c>(pub Val<'c>);

impl Mbarrier<'_> {
    pub const BYTES: u32 = 8;
}

/// TMA's description of a matrix, by its address in device memory.
#[derive(Clone, Copy)]
pub struct TensorMap<'c>(pub Val<'c>);

impl TensorMap<'_> {
    /// Its size and its alignment.
    pub const BYTES: u32 = 128;
}

/// What a [`TensorMap`] says of a matrix of 16-bit elements.
#[derive(Clone, Copy)]
pub struct MapFields<'c> {
    /// The matrix's address and the bytes between its rows, as `i64`s. Both are multiples of 16.
    pub base: Val<'c>,
    pub stride: Val<'c>,
    /// Neither is zero.
    pub rows: Val<'c>,
    pub cols: Val<'c>,
    /// The size of the *box* that one copy moves. The bytes of its rows also select the swizzle.
    pub box_rows: u32,
    pub box_row_bytes: u32,
}

/// The memory that a proxy fence covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fenced {
    Shared,
    All,
}

/// How far a copy has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Read,
    Written,
}

/// A change to the number of registers that each thread of a warpgroup has.
#[derive(Clone, Copy)]
pub enum RegisterChange {
    ShrinkTo(u32),
    GrowTo(u32),
}

/// One `wgmma`, which multiplies 64 by 16 lanes of A with 16 rows of B.
#[derive(Clone, Copy)]
pub struct Wgmma<'c> {
    pub a: FactorA<'c>,
    /// A matrix descriptor.
    pub b: Val<'c>,
    /// Which of its group's accumulators it adds to.
    pub accumulator: usize,
}

#[derive(Clone, Copy)]
pub enum FactorA<'c> {
    /// A matrix descriptor.
    Shared(Val<'c>),
    /// The thread's fragment, as `mma` takes it.
    Registers([Val<'c>; 4]),
}

/// Instructions of one shape that start together, and are awaited together.
pub struct WgmmaGroup<'c> {
    pub element: Scalar,
    /// The columns of an accumulator. A thread holds half as many of its lanes.
    pub cols: u32,
    /// Of A and B. A in registers counts as [`Major::K`].
    pub majors: [Major; 2],
    pub instructions: Vec<Wgmma<'c>>,
    /// The thread's `f32` lanes of each accumulator in turn, or `None` if all are zero.
    pub start: Option<Vec<Val<'c>>>,
    /// Whether to wait only for the earlier groups. This one's results can then only start another group of the same
    /// shape, or be passed to [`finish_products`](HopperPrimitives::finish_products).
    pub stays_in_flight: bool,
}

impl WgmmaGroup<'_> {
    /// A thread's lanes of one accumulator.
    pub fn lanes_each(&self) -> usize {
        self.cols as usize / 2
    }

    /// A thread's lanes of all the accumulators.
    pub fn lanes(&self) -> usize {
        self.instructions.iter().map(|it| it.accumulator + 1).max().unwrap_or(0) * self.lanes_each()
    }

    /// Whether the instruction at `index` overwrites its accumulator, instead of adding to it.
    pub fn overwrites(&self, index: usize) -> bool {
        let accumulator = self.instructions[index].accumulator;
        self.start.is_none() && self.instructions[..index].iter().all(|it| it.accumulator != accumulator)
    }
}

/// Hopper's instructions. Numbers and addresses in shared memory are `i32`s, unless they say otherwise.
///
/// TMA and `wgmma` access memory through the *async proxy*, which sees ordinary accesses only after a proxy fence.
pub trait HopperPrimitives<'c> {
    /// The address in shared memory that `pointer` points to.
    fn shared_address(&self, pointer: Val<'c>) -> Val<'c>;

    /// The number of the multiprocessor that runs the block. It is only a hint, because a block can be moved.
    fn multiprocessor(&self) -> Val<'c>;

    /// Waits for the whole warp, and orders its accesses.
    fn sync_warp(&self);

    /// Waits for the whole warp, and is true in one of its threads, which is always the same.
    fn elect(&self) -> Val<'c>;

    /// Sets how many registers each thread starts with. Only such a kernel can change them.
    fn start_with_registers(&self, count: u32);
    fn change_registers(&self, change: RegisterChange);

    /// At the start of a loop's body, keeps the assembler from unrolling the loop.
    fn keep_rolled(&self) {}

    /// Orders ordinary accesses with those of the async proxy.
    fn fence_proxy(&self, fenced: Fenced);

    fn init(&self, barrier: Mbarrier<'c>, arrivals: u32);

    /// Must come before the barrier's memory has any other use, even as a new barrier.
    fn invalidate(&self, barrier: Mbarrier<'c>);

    /// If `enabled`, arrives and releases. The phase then also waits for `bytes` of copies, which may have started.
    fn arrive(&self, barrier: Mbarrier<'c>, bytes: u32, enabled: Val<'c>);

    /// Whether the last phase with this parity has ended. If so, it acquires.
    fn has_ended(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c>;

    /// Like [`has_ended`](Self::has_ended), but sleeps for a while before it gives up.
    fn try_wait(&self, barrier: Mbarrier<'c>, parity: Val<'c>) -> Val<'c>;

    /// Whether the driver can compile the next two methods. If not, they must not run.
    fn has_tensor_maps(&self) -> Val<'c>;

    /// Writes `map`, with a whole warp. `draft` points to as many zeros in shared memory.
    fn write_tensor_map(&self, map: TensorMap<'c>, draft: Val<'c>, fields: MapFields<'c>);

    /// Lets this thread's copies see what any block has written to `map`.
    fn acquire_tensor_map(&self, map: TensorMap<'c>);

    /// Starts to copy the box at a row and a column into shared memory, with zeros outside the matrix. `barrier` counts
    /// all the box's bytes.
    fn copy_box(&self, to: Val<'c>, map: TensorMap<'c>, corner: [Val<'c>; 2], barrier: Mbarrier<'c>);

    /// Starts to copy `bytes` from device memory into shared memory. All three are multiples of 16.
    fn copy_bulk_in(&self, to: Val<'c>, from: Val<'c>, bytes: u32, barrier: Mbarrier<'c>);

    /// Starts to copy `bytes` from shared memory to device memory.
    fn copy_bulk_out(&self, to: Val<'c>, from: Val<'c>, bytes: u32);

    /// Waits until this thread's copies to device memory have come this far.
    fn await_bulk_out(&self, progress: Progress);

    /// Runs `group` with a whole warpgroup, and returns the accumulators' lanes.
    fn multiply(&self, group: &WgmmaGroup<'c>) -> Vec<Val<'c>>;

    /// Waits for all the warp's groups. Returns `lanes`, which they computed, in a form that any instruction can use.
    fn finish_products(&self, lanes: &[Val<'c>]) -> Vec<Val<'c>>;
}
