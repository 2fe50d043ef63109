//! The IR's pure operations, on scalars and on vectors of any width.

use inkwell::values::FastMathFlags;
use inkwell::{FloatPredicate, IntPredicate};

use super::emit::instruction;
use super::vector::width_of;
use super::{Emitter, Val, ok, reject};
use crate::ir::{BinaryOp, Comparison, Scalar, UnaryOp, Until};

impl<'c> Emitter<'c> {
    pub fn unary(&self, op: UnaryOp, scalar: Scalar, x: Val<'c>) -> Val<'c> {
        // These intrinsics take a flag that would make their result poison for zero or for the least integer.
        let total = |name| self.overloaded(name, &[x.get_type()], &[x, self.bool(false)]);
        match op {
            UnaryOp::Neg if scalar.is_half() => self.xor(x, 0x8000),
            UnaryOp::Abs if scalar.is_half() => self.and(x, 0x7fff),
            _ if scalar.is_half() => self.narrow(scalar, self.unary(op, Scalar::F32, self.widen(scalar, x))),
            UnaryOp::Neg => match x {
                Val::FloatValue(float) => ok(self.builder.build_float_neg(float, "")).into(),
                Val::VectorValue(x) if scalar.is_float() => ok(self.builder.build_float_neg(x, "")).into(),
                _ => self.neg(x),
            },
            UnaryOp::Abs if scalar.is_float() => self.lanewise("llvm.fabs", [x]),
            UnaryOp::Abs if scalar.is_signed() => total("llvm.abs"),
            UnaryOp::Abs => x,
            UnaryOp::Not => self.not(x),
            UnaryOp::CountOnes => self.lanewise("llvm.ctpop", [x]),
            UnaryOp::LeadingZeros => total("llvm.ctlz"),
            UnaryOp::TrailingZeros => total("llvm.cttz"),
            UnaryOp::Floor => self.lanewise("llvm.floor", [x]),
            UnaryOp::Ceil => self.lanewise("llvm.ceil", [x]),
            UnaryOp::Trunc => self.lanewise("llvm.trunc", [x]),
            UnaryOp::Sqrt => self.lanewise("llvm.sqrt", [x]),
            UnaryOp::Exp | UnaryOp::Log | UnaryOp::Tanh | UnaryOp::ApproxExp2 => reject(format!("{op:?}")),
        }
    }

    pub fn binary(&self, op: BinaryOp, scalar: Scalar, x: Val<'c>, y: Val<'c>) -> Val<'c> {
        if scalar.is_half() {
            let [x, y] = [x, y].map(|half| self.widen(scalar, half));
            self.narrow(scalar, self.float_binary(op, Scalar::F32, x, y))
        } else if scalar.is_float() {
            self.float_binary(op, scalar, x, y)
        } else {
            self.integer_binary(op, scalar, x, y)
        }
    }

    fn float_binary(&self, op: BinaryOp, scalar: Scalar, x: Val<'c>, y: Val<'c>) -> Val<'c> {
        // A minimum or maximum of zeros may have either sign. `minnum` is unfit, as it lets a signalling NaN win.
        let either_zero = |name| {
            let result = self.lanewise(name, [x, y]);
            ok(instruction(result).set_fast_math_flags(FastMathFlags::NoSignedZeros));
            result
        };
        match op {
            BinaryOp::Add => self.fadd(x, y),
            BinaryOp::Sub => self.fsub(x, y),
            BinaryOp::Mul => self.fmul(x, y),
            BinaryOp::Div => self.fdiv(x, y),
            BinaryOp::Rem => self.each_lane([x, y], |operands| self.float_remainder(scalar, operands)),
            BinaryOp::Min => either_zero("llvm.minimumnum"),
            BinaryOp::Max => either_zero("llvm.maximumnum"),
            BinaryOp::Minimum | BinaryOp::Maximum if self.is_host() => {
                // x86's minimum and maximum return `x` if either operand is a NaN. If `y` is the NaN, setting
                // every bit of the result makes it a NaN too.
                let [x, y] = self.broadcast([x, y]);
                let wins = if op == BinaryOp::Minimum { FloatPredicate::OLT } else { FloatPredicate::OGT };
                let (best, bits) = (self.select(self.fcmp(wins, y, x), y, x), 8 * scalar.bytes());
                let nan = self.resize_signed(self.fcmp(FloatPredicate::UNO, y, y), bits);
                self.bitcast(self.or(self.reinterpret(best, self.int(bits)), nan), best.get_type())
            }
            BinaryOp::Minimum => either_zero("llvm.minimum"),
            BinaryOp::Maximum => either_zero("llvm.maximum"),
            BinaryOp::Scale => self.scale(scalar, self.broadcast([x, y])),
            _ => reject(format!("{op:?} of floats")),
        }
    }

    /// `x * 2^power`. AVX-512 has an instruction for it. Other targets multiply by two factors, because one float
    /// cannot hold every power that leads to a subnormal or to infinity.
    fn scale(&self, scalar: Scalar, [x, power]: [Val<'c>; 2]) -> Val<'c> {
        let (suffix, fraction_bits, bias) =
            if scalar == Scalar::F64 { ("pd", 52, 1023) } else { ("ps", 23, 127) };
        let lanes = width_of(x);
        if self.target.vector_bytes() == 64 && lanes * scalar.bytes() == 64 {
            let (every_lane, current_rounding) = (self.const_int(self.int(lanes), u128::MAX), self.u32(4));
            let name = format!("llvm.x86.avx512.mask.scalef.{suffix}.512");
            return self.intrinsic(&name, &[x, power, x, every_lane, current_rounding]);
        }
        // A float as large as `rounder` has no fraction. So the sum's low bits hold the power plus two biases.
        let rounder = self.const_float(x.get_type(), ((3_u64 << (fraction_bits - 1)) + 2 * bias) as f64);
        let bits = |float| self.reinterpret(float, self.int(8 * scalar.bytes()));
        let both = self.shl(bits(self.fadd(power, rounder)), fraction_bits);
        // The second factor covers half of the exponent range, which keeps the first product exact.
        let [down, up] = [bias / 2, bias + bias / 2]
            .map(|exponent| self.const_int(both.get_type(), (exponent << fraction_bits).into()));
        let last = self.select(self.slt(bits(power), 0), down, up);
        let multiply = |x: Val<'c>, factor| self.fmul(x, self.bitcast(factor, x.get_type()));
        multiply(multiply(x, self.sub(both, last)), last)
    }

    fn integer_binary(&self, op: BinaryOp, scalar: Scalar, x: Val<'c>, y: Val<'c>) -> Val<'c> {
        let amount = || self.and(y, 8 * scalar.bytes() - 1);
        match (op, scalar.is_signed()) {
            (BinaryOp::Add, _) => self.add(x, y),
            (BinaryOp::Sub, _) => self.sub(x, y),
            (BinaryOp::Mul, _) => self.mul(x, y),
            (BinaryOp::Div | BinaryOp::Rem, _) => self.divide(op, scalar, x, y),
            (BinaryOp::And, _) => self.and(x, y),
            (BinaryOp::Or, _) => self.or(x, y),
            (BinaryOp::Xor, _) => self.xor(x, y),
            (BinaryOp::Shl, _) => self.shl(x, amount()),
            (BinaryOp::Shr, true) => self.ashr(x, amount()),
            (BinaryOp::Shr, false) => self.lshr(x, amount()),
            (BinaryOp::Min, true) => self.smin(x, y),
            (BinaryOp::Min, false) => self.umin(x, y),
            (BinaryOp::Max, true) => self.smax(x, y),
            (BinaryOp::Max, false) => self.umax(x, y),
            (BinaryOp::SaturatingAdd, true) => self.lanewise("llvm.sadd.sat", [x, y]),
            (BinaryOp::SaturatingAdd, false) => self.lanewise("llvm.uadd.sat", [x, y]),
            (BinaryOp::SaturatingSub, true) => self.lanewise("llvm.ssub.sat", [x, y]),
            (BinaryOp::SaturatingSub, false) => self.saturating_sub(x, y),
            (BinaryOp::Minimum | BinaryOp::Maximum | BinaryOp::Scale, _) => {
                reject(format!("{op:?} of integers"))
            }
        }
    }

    /// An integer quotient or remainder. In a lane where the division would trap, it divides by one instead.
    fn divide(&self, op: BinaryOp, scalar: Scalar, x: Val<'c>, y: Val<'c>) -> Val<'c> {
        let mut traps = self.eq(y, 0);
        if scalar.is_signed() {
            let least = self.const_int(x.get_type(), 1 << (8 * scalar.bytes() - 1));
            traps = self.or(traps, self.and(self.eq(x, least), self.eq(self.not(y), 0)));
        }
        let y = self.select(self.not(traps), y, 1);
        if scalar.bytes() == 16 {
            let quotient = self.each_lane([x, y], |operands| self.wide_quotient(scalar, operands));
            return if op == BinaryOp::Div { quotient } else { self.sub(x, self.mul(quotient, y)) };
        }
        match (op, scalar.is_signed()) {
            (BinaryOp::Div, true) => self.sdiv(x, y),
            (BinaryOp::Div, false) => self.udiv(x, y),
            (_, true) => self.srem(x, y),
            (_, false) => self.urem(x, y),
        }
    }

    pub fn compare(&self, comparison: Comparison, scalar: Scalar, x: Val<'c>, y: Val<'c>) -> Val<'c> {
        use {FloatPredicate as F, IntPredicate as I};
        let (float, signed, unsigned) = match comparison {
            Comparison::Eq => (F::OEQ, I::EQ, I::EQ),
            Comparison::Ne => (F::UNE, I::NE, I::NE),
            Comparison::Lt => (F::OLT, I::SLT, I::ULT),
            Comparison::Le => (F::OLE, I::SLE, I::ULE),
            Comparison::Gt => (F::OGT, I::SGT, I::UGT),
            Comparison::Ge => (F::OGE, I::SGE, I::UGE),
        };
        if scalar.is_float() {
            self.fcmp(float, self.widen(scalar, x), self.widen(scalar, y))
        } else {
            self.icmp(if scalar.is_signed() { signed } else { unsigned }, x, y)
        }
    }

    /// The compiled form of [`Until::is_met`].
    pub fn is_met(&self, until: Until, scalar: Scalar, seen: Val<'c>, value: Val<'c>) -> Val<'c> {
        let width = 8 * scalar.bytes();
        match until {
            Until::Holds(comparison) => self.compare(comparison, scalar, seen, value),
            Until::Reached => self.eq(self.lshr(self.sub(seen, value), width - 1), 0),
            Until::Bits(mask) => self.eq(self.and(self.xor(seen, value), mask & u64::MAX >> (64 - width)), 0),
            _ => reject(format!("a wait until {until:?}")),
        }
    }

    pub fn fma(&self, scalar: Scalar, operands: [Val<'c>; 3]) -> Val<'c> {
        let operands = operands.map(|x| self.widen(scalar, x));
        let lacks_instruction = self.target.cpu_level().is_some_and(|level| !level.has("fma"));
        if lacks_instruction && scalar != Scalar::F64 {
            return self.narrow(scalar, self.fma_by_doubles(operands));
        }
        self.narrow(scalar, self.lanewise("llvm.fma", operands))
    }

    /// An `f32` FMA for a CPU that has none, where LLVM would call libm for each lane. The product is exact as an
    /// `f64`. The sum is rounded to odd, so that rounding it again to `f32` gives the right result.
    fn fma_by_doubles(&self, operands: [Val<'c>; 3]) -> Val<'c> {
        let [a, b, c] = self.broadcast(operands).map(|x| self.cast(Scalar::F32, Scalar::F64, x));
        let product = self.fmul(a, b);
        let sum = self.fadd(product, c);
        // Knuth's two-sum.
        let from_c = self.fsub(sum, product);
        let error = self.fadd(self.fsub(product, self.fsub(sum, from_c)), self.fsub(c, from_c));

        let [bits, error_bits] = [sum, error].map(|x| self.reinterpret(x, self.int(64)));
        let towards_zero = self.sub(bits, self.lshr(self.xor(bits, error_bits), 63));
        let odd = self.select(self.fcmp(FloatPredicate::ONE, error, 0.0), self.or(towards_zero, 1), bits);
        self.cast(Scalar::F64, Scalar::F32, self.reinterpret(odd, self.ty(Scalar::F64)))
    }
}
