//! Functions of a scalar, or of each lane of a tile. All but [`approx_exp2`] give the same bits on every device.

use iris_ir::ir::{BinaryOp, Op, Scalar, UnaryOp};
use iris_ir::math;
use iris_macros::{builtin, primitive};

use super::lanewise::{BinaryFn, UnaryFn, binary_fn, map, output, unary_fn, zip};
use super::markers::{Form, Join, Joined};
use super::{Element, Float, Number, Operand, Reduction};
use crate::element::sealed::Magnitude;
use crate::reference::AnyOperand;
use crate::stage::{Operation, Staged, staged};

/// The scalar or tile of `T` whose shape is the join of the operands' shapes.
type Of2<A, B, T> = <Joined<A, B> as Form>::Of<T>;
pub(super) type Of3<A, B, C, T> = <<Joined<A, B> as Join<<C as Operand>::Mask>>::Output as Form>::Of<T>;

macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident: $op:ident, $single:path, $double:path;)*) => {$(
        $(#[$doc])*
        #[primitive]
        pub fn $name<X: Operand<Element: Float>>(x: X) -> X {
            fn of_lane<T: Float>(x: T) -> T {
                if T::SCALAR == Scalar::F64 { $double(x.cast()).cast() } else { $single(x.cast()).cast() }
            }
            output!(unary(&x, UnaryOp::$op, &unary_fn(of_lane::<X::Element>)))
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

/// Two to the power of `x`, in one instruction on a GPU, where [`exp`] takes about twenty.
///
/// It is within 2 units in the last place, and a result too small for a normal `f32` may be zero. Its bits differ
/// between devices.
#[primitive]
pub fn approx_exp2<X: Operand<Element = f32>>(x: X) -> X {
    output!(unary(&x, UnaryOp::ApproxExp2, &unary_fn(math::exp2_f32)))
}

/// `1 / sqrt(x)`, rounded after each of the two steps: within 1.5 units in the last place.
#[builtin]
pub fn rsqrt<X: Operand<Element: Float>>(x: X) -> X {
    reciprocal(sqrt(x))
}

#[primitive]
fn reciprocal<X: Operand<Element: Float>>(x: X) -> X {
    output!(invert(&x, &unary_fn(|x: X::Element| X::Element::ONE / x)))
}

#[track_caller]
fn invert(result: &mut dyn AnyOperand, x: &dyn AnyOperand, of_lane: UnaryFn<'_>) {
    staged!(|recorder, x| recorder.operate(Operation::recip, &[x], result.element()));
    map(result, x, of_lane);
}

/// The magnitude.
#[primitive]
pub fn abs<X: Operand<Element: Number>>(x: X) -> X {
    output!(unary(&x, UnaryOp::Abs, &unary_fn(X::Element::magnitude)))
}

#[track_caller]
fn unary(result: &mut dyn AnyOperand, x: &dyn AnyOperand, op: UnaryOp, of_lane: UnaryFn<'_>) {
    staged!(|recorder, x| Staged { data: recorder.builder.unary(op, x.data), ..x });
    map(result, x, of_lane);
}

#[track_caller]
fn binary(
    result: &mut dyn AnyOperand,
    a: &dyn AnyOperand,
    b: &dyn AnyOperand,
    op: BinaryOp,
    of_lane: BinaryFn<'_>,
) {
    staged!(|recorder, a, b| recorder.zip([a, b], |recorder, [a, b]| recorder.builder.binary(op, a, b)));
    zip(result, a, b, of_lane);
}

macro_rules! extremes {
    ($($(#[$doc:meta])* $name:ident: $op:expr, $pick:ident;)*) => {$(
        $(#[$doc])*
        #[primitive]
        pub fn $name<T: Number, A, B>(a: A, b: B) -> Of2<A, B, T>
        where
            A: Operand<Element = T, Mask: Join<B::Mask>>,
            B: Operand<Element = T>,
        {
            output!(binary(&a, &b, $op, &binary_fn($pick::<T>)))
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
pub fn fma<T: Float, A, B, C>(a: A, b: B, c: C) -> Of3<A, B, C, T>
where
    A: Operand<Element = T, Mask: Join<B::Mask, Output: Join<C::Mask>>>,
    B: Operand<Element = T>,
    C: Operand<Element = T>,
{
    fn of_lane<T: Float>(a: u128, b: u128, c: u128) -> u128 {
        let (a, b, c) = (T::from_raw(a), T::from_raw(b), T::from_raw(c));
        match T::SCALAR {
            Scalar::F64 => f64::mul_add(a.cast(), b.cast(), c.cast()).cast::<T>().to_raw(),
            _ => f32::mul_add(a.cast(), b.cast(), c.cast()).cast::<T>().to_raw(),
        }
    }
    output!(multiply_add([&a, &b, &c], of_lane::<T>))
}

#[track_caller]
fn multiply_add(
    result: &mut dyn AnyOperand,
    [a, b, c]: [&dyn AnyOperand; 3],
    of_lane: fn(u128, u128, u128) -> u128,
) {
    staged!(|recorder, a, b, c| recorder.zip([a, b, c], |recorder, [a, b, c]| {
        recorder.builder.lanewise(Op::Fma(a, b, c), result.element())
    }));
    result.compute(&[a, b, c], |lane| Some(of_lane(a.lane(lane)?, b.lane(lane)?, c.lane(lane)?)));
}
