//! Casts between any two element types as Rust's `as` does, without calling a library.

use inkwell::FloatPredicate::{OGE, OLT, ONE};
use inkwell::values::InstructionOpcode as Opcode;

use super::vector::width_of;
use super::{Emitter, Val};
use crate::ir::{Comparison, Scalar, UnaryOp};
use crate::passes::Model;
use crate::{Gfx, Target};

const TWO_TO_THE_64: f64 = (1u128 << 64) as f64;

/// The stored bits of the significand of an `f32` or an `f64`.
pub(super) fn fraction_bits(scalar: Scalar) -> u64 {
    u64::from(if scalar == Scalar::F32 { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS }) - 1
}

impl<'c> Emitter<'c> {
    pub fn cast(&self, from: Scalar, to: Scalar, x: Val<'c>) -> Val<'c> {
        let bits = 8 * to.bytes();
        match (from, to) {
            _ if from == to => x,
            _ if from.is_half() => self.cast(Scalar::F32, to, self.widen(from, x)),
            (Scalar::F64, _) if to.is_half() => self.narrow(to, self.float_to_odd(x)),
            // Going through `f32` would round twice. That is harmless for `f16`, which overflows long before.
            (_, Scalar::BF16) if from.is_integer() && from.bytes() >= 4 => {
                self.narrow(to, self.integer_for_bf16(from, x))
            }
            _ if to.is_half() => self.narrow(to, self.cast(from, Scalar::F32, x)),
            (Scalar::Ptr, _) => self.cast(Scalar::U64, to, self.address(x)),
            (_, Scalar::Ptr) => self.convert(Opcode::IntToPtr, self.cast(from, Scalar::U64, x), self.ty(to)),
            (_, Scalar::Bool) => self.compare(Comparison::Ne, from, x, x.get_type().const_zero()),
            (Scalar::F32, Scalar::F64) => self.convert(Opcode::FPExt, x, self.ty(to)),
            (Scalar::F64, Scalar::F32) => self.convert(Opcode::FPTrunc, x, self.ty(to)),
            _ if from.is_float() => self.saturate(from, to, x),
            _ if to.is_float() && from.bytes() == 16 => self.wide_to_float(from, to, x),
            _ if to.is_float() && from.is_signed() => self.convert(Opcode::SIToFP, x, self.ty(to)),
            _ if to.is_float() => self.convert(Opcode::UIToFP, x, self.ty(to)),
            _ if from.is_signed() => self.resize_signed(x, bits),
            _ => self.resize(x, bits),
        }
    }

    /// Rounds an `f64` to an `f32` by round-to-odd, so that a second rounding to 16 bits is still correct.
    fn float_to_odd(&self, x: Val<'c>) -> Val<'c> {
        let nearest = self.cast(Scalar::F64, Scalar::F32, x);
        let [exact, rounded] =
            [x, self.cast(Scalar::F32, Scalar::F64, nearest)].map(|x| self.lanewise("llvm.fabs", [x]));
        let [went_up, is_inexact] = [OLT, ONE].map(|test| self.resize(self.fcmp(test, exact, rounded), 32));
        let towards_zero = self.sub(self.reinterpret(nearest, self.int(32)), went_up);
        self.reinterpret(self.or(towards_zero, is_inexact), self.ty(Scalar::F32))
    }

    /// An `f32` that rounds to a `bf16` as the integer `x` does. The nearest `f32` is right unless it lies halfway
    /// between two `bf16`s. In that case it moves one step towards `x`, unless it equals `x`.
    fn integer_for_bf16(&self, from: Scalar, x: Val<'c>) -> Val<'c> {
        let nearest = self.cast(from, Scalar::F32, x);
        let bits = self.reinterpret(nearest, self.int(32));
        let back = self.cast(Scalar::F32, from, nearest);
        let [exact, rounded] = [x, back].map(|x| self.unary(UnaryOp::Abs, from, x));
        let [up, down] =
            [self.ult(rounded, exact), self.ult(exact, rounded)].map(|step| self.resize(step, 32));
        let moved = self.sub(self.add(bits, up), down);
        let is_halfway = self.eq(self.and(bits, 0xffff), 0x8000);
        self.reinterpret(self.select(is_halfway, moved, bits), self.ty(Scalar::F32))
    }

    /// Converts a float to an integer, saturating. LLVM's own intrinsics for this are not vectorised on x86.
    fn saturate(&self, from: Scalar, to: Scalar, x: Val<'c>) -> Val<'c> {
        let magnitude_bits = 8 * to.bytes() - u32::from(to.is_signed());
        let greatest = u128::MAX >> (128 - magnitude_bits);
        // For `u128` this limit exceeds the greatest `f32` and rounds to infinity, which still compares correctly.
        let limit = 2.0 * (1u128 << (magnitude_bits - 1)) as f64;
        let (least, floor) = if to.is_signed() { (!greatest, -limit) } else { (0, 0.0) };

        let in_range = match (to.bytes(), to.is_signed()) {
            (16, _) => self.float_to_wide(self.cast(from, Scalar::F64, x)),
            (_, true) => self.convert(Opcode::FPToSI, x, self.ty(to)),
            (_, false) => self.convert(Opcode::FPToUI, x, self.ty(to)),
        };
        let constant = |bits| self.const_int(in_range.get_type(), bits);
        let too_low_or_nan = self.select(self.fcmp(OLT, x, floor), constant(least), 0);
        let result = self.select(self.fcmp(OGE, x, floor), in_range, too_low_or_nan);
        self.select(self.fcmp(OGE, x, limit), constant(greatest), result)
    }

    /// Converts an `f64` that is in range to a 128-bit integer, as two exact halves.
    fn float_to_wide(&self, x: Val<'c>) -> Val<'c> {
        let magnitude = self.lanewise("llvm.fabs", [x]);
        let high = self.lanewise("llvm.trunc", [self.fmul(magnitude, 1.0 / TWO_TO_THE_64)]);
        let low = self.fsub(magnitude, self.fmul(high, TWO_TO_THE_64));
        let [high, low] =
            [high, low].map(|half| self.resize(self.convert(Opcode::FPToUI, half, self.int(64)), 128));
        let magnitude = self.or(self.shl(high, 64), low);
        self.select(self.fcmp(OLT, x, 0.0), self.neg(magnitude), magnitude)
    }

    /// Converts a 128-bit integer to a float. It converts the top 64 bits, with a sticky bit for the rest, and scales.
    fn wide_to_float(&self, from: Scalar, to: Scalar, x: Val<'c>) -> Val<'c> {
        let magnitude = self.unary(UnaryOp::Abs, from, x);
        let high = self.resize(self.lshr(magnitude, 64), 64);
        let dropped = self.sub(self.u64(64), self.unary(UnaryOp::LeadingZeros, Scalar::U64, high));
        let kept = self.lshr(magnitude, self.resize(dropped, 128));
        let inexact = self.ne(self.shl(kept, self.resize(dropped, 128)), magnitude);
        let top = self.or(self.resize(kept, 64), self.resize(inexact, 64));

        let bias = if to == Scalar::F32 { 127 } else { 1023 };
        let scale = self.resize(self.shl(self.add(dropped, bias), fraction_bits(to)), 8 * to.bytes());
        let result = self.fmul(self.cast(Scalar::U64, to, top), self.reinterpret(scale, self.ty(to)));
        if !from.is_signed() {
            return result;
        }
        self.select(self.slt(x, 0), self.unary(UnaryOp::Neg, to, result), result)
    }

    /// Whether the target has an instruction that rounds an `f32` to `half`.
    fn converts(&self, half: Scalar) -> bool {
        match half {
            Scalar::F16 => self.target.cpu_level().is_none_or(|level| level.has("f16c")),
            // AVX512-BF16 does not count, because it flushes subnormals to zero.
            _ => matches!(self.target, Target::Nvidia(_) | Target::Amd(Gfx::Gfx950)),
        }
    }

    /// Converts a 16-bit float to an `f32`. Any other type is returned unchanged.
    pub fn widen(&self, scalar: Scalar, x: Val<'c>) -> Val<'c> {
        let single = self.ty(Scalar::F32);
        match scalar {
            Scalar::BF16 => self.reinterpret(self.shl(self.resize(x, 32), 16), single),
            Scalar::F16 if self.converts(scalar) => {
                self.convert(Opcode::FPExt, self.reinterpret(x, self.half_ty(scalar)), single)
            }
            Scalar::F16 => {
                let bits = self.resize(x, 32);
                let magnitude = self.and(bits, 0x7fff);
                let subnormal =
                    self.fmul(self.convert(Opcode::SIToFP, magnitude, single), 1.0 / (1 << 24) as f64);
                let rebias = self.select(self.ult(magnitude, 0x7c00), self.u32(127 - 15), 255 - 31);
                let normal = self.add(self.shl(magnitude, 13), self.shl(rebias, 23));
                let is_subnormal = self.ult(magnitude, 0x400);
                let wide = self.select(is_subnormal, self.reinterpret(subnormal, self.int(32)), normal);
                self.reinterpret(self.or(wide, self.shl(self.and(bits, 0x8000), 16)), single)
            }
            _ => x,
        }
    }

    /// Undoes [`Emitter::widen`], rounding to the nearest even.
    pub fn narrow(&self, scalar: Scalar, x: Val<'c>) -> Val<'c> {
        let add_half = |bits, count: u64| {
            let last_kept = self.and(self.lshr(bits, count), 1);
            self.add(self.add(bits, (1 << (count - 1)) - 1), last_kept)
        };
        let shift_rounded = |bits, count| self.lshr(add_half(bits, count), count);
        let is_nan = || self.compare(Comparison::Ne, Scalar::F32, x, x);
        match scalar {
            Scalar::F16 | Scalar::BF16 if self.converts(scalar) => {
                self.reinterpret(self.convert(Opcode::FPTrunc, x, self.half_ty(scalar)), self.int(16))
            }
            Scalar::BF16 if self.target.model() == Model::Threads => {
                // One instruction packs the high halves of two words, so nothing needs shifting.
                let (bits, lanes) = (self.reinterpret(x, self.int(32)), width_of(x));
                let word = self.select(self.not(is_nan()), add_half(bits, 16), f32::NAN.to_bits());
                let halves = self.bitcast(word, self.vector(self.int(16), 2 * lanes));
                self.pick(halves, (0..lanes).map(|lane| 2 * lane + 1))
            }
            Scalar::BF16 => {
                let bits = self.reinterpret(x, self.int(32));
                let half = self.select(is_nan(), self.or(self.lshr(bits, 16), 0x40), shift_rounded(bits, 16));
                self.resize(half, 16)
            }
            Scalar::F16 => {
                let bits = self.reinterpret(x, self.int(32));
                let magnitude = self.and(bits, 0x7fff_ffff);
                // Adding 0.5 leaves the subnormal's bits at the bottom of the sum, rounded by the hardware.
                let sum = self.fadd(self.lanewise("llvm.fabs", [x]), 0.5);
                let subnormal = self.sub(self.reinterpret(sum, self.int(32)), 0.5f32.to_bits());
                let normal = self.umin(shift_rounded(self.sub(magnitude, (127 - 15) << 23), 13), 0x7c00);
                let number = self.select(self.ult(magnitude, (127 - 14) << 23), subnormal, normal);
                let nan = self.or(self.and(self.lshr(bits, 13), 0x3ff), 0x7e00);
                let unsigned = self.select(is_nan(), nan, number);
                self.resize(self.or(unsigned, self.and(self.lshr(bits, 16), 0x8000)), 16)
            }
            _ => x,
        }
    }
}
