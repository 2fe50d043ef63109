//! Atomics and fences.
//!
//! In the IR an ordering covers the whole program, but a GPU's instruction orders only its own thread. So a barrier
//! comes before each release and after each acquire.

use inkwell::AtomicRMWBinOp as Update;

use super::access::{Pieces, TileAccess};
use super::block::ThreadBlock;
use super::entry;
use super::tiles::Tiles;
use crate::ir::{Access, AtomicOp, Op, Ordering, Scalar, Scope, Value};
use crate::lower::atomic::{Action, Atomic};
use crate::lower::{Program, Val};

/// Lowers the operations that have one ordering and scope.
#[derive(Clone, Copy)]
pub struct Order<'a, 'c> {
    pub block: &'a ThreadBlock<'a, 'c>,
    pub ordering: Ordering,
    pub scope: Scope,
}

impl<'c> Order<'_, 'c> {
    /// A release fence covers only the later writes of the thread that made it. The first thread makes all scalar ones,
    /// so its fence is enough unless the kernel also writes tiles atomically.
    pub fn program_fence(self, cx: &Program<'_, 'c>) {
        let writes_lanes = |op: &Op| matches!(*op, Op::Atomic { access, op, .. } if access.lanes.is_some() && op != AtomicOp::Load);
        if self.ordering != Ordering::Release || cx.kernel.contains(writes_lanes) {
            return self.fence();
        }
        self.barrier_before();
        self.block.once(|| self.block.primitives.fence(self.ordering, self.scope));
    }

    /// A fence in every thread.
    fn fence(self) {
        self.barrier_before();
        self.block.primitives.fence(self.ordering, self.scope);
        self.barrier_after();
    }

    fn barrier_before(self) {
        if self.ordering.releases() && self.block.plan.threads > 1 {
            if self.scope != Scope::Program {
                self.block.primitives.drain_stores();
            }
            self.block.barrier();
        }
    }

    fn barrier_after(self) {
        if self.ordering.acquires() {
            self.block.barrier();
        }
    }

    /// The first thread makes the access. Returns the old value if it is wanted.
    pub fn scalar_atomic(
        self,
        cx: &Program<'_, 'c>,
        access: Access,
        op: AtomicOp,
        wants_result: bool,
    ) -> Option<Val<'c>> {
        let (Self { block, ordering, scope }, element) = (self, access.element);
        let action = self.action(op, element, |operand| cx.scalar(operand));
        let atomic =
            Atomic { address: cx.scalar(access.base), element, action, ordering, scope, wants_result };
        self.barrier_before();
        if wants_result {
            return Some(block.broadcast(element, || self.apply(atomic)));
        }
        entry::write_once(cx, block, || _ = self.apply(atomic));
        self.barrier_after();
        None
    }

    /// The lanes' accesses are relaxed, between two fences. An ordering on each access would cost a fence for each.
    pub fn tile_atomic(self, tiles: &Tiles<'_, 'c>, access: TileAccess, op: AtomicOp, result: Option<Value>) {
        let (e, cx, TileAccess { element, lanes, .. }) = (tiles.e, tiles.cx, access);
        let (ordering, scope, wants_result) = (Ordering::Relaxed, self.scope, result.is_some());
        if self.ordering.releases() {
            Self { ordering: Ordering::Release, ..self }.fence();
        }
        tiles.for_rounds(&tiles.blocked(lanes.shape), |round| {
            let read = |value| tiles.read(value, round);
            if let AtomicOp::Load | AtomicOp::Store(_) = op {
                let pieces = Pieces::new(tiles, access, round, false, &read);
                let found = pieces.atomic(Action::new(op, element, read), ordering, scope);
                return result.into_iter().for_each(|result| tiles.write(result, round, found));
            }
            let live = round.live(cx, lanes.live, read(lanes.live.mask));
            let mut olds = e.vector(e.ty(element), round.width).const_zero();
            for (address, lane) in access.addresses(cx, round, 1, &read).into_iter().zip(0..) {
                let action = self.action(op, element, |operand| e.lane(read(operand), lane));
                let atomic = Atomic { address, element, action, ordering, scope, wants_result };
                let old = e.or_zero(e.lane(live, lane), e.ty(element), || self.apply(atomic));
                olds = e.insert(olds, lane, old);
            }
            result.inspect(|&result| tiles.write(result, round, olds));
        });
        if self.ordering.acquires() {
            Self { ordering: Ordering::Acquire, ..self }.fence();
        }
    }

    fn action(self, op: AtomicOp, element: Scalar, operand: impl Fn(Value) -> Val<'c>) -> Action<'c> {
        match Action::new(op, element, operand) {
            // PTX has no atomic subtraction.
            Action::Update(Update::Sub, value) => Action::Update(Update::Add, self.block.e.neg(value)),
            action => action,
        }
    }

    /// One thread's access. Returns the old value, or zero if that is not wanted.
    fn apply(self, atomic @ Atomic { element, .. }: Atomic<'c>) -> Val<'c> {
        let &ThreadBlock { e, primitives, .. } = self.block;
        if let Action::Update(_, addend) = atomic.action
            && element.is_half()
            && !primitives.adds_atomically(element)
        {
            return atomic.add_in_loop(e, addend, |access| primitives.atomic(access));
        }
        let old = primitives.atomic(atomic);
        if atomic.wants_result { old } else { e.ty(element).const_zero() }
    }
}
