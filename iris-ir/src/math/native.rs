//! Runs the algorithms on Rust's floats.

use super::algorithms::{DOUBLE, Format, SINGLE};
use super::{Arithmetic, Test};

macro_rules! native {
    ($name:ident, $float:ty, $bits:ty, $format:ident) => {
        pub(super) struct $name;

        impl Arithmetic for $name {
            type Float = $float;
            type Bits = $bits;

            fn format(&self) -> &'static Format {
                &$format
            }
            fn float(&mut self, value: f64) -> $float {
                value as $float
            }
            fn add(&mut self, a: $float, b: $float) -> $float {
                a + b
            }
            fn sub(&mut self, a: $float, b: $float) -> $float {
                a - b
            }
            fn mul(&mut self, a: $float, b: $float) -> $float {
                a * b
            }
            fn div(&mut self, a: $float, b: $float) -> $float {
                a / b
            }
            fn fma(&mut self, a: $float, b: $float, c: $float) -> $float {
                a.mul_add(b, c)
            }
            fn scale(&mut self, a: $float, power: $float) -> $float {
                let (power, bias) = (power as i64, $format.bias as i64);
                let two_to =
                    |power: i64| <$float>::from_bits(((power + bias) as $bits) << $format.fraction_bits);
                a * two_to(power / 2) * two_to(power - power / 2)
            }
            fn choose(
                &mut self,
                (a, comparison, b): Test<$float>,
                then: $float,
                otherwise: $float,
            ) -> $float {
                if comparison.holds(a, b) { then } else { otherwise }
            }
            fn bits_of(&mut self, a: $float) -> $bits {
                a.to_bits()
            }
            fn with_bits(&mut self, a: $bits) -> $float {
                <$float>::from_bits(a)
            }
            fn bits(&mut self, value: u64) -> $bits {
                value as $bits
            }
            fn add_bits(&mut self, a: $bits, b: $bits) -> $bits {
                a.wrapping_add(b)
            }
            fn and(&mut self, a: $bits, mask: u64) -> $bits {
                a & mask as $bits
            }
            fn shl(&mut self, a: $bits, by: u32) -> $bits {
                a << by
            }
            fn shr(&mut self, a: $bits, by: u32) -> $bits {
                a >> by
            }
        }
    };
}

native!(Single, f32, u32, SINGLE);
native!(Double, f64, u64, DOUBLE);
