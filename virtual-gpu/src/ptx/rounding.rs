//! Floating-point formats, and correct rounding into each.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    /// The modifiers that round to a float.
    pub const TO_FLOAT: [(&str, Self); 4] =
        [("rn", Self::NearestEven), ("rz", Self::TowardZero), ("rm", Self::Down), ("rp", Self::Up)];

    /// The modifiers that round to a whole number.
    pub const TO_INTEGER: [(&str, Self); 4] =
        [("rni", Self::NearestEven), ("rzi", Self::TowardZero), ("rmi", Self::Down), ("rpi", Self::Up)];

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::TowardZero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

impl Format {
    /// The bits of the exponent and of the fraction.
    fn widths(self) -> (u32, u32) {
        match self {
            Self::F16 => (5, 10),
            Self::Bf16 => (8, 7),
            Self::F32 => (8, 23),
            Self::F64 => (11, 52),
        }
    }

    pub fn sign_bit(self) -> u64 {
        let (exponent, fraction) = self.widths();
        1 << (exponent + fraction)
    }

    fn infinity(self) -> u64 {
        self.sign_bit() - (1 << self.widths().1)
    }

    /// The NaN that instructions give.
    pub fn canonical_nan(self) -> u64 {
        self.sign_bit() - 1
    }

    /// `bits`, or a zero of the same sign if it is subnormal.
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign_bit() } else { bits }
    }

    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => half::f16::from_bits(bits as u16).to_f64_const(),
            Self::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    #[inline]
    pub fn encode(self, value: f64, rounding: Rounding) -> u64 {
        match (self, rounding) {
            _ if value.is_nan() => self.canonical_nan(),
            (Self::F64, _) => value.to_bits(),
            (Self::F32, Rounding::NearestEven) => (value as f32).to_bits().into(),
            _ if value.is_infinite() => self.infinity() | if value < 0.0 { self.sign_bit() } else { 0 },
            _ => {
                let (exponent, fraction) = (value.to_bits() >> 52 & 0x7ff, value.to_bits() & ((1 << 52) - 1));
                let significand = fraction | u64::from(exponent != 0) << 52;
                self.round(value.is_sign_negative(), significand, exponent.max(1) as i32 - 1075, rounding)
            }
        }
    }

    /// Rounds `significand * 2^exponent`, with a sign.
    pub fn round(self, is_negative: bool, significand: u64, exponent: i32, rounding: Rounding) -> u64 {
        let (exponent_bits, fraction_bits) = self.widths();
        let sign = if is_negative { self.sign_bit() } else { 0 };
        let Some(top) = significand.checked_ilog2() else { return sign };
        // The exponent of the last bit that is kept. It is smallest for subnormals.
        let least_unit = 2 - (1 << (exponent_bits - 1)) - fraction_bits as i32;
        let unit = (exponent + top as i32 - fraction_bits as i32).max(least_unit);
        // The value in units of that bit, with 64 bits after the point. All values far below one unit round alike.
        let scaled = match 64 + exponent - unit {
            ..0 => 1,
            shift => u128::from(significand) << shift,
        };
        let (kept, lost) = ((scaled >> 64) as u64, scaled as u64);
        let is_outward = rounding == if is_negative { Rounding::Down } else { Rounding::Up };
        let rounds_up = match rounding {
            Rounding::NearestEven => lost > 1 << 63 || (lost == 1 << 63 && kept & 1 == 1),
            _ => is_outward && lost != 0,
        };
        // The leading bit of `kept` carries into the exponent, as does a rounding that overflows the fraction.
        let magnitude = (((unit - least_unit) as u64) << fraction_bits) + kept + u64::from(rounds_up);
        let overflows_to_infinity = rounding == Rounding::NearestEven || is_outward;
        sign | magnitude.min(self.infinity() - u64::from(!overflows_to_infinity))
    }
}

/// `a + b`, rounded to odd: an inexact sum gets an odd last bit. Rounding that again to a narrower format gives the
/// same result as rounding the exact sum.
#[inline]
pub fn sticky_sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = a + b;
    if sum == 0.0 && rounding == Rounding::Down {
        return -(-a - b);
    }
    // Knuth's two-sum gives the exact error.
    let b_part = sum - a;
    let error = (a - (sum - b_part)) + (b - b_part);
    match sum.is_finite() && sum.to_bits() & 1 == 0 {
        true if error > 0.0 => sum.next_up(),
        true if error < 0.0 => sum.next_down(),
        _ => sum,
    }
}

#[cfg(test)]
mod tests {
    use super::{Format, Rounding};

    #[test]
    fn rounding_agrees_with_the_host() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let (single, integer) = (f32::from_bits(random.u32(..)), random.u64(..) >> random.u32(..64));
            let nearest = |format: Format| format.encode(single.into(), Rounding::NearestEven);
            if !single.is_nan() {
                assert_eq!(
                    nearest(Format::F16),
                    u64::from(half::f16::from_f32(single).to_bits()),
                    "{single:e}"
                );
                assert_eq!(
                    nearest(Format::Bf16),
                    u64::from(half::bf16::from_f32(single).to_bits()),
                    "{single:e}"
                );
                assert_eq!(
                    Format::Bf16.encode(single.into(), Rounding::TowardZero),
                    u64::from(single.to_bits() >> 16)
                );
            }
            let nearest = |format: Format| format.round(false, integer, 0, Rounding::NearestEven);
            assert_eq!(nearest(Format::F32), u64::from((integer as f32).to_bits()));
            assert_eq!(nearest(Format::F64), (integer as f64).to_bits());
        }
    }

    #[test]
    fn directed_roundings_at_the_ends_of_the_range() {
        let all = |value| Rounding::TO_FLOAT.map(|(_, rounding)| Format::F16.encode(value, rounding));
        assert_eq!(all(1e9), [0x7c00, 0x7bff, 0x7bff, 0x7c00]);
        assert_eq!(all(-1e-300), [0x8000, 0x8000, 0x8001, 0x8000]);
    }
}
