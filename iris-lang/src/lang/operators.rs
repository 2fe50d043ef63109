//! Operators and comparisons on tiles. The right operand is a tile of the same type, or one element.
//!
//! Only the reference device runs the operators. The twin records them with `stage::operate`.

use std::ops::*;
use std::panic::Location;

use iris_ir::ir::Comparison;
use iris_macros::primitive;

use super::check::division_fault;
use super::lanewise::{BinaryFn, binary_fn, map, output, unary_fn, zip};
use super::math::{greater, lesser};
use super::{Broadcast, Element, Integer, Number, Tile};
use crate::reference::{self, AnyOperand};
use crate::stage::staged;

macro_rules! operators {
    ($($op:ident $method:ident, $assign:ident $assign_method:ident, $right:ty, [$($bound:tt)*], $apply:ident;)*) => {$(
        impl<T: $($bound)*, X: Broadcast<Tile<$right, R, C>>, const R: usize, const C: usize> $op<X> for Tile<T, R, C> {
            type Output = Self;

            #[inline(never)]
            #[track_caller]
            fn $method(self, right: X) -> Self {
                output!($apply(&self, &right, &binary_fn(<T as $op<$right>>::$method)))
            }
        }

        impl<T: $($bound)*, X: Broadcast<Tile<$right, R, C>>, const R: usize, const C: usize> $assign<X> for Tile<T, R, C> {
            #[track_caller]
            fn $assign_method(&mut self, right: X) {
                *self = $op::$method(*self, right);
            }
        }
    )*};
}

operators! {
    Add add, AddAssign add_assign, T, [Number], zip;
    Sub sub, SubAssign sub_assign, T, [Number], zip;
    Mul mul, MulAssign mul_assign, T, [Number], zip;
    Div div, DivAssign div_assign, T, [Number], divide;
    Rem rem, RemAssign rem_assign, T, [Number], divide;
    BitAnd bitand, BitAndAssign bitand_assign, T, [Element + BitAnd<Output = T>], zip;
    BitOr bitor, BitOrAssign bitor_assign, T, [Element + BitOr<Output = T>], zip;
    BitXor bitxor, BitXorAssign bitxor_assign, T, [Element + BitXor<Output = T>], zip;
    Shl shl, ShlAssign shl_assign, u32, [Integer], zip;
    Shr shr, ShrAssign shr_assign, u32, [Integer], zip;
}

/// As [`zip`], but a lane whose division would panic in Rust faults and dies.
#[track_caller]
fn divide(result: &mut dyn AnyOperand, left: &dyn AnyOperand, right: &dyn AnyOperand, op: BinaryFn<'_>) {
    let (element, mut faults) = (result.element(), Vec::new());
    result.compute(&[left, right], |lane| {
        let (dividend, divisor) = (left.lane(lane)?, right.lane(lane)?);
        let Some(cause) = division_fault(element, dividend, divisor) else {
            return Some(op(dividend, divisor));
        };
        faults.push((lane, cause));
        None
    });
    let is_padding = result.padding();
    if let Some((_, cause)) = faults.into_iter().find(|(lane, _)| !is_padding(*lane)) {
        reference::report(cause, [0; 2], Location::caller());
    }
}

impl<T: Number + Neg<Output = T>, const R: usize, const C: usize> Neg for Tile<T, R, C> {
    type Output = Self;

    fn neg(self) -> Self {
        output!(map(&self, &unary_fn(T::neg)))
    }
}

impl<T: Element + Not<Output = T>, const R: usize, const C: usize> Not for Tile<T, R, C> {
    type Output = Self;

    fn not(self) -> Self {
        output!(map(&self, &unary_fn(T::not)))
    }
}

/// Rust's orphan rule forbids a generic scalar on the left, so each type needs impls of its own.
macro_rules! scalars_on_the_left {
    ($($ty:ty)*) => {$(
        scalars_on_the_left!($ty: Add add zip, Sub sub zip, Mul mul zip, Div div divide, Rem rem divide);
    )*};
    ($ty:ty: $($op:ident $method:ident $apply:ident),*) => {$(
        impl<const R: usize, const C: usize> $op<Tile<$ty, R, C>> for $ty {
            type Output = Tile<$ty, R, C>;

            #[inline(never)]
            #[track_caller]
            fn $method(self, right: Self::Output) -> Self::Output {
                output!($apply(&self, &right, &binary_fn(<$ty as $op>::$method)))
            }
        }
    )*};
}

scalars_on_the_left!(i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize half::f16 half::bf16 f32 f64);

macro_rules! wrapping {
    ($($method:ident)*) => {
        impl<T: Integer, const R: usize, const C: usize> Tile<T, R, C> {$(
            /// As the operator, but the reference device does not report an overflow.
            pub fn $method(self, right: impl Broadcast<Self>) -> Self {
                output!(zip(&self, &right, &binary_fn(T::$method)))
            }
        )*}
    };
}

wrapping!(wrapping_add wrapping_sub wrapping_mul);

impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// As the function [`min`](super::min).
    pub fn min(self, right: impl Broadcast<Self>) -> Self {
        output!(zip(&self, &right, &binary_fn(lesser::<T>)))
    }

    /// As the function [`max`](super::max).
    pub fn max(self, right: impl Broadcast<Self>) -> Self {
        output!(zip(&self, &right, &binary_fn(greater::<T>)))
    }
}

macro_rules! comparisons {
    ($($method:ident $comparison:ident $sign:literal,)*) => {
        #[primitive]
        #[allow(clippy::should_implement_trait, reason = "Rust's comparison operators can only give one `bool`")]
        impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {$(
            #[doc = concat!("`", $sign, "` in each lane.")]
            pub fn $method(self, right: impl Broadcast<Self>) -> Tile<bool, R, C> {
                output!(compare(&self, &right, Comparison::$comparison, holds::<T>))
            }
        )*}
    };
}

comparisons!(eq Eq "==", ne Ne "!=", lt Lt "<", le Le "<=", gt Gt ">", ge Ge ">=",);

/// [`holds`] for some element type.
type CompareFn = fn(Comparison, u128, u128) -> bool;

/// Compares two elements, given their bits.
fn holds<T: Element>(comparison: Comparison, left: u128, right: u128) -> bool {
    comparison.holds(T::from_raw(left), T::from_raw(right))
}

#[track_caller]
fn compare(
    result: &mut dyn AnyOperand,
    x: &dyn AnyOperand,
    y: &dyn AnyOperand,
    how: Comparison,
    holds: CompareFn,
) {
    staged!(|recorder, x, y| recorder.zip([x, y], |recorder, [x, y]| recorder.builder.compare(how, x, y)));
    zip(result, x, y, &|x, y| holds(how, x, y).into());
}
