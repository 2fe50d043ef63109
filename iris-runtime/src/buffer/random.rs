//! Buffers of seeded random values. The host draws them, so every device gets the same ones.

use std::f64::consts::TAU;
use std::ops::{Bound, Range, RangeBounds};

use super::construct::interpolate;
use super::{Buffer, BufferError, Shape};
use crate::{Context, Error, Result};
use iris_lang::lang::{Element, Float, Integer};

/// Random constructors, which are collective like the others. The values depend on the seed alone: add the rank to
/// it for values that differ between ranks. They are not fit for cryptography.
impl Context {
    /// Values spread evenly over `range`, never its end.
    #[track_caller]
    pub fn uniform<T: Float>(
        &self,
        shape: impl Into<Shape>,
        range: Range<T>,
        seed: u64,
    ) -> Result<Buffer<T>> {
        let (low, high): (f64, f64) = (range.start.cast(), range.end.cast());
        if !(low.is_finite() && high.is_finite() && low < high) {
            return Err(refuse(format!("the range {range:?} is empty or not finite")));
        }
        let mut random = SplitMix::new(seed);
        // Rounding to `T` can reach the end of the range.
        let draw = |_| loop {
            let value = interpolate(low, high, random.fraction()).cast();
            if range.contains(&value) {
                break value;
            }
        };
        self.allocate("uniform", shape.into(), |buffer| buffer.set_each(draw))
    }

    /// Normally distributed values with this mean and standard deviation.
    #[track_caller]
    pub fn normal<T: Float>(
        &self,
        shape: impl Into<Shape>,
        mean: T,
        deviation: T,
        seed: u64,
    ) -> Result<Buffer<T>> {
        let (mean, deviation): (f64, f64) = (mean.cast(), deviation.cast());
        if !(mean.is_finite() && deviation.is_finite() && deviation >= 0.0) {
            return Err(refuse(format!(
                "the mean ({mean}) must be finite, and the standard deviation ({deviation}) finite and not negative"
            )));
        }
        let mut random = SplitMix::new(seed);
        // The Box-Muller transform.
        let draw = |_| {
            let radius = (-2.0 * (1.0 - random.fraction()).ln()).sqrt();
            (mean + deviation * radius * (TAU * random.fraction()).cos()).cast()
        };
        self.allocate("normal", shape.into(), |buffer| buffer.set_each(draw))
    }

    /// Integers spread evenly over `range`, which may be `0..10`, `1..=6` or `..`.
    #[track_caller]
    pub fn random_integers<T: Integer>(
        &self,
        shape: impl Into<Shape>,
        range: impl RangeBounds<T>,
        seed: u64,
    ) -> Result<Buffer<T>> {
        let Some((least, greatest)) = least_and_greatest(&range) else {
            return Err(refuse("the range of integers is empty".into()));
        };
        // Casts extend the sign, so the wrapping difference is the true one.
        let least: u128 = least.cast();
        let span = greatest.cast::<u128>().wrapping_sub(least);
        let mut random = SplitMix::new(seed);
        let draw = |_| least.wrapping_add(random.up_to(span)).cast();
        self.allocate("random_integers", shape.into(), |buffer| buffer.set_each(draw))
    }
}

fn refuse(problem: String) -> Error {
    BufferError::Distribution { problem }.into()
}

fn least_and_greatest<T: Integer>(range: &impl RangeBounds<T>) -> Option<(T, T)> {
    let least = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => (start < T::GREATEST).then(|| start + T::ONE)?,
        Bound::Unbounded => T::LEAST,
    };
    let greatest = match range.end_bound() {
        Bound::Included(&end) => end,
        Bound::Excluded(&end) => (end > T::LEAST).then(|| end - T::ONE)?,
        Bound::Unbounded => T::GREATEST,
    };
    (least <= greatest).then_some((least, greatest))
}

/// The SplitMix64 generator. It is written out so that no dependency's release can change a seed's values.
struct SplitMix(u64);

impl SplitMix {
    /// The seed is scrambled first, so that no simple rule gives two seeds whose sequences overlap.
    fn new(seed: u64) -> Self {
        Self(Self(seed).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e3779b97f4a7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58476d1ce4e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d049bb133111eb);
        mixed ^ mixed >> 31
    }

    /// In `0.0..1.0`.
    fn fraction(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// In `0..=greatest`, with no bias.
    fn up_to(&mut self, greatest: u128) -> u128 {
        let mask = u128::MAX.checked_shr(greatest.leading_zeros()).unwrap_or(0);
        loop {
            let high = if mask > u64::MAX.into() { self.next() } else { 0 };
            let value = (u128::from(high) << 64 | u128::from(self.next())) & mask;
            if value <= greatest {
                return value;
            }
        }
    }
}
