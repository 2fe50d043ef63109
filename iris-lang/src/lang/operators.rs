//! Operators and comparisons on tiles. The right operand is a tile of the same type, or one element.

use std::ops::*;
use std::panic::Location;

use iris_ir::ir::Comparison;
use iris_macros::primitive;

use super::check::division_fault;
use super::markers::Form;
use super::operand::{lanewise, map, padding, zip};
use super::{Broadcast, Element, Integer, Number, Operand, Tile};
use crate::reference;
use crate::stage::staged;

macro_rules! operators {
    ($($op:ident $method:ident, $assign:ident $assign_method:ident, $right:ty, [$($bound:tt)*], $apply:ident;)*) => {$(
        impl<T: $($bound)*, X: Broadcast<Tile<$right, R, C>>, const R: usize, const C: usize> $op<X> for Tile<T, R, C> {
            type Output = Self;

            #[track_caller]
            fn $method(self, right: X) -> Self {
                $apply(self, right, <T as $op<$right>>::$method)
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

/// A lane that Rust could not divide faults and dies.
#[track_caller]
fn divide<T: Number, V: Operand<Element = T>>(
    left: V,
    right: impl Operand<Element = T>,
    op: fn(T, T) -> T,
) -> V {
    let caller = Location::caller();
    let fault = |lane| division_fault(&left.lane(lane)?, &right.lane(lane)?);
    let quotients: V = lanewise(&[left.trace(), right.trace()], |lane| {
        let (dividend, divisor) = (left.lane(lane)?, right.lane(lane)?);
        fault(lane).is_none().then(|| op(dividend, divisor))
    });
    let first = {
        let is_padding = padding(&quotients);
        (0..V::Mask::LANES).filter(|&lane| !is_padding(lane)).find_map(fault)
    };
    if let Some(cause) = first {
        reference::report(cause, [0; 2], caller);
    }
    quotients
}

impl<T: Number + Neg<Output = T>, const R: usize, const C: usize> Neg for Tile<T, R, C> {
    type Output = Self;

    fn neg(self) -> Self {
        map(self, T::neg)
    }
}

impl<T: Element + Not<Output = T>, const R: usize, const C: usize> Not for Tile<T, R, C> {
    type Output = Self;

    fn not(self) -> Self {
        map(self, T::not)
    }
}

/// Rust lets a scalar stand on the left only for types that are named one by one.
macro_rules! scalars_on_the_left {
    ($($ty:ty)*) => {$(
        scalars_on_the_left!($ty: Add add, Sub sub, Mul mul, Div div, Rem rem);
    )*};
    ($ty:ty: $($op:ident $method:ident),*) => {$(
        impl<const R: usize, const C: usize> $op<Tile<$ty, R, C>> for $ty {
            type Output = Tile<$ty, R, C>;

            #[track_caller]
            fn $method(self, right: Self::Output) -> Self::Output {
                $op::$method(Tile::from_lanes(|_| Some(self)), right)
            }
        }
    )*};
}

scalars_on_the_left!(i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize half::f16 half::bf16 f32 f64);

macro_rules! wrapping {
    ($($method:ident)*) => {
        impl<T: Integer, const R: usize, const C: usize> Tile<T, R, C> {$(
            /// As the operator, but overflow is meant, so the reference device does not report it.
            pub fn $method(self, right: impl Broadcast<Self>) -> Self {
                zip(self, right, T::$method)
            }
        )*}
    };
}

wrapping!(wrapping_add wrapping_sub wrapping_mul);

impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// As the function [`min`](super::min).
    pub fn min(self, right: impl Broadcast<Self>) -> Self {
        zip(self, right, super::math::lesser)
    }

    /// As the function [`max`](super::max).
    pub fn max(self, right: impl Broadcast<Self>) -> Self {
        zip(self, right, super::math::greater)
    }
}

macro_rules! comparisons {
    ($($method:ident $comparison:ident $sign:literal,)*) => {
        #[primitive]
        #[allow(clippy::should_implement_trait, reason = "Rust's comparison operators can only give one `bool`")]
        impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {$(
            #[doc = concat!("`", $sign, "` in each lane.")]
            #[track_caller]
            pub fn $method(self, right: impl Broadcast<Self>) -> Tile<bool, R, C> {
                let left = self;
                staged!(|recorder, left, right| recorder.zip([left, right], |recorder, [left, right]| {
                    recorder.builder.compare(Comparison::$comparison, left, right)
                }));
                zip(left, right, |left, right| holds(Comparison::$comparison, left, right))
            }
        )*}
    };
}

comparisons!(eq Eq "==", ne Ne "!=", lt Lt "<", le Le "<=", gt Gt ">", ge Ge ">=",);

pub(super) fn holds<T: PartialOrd>(comparison: Comparison, left: T, right: T) -> bool {
    match comparison {
        Comparison::Eq => left == right,
        Comparison::Ne => left != right,
        Comparison::Lt => left < right,
        Comparison::Le => left <= right,
        Comparison::Gt => left > right,
        Comparison::Ge => left >= right,
    }
}
