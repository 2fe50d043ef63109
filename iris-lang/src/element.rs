//! The types that a tile or a buffer can hold.

use std::fmt::{self, Debug, Display};
use std::ops::*;

use half::{bf16, f16};
use iris_ir::ir::Scalar;
use iris_ir::math;

use sealed::{Bits, Magnitude, Wide};

macro_rules! dtypes {
    ($($name:ident)*) => {
        /// An [`Element`] type as a value. `isize` is `I64`, and `usize` is `U64`. It prints as in Rust: `bf16`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum DType {
            $($name),*
        }

        impl DType {
            /// Every type, in the order of `as u8`. A later release adds its types at the end.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            #[inline]
            const fn scalar(self) -> Scalar {
                match self {
                    $(Self::$name => Scalar::$name),*
                }
            }
        }
    };
}

dtypes!(Bool I8 I16 I32 I64 I128 U8 U16 U32 U64 U128 F16 BF16 F32 F64);

impl DType {
    /// The size of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        self.scalar().bytes() as usize
    }
}

impl Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.scalar(), f)
    }
}

/// A type that tiles and buffers hold: any integer type, `bool`, `f16`, `bf16`, `f32` or `f64`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an element type",
    note = "elements are the integer types, `bool`, `f16`, `bf16`, `f32` and `f64`"
)]
pub trait Element: Bits + Default + PartialOrd + Debug + Display + Send + Sync + 'static {
    /// The type as a value.
    const DTYPE: DType;

    /// The type in the IR.
    #[doc(hidden)]
    const SCALAR: Scalar = Self::DTYPE.scalar();

    /// Converts as `as` does. Unlike `as`, it also takes generic types, converts to `f16` and `bf16` (rounding
    /// once), and converts to `bool` (true unless zero).
    fn cast<U: Element>(self) -> U {
        U::narrow(self.widen())
    }

    /// The same bits as another number type of the same size.
    fn bitcast<U: Number>(self) -> U
    where
        Self: Number,
    {
        const { assert!(size_of::<Self>() == size_of::<U>(), "`bitcast` needs two types of one size") };
        U::from_raw(self.to_raw())
    }
}

/// An [`Element`] with arithmetic: every one but `bool`.
pub trait Number:
    Element
    + Magnitude
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Rem<Output = Self>
    + AddAssign
    + SubAssign
    + MulAssign
    + DivAssign
    + RemAssign
{
    /// Zero.
    const ZERO: Self;
    /// One.
    const ONE: Self;
    /// No value is less: negative infinity for floats.
    const LEAST: Self;
    /// No value is greater: infinity for floats.
    const GREATEST: Self;
}

/// An integer type, of any width and either sign.
pub trait Integer:
    Number
    + Ord
    + Not<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
    + BitAndAssign
    + BitOrAssign
    + BitXorAssign
    + ShlAssign<u32>
    + ShrAssign<u32>
{
    /// `self + other`, modulo the type's range.
    fn wrapping_add(self, other: Self) -> Self {
        Self::from_raw(self.to_raw().wrapping_add(other.to_raw()))
    }

    /// `self - other`, modulo the type's range.
    fn wrapping_sub(self, other: Self) -> Self {
        Self::from_raw(self.to_raw().wrapping_sub(other.to_raw()))
    }

    /// `self * other`, modulo the type's range.
    fn wrapping_mul(self, other: Self) -> Self {
        Self::from_raw(self.to_raw().wrapping_mul(other.to_raw()))
    }
}

/// `f16`, `bf16`, `f32` or `f64`. The 16-bit types compute in `f32` and round after each operation.
pub trait Float: Number + Neg<Output = Self> {}

/// What the library needs of an element. Users neither call nor implement these traits.
pub mod sealed {
    /// A value of any element type, held exactly.
    #[derive(Clone, Copy)]
    pub enum Wide {
        Signed(i128),
        Unsigned(u128),
        Float(f64),
    }

    /// All-zero bytes must be a valid value of each type that has this trait.
    pub trait Bits: Copy {
        /// The element's bits in memory, at the low end of the result. The bits above them are unspecified.
        fn to_raw(self) -> u128;
        /// Ignores the bits above the type's size. Any byte but zero is `true`.
        fn from_raw(raw: u128) -> Self;
        fn widen(self) -> Wide;
        fn narrow(wide: Wide) -> Self;
    }

    pub trait Magnitude {
        fn magnitude(self) -> Self;
    }
}

/// Implements [`Element`], given the body of each of its conversions.
macro_rules! element {
    ($ty:ty, $dtype:ident, |$x:ident| [$to_raw:expr, $widen:expr], |$raw:ident| $from_raw:expr, $narrow:expr) => {
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
        }
        // These two run for each lane on the reference device, which is mostly unoptimised.
        impl Bits for $ty {
            #[inline(always)]
            fn to_raw(self) -> u128 {
                let $x = self;
                $to_raw as u128
            }
            #[inline(always)]
            fn from_raw($raw: u128) -> Self {
                $from_raw
            }
            fn widen(self) -> Wide {
                let $x = self;
                $widen
            }
            fn narrow(wide: Wide) -> Self {
                $narrow(wide)
            }
        }
    };
}

macro_rules! number {
    ($ty:ty, [$zero:expr, $one:expr, $least:ident, $greatest:ident], $magnitude:expr) => {
        impl Number for $ty {
            const ZERO: Self = $zero;
            const ONE: Self = $one;
            const LEAST: Self = Self::$least;
            const GREATEST: Self = Self::$greatest;
        }
        impl Magnitude for $ty {
            fn magnitude(self) -> Self {
                $magnitude(self)
            }
        }
    };
}

macro_rules! narrow_with_as {
    () => {
        |wide| match wide {
            Wide::Signed(value) => value as Self,
            Wide::Unsigned(value) => value as Self,
            Wide::Float(value) => value as Self,
        }
    };
}

macro_rules! integers {
    ($wide:ident, $magnitude:expr; $($ty:ty => $dtype:ident),*) => {$(
        element!($ty, $dtype, |x| [x, Wide::$wide(x as _)], |raw| raw as Self, narrow_with_as!());
        number!($ty, [0, 1, MIN, MAX], $magnitude);
        impl Integer for $ty {}
    )*};
}

macro_rules! floats {
    ($($ty:ty => $dtype:ident, $zero:expr, $one:expr, $narrow:expr;)*) => {$(
        element!($ty, $dtype, |x| [x.to_bits(), Wide::Float(x.into())], |raw| Self::from_bits(raw as _), $narrow);
        number!($ty, [$zero, $one, NEG_INFINITY, INFINITY], |x: Self| if x.is_sign_negative() { -x } else { x });
        impl Float for $ty {}
    )*};
}

element!(bool, Bool, |x| [x, Wide::Unsigned(x.into())], |raw| raw as u8 != 0, |wide| f64::narrow(wide)
    != 0.0);
integers!(Signed, Self::abs; i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => I64);
integers!(Unsigned, Self::from; u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => U64);
floats! {
    f16 => F16, f16::ZERO, f16::ONE, |wide| Self::from_f32(round_to_odd(wide));
    bf16 => BF16, bf16::ZERO, bf16::ONE, |wide| Self::from_f32(round_to_odd(wide));
    f32 => F32, 0.0, 1.0, narrow_with_as!();
    f64 => F64, 0.0, 1.0, narrow_with_as!();
}

/// An `f32` that rounds to the same 16-bit float as `wide` itself would. Rounding to nearest twice could differ.
fn round_to_odd(wide: Wide) -> f32 {
    match wide {
        Wide::Signed(value) => math::integer_to_odd(value < 0, value.unsigned_abs()),
        Wide::Unsigned(value) => math::integer_to_odd(false, value),
        Wide::Float(value) => math::float_to_odd(value),
    }
}
