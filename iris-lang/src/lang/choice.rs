//! Choosing between two operands, lane by lane. `reference/history.rs` explains edges, padding and gaps.

use iris_ir::ir::Comparison;
use iris_macros::primitive;

use super::lanewise::output;
use super::markers::Join;
use super::math::Of3;
use super::{Element, Operand};
use crate::reference::{AnyOperand, max_each, min_each};
use crate::stage::{Extent, Recorder, Staged, staged};

/// `then` where `condition` is true, and `otherwise` where it is false. A lane is live where the condition and the
/// chosen operand are both live.
#[doc(alias = "where")]
#[primitive]
pub fn select<T: Element, M, A, B>(condition: M, then: A, otherwise: B) -> Of3<M, A, B, T>
where
    M: Operand<Element = bool, Mask: Join<A::Mask, Output: Join<B::Mask>>>,
    A: Operand<Element = T>,
    B: Operand<Element = T>,
{
    output!(select_lanes([&condition, &then, &otherwise]))
}

#[track_caller]
fn select_lanes(result: &mut dyn AnyOperand, operands @ [condition, then, otherwise]: [&dyn AnyOperand; 3]) {
    staged!(|recorder, condition, then, otherwise| record(recorder, condition, [then, otherwise]));
    let arm = |lane| if condition.lane(lane) == Some(1) { then } else { otherwise };
    result.compute(&operands, |lane| condition.lane(lane).and(arm(lane).lane(lane)));
    result.retain_gaps(|lane| condition.is_gap(lane) || arm(lane).is_gap(lane));
    let edges = match condition.is_tile() {
        true => min_each(condition.edges(), max_each(then.edges(), otherwise.edges())),
        false => min_each(arm(0).edges(), result.size()),
    };
    let shorter = min_each(then.edges(), otherwise.edges());
    result.edit_history(|history| {
        history.edges = edges;
        history.add_data([0, 1].map(|axis| if shorter[axis] < edges[axis] { edges[axis] } else { 0 }));
    });
}

/// The staged half of [`select`]: records the choice of values, and then which lanes of the result are live.
fn record(recorder: &mut Recorder, condition: Staged, arms: [Staged; 2]) -> Staged {
    let data = recorder.builder.select(condition.data, arms[0].data, arms[1].data);
    let arms = arms.map(|arm| arm.extent.map(|arm| Extent { origins: recorder.widened(arm.origins), ..arm }));
    let Some(all) = recorder.intersect(&[condition.extent, arms[0], arms[1]]) else { return data.into() };
    let whole = recorder.whole(all.shape);
    let [then, otherwise] = arms.map(|arm| arm.unwrap_or(whole));
    let gaps = recorder.select(condition.data, then.gaps, otherwise.gaps);
    let Some(tested) = condition.extent else {
        let [rows, cols, mask] =
            [(then.rows, otherwise.rows), (then.cols, otherwise.cols), (then.mask, otherwise.mask)]
                .map(|(then, otherwise)| recorder.select(condition.data, then, otherwise));
        return with_longer_arm(recorder, Extent { rows, cols, mask, gaps, ..all }, [then, otherwise])
            .with(data);
    };
    let edges = [(0, all.shape.rows), (1, all.shape.cols)].map(|(axis, size)| {
        let (tested, arms) = (tested.edges()[axis], [then, otherwise].map(|arm| arm.edges()[axis]));
        if arms.iter().any(|&arm| recorder.is_at_most(tested, arm)) {
            return tested;
        }
        let either = recorder.max_within(arms[0], arms[1], size);
        recorder.min_within(tested, either, size)
    });
    let is_live = [then, otherwise].map(|arm| recorder.liveness_inside(arm, edges));
    let chosen = recorder.select(condition.data, is_live[0], is_live[1]);
    let (mask, gaps) = (recorder.and(tested.mask, chosen), recorder.or(tested.gaps, gaps));
    with_longer_arm(recorder, Extent { mask, gaps, ..all.with_edges(edges) }, [then, otherwise]).with(data)
}

/// Marks the lanes that one arm supplies past the edge of the other as data, so that they are not taken for padding.
fn with_longer_arm(recorder: &mut Recorder, chosen: Extent, arms: [Extent; 2]) -> Extent {
    let none = recorder.builder.constant(0_u64);
    let reached = [(0, chosen.shape.rows), (1, chosen.shape.cols)].map(|(axis, size)| {
        let (edge, shorter) =
            (chosen.edges()[axis], recorder.min_within(arms[0].edges()[axis], arms[1].edges()[axis], size));
        if recorder.is_constant(shorter, size.into()) || recorder.is_at_most(edge, shorter) {
            return none;
        }
        let goes_past = recorder.compare(Comparison::Lt, shorter, edge);
        recorder.select(goes_past, edge, none)
    });
    recorder.with_data(chosen, reached)
}
