//! What scalars and tiles have in common, so that one function serves both.

use std::ops::BitAnd;

use super::{Element, Tile};
use crate::stage::Computed;

/// A scalar or a [`Tile`].
#[diagnostic::on_unimplemented(message = "`{Self}` is neither a scalar nor a tile")]
pub trait Operand: Computed {
    /// What each lane holds.
    type Element: Element;
    /// A `bool` of the same shape, which also stands for that shape.
    type Mask: Form;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Operand for T {
    type Element = T;
    type Mask = bool;
}

impl<T: Element, const R: usize, const C: usize> Operand for Tile<T, R, C> {
    type Element = T;
    type Mask = Tile<bool, R, C>;
}

/// `bool` or a tile of it, standing for a shape.
pub trait Form: Operand<Element = bool, Mask = Self> + BitAnd<Output = Self> {
    /// The scalar or tile of this shape that holds `T`.
    type Of<T: Element>: Operand<Element = T, Mask = Self>;
}

impl Form for bool {
    type Of<T: Element> = T;
}

impl<const R: usize, const C: usize> Form for Tile<bool, R, C> {
    type Of<T: Element> = Tile<T, R, C>;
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
