//! Choosing between two operands, lane by lane.

use iris_ir::ir::Comparison;
use iris_macros::primitive;

use super::markers::{Form, Join};
use super::math::Of3;
use super::operand::{edges, lanewise, with_history};
use super::{Element, Operand};
use crate::reference::history::{Trace, TraceMut};
use crate::stage::{Extent, Lanes, Recorder, staged};

/// `then` where `condition` is true, and `otherwise` where it is false. A lane is live where the condition and the
/// chosen one are.
#[doc(alias = "where")]
#[primitive]
#[track_caller]
pub fn select<T: Element, M, A, B>(condition: M, then: A, otherwise: B) -> Of3<M, A, B, T>
where
    M: Operand<Element = bool, Mask: Join<A::Mask, Output: Join<B::Mask>>>,
    A: Operand<Element = T>,
    B: Operand<Element = T>,
{
    staged!(|recorder, condition, then, otherwise| record(recorder, condition, [then, otherwise]));
    let mut chosen: Of3<M, A, B, T> =
        lanewise(&[condition.trace(), then.trace(), otherwise.trace()], |lane| {
            if condition.lane(lane)? { then.lane(lane) } else { otherwise.lane(lane) }
        });
    if let Some(TraceMut(_, marks)) = chosen.trace_mut() {
        let is_gap =
            |trace: Option<Trace<'_>>, lane: usize| trace.is_some_and(|Trace(_, marks)| marks[lane].is_gap);
        for (lane, marks) in marks.iter_mut().enumerate().filter(|(_, marks)| marks.is_gap) {
            let arm = if condition.lane(lane) == Some(true) { then.trace() } else { otherwise.trace() };
            marks.is_gap = is_gap(condition.trace(), lane) || is_gap(arm, lane);
        }
    }
    let [of_condition, of_then, of_otherwise] = [edges(&condition), edges(&then), edges(&otherwise)];
    let size = <Of3<M, A, B, T> as Operand>::Mask::SIZE;
    with_history(chosen, |history| {
        history.edges = [0, 1].map(|axis| match (condition.trace(), condition.lane(0)) {
            (None, Some(true)) => of_then[axis].min(size[axis]),
            (None, _) => of_otherwise[axis].min(size[axis]),
            (Some(_), _) => of_condition[axis].min(of_then[axis].max(of_otherwise[axis])),
        });
        let edges = history.edges;
        history.add_data(
            [0, 1].map(
                |axis| if of_then[axis].min(of_otherwise[axis]) < edges[axis] { edges[axis] } else { 0 },
            ),
        );
    })
}

fn record(recorder: &mut Recorder, condition: Lanes, arms: [Lanes; 2]) -> Lanes {
    let data = recorder.builder.select(condition.data, arms[0].data, arms[1].data);
    let arms = arms.map(|Lanes { data, extent }| Lanes {
        data,
        extent: extent.map(|arm| Extent { origins: recorder.widened(arm.origins), ..arm }),
    });
    let Some(all) = recorder.intersect(&[condition, arms[0], arms[1]]) else { return data.into() };
    let whole = recorder.whole(all.shape);
    let [then, otherwise] = arms.map(|arm| arm.extent.unwrap_or(whole));
    let gaps = recorder.choose(condition.data, then.gaps, otherwise.gaps);
    let Some(tested) = condition.extent else {
        let [rows, cols, mask] =
            [(then.rows, otherwise.rows), (then.cols, otherwise.cols), (then.mask, otherwise.mask)]
                .map(|(then, otherwise)| recorder.choose(condition.data, then, otherwise));
        return past_an_arm(recorder, Extent { rows, cols, mask, gaps, ..all }, [then, otherwise]).with(data);
    };
    let edges = [(0, all.shape.rows), (1, all.shape.cols)].map(|(axis, size)| {
        let (tested, arms) = (tested.edges()[axis], [then, otherwise].map(|arm| arm.edges()[axis]));
        if arms.iter().any(|&arm| recorder.is_at_most(tested, arm)) {
            return tested;
        }
        let either = recorder.more(arms[0], arms[1], size);
        recorder.fewer(tested, either, size)
    });
    let is_live = [then, otherwise].map(|arm| recorder.liveness_inside(arm, edges));
    let chosen = recorder.choose(condition.data, is_live[0], is_live[1]);
    let (mask, gaps) = (recorder.and(tested.mask, chosen), recorder.or(tested.gaps, gaps));
    past_an_arm(recorder, Extent { mask, gaps, ..all.with_edges(edges) }, [then, otherwise]).with(data)
}

/// Lanes that one arm gives past the edge of the other are values like any, and not padding.
fn past_an_arm(recorder: &mut Recorder, chosen: Extent, arms: [Extent; 2]) -> Extent {
    let none = recorder.builder.constant(0_u64);
    let reached = [(0, chosen.shape.rows), (1, chosen.shape.cols)].map(|(axis, size)| {
        let (edge, shorter) =
            (chosen.edges()[axis], recorder.fewer(arms[0].edges()[axis], arms[1].edges()[axis], size));
        if recorder.is(shorter, size.into()) || recorder.is_at_most(edge, shorter) {
            return none;
        }
        let goes_past = recorder.compare(Comparison::Lt, shorter, edge);
        recorder.choose(goes_past, edge, none)
    });
    recorder.with_data(chosen, reached)
}
