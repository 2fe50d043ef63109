//! Computes operations on constants, with the results that Rust gives.

use crate::ir::{BinaryOp, Comparison, Constant, Scalar, UnaryOp};
use crate::math;

/// Applies a float operation at the width that `$scalar` computes in, and rounds to `$scalar`.
macro_rules! in_floats {
    ($scalar:expr, |$($operand:ident),*| $result:expr) => {{
        $(let $operand = $operand.float()?;)*
        let result = if $scalar == Scalar::F64 {
            $result
        } else {
            $(let $operand = $operand as f32;)*
            f64::from($result)
        };
        Constant::rounded($scalar, result)
    }};
}

pub(super) fn unary(op: UnaryOp, a: Constant) -> Option<Constant> {
    let Constant { scalar, bits } = a;
    let width = 8 * scalar.bytes();
    let of_bits = |bits| Constant::new(scalar, bits);
    Some(match op {
        UnaryOp::Neg if scalar.is_float() => of_bits(bits ^ 1 << (width - 1)),
        UnaryOp::Abs if scalar.is_float() => of_bits(bits & !(1 << (width - 1))),
        UnaryOp::Neg => of_bits(bits.wrapping_neg()),
        UnaryOp::Abs if scalar.is_signed() => of_bits(a.signed().unsigned_abs()),
        UnaryOp::Abs => a,
        UnaryOp::Not if scalar == Scalar::Bool => (bits == 0).into(),
        UnaryOp::Not => of_bits(!bits),
        UnaryOp::CountOnes => of_bits(bits.count_ones().into()),
        UnaryOp::LeadingZeros => of_bits((bits.leading_zeros() - (128 - width)).into()),
        UnaryOp::TrailingZeros => of_bits(bits.trailing_zeros().min(width).into()),
        UnaryOp::Floor => in_floats!(scalar, |a| a.floor()),
        UnaryOp::Ceil => in_floats!(scalar, |a| a.ceil()),
        UnaryOp::Trunc => in_floats!(scalar, |a| a.trunc()),
        UnaryOp::Sqrt => in_floats!(scalar, |a| a.sqrt()),
        UnaryOp::Exp => function(a, math::exp_f32, math::exp_f64)?,
        UnaryOp::Log => function(a, math::log_f32, math::log_f64)?,
        UnaryOp::Tanh => function(a, math::tanh_f32, math::tanh_f64)?,
        UnaryOp::ApproxExp2 => return None,
    })
}

fn function(a: Constant, single: fn(f32) -> f32, double: fn(f64) -> f64) -> Option<Constant> {
    let result = if a.scalar == Scalar::F64 { double(a.float()?) } else { single(a.float()? as f32).into() };
    Some(Constant::rounded(a.scalar, result))
}

/// Returns `None` where Rust's division would panic.
pub(super) fn binary(op: BinaryOp, a: Constant, b: Constant) -> Option<Constant> {
    let scalar = a.scalar;
    if scalar.is_float() {
        return float_binary(op, a, b);
    }
    let [least, greatest] = Constant::extremes(scalar);
    let is_signed = scalar.is_signed();
    let clamp = |exact: i128| exact.clamp(least.signed(), greatest.signed()) as u128;
    let amount = b.bits % u128::from(8 * scalar.bytes());
    let bits = match op {
        BinaryOp::Add => a.bits.wrapping_add(b.bits),
        BinaryOp::Sub => a.bits.wrapping_sub(b.bits),
        BinaryOp::Mul => a.bits.wrapping_mul(b.bits),
        BinaryOp::Div | BinaryOp::Rem if is_signed && a == least && b.signed() == -1 => return None,
        BinaryOp::Div if is_signed => a.signed().checked_div(b.signed())? as u128,
        BinaryOp::Rem if is_signed => a.signed().checked_rem(b.signed())? as u128,
        BinaryOp::Div => a.bits.checked_div(b.bits)?,
        BinaryOp::Rem => a.bits.checked_rem(b.bits)?,
        BinaryOp::And => a.bits & b.bits,
        BinaryOp::Or => a.bits | b.bits,
        BinaryOp::Xor => a.bits ^ b.bits,
        BinaryOp::Shl => a.bits << amount,
        BinaryOp::Shr if is_signed => (a.signed() >> amount) as u128,
        BinaryOp::Shr => a.bits >> amount,
        BinaryOp::Min => return Some(if compare(Comparison::Le, a, b) { a } else { b }),
        BinaryOp::Max => return Some(if compare(Comparison::Ge, a, b) { a } else { b }),
        BinaryOp::SaturatingAdd if is_signed => clamp(a.signed().saturating_add(b.signed())),
        BinaryOp::SaturatingSub if is_signed => clamp(a.signed().saturating_sub(b.signed())),
        BinaryOp::SaturatingAdd => a.bits.saturating_add(b.bits).min(greatest.bits),
        BinaryOp::SaturatingSub => a.bits.saturating_sub(b.bits),
        BinaryOp::Minimum | BinaryOp::Maximum | BinaryOp::Scale => return None,
    };
    Some(Constant::new(scalar, bits))
}

fn float_binary(op: BinaryOp, a: Constant, b: Constant) -> Option<Constant> {
    let scalar = a.scalar;
    Some(match op {
        BinaryOp::Add => in_floats!(scalar, |a, b| a + b),
        BinaryOp::Sub => in_floats!(scalar, |a, b| a - b),
        BinaryOp::Mul => in_floats!(scalar, |a, b| a * b),
        BinaryOp::Div => in_floats!(scalar, |a, b| a / b),
        BinaryOp::Rem => in_floats!(scalar, |a, b| a % b),
        BinaryOp::Minimum | BinaryOp::Maximum if a.float()?.is_nan() => a,
        BinaryOp::Minimum | BinaryOp::Maximum if b.float()?.is_nan() => b,
        BinaryOp::Min | BinaryOp::Minimum => in_floats!(scalar, |a, b| a.min(b)),
        BinaryOp::Max | BinaryOp::Maximum => in_floats!(scalar, |a, b| a.max(b)),
        _ => return None,
    })
}

pub(super) fn fma(a: Constant, b: Constant, c: Constant) -> Option<Constant> {
    let scalar = a.scalar;
    Some(in_floats!(scalar, |a, b, c| a.mul_add(b, c)))
}

pub(super) fn compare(comparison: Comparison, a: Constant, b: Constant) -> bool {
    match (a.float(), b.float()) {
        (Some(a), Some(b)) => comparison.holds(a, b),
        _ if a.scalar.is_signed() => comparison.holds(a.signed(), b.signed()),
        _ => comparison.holds(a.bits, b.bits),
    }
}

pub(super) fn cast(a: Constant, to: Scalar) -> Constant {
    let [least, greatest] = Constant::extremes(to);
    let is_signed = a.scalar.is_signed();
    match a.float() {
        Some(x) if to == Scalar::Bool => (x != 0.0).into(),
        Some(x) if to.is_float() => Constant::rounded(to, x),
        Some(x) if to.is_signed() => {
            Constant::new(to, (x as i128).clamp(least.signed(), greatest.signed()) as u128)
        }
        Some(x) => Constant::new(to, (x as u128).min(greatest.bits)),
        None if to == Scalar::Bool => (a.bits != 0).into(),
        None if to == Scalar::F64 => {
            Constant::rounded(to, if is_signed { a.signed() as f64 } else { a.bits as f64 })
        }
        None if to.is_half() => {
            let magnitude = if is_signed { a.signed().unsigned_abs() } else { a.bits };
            Constant::rounded(to, math::integer_to_odd(is_signed && a.signed() < 0, magnitude).into())
        }
        // Convert straight to `f32`, because going through `f64` would round twice.
        None if to.is_float() => {
            Constant::rounded(to, f64::from(if is_signed { a.signed() as f32 } else { a.bits as f32 }))
        }
        None => Constant::new(to, if is_signed { a.signed() as u128 } else { a.bits }),
    }
}
