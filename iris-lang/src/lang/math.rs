//! Functions of a scalar, or of each lane of a tile. They give the same bits on every device.

use iris_ir::ir::{BinaryOp, Op, UnaryOp};
use iris_ir::math;
use iris_macros::{iris_fn, primitive};

use super::markers::{Form, Join, Joined};
use super::operand::{lanewise, map, zip};
use super::sealed::{Arithmetic, Real};
use super::{Float, Number, Operand, Reduction};
use crate::stage::staged;

/// What holds `T` in the shape that `A` and `B` join to.
type Of2<A, B, T> = <Joined<A, B> as Form>::Of<T>;
pub(super) type Of3<A, B, C, T> = <<Joined<A, B> as Join<<C as Operand>::Mask>>::Output as Form>::Of<T>;

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident: $op:ident, $single:path, $double:path;)*) => {$(
        $(#[$doc])*
        #[primitive]
        #[track_caller]
        pub fn $name<X: Operand<Element: Float>>(x: X) -> X {
            staged!(|recorder, x| recorder.zip([x], |recorder, [x]| recorder.builder.unary(UnaryOp::$op, x)));
            map(x, |x| Real::compute([x], |[x]| $single(x), |[x]| $double(x)))
        }
    )*};
}

float_functions! {
    /// e to the power of `x`. [`iris_ir::math`] states the error.
    exp: Exp, math::exp_f32, math::exp_f64;
    /// The natural logarithm. [`iris_ir::math`] states the error.
    #[doc(alias = "log")]
    ln: Log, math::log_f32, math::log_f64;
    /// The hyperbolic tangent. [`iris_ir::math`] states the error.
    tanh: Tanh, math::tanh_f32, math::tanh_f64;
    /// The square root, correctly rounded.
    sqrt: Sqrt, f32::sqrt, f64::sqrt;
}

/// `1 / sqrt(x)`, rounded after each of the two steps: within 1.5 units in the last place.
#[iris_fn]
#[track_caller]
pub fn rsqrt<X: Operand<Element: Float>>(x: X) -> X {
    reciprocal(sqrt(x))
}

#[primitive]
#[track_caller]
fn reciprocal<X: Operand<Element: Float>>(x: X) -> X {
    staged!(|recorder, x| recorder.operate(crate::stage::Operation::recip, &[x], X::ELEMENT));
    map(x, |x| X::Element::ONE / x)
}

/// The magnitude.
#[primitive]
#[track_caller]
pub fn abs<X: Operand<Element: Number>>(x: X) -> X {
    staged!(|recorder, x| recorder.zip([x], |recorder, [x]| recorder.builder.unary(UnaryOp::Abs, x)));
    map(x, Arithmetic::magnitude)
}

macro_rules! extremes {
    ($($(#[$doc:meta])* $name:ident: $op:expr, $pick:ident;)*) => {$(
        $(#[$doc])*
        #[primitive]
        #[track_caller]
        pub fn $name<T: Number, A, B>(a: A, b: B) -> Of2<A, B, T>
        where
            A: Operand<Element = T, Mask: Join<B::Mask>>,
            B: Operand<Element = T>,
        {
            staged!(|recorder, a, b| recorder.zip([a, b], |recorder, [a, b]| recorder.builder.binary($op, a, b)));
            zip(a, b, $pick)
        }
    )*};
}

extremes! {
    /// The lesser of the two. A NaN loses, as in Rust's `min`, and either zero may win.
    min: BinaryOp::Min, lesser;
    /// The greater of the two. A NaN loses, as in Rust's `max`, and either zero may win.
    max: BinaryOp::Max, greater;
    /// As [`min()`], but a NaN wins, as it does in a reduction.
    minimum: Reduction::Min.operation(T::SCALAR), lesser_or_nan;
    /// As [`max()`], but a NaN wins, as it does in a reduction.
    maximum: Reduction::Max.operation(T::SCALAR), greater_or_nan;
}

pub(super) fn lesser_or_nan<T: Number>(a: T, b: T) -> T {
    if b < a || b.partial_cmp(&b).is_none() { b } else { a }
}

pub(super) fn greater_or_nan<T: Number>(a: T, b: T) -> T {
    if b > a || b.partial_cmp(&b).is_none() { b } else { a }
}

pub(super) fn lesser<T: Number>(a: T, b: T) -> T {
    if b < a || a.partial_cmp(&a).is_none() { b } else { a }
}

pub(super) fn greater<T: Number>(a: T, b: T) -> T {
    if b > a || a.partial_cmp(&a).is_none() { b } else { a }
}

/// `a * b + c`, rounded once; for `f16` and `bf16`, to `f32` and then to the type. Iris contracts nothing else.
#[primitive]
#[track_caller]
pub fn fma<T: Float, A, B, C>(a: A, b: B, c: C) -> Of3<A, B, C, T>
where
    A: Operand<Element = T, Mask: Join<B::Mask, Output: Join<C::Mask>>>,
    B: Operand<Element = T>,
    C: Operand<Element = T>,
{
    staged!(|recorder, a, b, c| {
        recorder.zip([a, b, c], |recorder, [a, b, c]| recorder.builder.lanewise(Op::Fma(a, b, c), T::SCALAR))
    });
    lanewise(&[a.trace(), b.trace(), c.trace()], |lane| {
        let operands = [a.lane(lane)?, b.lane(lane)?, c.lane(lane)?];
        Some(T::compute(operands, |[a, b, c]| a.mul_add(b, c), |[a, b, c]| a.mul_add(b, c)))
    })
}
