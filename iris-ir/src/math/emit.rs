//! Writes the algorithms out as IR.

use super::algorithms::{self, DOUBLE, Format, SINGLE};
use super::{Arithmetic, Test};
use crate::ir::{BinaryOp, Builder, Constant, Op, Scalar, UnaryOp, Value};

/// Appends `function(x)` as simpler operations. Gives `None` for a function that needs no algorithm.
pub(crate) fn emit(builder: &mut Builder, function: UnaryOp, x: Value) -> Option<Value> {
    let algorithm = match function {
        UnaryOp::Exp => algorithms::exp,
        UnaryOp::Log => algorithms::log,
        UnaryOp::Tanh => algorithms::tanh,
        _ => return None,
    };
    let scalar = builder.scalar_of(x);
    let (float, bits, format) = match scalar {
        Scalar::F64 => (Scalar::F64, Scalar::U64, &DOUBLE),
        _ => (Scalar::F32, Scalar::U32, &SINGLE),
    };
    let x = builder.cast(x, float);
    let mut emitter = Emitter { builder, float, bits, format };
    let result = algorithm(&mut emitter, x);
    Some(emitter.builder.cast(result, scalar))
}

struct Emitter<'a> {
    builder: &'a mut Builder,
    float: Scalar,
    bits: Scalar,
    format: &'static Format,
}

impl Emitter<'_> {
    fn with_constant(&mut self, op: BinaryOp, a: Value, constant: u64) -> Value {
        let constant = self.bits(constant);
        self.builder.binary(op, a, constant)
    }
}

impl Arithmetic for Emitter<'_> {
    type Float = Value;
    type Bits = Value;

    fn format(&self) -> &'static Format {
        self.format
    }
    fn float(&mut self, value: f64) -> Value {
        self.builder.constant(Constant::rounded(self.float, value))
    }
    fn add(&mut self, a: Value, b: Value) -> Value {
        self.builder.binary(BinaryOp::Add, a, b)
    }
    fn sub(&mut self, a: Value, b: Value) -> Value {
        self.builder.binary(BinaryOp::Sub, a, b)
    }
    fn mul(&mut self, a: Value, b: Value) -> Value {
        self.builder.binary(BinaryOp::Mul, a, b)
    }
    fn div(&mut self, a: Value, b: Value) -> Value {
        self.builder.binary(BinaryOp::Div, a, b)
    }
    fn fma(&mut self, a: Value, b: Value, c: Value) -> Value {
        self.builder.lanewise(Op::Fma(a, b, c), self.float)
    }
    fn scale(&mut self, a: Value, power: Value) -> Value {
        self.builder.binary(BinaryOp::Scale, a, power)
    }
    fn choose(&mut self, (a, comparison, b): Test<Value>, then: Value, otherwise: Value) -> Value {
        let holds = self.builder.compare(comparison, a, b);
        self.builder.select(holds, then, otherwise)
    }
    fn bits_of(&mut self, a: Value) -> Value {
        self.builder.lanewise(Op::Bitcast(a), self.bits)
    }
    fn with_bits(&mut self, a: Value) -> Value {
        self.builder.lanewise(Op::Bitcast(a), self.float)
    }
    fn bits(&mut self, value: u64) -> Value {
        self.builder.constant(Constant::new(self.bits, value.into()))
    }
    fn add_bits(&mut self, a: Value, b: Value) -> Value {
        self.add(a, b)
    }
    fn and(&mut self, a: Value, mask: u64) -> Value {
        self.with_constant(BinaryOp::And, a, mask)
    }
    fn shl(&mut self, a: Value, by: u32) -> Value {
        self.with_constant(BinaryOp::Shl, a, by.into())
    }
    fn shr(&mut self, a: Value, by: u32) -> Value {
        self.with_constant(BinaryOp::Shr, a, by.into())
    }
}
