//! PTX's fundamental types.

use super::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
    /// Two floats in one register, the first in the low half.
    Pair(Format),
}

impl Type {
    pub const PREDICATE: Self = Self { kind: Kind::Predicate, bits: 1 };
    pub const U32: Self = Self { kind: Kind::Unsigned, bits: 32 };
    pub const U64: Self = Self { kind: Kind::Unsigned, bits: 64 };

    /// The type called `name`, which has no leading dot.
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = match name {
            "pred" => return Some(Self::PREDICATE),
            "f16" => (Kind::Float(Format::F16), 16),
            "bf16" => (Kind::Float(Format::Bf16), 16),
            "f32" => (Kind::Float(Format::F32), 32),
            "f64" => (Kind::Float(Format::F64), 64),
            "f16x2" => (Kind::Pair(Format::F16), 32),
            "bf16x2" => (Kind::Pair(Format::Bf16), 32),
            "f32x2" => (Kind::Pair(Format::F32), 64),
            _ => {
                let kind = match name.as_bytes().first()? {
                    b'b' => Kind::Bits,
                    b'u' => Kind::Unsigned,
                    b's' => Kind::Signed,
                    _ => return None,
                };
                (kind, name[1..].parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?)
            }
        };
        Some(Self { kind, bits })
    }

    pub fn bytes(self) -> usize {
        self.bits as usize / 8
    }

    pub fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    /// The format of a float, or of each of a pair.
    pub fn format(self) -> Option<Format> {
        match self.kind {
            Kind::Float(format) | Kind::Pair(format) => Some(format),
            _ => None,
        }
    }

    /// `value`, truncated to the type's width.
    #[inline]
    pub fn truncate(self, value: u64) -> u64 {
        value & (u64::MAX >> (64 - self.bits))
    }

    /// `value`, truncated to the type's width and then sign-extended if the type is signed.
    #[inline]
    pub fn extend(self, value: u64) -> u64 {
        let sign = self.sign_bit();
        (self.truncate(value) ^ sign).wrapping_sub(sign)
    }

    /// The integer that `value` stands for in this type.
    #[inline]
    pub fn number(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.sign_bit())
    }

    /// A key that sorts in the same order as the integer does.
    #[inline]
    pub fn rank(self, value: u64) -> u64 {
        self.truncate(value) ^ self.sign_bit()
    }

    /// The type's nearest integer to `number`.
    pub fn saturate(self, number: i128) -> u64 {
        let least = -i128::from(self.sign_bit());
        number.clamp(least, least + i128::from(self.truncate(u64::MAX))) as u64
    }

    #[inline]
    fn sign_bit(self) -> u64 {
        u64::from(self.is_signed()) << (self.bits - 1)
    }
}
