//! Records `for` loops. The exit test is at the end of the body, so a range may end at its type's maximum.

use std::ops::{Range, RangeInclusive};

use iris_ir::ir::{BinaryOp, Cause, Comparison, Scalar, Value};

use super::{Data, Node, Recorder, Source, Stage, record_at_caller, with_recorder};
use crate::element::Integer;
use crate::reference::AnyOperand;

/// The header `for item in range.rev().step_by(step).rev()`, where each call is optional. Numbers are registers.
pub struct ForLoop {
    pub exit: u32,
    pub iteration: u32,
    pub item: u32,
    pub assigned: &'static [u32],
    pub range: Source,
    pub step: Source,
    pub reversed_before_step: bool,
    pub reversed_after_step: bool,
}

#[diagnostic::on_unimplemented(
    message = "a kernel cannot loop over `{Self}`",
    note = "it loops over a range of integers or `ranks()`, with `rev` and `step_by`, and unrolls `comptime!(…)`"
)]
pub trait LoopRange {
    type Item: Data;
    const IS_INCLUSIVE: bool = false;

    /// The dummies of the fields `start` and `end`.
    fn ends(&self) -> [&dyn AnyOperand; 2];
}

impl<T: Integer> LoopRange for Range<T> {
    type Item = T;

    fn ends(&self) -> [&dyn AnyOperand; 2] {
        [&self.start, &self.end]
    }
}

impl<T: Integer> LoopRange for RangeInclusive<T> {
    type Item = T;
    const IS_INCLUSIVE: bool = true;

    fn ends(&self) -> [&dyn AnyOperand; 2] {
        [self.start(), self.end()]
    }
}

/// A `for` loop that is being recorded.
pub(super) struct CountedLoop {
    header: &'static ForLoop,
    /// The bound that the item moves towards, inclusive.
    last: Value,
    /// Its type is unsigned, and wide enough for any distance.
    step: Value,
    is_downward: bool,
}

impl CountedLoop {
    fn distance_to_last(&self, from: Value, recorder: &mut Recorder) -> Value {
        let builder = &mut recorder.builder;
        let (low, high) = if self.is_downward { (self.last, from) } else { (from, self.last) };
        let wide = builder.scalar_of(self.step);
        let [low, high] = [low, high].map(|end| builder.cast(end, wide));
        builder.binary(BinaryOp::Sub, high, low)
    }

    fn advance(&self, from: Value, by: Value, recorder: &mut Recorder) -> Value {
        let builder = &mut recorder.builder;
        let by = builder.cast(by, builder.scalar_of(from));
        builder.binary(if self.is_downward { BinaryOp::Sub } else { BinaryOp::Add }, from, by)
    }
}

#[track_caller]
pub fn open_for<I: LoopRange>(header: &'static ForLoop, range: I, step: usize) -> I::Item {
    open_counted_loop(header, range.ends(), I::IS_INCLUSIVE, step);
    Data::dummy()
}

#[track_caller]
fn open_counted_loop(header: &'static ForLoop, ends: [&dyn AnyOperand; 2], is_inclusive: bool, step: usize) {
    record_at_caller(|recorder| {
        let range = recorder.node(&header.range);
        let ends = [(ends[0], "start"), (ends[1], "end")]
            .map(|(end, name)| end.stage(&range.field(name), recorder).data);
        let step = recorder.operand(&step, &header.step).data;
        recorder.open_for(header, ends, is_inclusive, step);
    });
}

impl Recorder {
    fn open_for(&mut self, header: &'static ForLoop, ends: [Value; 2], is_inclusive: bool, step: Value) {
        let [start, end] = ends;
        if self.builder.kernel.constant_of(step).is_none_or(|step| step.bits == 0) {
            let is_zero = self.compare_with(Comparison::Eq, step, 0);
            self.check(is_zero, Cause::ZeroStep, None);
        }
        let has_items =
            self.builder.compare(if is_inclusive { Comparison::Le } else { Comparison::Lt }, start, end);
        let one = self.number_like(end, 1);
        let top = if is_inclusive { end } else { self.builder.binary(BinaryOp::Sub, end, one) };
        let wide = if self.builder.scalar_of(start).bytes() > 8 { Scalar::U128 } else { Scalar::U64 };
        let (step, is_downward) = (self.builder.cast(step, wide), header.reversed_before_step);
        let (mut first, last) = if is_downward { (top, start) } else { (start, top) };
        let mut counted = CountedLoop { header, last, step, is_downward };
        if header.reversed_after_step {
            let span = counted.distance_to_last(first, self);
            let leftover = self.builder.binary(BinaryOp::Rem, span, step);
            let whole_steps = self.builder.binary(BinaryOp::Sub, span, leftover);
            (first, counted.last) = (counted.advance(first, whole_steps, self), first);
            counted.is_downward ^= true;
        }
        self.counted_loops.push(counted);

        self.open_branch(header.exit, header.assigned, has_items);
        self.next_arm();
        self.set(header.item, Node::Scalar(first));
        self.open_loop(None, &[header.assigned, &[header.item]].concat());
        if self.is_non_negative(start)
            && let Node::Scalar(item) = self.get(header.item)
        {
            self.mark_non_negative(item);
        }
        self.open_scope(header.iteration, header.assigned);
    }
}

pub fn close_for() {
    with_recorder(|recorder| {
        recorder.close();
        let Some(counted) = recorder.counted_loops.pop() else { return };
        let ForLoop { exit, item, .. } = *counted.header;
        let Node::Scalar(current) = recorder.get(item) else { return };
        let left = counted.distance_to_last(current, recorder);
        let is_done = recorder.builder.compare(Comparison::Lt, left, counted.step);
        recorder.jump_if(exit, is_done, true);
        let next = counted.advance(current, counted.step, recorder);
        recorder.set(item, Node::Scalar(next));
        recorder.close();
        while recorder.next_arm().is_some() {}
    });
}
