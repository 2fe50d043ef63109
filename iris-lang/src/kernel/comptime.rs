//! Comptime values as keys of a kernel's instantiations.
//!
//! Two values are the same key only if their bits are the same, at any depth. `==` is not enough for floats: -0.0
//! equals 0.0, and a NaN does not equal itself.

#![allow(missing_docs, reason = "public only for the macros' expansions")]

use std::fmt::Debug;
use std::mem::MaybeUninit;
use std::slice;

/// `Comptime::new(value).key()` calls the inherent method if the type is `Eq`, and otherwise that of [`WithoutEq`].
pub struct Comptime<T>(T);

impl<T: Copy + PartialEq + Debug + Send + Sync + 'static> Comptime<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T: Eq> Comptime<T> {
    #[inline]
    pub fn key(self) -> ByEq<T> {
        ByEq(self.0)
    }
}

/// The key of a value that is `Eq`. It still needs care, since a wrapper that orders floats may equate -0.0 and 0.0.
pub struct ByEq<T>(T);

impl<T: Copy + Eq + Debug> PartialEq for ByEq<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let [mut left, mut right] = [self.0, other.0].map(MaybeUninit::new);
        self.0 == other.0 && {
            let (left, right) = (bytes(&mut left), bytes(&mut right));
            left == right || !may_differ_in_a_zero(left, right) || print_alike(&self.0, &other.0)
        }
    }
}

pub trait WithoutEq<T> {
    fn key(self) -> ByBits<T>;
}

impl<T> WithoutEq<T> for Comptime<T> {
    #[inline]
    fn key(self) -> ByBits<T> {
        ByBits(self.0)
    }
}

/// The key of a value that may hold floats. Two are equal only if they are certain to have the same bits.
pub struct ByBits<T>(T);

impl<T: Copy + PartialEq + Debug> PartialEq for ByBits<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let [mut left, mut right] = [self.0, other.0].map(MaybeUninit::new);
        let (left, right) = (bytes(&mut left), bytes(&mut right));
        // Equal values whose bytes differ do so in padding, in the sign of a zero, or in where a reference points.
        // `Debug` shows the signs behind a reference.
        left == right
            || self.0 == other.0 && !may_differ_in_a_zero(left, right) && print_alike(&self.0, &other.0)
    }
}

/// The bytes of `value`, with arbitrary numbers for its padding.
#[inline]
fn bytes<T>(value: &mut MaybeUninit<T>) -> &[u8] {
    let start = value.as_mut_ptr().cast::<u8>();
    // SAFETY: the assembly is empty, but may have written any bytes through its operand, so none is uninitialised
    // after it.
    unsafe {
        std::arch::asm!("/* {0} */", in(reg) start, options(nostack, preserves_flags));
        slice::from_raw_parts(start, size_of::<T>())
    }
}

/// Whether the bytes could hold zeros of opposite sign. In every float type a zero ends in 0x00, then 0x00 or 0x80.
fn may_differ_in_a_zero(left: &[u8], right: &[u8]) -> bool {
    let is_zero = |bytes: &[u8]| matches!(bytes, [0, 0 | 0x80]);
    left.windows(2)
        .zip(right.windows(2))
        .any(|(left, right)| left != right && is_zero(left) && is_zero(right))
}

#[cold]
fn print_alike(left: &dyn Debug, right: &dyn Debug) -> bool {
    format!("{left:?}") == format!("{right:?}")
}
