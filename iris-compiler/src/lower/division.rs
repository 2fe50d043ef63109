//! The divisions that some target lacks, as private functions of the module.

use inkwell::values::InstructionOpcode as Opcode;

use super::{Emitter, Val};
use crate::ir::{Scalar, UnaryOp};

impl<'c> Emitter<'c> {
    /// `x / y` for 128-bit scalars, for which LLVM would call a library. `y` is not zero.
    pub(super) fn wide_quotient(&self, scalar: Scalar, [x, y]: [Val<'c>; 2]) -> Val<'c> {
        let magnitudes = [x, y].map(|value| self.unary(UnaryOp::Abs, scalar, value));
        let define = |operands| Some(self.long_division(operands));
        let quotient = self.call_helper("iris_divide_u128", &[], Some(x.get_type()), magnitudes, define);
        if !scalar.is_signed() {
            return quotient;
        }
        self.select(self.slt(self.xor(x, y), 0), self.neg(quotient), quotient)
    }

    /// Unsigned shift-and-subtract division, with one iteration for each bit that the quotient can have.
    fn long_division(&self, [x, y]: [Val<'c>; 2]) -> Val<'c> {
        let [x_zeros, y_zeros] = [x, y].map(|value| self.unary(UnaryOp::LeadingZeros, Scalar::U128, value));
        let shift = self.saturating_sub(y_zeros, x_zeros);
        let initial = [x.get_type().const_zero(), x, self.shl(y, shift), self.resize(shift, 32)];
        let [quotient, ..] = self.repeat(initial, |[quotient, rest, divisor, bits_left]| {
            let fits = self.uge(rest, divisor);
            let quotient = self.or(self.shl(quotient, 1), self.resize(fits, 128));
            let rest = self.select(fits, self.sub(rest, divisor), rest);
            ([quotient, rest, self.lshr(divisor, 1), self.sub(bits_left, 1)], self.ne(bits_left, 0))
        });
        quotient
    }

    /// `x % y` for `f32` or `f64` scalars. On GPUs, LLVM's `frem` has not always been exact.
    pub(super) fn float_remainder(&self, scalar: Scalar, operands: [Val<'c>; 2]) -> Val<'c> {
        let name = format!("iris_remainder_{}", scalar.name());
        let define = |operands| Some(self.remainder_of_significands(scalar, operands));
        self.call_helper(&name, &[], Some(self.ty(scalar)), operands, define)
    }

    /// With `x = m * 2^a` and `y = n * 2^b`, the remainder is `(m * 2^(a - b) mod n) * 2^b`.
    fn remainder_of_significands(&self, scalar: Scalar, [x, y]: [Val<'c>; 2]) -> Val<'c> {
        let (ty, bits, fraction) = (self.ty(scalar), 8 * scalar.bytes(), super::cast::fraction_bits(scalar));
        let magnitude_mask = u64::MAX >> (65 - bits);
        let infinity = magnitude_mask >> fraction << fraction;
        let [x_bits, y_bits] = [x, y]
            .map(|value| self.and(self.resize(self.bitcast(value, self.int(bits)), 64), magnitude_mask));
        let undefined =
            self.or(self.eq(y_bits, 0), self.or(self.uge(x_bits, infinity), self.ugt(y_bits, infinity)));

        self.choose(self.or(undefined, self.ult(x_bits, y_bits)), |trivial| {
            if trivial {
                return [self.select(self.not(undefined), x, f64::NAN)];
            }
            let [(m, a), (n, b)] = [x_bits, y_bits].map(|bits| {
                let exponent = self.umax(self.lshr(bits, fraction), 1);
                (self.sub(bits, self.shl(self.sub(exponent, 1), fraction)), exponent)
            });
            let [rest, _] = self.repeat([m, self.sub(a, b)], |[rest, distance]| {
                let step = self.umin(distance, 63 - fraction);
                let distance = self.sub(distance, step);
                ([self.urem(self.shl(rest, step), n), distance], self.ne(distance, 0))
            });
            let significand =
                self.fmul(self.convert(Opcode::SIToFP, rest, ty), 1.0 / (1u64 << fraction) as f64);
            let scale = self.bitcast(self.resize(self.shl(b, fraction), bits), ty);
            [self.lanewise("llvm.copysign", [self.fmul(significand, scale), x])]
        })[0]
    }
}
