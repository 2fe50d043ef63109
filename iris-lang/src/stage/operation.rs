//! Records operators, casts and the methods of numbers.

use std::iter::zip;

use iris_ir::ir::{BinaryOp, Cause, Comparison, Constant, Op, Scalar, UnaryOp, Value};

use super::{Computed, Data, Recorder, Source, Staged, record_at_caller, refuse};
use crate::reference::AnyOperand;

/// The condition of the branch in which a twin keeps the plain form of an operation, only to have it type-checked.
pub const NEVER: bool = false;

/// An operation on numbers. Each variant has the name of the Rust method, so the macros need no table to map them.
#[derive(Clone, Copy, Debug)]
#[allow(non_camel_case_types)]
#[rustfmt::skip]
pub enum Operation {
    add, sub, mul, div, rem, neg, not, bitand, bitor, bitxor, shl, shr, eq, ne, lt, le, gt, ge,
    abs, abs_diff, bitcast, cast, ceil, clamp, count_ones, div_ceil, div_euclid, floor, from, from_bits, from_f32,
    is_finite, is_infinite, is_multiple_of, is_nan, is_power_of_two, leading_zeros, max, min, mul_add,
    next_multiple_of, recip, rem_euclid, rotate_left, rotate_right, saturating_add, saturating_sub, sqrt, to_bits,
    to_f32, trailing_zeros, trunc, unsigned_abs, wrapping_add, wrapping_mul, wrapping_neg, wrapping_shl, wrapping_shr,
    wrapping_sub,
}

/// Erases the type of an operand's dummy.
#[inline(always)]
pub fn operand(dummy: &impl Computed) -> &dyn AnyOperand {
    dummy
}

/// Records `operation` into the register `result`, and returns a dummy.
#[inline(never)]
#[track_caller]
pub fn operate<Output: Computed>(
    operation: Operation,
    result: u32,
    sources: &[Source],
    dummies: &[&dyn AnyOperand],
) -> Output {
    let output = Output::dummy();
    record(operation, result, sources, dummies, &output);
    output
}

/// As [`operate`], for a compound assignment. The result has the type of the first operand.
#[track_caller]
pub fn update(operation: Operation, result: u32, sources: &[Source], dummies: &[&dyn AnyOperand]) {
    record(operation, result, sources, dummies, dummies[0]);
}

#[track_caller]
fn record(
    operation: Operation,
    result: u32,
    sources: &[Source],
    dummies: &[&dyn AnyOperand],
    like: &dyn AnyOperand,
) {
    record_at_caller(|recorder| {
        let operands: Vec<_> =
            zip(dummies, sources).map(|(dummy, source)| recorder.operand(*dummy, source)).collect();
        let staged = recorder.operate(operation, &operands, like.element());
        recorder.set(result, recorder.pack(staged));
    });
}

impl Recorder {
    /// Records `operation` on scalars or tiles. The result's elements have the type `element`.
    pub(crate) fn operate(&mut self, operation: Operation, operands: &[Staged], element: Scalar) -> Staged {
        use Operation::*;
        let (values, extents): (Vec<_>, Vec<_>) = operands.iter().map(|it| (it.data, it.extent)).unzip();
        let mut extent = self.intersect(&extents);
        let scalar = self.builder.scalar_of(values[0]);
        if let (div | rem | div_ceil | div_euclid | rem_euclid | next_multiple_of, &[dividend, divisor]) =
            (operation, &values[..])
            && scalar.is_integer()
        {
            let by = self.builder.kernel.constant_of(divisor).map(|divisor| divisor.bits);
            if by.is_none_or(|by| by == 0) {
                let data = self.compare_with(Comparison::Eq, divisor, 0);
                extent = self.guard(Staged { data, extent }, Cause::DivisionByZero, None);
            }
            if scalar.is_signed() && by.is_none_or(|by| by == Constant::new(scalar, u128::MAX).bits) {
                let least = self.builder.constant(Constant::new(scalar, 1 << (8 * scalar.bytes() - 1)));
                let is_least = self.builder.compare(Comparison::Eq, dividend, least);
                let by_minus_one = self.compare_with(Comparison::Eq, divisor, -1);
                let data = self.and(is_least, by_minus_one);
                match extent {
                    Some(_) => self.report(Staged { data, extent }, Cause::DivisionOverflow, None),
                    None => self.check(data, Cause::DivisionOverflow, None),
                }
            }
        }
        let data = match values[..] {
            [x] => self.unary(operation, x, element),
            [x, y] => self.binary(operation, x, y),
            [x, y, z] => self.ternary(operation, x, y, z),
            _ => None,
        };
        let data =
            data.unwrap_or_else(|| refuse(format!("numbers have no `{operation:?}` with these operands")));
        let data = self.builder.cast(data, element);
        self.infer_sign(operation, &values, data);
        Staged { data, extent }
    }

    fn unary(&mut self, operation: Operation, x: Value, element: Scalar) -> Option<Value> {
        use Operation::*;
        let op = match operation {
            cast | from | from_f32 | to_f32 => return Some(x),
            bitcast | from_bits | to_bits => return Some(self.builder.lanewise(Op::Bitcast(x), element)),
            is_nan => return Some(self.builder.compare(Comparison::Ne, x, x)),
            is_finite | is_infinite => {
                let infinity =
                    self.builder.constant(Constant::new(Scalar::F32, f32::INFINITY.to_bits().into()));
                let infinity = self.builder.cast(infinity, self.builder.scalar_of(x));
                let size = self.builder.unary(UnaryOp::Abs, x);
                let comparison = if matches!(operation, is_finite) { Comparison::Lt } else { Comparison::Eq };
                return Some(self.builder.compare(comparison, size, infinity));
            }
            is_power_of_two => {
                let ones = self.builder.unary(UnaryOp::CountOnes, x);
                return Some(self.compare_with(Comparison::Eq, ones, 1));
            }
            recip => {
                let one = self.number_like(x, 1);
                return Some(self.builder.binary(BinaryOp::Div, one, x));
            }
            neg | wrapping_neg => UnaryOp::Neg,
            not => UnaryOp::Not,
            abs | unsigned_abs => UnaryOp::Abs,
            ceil => UnaryOp::Ceil,
            floor => UnaryOp::Floor,
            trunc => UnaryOp::Trunc,
            sqrt => UnaryOp::Sqrt,
            count_ones => UnaryOp::CountOnes,
            leading_zeros => UnaryOp::LeadingZeros,
            trailing_zeros => UnaryOp::TrailingZeros,
            _ => return None,
        };
        Some(self.builder.unary(op, x))
    }

    fn binary(&mut self, operation: Operation, x: Value, y: Value) -> Option<Value> {
        use Operation::*;
        let scalar = self.builder.scalar_of(x);
        // This converts the amount of a shift or a rotation. Other right operands already have the left one's type.
        let y = self.builder.cast(y, scalar);
        let mut compare = |comparison| Some(self.builder.compare(comparison, x, y));
        let op = match operation {
            eq => return compare(Comparison::Eq),
            ne => return compare(Comparison::Ne),
            lt => return compare(Comparison::Lt),
            le => return compare(Comparison::Le),
            gt => return compare(Comparison::Gt),
            ge => return compare(Comparison::Ge),
            bitand | min if scalar == Scalar::Bool => return Some(self.and(x, y)),
            max if scalar == Scalar::Bool => BinaryOp::Or,
            add | wrapping_add => BinaryOp::Add,
            sub | wrapping_sub => BinaryOp::Sub,
            mul | wrapping_mul => BinaryOp::Mul,
            div => BinaryOp::Div,
            rem => BinaryOp::Rem,
            bitand => BinaryOp::And,
            bitor => BinaryOp::Or,
            bitxor => BinaryOp::Xor,
            shl | wrapping_shl => BinaryOp::Shl,
            shr | wrapping_shr => BinaryOp::Shr,
            min => BinaryOp::Min,
            max => BinaryOp::Max,
            saturating_add => BinaryOp::SaturatingAdd,
            saturating_sub => BinaryOp::SaturatingSub,
            abs_diff => {
                let [high, low] = [BinaryOp::Max, BinaryOp::Min].map(|op| self.builder.binary(op, x, y));
                return Some(self.builder.binary(BinaryOp::Sub, high, low));
            }
            rotate_left => return Some(self.rotate(x, y, [BinaryOp::Shl, BinaryOp::Shr])),
            rotate_right => return Some(self.rotate(x, y, [BinaryOp::Shr, BinaryOp::Shl])),
            _ => return self.with_remainder(operation, x, y),
        };
        Some(self.builder.binary(op, x, y))
    }

    fn rotate(&mut self, x: Value, amount: Value, [forward, back]: [BinaryOp; 2]) -> Value {
        let unsigned = [Scalar::U8, Scalar::U16, Scalar::U32, Scalar::U64, Scalar::U128];
        let unsigned = unsigned[self.builder.scalar_of(x).bytes().ilog2() as usize];
        let [x, amount] = [x, amount].map(|value| self.builder.cast(value, unsigned));
        let complement = self.builder.unary(UnaryOp::Neg, amount);
        let (moved, wrapped) =
            (self.builder.binary(forward, x, amount), self.builder.binary(back, x, complement));
        self.builder.binary(BinaryOp::Or, moved, wrapped)
    }

    /// Records the operations that adjust a quotient or a remainder, as the standard library defines them.
    fn with_remainder(&mut self, operation: Operation, x: Value, y: Value) -> Option<Value> {
        use Operation::*;
        let remainder = self.builder.binary(BinaryOp::Rem, x, y);
        let (comparison, plain, adjustment) = match operation {
            is_multiple_of => {
                let by_zero = self.compare_with(Comparison::Eq, y, 0);
                let left = self.builder.select(by_zero, x, remainder);
                return Some(self.compare_with(Comparison::Eq, left, 0));
            }
            div_ceil => (Comparison::Gt, self.builder.binary(BinaryOp::Div, x, y), self.number_like(x, 1)),
            next_multiple_of => (Comparison::Gt, x, self.builder.binary(BinaryOp::Sub, y, remainder)),
            rem_euclid => (Comparison::Lt, remainder, self.builder.unary(UnaryOp::Abs, y)),
            div_euclid => {
                let mut quotient = self.builder.binary(BinaryOp::Div, x, y);
                if self.builder.scalar_of(x).is_float() {
                    quotient = self.builder.unary(UnaryOp::Trunc, quotient);
                }
                let (is_positive, [down, up]) =
                    (self.compare_with(Comparison::Gt, y, 0), [-1, 1].map(|n| self.number_like(x, n)));
                (Comparison::Lt, quotient, self.builder.select(is_positive, down, up))
            }
            _ => return None,
        };
        let (needs_adjusting, adjusted) = (
            self.compare_with(comparison, remainder, 0),
            self.builder.binary(BinaryOp::Add, plain, adjustment),
        );
        Some(self.builder.select(needs_adjusting, adjusted, plain))
    }

    fn ternary(&mut self, operation: Operation, x: Value, y: Value, z: Value) -> Option<Value> {
        match operation {
            Operation::mul_add => Some(self.builder.lanewise(Op::Fma(x, y, z), self.builder.scalar_of(x))),
            Operation::clamp => {
                let is_ordered = self.builder.compare(Comparison::Le, y, z);
                let failed = self.not(is_ordered);
                let message = "`clamp` was given a minimum above its maximum";
                self.check(failed, Cause::Assertion(message.into()), None);
                let (is_low, is_high) =
                    (self.builder.compare(Comparison::Lt, x, y), self.builder.compare(Comparison::Gt, x, z));
                let capped = self.builder.select(is_high, z, x);
                Some(self.builder.select(is_low, y, capped))
            }
            _ => None,
        }
    }
}
