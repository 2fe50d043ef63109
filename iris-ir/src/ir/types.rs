//! The types of values, and constants.

use strum::{Display, EnumString, IntoStaticStr};

use crate::rounding::float_to_odd;

/// An element type. Rust's `usize` and `isize` are `U64` and `I64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Scalar {
    /// One byte in memory: stored as 0 or 1, and any other byte loads as true.
    Bool,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F16,
    BF16,
    F32,
    F64,
    /// An address in device memory. Never the element of a tile or of an access.
    Ptr,
}

impl Scalar {
    /// Its size in memory.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::Ptr => 8,
            Self::I128 | Self::U128 => 16,
        }
    }

    /// Whether it is a signed integer.
    pub const fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64 | Self::I128)
    }

    /// Whether it is an integer of either sign.
    pub const fn is_integer(self) -> bool {
        self.is_signed() || matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::U128)
    }

    /// Whether it is a float of any width.
    pub const fn is_float(self) -> bool {
        self.is_half() || matches!(self, Self::F32 | Self::F64)
    }

    /// Whether it is a 16-bit float. These compute in `f32` and round after each operation.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether it is an integer or a float.
    pub const fn is_number(self) -> bool {
        self.is_integer() || self.is_float()
    }

    /// Its name in Rust and in the IR's text.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The size of a tile, whose lanes are numbered row by row. A 1-D tile is one row. The sizes may be any positive numbers,
/// up to [`MAX_TILE_LANES`](crate::abi::MAX_TILE_LANES) lanes in all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Shape {
    pub rows: u32,
    pub cols: u32,
}

impl Shape {
    /// The shape of a 1-D tile.
    pub const fn line(lanes: u32) -> Self {
        Self { rows: 1, cols: lanes }
    }

    /// The shape of the tile that holds a matrix of this size: a single column is stored as a row.
    pub const fn laid_out(self) -> Self {
        if self.cols == 1 { Self::line(self.rows) } else { self }
    }

    /// The shape with rows and columns exchanged.
    pub const fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows }
    }

    /// The number of lanes.
    pub const fn lanes(self) -> u32 {
        self.rows * self.cols
    }
}

/// A scalar, or a tile of scalars.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The element type.
    pub scalar: Scalar,
    /// `None` for a scalar.
    pub shape: Option<Shape>,
}

impl From<Scalar> for Type {
    fn from(scalar: Scalar) -> Self {
        Self { scalar, shape: None }
    }
}

/// A scalar that is known when the kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Constant {
    /// Its type.
    pub scalar: Scalar,
    /// Its bits in memory, zero-extended.
    pub bits: u128,
}

impl Constant {
    /// Keeps as many of the low bits as the type holds.
    pub const fn new(scalar: Scalar, bits: u128) -> Self {
        Self { scalar, bits: bits & (u128::MAX >> (128 - 8 * scalar.bytes())) }
    }

    /// Its bits, sign-extended.
    pub const fn signed(self) -> i128 {
        let spare = 128 - 8 * self.scalar.bytes();
        (self.bits << spare) as i128 >> spare
    }

    /// Its exact value, if it is a float.
    pub fn float(self) -> Option<f64> {
        match self.scalar {
            Scalar::F16 => Some(half::f16::from_bits(self.bits as u16).to_f64()),
            Scalar::BF16 => Some(half::bf16::from_bits(self.bits as u16).to_f64()),
            Scalar::F32 => Some(f32::from_bits(self.bits as u32).into()),
            Scalar::F64 => Some(f64::from_bits(self.bits as u64)),
            _ => None,
        }
    }

    /// The float of type `scalar` that is nearest to `value`.
    pub(crate) fn rounded(scalar: Scalar, value: f64) -> Self {
        let bits = match scalar {
            Scalar::F16 => half::f16::from_f32(float_to_odd(value)).to_bits().into(),
            Scalar::BF16 => half::bf16::from_f32(float_to_odd(value)).to_bits().into(),
            Scalar::F32 => (value as f32).to_bits().into(),
            _ => value.to_bits().into(),
        };
        Self::new(scalar, bits)
    }

    /// The least and the greatest value of a number type: infinities for a float.
    pub(crate) fn extremes(scalar: Scalar) -> [Self; 2] {
        if scalar.is_float() {
            return [f64::NEG_INFINITY, f64::INFINITY].map(|value| Self::rounded(scalar, value));
        }
        let least = u128::from(scalar.is_signed()) << (8 * scalar.bytes() - 1);
        [least, !least].map(|bits| Self::new(scalar, bits))
    }
}

impl From<bool> for Constant {
    fn from(value: bool) -> Self {
        Self::new(Scalar::Bool, value.into())
    }
}

impl From<u64> for Constant {
    fn from(value: u64) -> Self {
        Self::new(Scalar::U64, value.into())
    }
}
