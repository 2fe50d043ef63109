//! The types that a tile or a buffer can hold.

use std::fmt::{Debug, Display};
use std::ops::*;

use half::{bf16, f16};
use iris_ir::ir::Scalar;
use iris_ir::math;

use sealed::{Arithmetic, Bits, Real, Wide};

/// A type that tiles and buffers hold: any integer type, `bool`, `f16`, `bf16`, `f32` or `f64`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an element type",
    note = "elements are the integer types, `bool`, `f16`, `bf16`, `f32` and `f64`"
)]
pub trait Element: Bits + Default + PartialOrd + Debug + Display + Send + Sync + 'static {
    /// The type's name in the IR.
    #[doc(hidden)]
    const SCALAR: Scalar;

    /// Converts as `as` does, for the types that `as` does not know too: generic ones, `f16` and `bf16`
    /// (rounding once), and to `bool` (true unless zero).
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
    + Arithmetic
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
pub trait Float: Number + Real + Neg<Output = Self> {}

/// What the library needs of an element, and users neither call nor implement.
pub(crate) mod sealed {
    /// Holds any element exactly.
    #[derive(Clone, Copy)]
    pub enum Wide {
        Signed(i128),
        Unsigned(u128),
        Float(f64),
    }

    pub trait Bits: Copy {
        /// The bits in memory, in the low end. What lies above them is unspecified.
        fn to_raw(self) -> u128;
        /// Ignores the bits above the type's size. Any byte but zero is `true`.
        fn from_raw(raw: u128) -> Self;
        fn widen(self) -> Wide;
        fn narrow(wide: Wide) -> Self;
    }

    pub trait Arithmetic: Sized {
        fn magnitude(self) -> Self;
    }

    pub trait Real: Sized {
        /// Applies the form of a function that has this type's working precision.
        fn compute<const N: usize>(
            of: [Self; N],
            single: fn([f32; N]) -> f32,
            double: fn([f64; N]) -> f64,
        ) -> Self;
    }
}

macro_rules! narrow_with_as {
    () => {
        fn narrow(wide: Wide) -> Self {
            match wide {
                Wide::Signed(value) => value as Self,
                Wide::Unsigned(value) => value as Self,
                Wide::Float(value) => value as Self,
            }
        }
    };
}

macro_rules! integers {
    ($wide:ident, $magnitude:expr; $($ty:ty => $scalar:ident),*) => {$(
        impl Element for $ty {
            const SCALAR: Scalar = Scalar::$scalar;
        }
        impl Number for $ty {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LEAST: Self = Self::MIN;
            const GREATEST: Self = Self::MAX;
        }
        impl Integer for $ty {}
        impl Arithmetic for $ty {
            fn magnitude(self) -> Self {
                $magnitude(self)
            }
        }
        impl Bits for $ty {
            #[inline]
            fn to_raw(self) -> u128 {
                self as u128
            }
            #[inline]
            fn from_raw(raw: u128) -> Self {
                raw as Self
            }
            fn widen(self) -> Wide {
                Wide::$wide(self as _)
            }
            narrow_with_as!();
        }
    )*};
}

integers!(Signed, Self::abs; i8 => I8, i16 => I16, i32 => I32, i64 => I64, i128 => I128, isize => I64);
integers!(Unsigned, Self::from; u8 => U8, u16 => U16, u32 => U32, u64 => U64, u128 => U128, usize => U64);

macro_rules! floats {
    ($($ty:ty => $scalar:ident, $zero:expr, $one:expr, { $($narrow:tt)* })*) => {$(
        impl Element for $ty {
            const SCALAR: Scalar = Scalar::$scalar;
        }
        impl Number for $ty {
            const ZERO: Self = $zero;
            const ONE: Self = $one;
            const LEAST: Self = Self::NEG_INFINITY;
            const GREATEST: Self = Self::INFINITY;
        }
        impl Float for $ty {}
        impl Arithmetic for $ty {
            fn magnitude(self) -> Self {
                if self.is_sign_negative() { -self } else { self }
            }
        }
        impl Real for $ty {
            fn compute<const N: usize>(of: [Self; N], single: fn([f32; N]) -> f32, double: fn([f64; N]) -> f64) -> Self {
                match Self::SCALAR {
                    Scalar::F64 => double(of.map(Element::cast)).cast(),
                    _ => single(of.map(Element::cast)).cast(),
                }
            }
        }
        impl Bits for $ty {
            #[inline]
            fn to_raw(self) -> u128 {
                self.to_bits().into()
            }
            #[inline]
            fn from_raw(raw: u128) -> Self {
                Self::from_bits(raw as _)
            }
            fn widen(self) -> Wide {
                Wide::Float(self.into())
            }
            $($narrow)*
        }
    )*};
}

/// An `f32` that rounds to a 16-bit float as `wide` itself would.
fn round_to_odd(wide: Wide) -> f32 {
    match wide {
        Wide::Signed(value) => math::integer_to_odd(value < 0, value.unsigned_abs()),
        Wide::Unsigned(value) => math::integer_to_odd(false, value),
        Wide::Float(value) => math::float_to_odd(value),
    }
}

floats! {
    f16 => F16, f16::ZERO, f16::ONE, { fn narrow(wide: Wide) -> Self { Self::from_f32(round_to_odd(wide)) } }
    bf16 => BF16, bf16::ZERO, bf16::ONE, { fn narrow(wide: Wide) -> Self { Self::from_f32(round_to_odd(wide)) } }
    f32 => F32, 0.0, 1.0, { narrow_with_as!(); }
    f64 => F64, 0.0, 1.0, { narrow_with_as!(); }
}

impl Element for bool {
    const SCALAR: Scalar = Scalar::Bool;
}

impl Bits for bool {
    #[inline]
    fn to_raw(self) -> u128 {
        self.into()
    }
    #[inline]
    fn from_raw(raw: u128) -> Self {
        raw as u8 != 0
    }
    fn widen(self) -> Wide {
        Wide::Unsigned(self.into())
    }
    fn narrow(wide: Wide) -> Self {
        f64::narrow(wide) != 0.0
    }
}
