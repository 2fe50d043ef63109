//! A seeded source of choices, whose sequence no dependency can change.

use iris_compiler::ir::{Constant, Scalar};

use crate::interpret::from_f64;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.word() % bound
    }

    pub fn percent(&mut self, chance: u64) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// Often a value at which arithmetic has an edge.
    pub fn constant(&mut self, scalar: Scalar) -> Constant {
        let any = u128::from(self.word()) << 64 | u128::from(self.word());
        let top = 1 << (8 * scalar.bytes() - 1);
        let bits = match self.below(10) {
            _ if scalar == Scalar::Bool => any & 1,
            0 => any,
            1 => self.pick(&[top, top - 1, top + 1, 1, u128::MAX]),
            2..=4 if scalar.is_float() => {
                let edges = [
                    0.0,
                    -0.0,
                    1.0,
                    -1.0,
                    0.5,
                    255.5,
                    3e9,
                    -1e19,
                    f64::INFINITY,
                    f64::NEG_INFINITY,
                    f64::NAN,
                ];
                from_f64(scalar, self.pick(&edges))
            }
            _ if scalar.is_float() => from_f64(scalar, (self.below(20_000) as f64 - 8_000.0) / 777.0),
            2..=5 => self.pick(&[0, 1, 2, u128::MAX]),
            _ => u128::from(self.below(200)).wrapping_sub(40),
        };
        Constant::new(scalar, bits)
    }
}
