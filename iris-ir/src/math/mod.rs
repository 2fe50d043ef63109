//! Iris's own `exp`, `log` and `tanh`.
//!
//! Each algorithm is written once, without branches, in operations that IEEE 754 defines exactly. It runs on Rust's
//! floats for the functions here, and on IR values for compiled kernels. So every device computes the same bits, except
//! for the sign and payload of a NaN. Infinities, signed zeros, NaN and subnormals are treated as in `std`.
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

use std::ops::{Add, BitAnd, Div, Mul, Shl, Shr, Sub};

use crate::ir::Comparison;

/// `e` to the power `x`.
pub fn exp_f32(x: f32) -> f32 {
    algorithms::exp(x)
}

/// `e` to the power `x`.
pub fn exp_f64(x: f64) -> f64 {
    algorithms::exp(x)
}

/// Two to the power `x`, as the CPU computes [`ApproxExp2`](crate::ir::UnaryOp::ApproxExp2).
pub fn exp2_f32(x: f32) -> f32 {
    algorithms::exp2(x)
}

/// The natural logarithm.
pub fn log_f32(x: f32) -> f32 {
    algorithms::log(x)
}

/// The natural logarithm.
pub fn log_f64(x: f64) -> f64 {
    algorithms::log(x)
}

/// The hyperbolic tangent.
pub fn tanh_f32(x: f32) -> f32 {
    algorithms::tanh(x)
}

/// The hyperbolic tangent.
pub fn tanh_f64(x: f64) -> f64 {
    algorithms::tanh(x)
}

/// What the algorithms compute with: a Rust float, or an IR value whose operations append instructions to a kernel.
trait Float: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// The unsigned integer of the same size. Its arithmetic wraps.
    type Bits: Copy
        + Add<Output = Self::Bits>
        + BitAnd<Output = Self::Bits>
        + Shl<usize, Output = Self::Bits>
        + Shr<usize, Output = Self::Bits>;

    fn format(self) -> &'static algorithms::Format;
    /// A constant of the same type as `self`.
    fn constant(self, value: f64) -> Self;
    /// A constant of the type of `self.to_bits()`.
    fn constant_bits(self, value: u64) -> Self::Bits;
    fn to_bits(self) -> Self::Bits;
    fn from_bits(bits: Self::Bits) -> Self;
    /// `self * factor + addend`, rounded once.
    fn fma(self, factor: Self, addend: Self) -> Self;
    /// See [`BinaryOp::Scale`](crate::ir::BinaryOp::Scale).
    fn scale(self, power: Self) -> Self;
    /// `then` if the comparison holds, else `otherwise`.
    fn select(test: (Self, Comparison, Self), then: Self, otherwise: Self) -> Self;
}
