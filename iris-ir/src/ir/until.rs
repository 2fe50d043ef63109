//! The conditions that end a wait.

use strum::{Display, EnumString};

use super::{BinaryOp, Builder, Comparison, Constant, Scalar, Value};

/// How a wait tests the integer that it has seen against the value that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Until {
    /// The comparison holds.
    Holds(Comparison),
    /// A counter that may wrap has reached the value, or is past it by less than half of its type's range.
    Reached,
    /// The two are equal in the bits of this mask.
    Bits(u64),
}

/// Which of a tile's live lanes must pass the test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Quorum {
    All,
    Any,
}

impl From<Comparison> for Until {
    fn from(comparison: Comparison) -> Self {
        Self::Holds(comparison)
    }
}

impl Until {
    /// Whether the condition holds between two integers of type `element`, given their bits.
    #[doc(hidden)]
    pub fn is_met(self, element: Scalar, seen: u128, value: u128) -> bool {
        let [seen, value] = [seen, value].map(|bits| Constant::new(element, bits));
        let width = 8 * element.bytes();
        match self {
            Self::Holds(comparison) if element.is_signed() => comparison.holds(seen.signed(), value.signed()),
            Self::Holds(comparison) => comparison.holds(seen.bits, value.bits),
            Self::Reached => seen.bits.wrapping_sub(value.bits) >> (width - 1) & 1 == 0,
            Self::Bits(mask) => (seen.bits ^ value.bits) & u128::from(mask) == 0,
        }
    }

    /// Appends the test of [`is_met`](Self::is_met), for scalars or tiles.
    #[doc(hidden)]
    pub fn emit(self, builder: &mut Builder, seen: Value, value: Value) -> Value {
        let element = builder.scalar_of(seen);
        let (op, mask) = match self {
            Self::Holds(comparison) => return builder.compare(comparison, seen, value),
            Self::Reached => (BinaryOp::Sub, 1 << (8 * element.bytes() - 1)),
            Self::Bits(mask) => (BinaryOp::Xor, mask.into()),
        };
        let [mask, zero] = [mask, 0].map(|bits| builder.constant(Constant::new(element, bits)));
        let difference = builder.binary(op, seen, value);
        let tested = builder.binary(BinaryOp::And, difference, mask);
        builder.compare(Comparison::Eq, tested, zero)
    }
}
