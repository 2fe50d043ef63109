//! The primitives of simt, which are calls into [`crate::host::simt`].

use std::cell::Cell;
use std::mem::offset_of;

use super::hopper::HopperPrimitives;
use super::primitives::{Primitives, word};
use crate::host::simt::{Registers, Thread};
use crate::ir::{Kernel, LoadCache, Ordering, Scalar, Scope, StoreCache};
use crate::lower::atomic::{self, Atomic, SYSTEM_SCOPE};
use crate::lower::program::load_args;
use crate::lower::{Emitter, Ty, Val};
use crate::matrix::{MatrixInstruction, MatrixLoad};
use crate::{Gfx, Target};

pub struct Simt<'a, 'c> {
    pub(super) e: &'a Emitter<'c>,
    /// The GPU that simt stands for.
    gpu: Target,
    /// The address of this thread's [`Thread`].
    thread: Val<'c>,
    /// The address of its [`Registers`].
    registers: Val<'c>,
    /// How many barriers, shuffles and matrix instructions have been numbered.
    sites: Cell<u32>,
}

/// Starts an entry function, which takes the environment, the array of arguments and the [`Thread`].
/// Returns the kernel's parameters.
pub fn begin_kernel<'c>(e: &Emitter<'c>, kernel: &Kernel, name: &str) -> Vec<Val<'c>> {
    e.begin_function(name, None, &[e.ptr(0); 3]);
    e.set_attribute("probe-stack", "inline-asm");
    let [_, args] = e.params();
    load_args(e, kernel, args).collect()
}

impl<'a, 'c> Simt<'a, 'c> {
    pub fn new(e: &'a Emitter<'c>, gpu: Target) -> Self {
        let [_, _, thread] = e.params();
        let registers = e.load_invariant(e.ptr(0), thread, offset_of!(Thread, registers), 8);
        Self { e, gpu, thread, registers, sites: Cell::new(0) }
    }

    /// The field at `offset` of the [`Thread`].
    fn read(&self, ty: Ty<'c>, offset: usize) -> Val<'c> {
        self.e.load_invariant(ty, self.thread, offset, 4)
    }

    /// Calls the primitive at `offset` of the [`Thread`].
    pub(super) fn call(&self, offset: usize, result: Option<Ty<'c>>, args: &[Val<'c>]) -> Val<'c> {
        self.e.call_pointer(self.read(self.e.ptr(0), offset), result, &[&[self.thread], args].concat())
    }

    pub(super) fn next_site(&self) -> Val<'c> {
        self.e.u32(self.sites.replace(self.sites.get() + 1))
    }

    /// A shuffle whose `mask` may differ between threads. Its bits past the warp's size are ignored.
    fn shuffle_by(&self, word: Val<'c>, mask: Val<'c>) -> Val<'c> {
        self.call(
            offset_of!(Thread, primitives.shuffle),
            Some(self.e.int(32)),
            &[self.next_site(), word, mask],
        )
    }

    /// Reports a misaligned access, which would trap on a GPU but not on the host.
    fn check_alignment(&self, address: Val<'c>, bytes: u32) {
        let (e, address) = (self.e, self.e.address(address));
        if bytes > 1 {
            e.if_then(e.unlikely(e.ne(e.and(address, bytes - 1), 0)), || {
                self.call(offset_of!(Thread, primitives.misaligned), None, &[address, e.u32(bytes)]);
            });
        }
    }
}

impl<'c> Primitives<'c> for Simt<'_, 'c> {
    fn thread(&self) -> Val<'c> {
        self.read(self.e.int(32), offset_of!(Thread, index))
    }

    fn block_id(&self, axis: u8) -> Val<'c> {
        self.read(self.e.int(32), offset_of!(Thread, program) + usize::from(axis) * size_of::<u32>())
    }

    fn block_count(&self, axis: u8) -> Val<'c> {
        self.read(self.e.int(32), offset_of!(Thread, grid) + usize::from(axis) * size_of::<u32>())
    }

    fn shared(&self) -> Val<'c> {
        self.read(self.e.ptr(0), offset_of!(Thread, shared))
    }

    fn barrier(&self) {
        self.call(offset_of!(Thread, primitives.barrier), None, &[self.next_site()]);
    }

    fn barrier_among(&self, id: u32, threads: u32) {
        let args = [self.next_site(), self.e.u32(id), self.e.u32(threads)];
        self.call(offset_of!(Thread, primitives.barrier_among), None, &args);
    }

    fn shuffle(&self, word: Val<'c>, mask: u32) -> Val<'c> {
        self.shuffle_by(word, self.e.u32(mask))
    }

    fn shuffle_from(&self, word: Val<'c>, lane: Val<'c>) -> Val<'c> {
        self.shuffle_by(word, self.e.xor(self.thread(), lane))
    }

    fn approx_exp2(&self, x: Val<'c>) -> Val<'c> {
        self.call(offset_of!(Thread, primitives.approx_exp2), Some(x.get_type()), &[x])
    }

    fn clock(&self) -> Val<'c> {
        self.call(offset_of!(Thread, primitives.clock), Some(self.e.int(64)), &[])
    }

    fn back_off(&self, polls: Val<'c>) {
        self.call(offset_of!(Thread, primitives.back_off), None, &[polls]);
    }

    fn load(&self, address: Val<'c>, bytes: u32, _: LoadCache) -> Val<'c> {
        self.check_alignment(address, bytes);
        self.e.load(word(self.e, bytes), address, bytes)
    }

    fn store(&self, address: Val<'c>, value: Val<'c>, bytes: u32, _: StoreCache) {
        self.check_alignment(address, bytes);
        self.e.store(address, value, bytes);
    }

    fn atomic(&self, atomic: Atomic<'c>) -> Val<'c> {
        self.check_alignment(atomic.address, atomic.element.bytes());
        atomic.emit(self.e)
    }

    fn atomic_vector(&self, e: &Emitter<'c>, atomic: Atomic<'c>, lanes: u32) -> Val<'c> {
        self.check_alignment(atomic.address, lanes * atomic.element.bytes());
        e.gather(&Vec::from_iter((0..lanes).map(|lane| atomic.of_lane(e, lane).emit(e))))
    }

    /// Never, so that tests run the compare-and-swap loop that older GPUs need.
    fn adds_atomically(&self, _: Scalar) -> bool {
        false
    }

    fn fence(&self, ordering: Ordering, _: Scope) {
        atomic::fence(self.e, ordering, SYSTEM_SCOPE);
    }

    fn matrix(&self, instruction: MatrixInstruction, [a, b, c]: [Val<'c>; 3]) -> Val<'c> {
        let (e, field) = (self.e, |offset| self.e.field(self.registers, offset));
        e.store(field(offset_of!(Registers, a)), a, 4);
        e.store(field(offset_of!(Registers, b)), b, 4);
        e.store(field(offset_of!(Registers, d)), c, 4);
        let is_mi200 = e.stored(Scalar::Bool, e.bool(self.gpu == Target::Amd(Gfx::Gfx90a)));
        e.store(field(offset_of!(Registers, is_mi200)), is_mi200, 1);
        let args = [self.next_site(), e.u32(instruction as u32)];
        self.call(offset_of!(Thread, primitives.matrix), None, &args);
        e.load(c.get_type(), field(offset_of!(Registers, d)), 4)
    }

    fn load_matrix(&self, instruction: MatrixLoad, address: Val<'c>) -> Val<'c> {
        let (e, field) = (self.e, |offset| self.e.field(self.registers, offset));
        self.check_alignment(address, instruction.bytes());
        e.store(field(offset_of!(Registers, row)), address, 4);
        let args = [self.next_site(), e.u32(instruction as u32)];
        self.call(offset_of!(Thread, primitives.load_matrix), None, &args);
        e.load(word(e, instruction.bytes()), field(offset_of!(Registers, d)), 4)
    }

    /// Each eight threads supply the addresses of one matrix's rows, and each four hold one row of every matrix.
    fn store_matrix(&self, address: Val<'c>, lanes: Val<'c>) {
        self.check_alignment(address, 16);
        let (e, lane) = (self.e, self.e.urem(self.thread(), 32));
        for (pair, matrix) in e.lanes(e.bitcast(lanes, word(e, 16))).into_iter().zip(0_u32..) {
            let row = self.shuffle_from(self.shared_address(address), e.add(e.udiv(lane, 4), 8 * matrix));
            e.store(e.offset(self.shared(), Scalar::U8, e.add(row, e.mul(e.urem(lane, 4), 4))), pair, 4);
        }
    }

    fn copy_async(&self, to: Val<'c>, from: Val<'c>, bytes: u32, live: Val<'c>, enabled: Val<'c>) {
        self.e.if_then(enabled, || {
            [to, from].into_iter().for_each(|address| self.check_alignment(address, bytes));
            let from = self.e.select(live, from, from.get_type().const_zero());
            self.call(offset_of!(Thread, primitives.copy_async), None, &[to, from, self.e.u32(bytes)]);
        });
    }

    fn hopper(&self) -> Option<&dyn HopperPrimitives<'c>> {
        Some(self)
    }

    fn commit_copies(&self) {
        self.call(offset_of!(Thread, primitives.commit_copies), None, &[]);
    }

    fn await_copies(&self, latest: u32) {
        self.call(offset_of!(Thread, primitives.await_copies), None, &[self.e.u32(latest)]);
    }
}
