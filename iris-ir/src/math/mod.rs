//! Iris's own `exp`, `log` and `tanh`.
//!
//! Each is written once, without branches, in operations that IEEE 754 defines exactly. The functions here
//! evaluate that text and the compiler emits it, so every device gives the same bits (a NaN's sign and payload
//! aside). Infinities, signed zeros, NaN and subnormal arguments and results are treated as in `std`.
//!
//! Errors are in units in the last place, against `f64` for `f32` and against 90 bits for `f64`:
//!
//! | Function | Bound | Worst of every `f32` | Worst of 150,000 random `f64` |
//! |---|---|---|---|
//! | `exp` | 1 | 0.97 | 0.88 |
//! | `log` | 1 | 0.86 | 0.80 |
//! | `tanh` | 3 | 2.46 | 2.41 |
//!
//! The 16-bit floats use the `f32` functions and round the result.

mod algorithms;
mod emit;
mod native;

pub use crate::rounding::{float_to_odd, integer_to_odd};
pub(crate) use emit::emit;

use crate::ir::Comparison;
use native::{Double, Single};

/// `e` to the power `x`.
pub fn exp_f32(x: f32) -> f32 {
    algorithms::exp(&mut Single, x)
}

/// `e` to the power `x`.
pub fn exp_f64(x: f64) -> f64 {
    algorithms::exp(&mut Double, x)
}

/// The natural logarithm.
pub fn log_f32(x: f32) -> f32 {
    algorithms::log(&mut Single, x)
}

/// The natural logarithm.
pub fn log_f64(x: f64) -> f64 {
    algorithms::log(&mut Double, x)
}

/// The hyperbolic tangent.
pub fn tanh_f32(x: f32) -> f32 {
    algorithms::tanh(&mut Single, x)
}

/// The hyperbolic tangent.
pub fn tanh_f64(x: f64) -> f64 {
    algorithms::tanh(&mut Double, x)
}

/// The operations that the algorithms are made of: done at once, or appended to a kernel.
trait Arithmetic {
    type Float: Copy;
    /// The unsigned integer of the float's size. Its arithmetic wraps.
    type Bits: Copy;

    fn format(&self) -> &'static algorithms::Format;
    fn float(&mut self, value: f64) -> Self::Float;
    fn add(&mut self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(&mut self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(&mut self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(&mut self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn fma(&mut self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// As [`BinaryOp::Scale`](crate::ir::BinaryOp::Scale).
    fn scale(&mut self, a: Self::Float, power: Self::Float) -> Self::Float;
    /// `then` if `test` holds, else `otherwise`.
    fn choose(&mut self, test: Test<Self::Float>, then: Self::Float, otherwise: Self::Float) -> Self::Float;

    fn bits_of(&mut self, a: Self::Float) -> Self::Bits;
    fn with_bits(&mut self, a: Self::Bits) -> Self::Float;
    fn bits(&mut self, value: u64) -> Self::Bits;
    fn add_bits(&mut self, a: Self::Bits, b: Self::Bits) -> Self::Bits;
    fn and(&mut self, a: Self::Bits, mask: u64) -> Self::Bits;
    fn shl(&mut self, a: Self::Bits, by: u32) -> Self::Bits;
    fn shr(&mut self, a: Self::Bits, by: u32) -> Self::Bits;
}

type Test<Float> = (Float, Comparison, Float);
