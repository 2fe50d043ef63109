//! How the threads of a block agree: barriers, a mailbox for scalars, and a window for tiles.

use super::Lowering;
use super::layout::WIDE_BYTES;
use crate::ir::Scalar;
use crate::lower::emit::{Ty, Val};

/// Two slots that take turns. A thread reads one before it reaches the barrier that follows a write to the
/// other, so one barrier for each message is enough.
const MAILBOX_BYTES: u32 = 2 * WIDE_BYTES;

impl<'c> Lowering<'_, 'c> {
    pub(super) fn barrier(&self) {
        if self.plan.threads > 1 {
            self.primitives.barrier();
        }
    }

    /// Runs `body` once for the program, on its first thread.
    pub(super) fn once(&self, body: impl FnOnce()) {
        if self.plan.threads > 1 { self.e.if_then(self.e.eq(self.thread, 0), body) } else { body() }
    }

    /// Gives every thread what `compute` gives the first. It has a barrier after `compute`.
    pub(super) fn broadcast(&self, scalar: Scalar, compute: impl FnOnce() -> Val<'c>) -> Val<'c> {
        if self.plan.threads == 1 {
            return compute();
        }
        self.post(scalar, |slot| self.once(|| self.fill(slot, scalar, compute())))
    }

    /// Gives every thread the same answer to a `condition` that may change while they test it.
    pub(super) fn agree_on(&self, condition: impl Fn() -> Val<'c>) -> Val<'c> {
        let vote = if self.plan.threads > 1 { self.primitives.vote_any(&condition) } else { None };
        vote.unwrap_or_else(|| self.broadcast(Scalar::Bool, condition))
    }

    /// Gives every thread what one of them [`Lowering::fill`]s the slot with. It has a barrier after `send`.
    pub(super) fn post(&self, scalar: Scalar, send: impl FnOnce(Val<'c>)) -> Val<'c> {
        let e = self.e;
        let turn = e.load(e.int(32), self.turn, 4);
        e.store(self.turn, e.xor(turn, e.u32(WIDE_BYTES)), 4);
        let slot = e.offset(self.shared_memory(0, MAILBOX_BYTES), e.int(8), turn);
        send(slot);
        self.barrier();
        e.loaded(scalar, e.load(e.stored_ty(scalar), slot, scalar.bytes()))
    }

    pub(super) fn fill(&self, slot: Val<'c>, scalar: Scalar, value: Val<'c>) {
        self.e.store(slot, self.e.stored(scalar, value), scalar.bytes());
    }

    /// Shared memory that every user starts at the same address, and so must leave with a barrier.
    pub(super) fn window(&self, bytes: u32) -> Val<'c> {
        self.shared_memory(MAILBOX_BYTES, bytes)
    }

    /// As [`Lowering::window`], but over the mailbox too, since a few more bytes can cost a compute unit a block.
    pub(super) fn take_shared_memory(&self, bytes: u32) -> Val<'c> {
        self.barrier();
        self.shared_memory(0, bytes)
    }

    fn shared_memory(&self, offset: u32, bytes: u32) -> Val<'c> {
        self.shared_bytes.update(|most| most.max(offset + bytes));
        self.e.field(self.primitives.shared(), offset as usize)
    }

    pub(super) fn either(&self, condition: Val<'c>, then: impl Fn(), otherwise: impl Fn()) {
        self.e.choose(condition, |holds| {
            if holds {
                then()
            } else {
                otherwise()
            }
            Vec::new()
        });
    }

    /// What `compute` gives where `condition` holds, and zero elsewhere.
    pub(super) fn or_zero(
        &self,
        condition: Val<'c>,
        ty: Ty<'c>,
        mut compute: impl FnMut() -> Val<'c>,
    ) -> Val<'c> {
        self.e.choose(condition, |holds| vec![if holds { compute() } else { ty.const_zero() }])[0]
    }
}
