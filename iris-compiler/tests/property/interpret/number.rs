//! What each operation does to one lane, in Rust's own types. It shares no code with the compiler's evaluator.

use half::{bf16, f16};
use iris_compiler::ir::{BinaryOp, Comparison, Scalar, UnaryOp, Until};
use iris_compiler::math;

use crate::rounding::{nearest, sticky};

/// Evaluates `$body` with `$T` as the Rust type of the integer type `$scalar`.
macro_rules! with_integer {
    ($scalar:expr, $T:ident => $body:expr) => {
        with_integer!($scalar, $T => $body; I8 i8, I16 i16, I32 i32, I64 i64, I128 i128,
            Bool u8, U8 u8, U16 u16, U32 u32, U64 u64, Ptr u64, U128 u128)
    };
    ($scalar:expr, $T:ident => $body:expr; $($variant:ident $native:ty),*) => {
        match $scalar {
            $(Scalar::$variant => {
                type $T = $native;
                $body
            })*
            other => unreachable!("{other} is not an integer"),
        }
    };
}

/// Evaluates `$body` with the operands as `f64`, or as `f32` for any narrower type.
macro_rules! with_floats {
    ($scalar:expr, |$($operand:ident),*| $body:expr) => {
        if $scalar == Scalar::F64 {
            $(let $operand = to_f64($scalar, $operand);)*
            from_f64($scalar, $body)
        } else {
            $(let $operand = to_f64($scalar, $operand) as f32;)*
            from_f64($scalar, f64::from($body))
        }
    };
}

pub fn to_f64(scalar: Scalar, bits: u128) -> f64 {
    match scalar {
        Scalar::F16 => f16::from_bits(bits as u16).to_f32().into(),
        Scalar::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
        Scalar::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

pub fn from_f64(scalar: Scalar, value: f64) -> u128 {
    match scalar {
        Scalar::F16 => f16::from_f32(nearest(value, 11, -24) as f32).to_bits().into(),
        Scalar::BF16 => bf16::from_f32(nearest(value, 8, -133) as f32).to_bits().into(),
        Scalar::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits().into(),
    }
}

pub fn is_nan(scalar: Scalar, bits: u128) -> bool {
    scalar.is_float() && to_f64(scalar, bits).is_nan()
}

pub fn unary(op: UnaryOp, scalar: Scalar, a: u128) -> u128 {
    use UnaryOp::*;
    let function = |single: fn(f32) -> f32, double: fn(f64) -> f64| {
        let x = to_f64(scalar, a);
        from_f64(scalar, if scalar == Scalar::F64 { double(x) } else { single(x as f32).into() })
    };
    match op {
        Neg if scalar.is_float() => with_floats!(scalar, |a| -a),
        Abs if scalar.is_float() => with_floats!(scalar, |a| a.abs()),
        Not if scalar == Scalar::Bool => (a == 0).into(),
        Neg => with_integer!(scalar, T => (a as T).wrapping_neg() as u128),
        Abs => with_integer!(scalar, T => (a as T).abs_diff(0) as u128),
        Not => !a,
        CountOnes => with_integer!(scalar, T => (a as T).count_ones().into()),
        LeadingZeros => with_integer!(scalar, T => (a as T).leading_zeros().into()),
        TrailingZeros => with_integer!(scalar, T => (a as T).trailing_zeros().into()),
        Floor => with_floats!(scalar, |a| a.floor()),
        Ceil => with_floats!(scalar, |a| a.ceil()),
        Trunc => with_floats!(scalar, |a| a.trunc()),
        Sqrt => with_floats!(scalar, |a| a.sqrt()),
        Exp => function(math::exp_f32, math::exp_f64),
        Log => function(math::log_f32, math::log_f64),
        Tanh => function(math::tanh_f32, math::tanh_f64),
        ApproxExp2 => function(f32::exp2, f64::exp2),
    }
}

/// `None` where Rust would panic.
pub fn binary(op: BinaryOp, scalar: Scalar, a: u128, b: u128) -> Option<u128> {
    use BinaryOp::*;
    if scalar.is_float() {
        return Some(with_floats!(scalar, |a, b| match op {
            Add => a + b,
            Sub => a - b,
            Mul => a * b,
            Div => a / b,
            Rem => a % b,
            Minimum | Maximum if a.is_nan() || b.is_nan() => a + b,
            Min | Minimum => a.min(b),
            Max | Maximum => a.max(b),
            Scale => a * (b / 2.0).floor().exp2() * (b / 2.0).ceil().exp2(),
            _ => unreachable!("{op:?} takes no floats"),
        }));
    }
    with_integer!(scalar, T => {
        let (a, b) = (a as T, b as T);
        let result = match op {
            Add => a.wrapping_add(b),
            Sub => a.wrapping_sub(b),
            Mul => a.wrapping_mul(b),
            Div => a.checked_div(b)?,
            Rem => a.checked_rem(b)?,
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            Shl => a.wrapping_shl(b as u32),
            Shr => a.wrapping_shr(b as u32),
            Min => a.min(b),
            Max => a.max(b),
            SaturatingAdd => a.saturating_add(b),
            SaturatingSub => a.saturating_sub(b),
            Minimum | Maximum | Scale => unreachable!("{op:?} takes no integers"),
        };
        Some(result as u128)
    })
}

pub fn fma(scalar: Scalar, a: u128, b: u128, c: u128) -> u128 {
    with_floats!(scalar, |a, b, c| a.mul_add(b, c))
}

pub fn compare(comparison: Comparison, scalar: Scalar, a: u128, b: u128) -> bool {
    if scalar.is_float() {
        return comparison.holds(to_f64(scalar, a), to_f64(scalar, b));
    }
    with_integer!(scalar, T => comparison.holds(a as T, b as T))
}

pub fn cast(from: Scalar, to: Scalar, a: u128) -> u128 {
    macro_rules! convert {
        ($value:expr, $zero:expr) => {
            match to {
                Scalar::Bool => ($value != $zero).into(),
                Scalar::F64 => from_f64(to, $value as f64),
                Scalar::F32 => from_f64(to, ($value as f32).into()),
                _ => with_integer!(to, To => $value as To as u128),
            }
        };
    }
    if to.is_half() {
        let signed =
            || with_integer!(from, T => sticky((a as T).abs_diff(0) as u128).copysign(a as T as f64));
        from_f64(to, if from.is_float() { to_f64(from, a) } else { signed() })
    } else if from.is_float() {
        convert!(to_f64(from, a), 0.0)
    } else {
        with_integer!(from, T => convert!(a as T, 0))
    }
}

/// The least and the greatest value.
pub fn extremes(scalar: Scalar) -> [u128; 2] {
    if scalar.is_float() {
        return [f64::NEG_INFINITY, f64::INFINITY].map(|value| from_f64(scalar, value));
    }
    with_integer!(scalar, T => [T::MIN as u128, T::MAX as u128])
}

/// Whether a wait is over.
pub fn is_met(until: Until, scalar: Scalar, seen: u128, value: u128) -> bool {
    match (until, scalar.bytes()) {
        (Until::Holds(comparison), _) => compare(comparison, scalar, seen, value),
        (Until::Reached, 4) => (seen as i32).wrapping_sub(value as i32) >= 0,
        (Until::Reached, _) => (seen as i64).wrapping_sub(value as i64) >= 0,
        (Until::Bits(mask), _) => seen as u64 & mask == value as u64 & mask,
        (other, _) => panic!("the interpreter lacks {other:?}"),
    }
}
