//! Records `for` loops. They test at the bottom, so a range may end at its type's limit.

use std::ops::{Range, RangeInclusive};

use iris_ir::ir::{BinaryOp, Cause, Comparison, Scalar, Value};

use super::recorder::quietly;
use super::{Data, Node, Recorder, Source, with_recorder};
use crate::lang::{Integer, Rank, Ranks};

/// `for item in range.rev().step_by(step).rev()`, with any of the calls left out.
pub struct ForLoop {
    pub exit: u32,
    pub round: u32,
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
pub trait Counted {
    type Item: Data;
    const IS_INCLUSIVE: bool;
    /// The dummies of the fields `start` and `end`.
    fn ends(&self) -> [impl Integer; 2];
}

impl<T: Integer> Counted for Range<T> {
    type Item = T;
    const IS_INCLUSIVE: bool = false;
    fn ends(&self) -> [impl Integer; 2] {
        [self.start, self.end]
    }
}

impl<T: Integer> Counted for RangeInclusive<T> {
    type Item = T;
    const IS_INCLUSIVE: bool = true;
    fn ends(&self) -> [impl Integer; 2] {
        [*self.start(), *self.end()]
    }
}

impl Counted for Ranks {
    type Item = Rank;
    const IS_INCLUSIVE: bool = false;
    fn ends(&self) -> [impl Integer; 2] {
        [self.start, self.end]
    }
}

/// A loop that is being recorded.
pub(super) struct Counting {
    header: &'static ForLoop,
    last: Value,
    /// Unsigned, and wide enough for any distance.
    step: Value,
    is_downward: bool,
}

impl Counting {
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
pub fn open_for<I: Counted>(header: &'static ForLoop, range: I, step: usize) -> I::Item {
    with_recorder(|recorder| {
        let (node, [start, end]) = (recorder.node(&header.range), range.ends());
        let ends = [(start, "start"), (end, "end")]
            .map(|(end, name)| recorder.lanes_of(&end, node.field(name)).data);
        let step = recorder.lanes_at(&step, &header.step).data;
        recorder.open_for(header, ends, I::IS_INCLUSIVE, step);
    });
    Data::dummy()
}

impl Recorder {
    fn open_for(
        &mut self,
        header: &'static ForLoop,
        [start, end]: [Value; 2],
        is_inclusive: bool,
        step: Value,
    ) {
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
        let mut counting = Counting { header, last, step, is_downward };
        if header.reversed_after_step {
            let span = counting.distance_to_last(first, self);
            let leftover = self.builder.binary(BinaryOp::Rem, span, step);
            let whole_steps = self.builder.binary(BinaryOp::Sub, span, leftover);
            (first, counting.last) = (counting.advance(first, whole_steps, self), first);
            counting.is_downward ^= true;
        }
        self.countings.push(counting);

        self.open_branch(header.exit, header.assigned, has_items);
        self.next_arm();
        self.set(header.item, Node::Leaf(first));
        self.open_loop(None, &[header.assigned, &[header.item]].concat());
        if self.cannot_be_negative(start)
            && let Node::Leaf(item) = self.get(header.item)
        {
            self.note_count(item);
        }
        self.open_scope(header.round, header.assigned);
    }
}

pub fn close_for() {
    quietly(|recorder| {
        recorder.close();
        let Some(counting) = recorder.countings.pop() else { return };
        let ForLoop { exit, item, .. } = *counting.header;
        let Node::Leaf(current) = recorder.get(item) else { return };
        let left = counting.distance_to_last(current, recorder);
        let is_done = recorder.builder.compare(Comparison::Lt, left, counting.step);
        recorder.jump_if(exit, is_done, true);
        let next = counting.advance(current, counting.step, recorder);
        recorder.set(item, Node::Leaf(next));
        recorder.close();
        while recorder.next_arm().is_some() {}
    });
}
