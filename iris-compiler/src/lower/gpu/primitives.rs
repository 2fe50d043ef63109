//! The interface to everything that differs between NVIDIA, AMD and simt.

use inkwell::module::Linkage;
use inkwell::values::PointerValue;

use super::hopper::{ALIGNMENT, HopperPrimitives};
use super::plan::WIDE_BYTES;
use crate::Warp;
use crate::ir::{Kernel, LoadCache, Ordering, Scalar, Scope, StoreCache};
use crate::lower::atomic::Atomic;
use crate::lower::{Emitter, Program, Ty, Val, reject};
use crate::matrix::{MatrixInstruction, MatrixLoad};

/// The address space of shared memory, in NVPTX and in AMDGPU.
pub const SHARED: u16 = 3;

/// The greatest offset at which the bytes of a [`Primitives::load_or_zero`] can end.
pub const MAX_LOAD_OFFSET: u32 = i32::MAX as u32 - 1;

/// The instructions of one target. Numbers are `i32` unless they say otherwise.
pub trait Primitives<'c> {
    /// This thread's number in its block.
    fn thread(&self) -> Val<'c>;

    /// This block's position and the grid's size along `axis`.
    fn block_id(&self, axis: u8) -> Val<'c>;
    fn block_count(&self, axis: u8) -> Val<'c>;

    /// The start of the block's shared memory, aligned to 16 bytes.
    fn shared(&self) -> Val<'c>;

    /// Waits for the whole block, and orders the block's accesses before it ahead of those after it.
    fn barrier(&self);

    /// Like [`barrier`](Self::barrier), for the first `threads` threads that reach the barrier numbered `id`. They are
    /// whole warps. Only NVIDIA has it.
    fn barrier_among(&self, _id: u32, _threads: u32) {
        reject("a barrier for part of a block")
    }

    /// A barrier that also tells every thread whether `condition` holds for any of them. On a target that has no such
    /// instruction it returns `None`, and does not call `condition`.
    fn vote_any(&self, _condition: &dyn Fn() -> Val<'c>) -> Option<Val<'c>> {
        None
    }

    /// Waits for this thread's stores. It comes before the barrier of a release that other programs observe.
    fn drain_stores(&self) {}

    /// The `word` of the warp's thread whose number differs from this one's by the bits of `mask`.
    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c>;

    /// The `word` of the warp's thread number `lane`, which may differ between threads.
    fn shuffle_from(&self, word: Val<'c>, lane: Val<'c>) -> Val<'c>;

    /// The `word` of the warp's first thread. The target then knows that the whole warp has one value.
    fn first_lane(&self, word: Val<'c>) -> Val<'c> {
        self.shuffle_from(word, word.get_type().const_zero())
    }

    /// About `2^x`, for one `f32`. A subnormal result may be zero.
    fn approx_exp2(&self, x: Val<'c>) -> Val<'c>;

    /// A wall clock, as an `i64`.
    fn clock(&self) -> Val<'c>;

    /// Whether `ticks` of the clock last `nanoseconds` or longer.
    fn lasts(&self, cx: &Program<'_, 'c>, ticks: Val<'c>, nanoseconds: Val<'c>) -> Val<'c> {
        cx.e.uge(ticks, nanoseconds)
    }

    /// Pauses a thread after `polls` polls in vain.
    fn back_off(&self, polls: Val<'c>);

    /// Loads a [`word`] of `bytes`, from an address aligned to them.
    fn load(&self, address: Val<'c>, bytes: u32, cache: LoadCache) -> Val<'c>;

    /// Stores a [`word`] of `bytes`, at an address aligned to them.
    fn store(&self, address: Val<'c>, value: Val<'c>, bytes: u32, cache: StoreCache);

    /// Returns the old value. The result must not be used unless the operation wants it.
    fn atomic(&self, atomic: Atomic<'c>) -> Val<'c>;

    /// Makes a relaxed load or store of `lanes` adjacent integers, at an address that is aligned to all their bytes. Each
    /// is atomic by itself. The value and the result are vectors.
    fn atomic_vector(&self, e: &Emitter<'c>, atomic: Atomic<'c>, lanes: u32) -> Val<'c> {
        e.gather(&Vec::from_iter((0..lanes).map(|lane| self.atomic(atomic.of_lane(e, lane)))))
    }

    /// Whether [`Primitives::atomic`] can add this 16-bit float.
    fn adds_atomically(&self, half: Scalar) -> bool;

    /// Whether an acquiring load is cheaper than a fence, even in a loop.
    fn polls_with_acquire(&self) -> bool {
        false
    }

    fn fence(&self, ordering: Ordering, scope: Scope);

    /// Multiplies with the whole warp. Takes vectors of the lanes of the instruction's three
    /// [fragments](MatrixInstruction::fragments), and returns the new C.
    fn matrix(&self, instruction: MatrixInstruction, operands: [Val<'c>; 3]) -> Val<'c>;

    /// Loads from shared memory with the whole warp. Returns a [`word`] of the instruction's bytes.
    fn load_matrix(&self, instruction: MatrixLoad, address: Val<'c>) -> Val<'c>;

    /// The inverse of [`MatrixLoad::LdMatrix`]: stores eight 16-bit lanes of each thread of the warp in shared memory.
    fn store_matrix(&self, _address: Val<'c>, _lanes: Val<'c>) {
        reject("`stmatrix` for this target")
    }

    /// If `enabled`, starts to fill 4, 8 or 16 `bytes` of shared memory: from device memory if `live`, and else with zeros.
    /// Both addresses are aligned. Only NVIDIA has it.
    fn copy_async(&self, _to: Val<'c>, _from: Val<'c>, _bytes: u32, _live: Val<'c>, _enabled: Val<'c>) {}

    /// Like [`copy_async`](Self::copy_async), for the 16 bytes at `offset` past `base`. Only gfx950 has it. `to` and `base`
    /// are the same in a whole warp, whose threads' copies land side by side from `to` on.
    fn load_direct(&self, e: &Emitter<'c>, to: Val<'c>, base: Val<'c>, offset: Val<'c>, live: Val<'c>) {
        let place = e.mul(e.and(self.thread(), Warp::W64.width() - 1), WIDE_BYTES);
        let (to, from) = (e.offset(to, Scalar::U8, place), e.offset(base, Scalar::U8, e.resize(offset, 64)));
        self.copy_async(to, from, WIDE_BYTES, live, e.bool(true));
    }

    /// Makes a group of the copies that this thread has started since the last.
    fn commit_copies(&self) {}

    /// Waits for all this thread's groups but the `latest` ones.
    fn await_copies(&self, _latest: u32) {}

    /// If `live`, loads the aligned [`word`] of 16 bytes at `offset` bytes past `base`. Otherwise returns zeros.
    /// `base` is the same in every thread.
    fn load_or_zero(&self, e: &Emitter<'c>, base: Val<'c>, offset: Val<'c>, live: Val<'c>) -> Val<'c> {
        let load = || self.load(e.offset(base, Scalar::U8, offset), WIDE_BYTES, LoadCache::Default);
        e.or_zero(live, word(e, WIDE_BYTES), load)
    }

    /// Stops the scheduler from moving earlier loads of device memory past later matrix instructions.
    fn keep_loads_ahead(&self) {}

    /// Stops the scheduler from moving loads of shared memory, or matrix instructions, across this point.
    fn keep_steps_apart(&self) {}

    /// `number`, as a value that the optimiser knows nothing about. Values that are computed from it are then
    /// not hoisted, and take no registers in the enclosing loops.
    fn opaque(&self, number: Val<'c>) -> Val<'c> {
        number
    }

    /// Hopper's instructions, on a target that can express them. Only a GPU with those features may use them.
    fn hopper(&self) -> Option<&dyn HopperPrimitives<'c>> {
        None
    }

    /// Completes the entry function, after its whole body is lowered.
    fn finish(&self, _shared_bytes: u32) {}
}

/// The type in which one access moves `bytes`.
pub fn word<'c>(e: &Emitter<'c>, bytes: u32) -> Ty<'c> {
    if bytes <= 4 { e.int(8 * bytes) } else { e.vector(e.int(32), bytes / 4) }
}

/// `x`, `y` or `z`.
pub fn axis_name(axis: u8) -> char {
    char::from(b'x' + axis)
}

/// Starts a GPU's entry function, which takes the environment and then each of the kernel's parameters at its own size.
/// Returns those parameters.
pub fn begin_kernel<'c>(e: &Emitter<'c>, kernel: &Kernel, name: &str) -> Vec<Val<'c>> {
    let params = kernel.params.iter().map(|&param| kernel.type_of(param).scalar);
    let types: Vec<_> = [Scalar::Ptr].into_iter().chain(params).map(|scalar| e.stored_ty(scalar)).collect();
    e.begin_function(name, None, &types).get_params().split_off(1)
}

/// A placeholder for a GPU's shared memory, whose size is only known once the kernel is lowered.
pub struct SharedMemory<'c>(pub PointerValue<'c>);

impl<'c> SharedMemory<'c> {
    pub fn new(e: &Emitter<'c>) -> Self {
        Self(Self::declare(e, Some(0), ""))
    }

    /// Replaces the placeholder with an array of `bytes`, or with one that each launch sizes.
    pub fn finish(&self, e: &Emitter<'c>, bytes: Option<u32>) {
        self.0.replace_all_uses_with(Self::declare(e, bytes, "shared"));
    }

    fn declare(e: &Emitter<'c>, bytes: Option<u32>, name: &str) -> PointerValue<'c> {
        let ty = e.context.i8_type().array_type(bytes.unwrap_or(0));
        let global = e.module.add_global(ty, Some(SHARED.into()), name);
        global.set_alignment(ALIGNMENT);
        if bytes.is_some() {
            global.set_linkage(Linkage::Internal);
            global.set_initializer(&ty.get_undef());
        }
        global.as_pointer_value()
    }
}
