//! Runs the algorithms on IR values, which appends them to a kernel.

use std::cell::RefCell;
use std::ops;

use super::Float;
use super::algorithms::{self, DOUBLE, Format, SINGLE};
use crate::ir::{BinaryOp, Builder, Comparison, Constant, Op, Scalar, UnaryOp, Value};

/// Appends `function(x)` as simpler operations. Returns `None` for a function that needs no algorithm.
pub(crate) fn emit(builder: &mut Builder, function: UnaryOp, x: Value) -> Option<Value> {
    let scalar = builder.scalar_of(x);
    let (float, bits) =
        if scalar == Scalar::F64 { (scalar, Scalar::U64) } else { (Scalar::F32, Scalar::U32) };
    let builder = &RefCell::new(builder);
    let algorithm = match function {
        UnaryOp::Exp => algorithms::exp,
        UnaryOp::ApproxExp2 => algorithms::exp2,
        UnaryOp::Log => algorithms::log,
        UnaryOp::Tanh => algorithms::tanh,
        _ => return None,
    };
    let result: Staged = algorithm(Staged { builder, value: x, float, bits }.build(|b| b.cast(x, float)));
    Some(builder.borrow_mut().cast(result.value, scalar))
}

/// A value of the kernel that is being built. Its element type is `float` or `bits`.
#[derive(Clone, Copy)]
struct Staged<'a, 'b> {
    builder: &'a RefCell<&'b mut Builder>,
    value: Value,
    float: Scalar,
    bits: Scalar,
}

impl Staged<'_, '_> {
    fn build(self, append: impl FnOnce(&mut Builder) -> Value) -> Self {
        Self { value: append(&mut self.builder.borrow_mut()), ..self }
    }
}

macro_rules! impl_operator {
    ($trait:ident, $method:ident, $op:ident) => {
        impl_operator!($trait, $method, $op, Self, |_, right: Self| right);
    };
    ($trait:ident, $method:ident, $op:ident, $right:ty, $stage:expr) => {
        impl ops::$trait<$right> for Staged<'_, '_> {
            type Output = Self;

            fn $method(self, right: $right) -> Self {
                let right = $stage(self, right).value;
                self.build(|b| b.binary(BinaryOp::$op, self.value, right))
            }
        }
    };
}

impl_operator!(Add, add, Add);
impl_operator!(Sub, sub, Sub);
impl_operator!(Mul, mul, Mul);
impl_operator!(Div, div, Div);
impl_operator!(BitAnd, bitand, And);
impl_operator!(Shl, shl, Shl, usize, |left: Self, by| left.constant_bits(by as u64));
impl_operator!(Shr, shr, Shr, usize, |left: Self, by| left.constant_bits(by as u64));

impl Float for Staged<'_, '_> {
    type Bits = Self;

    fn format(self) -> &'static Format {
        if self.float == Scalar::F64 { &DOUBLE } else { &SINGLE }
    }
    fn constant(self, value: f64) -> Self {
        self.build(|b| b.constant(Constant::rounded(self.float, value)))
    }
    fn constant_bits(self, value: u64) -> Self {
        self.build(|b| b.constant(Constant::new(self.bits, value.into())))
    }
    fn to_bits(self) -> Self {
        self.build(|b| b.lanewise(Op::Bitcast(self.value), self.bits))
    }
    fn from_bits(bits: Self) -> Self {
        bits.build(|b| b.lanewise(Op::Bitcast(bits.value), bits.float))
    }
    fn fma(self, factor: Self, addend: Self) -> Self {
        self.build(|b| b.lanewise(Op::Fma(self.value, factor.value, addend.value), self.float))
    }
    fn scale(self, power: Self) -> Self {
        self.build(|b| b.binary(BinaryOp::Scale, self.value, power.value))
    }
    fn select((left, comparison, right): (Self, Comparison, Self), then: Self, otherwise: Self) -> Self {
        let holds = left.build(|b| b.compare(comparison, left.value, right.value));
        left.build(|b| b.select(holds.value, then.value, otherwise.value))
    }
}
