//! One lane's value, and how much of it the IR specifies.

use iris_compiler::ir::{BinaryOp, Constant, Scalar};

use super::number;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    Exactly,
    /// Some NaN, of any sign and payload.
    Nan,
    Not,
}

/// `bits` is one of the values that the lane may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lane {
    pub bits: u128,
    pub known: Known,
}

impl Lane {
    pub fn exactly(bits: impl Into<u128>) -> Self {
        Self { bits: bits.into(), known: Known::Exactly }
    }

    pub fn unspecified(scalar: Scalar) -> Self {
        let bits =
            if scalar == Scalar::Bool { 1 } else { Constant::new(scalar, u128::MAX / 0xff * 0x5b).bits };
        Self { bits, known: Known::Not }
    }

    /// The result of arithmetic on `operands`.
    pub fn computed(scalar: Scalar, bits: u128, operands: &[Lane]) -> Self {
        let bits = Constant::new(scalar, bits).bits;
        let known = if number::is_nan(scalar, bits) { Known::Nan } else { Known::Exactly };
        Self { bits, known }.unless(operands.iter().any(|operand| operand.known == Known::Not))
    }

    /// Unspecified if `is_uncertain`.
    pub fn unless(self, is_uncertain: bool) -> Self {
        if is_uncertain { Self { known: Known::Not, ..self } } else { self }
    }

    pub fn binary(op: BinaryOp, scalar: Scalar, a: Lane, b: Lane) -> Self {
        let deciding = Lane::exactly(op == BinaryOp::Or);
        if scalar == Scalar::Bool && op != BinaryOp::Xor && [a, b].contains(&deciding) {
            return deciding;
        }
        let is_zero = |lane: Lane| scalar.is_float() && number::to_f64(scalar, lane.bits) == 0.0;
        let either_zero = matches!(op, BinaryOp::Min | BinaryOp::Max | BinaryOp::Minimum | BinaryOp::Maximum)
            && is_zero(a)
            && is_zero(b)
            && a != b;
        match number::binary(op, scalar, a.bits, b.bits) {
            Some(bits) => Self::computed(scalar, bits, &[a, b]).unless(either_zero),
            None => Self::unspecified(scalar),
        }
    }
}
