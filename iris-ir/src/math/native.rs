//! Runs the algorithms on Rust's floats.

use std::num::Wrapping;

use super::Float;
use super::algorithms::{DOUBLE, Format, SINGLE};
use crate::ir::Comparison;

macro_rules! impl_float {
    ($float:ty, $bits:ty, $format:ident) => {
        impl Float for $float {
            type Bits = Wrapping<$bits>;

            fn format(self) -> &'static Format {
                &$format
            }
            fn constant(self, value: f64) -> Self {
                value as Self
            }
            fn constant_bits(self, value: u64) -> Self::Bits {
                Wrapping(value as $bits)
            }
            fn to_bits(self) -> Self::Bits {
                Wrapping(<$float>::to_bits(self))
            }
            fn from_bits(bits: Self::Bits) -> Self {
                <$float>::from_bits(bits.0)
            }
            fn fma(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }
            fn scale(self, power: Self) -> Self {
                let (power, bias) = (power as i64, $format.bias as i64);
                let two_to = |power: i64| Self::from_bits(((power + bias) as $bits) << $format.fraction_bits);
                self * two_to(power / 2) * two_to(power - power / 2)
            }
            fn select((a, comparison, b): (Self, Comparison, Self), then: Self, otherwise: Self) -> Self {
                if comparison.holds(a, b) { then } else { otherwise }
            }
        }
    };
}

impl_float!(f32, u32, SINGLE);
impl_float!(f64, u64, DOUBLE);
