//! The bridge from the language's generic functions to their non-generic implementations.

use super::Element;
use crate::reference::AnyOperand;

/// `output!(function(arguments…))` makes a scalar or a tile of the type that the context expects, and has the
/// non-generic `function(&mut result, arguments…)` fill it in. While a kernel is staged it remains a dummy.
macro_rules! output {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = $crate::stage::Data::dummy();
        $function($crate::lang::lanewise::erased_mut(&mut result), $($argument),*);
        result
    }};
}
pub(super) use output;

/// An explicit coercion. An implicit one would need the operand's type to be inferred already.
#[inline(always)]
pub(super) fn erased_mut(operand: &mut impl AnyOperand) -> &mut dyn AnyOperand {
    operand
}

/// A function of one element, on its bits.
pub(super) type UnaryFn<'a> = &'a dyn Fn(u128) -> u128;

/// A function of two elements, on their bits.
pub(super) type BinaryFn<'a> = &'a dyn Fn(u128, u128) -> u128;

/// Makes a [`UnaryFn`]. It takes a pointer, so that all operations on one type share its code.
pub(super) fn unary_fn<A: Element, Out: Element>(op: fn(A) -> Out) -> impl Fn(u128) -> u128 {
    move |x| op(A::from_raw(x)).to_raw()
}

/// Makes a [`BinaryFn`].
pub(super) fn binary_fn<A: Element, B: Element, Out: Element>(
    op: fn(A, B) -> Out,
) -> impl Fn(u128, u128) -> u128 {
    move |x, y| op(A::from_raw(x), B::from_raw(y)).to_raw()
}

/// [`Element::cast`], on bits.
pub(super) fn cast_bits<From: Element, To: Element>(bits: u128) -> u128 {
    From::from_raw(bits).cast::<To>().to_raw()
}

/// Applies `op` to each live lane.
pub(super) fn map(result: &mut dyn AnyOperand, operand: &dyn AnyOperand, op: UnaryFn<'_>) {
    result.compute(&[operand], |lane| operand.lane(lane).map(op));
}

/// Applies `op` to each lane that is live in both operands.
pub(super) fn zip(
    result: &mut dyn AnyOperand,
    left: &dyn AnyOperand,
    right: &dyn AnyOperand,
    op: BinaryFn<'_>,
) {
    result.compute(&[left, right], |lane| match (left.lane(lane), right.lane(lane)) {
        (Some(left), Some(right)) => Some(op(left, right)),
        _ => None,
    });
}
