//! The primitives under every wait: polling one element, or all the lanes of a tile.

use std::panic::Location;
use std::sync::atomic::Ordering as Native;

use iris_compiler::host::Backoff;
use iris_ir::ir::{Access, BinaryOp, Cause, Comparison, Lanes, Live, Op, Ordering, Reduction, Scalar, Scope};
use iris_ir::ir::{Quorum, Type, UnaryOp, Until, Value};
use iris_macros::primitive;

use super::access::StagedPlace;
use super::lanewise::output;
use super::markers::Plain;
use super::memory::AnyPlace;
use super::{AtomicInteger, Broadcast, Operand, Place};
use crate::reference::{self, AnyOperand, History, Program, spin};
use crate::stage::{Data, IntoNode, Node, Recorder, Staged, staged};

/// Whether a wait faults after `IRIS_TIMEOUT`. Only a wait for one element can do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Deadline {
    Usual,
    None,
}

/// What a wait waits for, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Wait {
    pub until: Until,
    pub quorum: Quorum,
    /// `Relaxed` or `Acquire`. Compiled code always acquires after a wait for one element.
    pub ordering: Ordering,
    pub deadline: Deadline,
}

impl Wait {
    /// A wait for all lanes, which acquires and has a deadline.
    pub fn new(until: impl Into<Until>) -> Self {
        Self {
            until: until.into(),
            quorum: Quorum::All,
            ordering: Ordering::Acquire,
            deadline: Deadline::Usual,
        }
    }

    /// The same wait, with the part of `ordering` that a load can have.
    pub fn ordered(self, ordering: Ordering) -> Self {
        Self { ordering: if ordering.acquires() { Ordering::Acquire } else { Ordering::Relaxed }, ..self }
    }
}

/// Waits until the live lanes pass the test against `value`. If it gives up, the program faults with the
/// two values of a late lane.
#[primitive]
pub(super) fn poll<V: Operand<Element: AtomicInteger>, Home>(
    place: Place<V, Home, Plain, impl Operand<Element = usize>>,
    value: impl Broadcast<V>,
    wait: Wait,
) -> V {
    output!(poll_or_fault(place.erased(), &value, wait))
}

/// As [`poll`] on a tile, but it leaves the fault to the caller. Returns what it last read, and whether it gave up.
#[primitive]
pub(super) fn try_poll<V: Operand<Element: AtomicInteger>, Home>(
    place: Place<V, Home, Plain, impl Operand<Element = usize>>,
    value: impl Broadcast<V>,
    wait: Wait,
) -> (V, bool) {
    let mut seen = V::dummy();
    let gave_up = poll_or_tell(&mut seen, place.erased(), &value, wait);
    (seen, gave_up)
}

#[track_caller]
fn poll_or_fault(seen: &mut dyn AnyOperand, place: AnyPlace<'_>, value: &dyn AnyOperand, wait: Wait) {
    let cause = || if wait.deadline == Deadline::Usual { Cause::Timeout } else { Cause::WaitAborted };
    staged!(|recorder, place, value| {
        if place.mask.extent.is_none() {
            let (address, timeout) = (place.address(recorder), recorder.builder.fault_site(cause()));
            let op =
                Op::Wait { address, until: wait.until, value: value.data, scope: Scope::System, timeout };
            Staged::from(recorder.builder.value(op, place.element))
        } else {
            let (poll, seen) = StagedPoll::of_place(recorder, place, value, wait);
            poll.fault_with_a_late_lane(recorder);
            seen
        }
    });
    if let Some(details) = poll_cells(seen, place, value, wait) {
        reference::exit_with_fault(cause(), details);
    }
}

#[track_caller]
fn poll_or_tell(seen: &mut dyn AnyOperand, place: AnyPlace<'_>, value: &dyn AnyOperand, wait: Wait) -> bool {
    staged!(|recorder, place, value| {
        let (poll, seen) = StagedPoll::of_place(recorder, place, value, wait);
        Node::Record(None, vec![("0", seen.into_node(recorder)), ("1", Node::Scalar(poll.gave_up))])
    });
    poll_cells(seen, place, value, wait).is_some()
}

/// The wait on the reference device. If it gives up, returns what a late lane last held and what it was tested against.
#[track_caller]
fn poll_cells(
    seen: &mut dyn AnyOperand,
    place: AnyPlace<'_>,
    value: &dyn AnyOperand,
    wait: Wait,
) -> Option<[u64; 2]> {
    let (selection, cell_of, element) = (place.select(&[value]), place.cells(), seen.element());
    let (program, caller) = (Program::current(), Location::caller());
    let mut pending: Vec<_> =
        (0..seen.lane_count()).filter(|&lane| selection.lanes[lane] == Some(true)).collect();
    seen.set_lanes(|_| None);
    let live = pending.len();
    let is_over = wait_until(wait.deadline, || {
        pending.retain(|&lane| {
            let (cell, value) = (cell_of(lane), value.lane(lane).unwrap_or_default());
            let (load, bytes) =
                (|| cell.load(Native::Acquire) as u64, (cell.address as u64, cell.bytes as u64));
            let (satisfies, newest) = (|bits: u64| wait.until.is_met(element, bits.into(), value), load());
            let ended = satisfies(newest)
                .then(|| program.observer().end_wait(wait.ordering, bytes, &load, &satisfies, caller))
                .flatten();
            seen.set_lane(lane, Some(ended.unwrap_or(newest).into()));
            ended.is_none()
        });
        if wait.quorum == Quorum::All { pending.is_empty() } else { pending.len() < live }
    });
    seen.edit_history(|history| *history = History::loaded(selection.edges));
    spin::note_read(seen);
    // The compiled code picks the same late lane.
    let late =
        pending.into_iter().map(|lane| [value, &*seen].map(|it| it.lane(lane).unwrap_or_default() as u64));
    let [value, seen] = late.min().unwrap_or([u64::MAX; 2]);
    (!is_over).then_some([seen, value])
}

/// Polls on the reference device until `is_done`. Returns false if the wait gave up.
pub(super) fn wait_until(deadline: Deadline, is_done: impl FnMut() -> bool) -> bool {
    // SAFETY: a running program's environment points at its rank's status.
    unsafe { Backoff::new(deadline == Deadline::Usual).wait_until(Program::current().environment(), is_done) }
}

/// An `Op::Poll` that has been recorded.
#[derive(Clone, Copy)]
pub(super) struct StagedPoll {
    pub seen: Value,
    pub gave_up: Value,
    lanes: Option<Lanes>,
    until: Until,
    value: Value,
}

impl StagedPoll {
    pub fn record(recorder: &mut Recorder, access: Access, value: Value, wait: Wait) -> Self {
        let Wait { until, quorum, ordering, .. } = wait;
        let types = [Type { scalar: access.element, shape: access.shape() }, Scalar::Bool.into()];
        let results @ [seen, gave_up] = types.map(|ty| recorder.builder.kernel.new_value(ty));
        recorder.builder.push(Op::Poll { access, quorum, until, value, ordering }, results.into());
        Self { seen, gave_up, lanes: access.lanes, until, value }
    }

    /// Records a poll of the lanes that are live in `place` and in `value`. Also returns the tile it reads.
    fn of_place(recorder: &mut Recorder, place: StagedPlace, value: Staged, wait: Wait) -> (Self, Staged) {
        let (access, extent) = place.selected(recorder, value.extent);
        let poll = Self::record(recorder, access, value.data, wait);
        (poll, Staged { data: poll.seen, extent })
    }

    /// Records the fault of a poll that gave up. Of the late lanes, it reports one whose `value` has the least bits.
    fn fault_with_a_late_lane(self, recorder: &mut Recorder) {
        let Some(Lanes { shape, live, .. }) = self.lanes else { return };
        let builder = &mut recorder.builder;
        let label = builder.kernel.new_label();
        let then = builder.block(|builder| {
            let has_passed = self.until.emit(builder, self.seen, self.value);
            let is_late = builder.unary(UnaryOp::Not, has_passed);
            let mut mask = builder.binary(BinaryOp::And, live.mask, is_late);
            let [value, seen] = [self.value, self.seen].map(|tile| {
                let unsigned = if builder.scalar_of(tile).bytes() == 4 { Scalar::U32 } else { Scalar::U64 };
                let bits = builder.cast(tile, unsigned);
                let (tile, live) = (builder.cast(bits, Scalar::U64), Live { mask, ..live });
                let least = Op::Reduce { reduction: Reduction::Min, along: None, tile, shape, live };
                let least = builder.value(least, Scalar::U64);
                let is_least = builder.compare(Comparison::Eq, tile, least);
                mask = builder.binary(BinaryOp::And, mask, is_least);
                least
            });
            let fault = builder.fault(Cause::Timeout, [seen, value]);
            builder.effect(Op::Check { failed: self.gave_up, fault });
            builder.effect(Op::Return);
        });
        let otherwise = builder.block(|builder| builder.effect(Op::Break { label, values: Vec::new() }));
        builder.effect(Op::If { label, condition: self.gave_up, then, otherwise });
    }
}
