//! How the threads of a block cooperate: barriers, broadcasts and shared memory.
//!
//! Shared memory starts with a *mailbox*, through which one thread passes a scalar to all. After it comes a *window*,
//! through which tiles pass.

use std::cell::Cell;

use super::layout::{KernelPlan, WIDE_BYTES};
use super::primitives::Primitives;
use crate::ir::Scalar;
use crate::lower::emit::instruction;
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Val, ok};

/// The mailbox has two slots, which alternate. A thread reads one slot before it reaches the barrier that follows a
/// write to the other, so one barrier for each message is enough.
const MAILBOX_BYTES: u32 = 2 * WIDE_BYTES;

pub struct ThreadBlock<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub primitives: &'a dyn Primitives<'c>,
    pub plan: &'a KernelPlan,
    /// This thread's number, as an `i32`.
    pub thread: Val<'c>,
    /// The private memory of each thread, and the shared memory, that the code so far needs.
    pub private_bytes: Cell<usize>,
    pub shared_bytes: Cell<u32>,
    /// The offset of the mailbox's next slot.
    next_slot: Variable<'c>,
}

impl<'a, 'c> ThreadBlock<'a, 'c> {
    pub fn new(e: &'a Emitter<'c>, primitives: &'a dyn Primitives<'c>, plan: &'a KernelPlan) -> Self {
        let next_slot = Variable::new(e, e.u32(0));
        // The mask changes nothing, but it tells LLVM the range.
        let thread = e.and(primitives.thread(), plan.threads - 1);
        let (private_bytes, shared_bytes) = Default::default();
        Self { e, primitives, plan, thread, private_bytes, shared_bytes, next_slot }
    }

    pub fn barrier(&self) {
        if self.plan.threads > 1 {
            self.primitives.barrier();
        }
    }

    /// Runs `body` once for the program, on its first thread.
    pub fn once(&self, body: impl FnOnce()) {
        if self.plan.threads > 1 { self.e.if_then(self.e.eq(self.thread, 0), body) } else { body() }
    }

    /// Runs `compute` on the first thread, and gives its result to every thread. A barrier follows `compute`.
    pub fn broadcast(&self, element: Scalar, compute: impl FnOnce() -> Val<'c>) -> Val<'c> {
        if self.plan.threads == 1 {
            return compute();
        }
        self.through_mailbox(element, |send| self.once(|| send(compute())))
    }

    /// Gives every thread the same answer to a `condition` that may change while they test it.
    pub fn agree_on(&self, condition: impl Fn() -> Val<'c>) -> Val<'c> {
        let vote = if self.plan.threads > 1 { self.primitives.vote_any(&condition) } else { None };
        vote.unwrap_or_else(|| self.broadcast(Scalar::Bool, condition))
    }

    /// Runs `body`, in which one thread must call the function that it is handed. After a barrier, every thread gets
    /// the value of that call.
    pub fn through_mailbox(&self, element: Scalar, body: impl FnOnce(&dyn Fn(Val<'c>))) -> Val<'c> {
        let (e, offset) = (self.e, self.next_slot.get(self.e));
        self.next_slot.set(e, e.xor(offset, WIDE_BYTES));
        let slot = e.offset(self.shared_memory(0, MAILBOX_BYTES), Scalar::U8, offset);
        body(&|value| _ = e.store(slot, e.stored(element, value), element.bytes()));
        self.barrier();
        e.load_scalar(element, slot)
    }

    /// The address of the window. All its users start at the same address, so each must end with a barrier.
    pub fn window(&self, bytes: u32) -> Val<'c> {
        self.shared_memory(MAILBOX_BYTES, bytes)
    }

    /// Like [`window`](Self::window), but it covers the mailbox too. A few more bytes could lower a product's
    /// occupancy.
    pub fn take_shared_memory(&self, bytes: u32) -> Val<'c> {
        self.barrier();
        self.shared_memory(0, bytes)
    }

    fn shared_memory(&self, offset: u32, bytes: u32) -> Val<'c> {
        self.shared_bytes.update(|most| most.max(offset + bytes));
        self.e.field(self.primitives.shared(), offset as usize)
    }

    /// The address of a new array in the thread's private memory, aligned for a wide access.
    pub fn private_memory(&self, bytes: u32) -> Val<'c> {
        self.private_bytes.update(|total| total + bytes as usize);
        let array = self.e.alloca(self.e.context.i8_type().array_type(bytes).into());
        ok(instruction(array).set_alignment(WIDE_BYTES));
        array
    }
}
