//! What scalars and tiles have in common, so that one function serves both.

use std::ops::BitAnd;

use iris_ir::ir::Shape;

use super::{Element, Tile};
use crate::reference::history::{History, Trace, TraceMut};
use crate::stage::Computed;

/// A scalar or a [`Tile`].
#[diagnostic::on_unimplemented(message = "`{Self}` is neither a scalar nor a tile")]
pub trait Operand: Computed {
    /// What each lane holds.
    type Element: Element;
    /// A `bool` of the same shape, which also stands for that shape.
    type Mask: Form;

    /// `None` if the lane is dead. A scalar is in every lane.
    #[doc(hidden)]
    fn lane(&self, number: usize) -> Option<Self::Element>;

    #[doc(hidden)]
    fn from_lanes(lane: impl FnMut(usize) -> Option<Self::Element>) -> Self;

    /// `None` for a scalar.
    #[doc(hidden)]
    fn trace(&self) -> Option<Trace<'_>> {
        None
    }

    #[doc(hidden)]
    fn trace_mut(&mut self) -> Option<TraceMut<'_>> {
        None
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Operand for T {
    type Element = T;
    type Mask = bool;

    fn lane(&self, _: usize) -> Option<T> {
        Some(*self)
    }

    fn from_lanes(mut lane: impl FnMut(usize) -> Option<T>) -> T {
        lane(0).unwrap_or_default()
    }
}

/// `bool` or a tile of it, standing for a shape.
pub trait Form: Operand<Element = bool, Mask = Self> + BitAnd<Output = Self> {
    /// The scalar or tile of this shape that holds `T`.
    type Of<T: Element>: Operand<Element = T, Mask = Self>;

    #[doc(hidden)]
    const SHAPE: Option<Shape>;

    /// The rows and the columns.
    #[doc(hidden)]
    const SIZE: [usize; 2] = match Self::SHAPE {
        Some(shape) => [shape.rows as usize, shape.cols as usize],
        None => [1, 1],
    };

    #[doc(hidden)]
    const LANES: usize = match Self::SHAPE {
        Some(shape) => shape.lanes() as usize,
        None => 1,
    };
}

impl Form for bool {
    type Of<T: Element> = T;
    const SHAPE: Option<Shape> = None;
}

impl<const R: usize, const C: usize> Form for Tile<bool, R, C> {
    type Of<T: Element> = Tile<T, R, C>;
    const SHAPE: Option<Shape> = Some(Self::DIMENSIONS);
}

/// Shapes that go together: two that are equal, or a scalar's and any other.
#[diagnostic::on_unimplemented(message = "these tiles differ in shape", label = "`{Self}` against `{Other}`")]
pub trait Join<Other>: Form {
    /// The shape of the result.
    type Output: Form;
}

/// The shape of a result whose operands are `A` and `B`.
pub type Joined<A, B> = <<A as Operand>::Mask as Join<<B as Operand>::Mask>>::Output;

impl<Other: Form> Join<Other> for bool {
    type Output = Other;
}

impl<const R: usize, const C: usize> Join<bool> for Tile<bool, R, C> {
    type Output = Self;
}

impl<const R: usize, const C: usize> Join<Self> for Tile<bool, R, C> {
    type Output = Self;
}

/// What can stand for a `V`: a `V`, or for a tile, one element that fills every lane.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not match `{V}`",
    note = "tiles must agree in size and element type; `cast` converts elements"
)]
pub trait Broadcast<V: Operand>: Operand<Element = V::Element> {}

#[diagnostic::do_not_recommend]
impl<T: Element, V: Operand<Element = T>> Broadcast<V> for T {}

#[diagnostic::do_not_recommend]
impl<T: Element, const R: usize, const C: usize> Broadcast<Self> for Tile<T, R, C> {}

/// The result whose lanes `lane` computes from those of the operands with these traces.
pub(super) fn lanewise<Out: Operand>(
    operands: &[Option<Trace<'_>>],
    lane: impl FnMut(usize) -> Option<Out::Element>,
) -> Out {
    let mut result = Out::from_lanes(lane);
    if let Some(mut trace) = result.trace_mut() {
        trace.join(operands);
    }
    result
}

/// `operand`, with its history changed if it is a tile.
pub(super) fn with_history<X: Operand>(mut operand: X, change: impl FnOnce(&mut History)) -> X {
    if let Some(TraceMut(history, _)) = operand.trace_mut() {
        change(history);
    }
    operand
}

/// The rows and the columns of `operand` past which every lane is dead.
pub(super) fn edges(operand: &impl Operand) -> [usize; 2] {
    operand.trace().map_or([usize::MAX; 2], |Trace(history, _)| history.edges)
}

/// Tells whether a lane of `operand` is padding.
pub(super) fn padding<X: Operand>(operand: &X) -> impl Fn(usize) -> bool {
    let counted = operand.trace().map(|Trace(history, marks)| (history.counted(), marks));
    let width = X::Mask::SIZE[1];
    move |lane| {
        counted.is_some_and(|([rows, cols], marks)| {
            lane / width >= rows || lane % width >= cols || marks[lane].is_gap
        })
    }
}

/// `op` on each lane that is live in both.
pub(super) fn zip<A: Operand, B: Operand, Out: Operand>(
    left: A,
    right: B,
    mut op: impl FnMut(A::Element, B::Element) -> Out::Element,
) -> Out {
    lanewise(&[left.trace(), right.trace()], |lane| Some(op(left.lane(lane)?, right.lane(lane)?)))
}

/// `op` on each live lane.
pub(super) fn map<A: Operand, Out: Operand>(operand: A, op: impl Fn(A::Element) -> Out::Element) -> Out {
    lanewise(&[operand.trace()], |lane| operand.lane(lane).map(&op))
}
