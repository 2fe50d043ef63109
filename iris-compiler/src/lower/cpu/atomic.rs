//! Atomics and fences. Every scope is the whole machine, whose caches are coherent.

use inkwell::{AtomicOrdering, AtomicRMWBinOp as Update};

use super::Cpu;
use super::sweep::each_row;
use crate::ir::{Access, Addressing, AtomicOp, BinaryOp, Lanes, Ordering, Scalar, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

impl<'c> Cpu<'_, 'c> {
    pub(super) fn fence(&self, e: &Emitter<'c>, ordering: Ordering) {
        self.before(e, ordering);
        e.ok(e.builder.build_fence(llvm_ordering(ordering), false, ""));
    }

    pub(super) fn atomic(
        &self,
        cx: &mut Program<'_, 'c>,
        access: Access,
        op: AtomicOp,
        ordering: Ordering,
        result: Option<Value>,
    ) {
        let (e, element, base) = (cx.e, access.element, cx.scalar(access.base));
        self.before(e, ordering);
        let Some(Lanes { shape, addressing, live }) = access.lanes else {
            let old = one_element(e, element, base, op, ordering, |value| cx.scalar(value));
            return result.into_iter().for_each(|result| cx.define(result, old));
        };
        let is_read = |&result: &Value| !self.demands.on(result).is_none();
        each_row(e, shape, cx.scalar(live.rows), |row| {
            e.for_range(e.u64(0), cx.scalar(live.cols), 1, |col| {
                let lane = e.add(e.mul(row, u64::from(shape.cols)), col);
                let in_slot = |tile| e.offset(self.slot(e, tile), e.stored_ty(cx.scalar_of(tile)), lane);
                let operand = |value| match cx.scalar_of(value) {
                    scalar if cx.is_tile(value) => {
                        e.loaded(scalar, e.load(e.stored_ty(scalar), in_slot(value), scalar.bytes()))
                    }
                    _ => cx.scalar(value),
                };
                e.if_then(operand(live.mask), || {
                    let index = match addressing {
                        Addressing::Rows { stride } => e.add(e.mul(row, cx.scalar(stride)), col),
                        Addressing::Indexed { indices } => operand(indices),
                    };
                    let old =
                        one_element(e, element, e.offset(base, e.ty(element), index), op, ordering, operand);
                    if let Some(result) = result.filter(is_read) {
                        e.store(in_slot(result), old, element.bytes());
                    }
                });
            });
        });
    }

    fn before(&self, e: &Emitter<'c>, ordering: Ordering) {
        if matches!(ordering, Ordering::Release | Ordering::AcqRel) {
            self.drain_streaming_stores(e);
        }
    }
}

/// Gives what was at `address`, or for a store what is there now.
fn one_element<'c>(
    e: &Emitter<'c>,
    element: Scalar,
    address: Val<'c>,
    op: AtomicOp,
    ordering: Ordering,
    operand: impl Fn(Value) -> Val<'c>,
) -> Val<'c> {
    let (ordering, bytes) = (llvm_ordering(ordering), element.bytes());
    let update = |op, value| e.update(op, address, operand(value), ordering);
    match op {
        AtomicOp::Load => e.load_atomic(e.ty(element), address, bytes, ordering),
        AtomicOp::Store(value) => {
            let value = operand(value);
            e.store_atomic(address, value, bytes, ordering);
            value
        }
        AtomicOp::Add(value) if element.is_float() => {
            let (bits, addend) = (e.int(8 * bytes), operand(value));
            let [old] =
                e.repeat([e.load_atomic(bits, address, bytes, AtomicOrdering::Monotonic)], |[expected]| {
                    let sum = e.binary(BinaryOp::Add, element, e.bitcast(expected, e.ty(element)), addend);
                    let seen = e.compare_exchange(address, expected, e.bitcast(sum, bits), ordering);
                    ([seen], e.ne(seen, expected))
                });
            e.bitcast(old, e.ty(element))
        }
        AtomicOp::Add(value) => update(Update::Add, value),
        AtomicOp::Sub(value) => update(Update::Sub, value),
        AtomicOp::And(value) => update(Update::And, value),
        AtomicOp::Or(value) => update(Update::Or, value),
        AtomicOp::Xor(value) => update(Update::Xor, value),
        AtomicOp::Min(value) => update(if element.is_signed() { Update::Min } else { Update::UMin }, value),
        AtomicOp::Max(value) => update(if element.is_signed() { Update::Max } else { Update::UMax }, value),
        AtomicOp::Exchange(value) => update(Update::Xchg, value),
        AtomicOp::CompareExchange { expected, new } => {
            e.compare_exchange(address, operand(expected), operand(new), ordering)
        }
    }
}

fn llvm_ordering(ordering: Ordering) -> AtomicOrdering {
    match ordering {
        Ordering::Relaxed => AtomicOrdering::Monotonic,
        Ordering::Acquire => AtomicOrdering::Acquire,
        Ordering::Release => AtomicOrdering::Release,
        Ordering::AcqRel => AtomicOrdering::AcquireRelease,
    }
}
