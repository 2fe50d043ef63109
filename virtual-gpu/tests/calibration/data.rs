//! Inputs, and the answers that more than one kernel shares.

use fastrand::Rng;
use half::{bf16, f16};

pub trait Element: Copy {
    fn bytes(self) -> impl Iterator<Item = u8>;
    fn from_bytes(bytes: &[u8]) -> Self;
    fn value(self) -> f64;
    fn from_value(value: f64) -> Self;
}

macro_rules! elements {
    ($($ty:ident $from_value:expr;)*) => {$(
        impl Element for $ty {
            fn bytes(self) -> impl Iterator<Item = u8> {
                self.to_le_bytes().into_iter()
            }

            fn from_bytes(bytes: &[u8]) -> Self {
                Self::from_le_bytes(bytes.try_into().unwrap())
            }

            fn value(self) -> f64 {
                self.into()
            }

            fn from_value(value: f64) -> Self {
                $from_value(value)
            }
        }
    )*};
}

elements! {
    i32 |value| value as i32;
    f32 |value| value as f32;
    f16 f16::from_f64;
    bf16 bf16::from_f64;
}

/// Numbers between -2 and 2.
pub fn reals<T: Element>(rng: &mut Rng, count: usize) -> Vec<T> {
    (0..count).map(|_| T::from_value(4.0 * rng.f64() - 2.0)).collect()
}

/// Whole numbers from `-limit` to `limit`.
pub fn integers<T: Element>(rng: &mut Rng, count: usize, limit: i32) -> Vec<T> {
    (0..count).map(|_| T::from_value(rng.i32(-limit..=limit).into())).collect()
}

pub fn values<T: Element>(elements: &[T]) -> Vec<f64> {
    elements.iter().map(|element| element.value()).collect()
}

/// The transpose of a row-major matrix with this many `columns`.
pub fn transpose<T: Element>(matrix: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns).copied()).collect()
}

/// Two row-major matrices and their product. They hold small integers, so that `f32` sums them exactly in any order.
pub struct Product<T> {
    pub a: Vec<T>,
    pub b: Vec<T>,
    pub expected: Vec<f64>,
}

impl<T: Element> Product<T> {
    pub fn random(seed: u64, [m, n, k]: [usize; 3]) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (a, b) = (integers::<T>(rng, m * k, 100), integers::<T>(rng, k * n, 100));
        let element = |at: usize| (0..k).map(|i| a[at / n * k + i].value() * b[i * n + at % n].value()).sum();
        Self { expected: (0..m * n).map(element).collect(), a, b }
    }
}

/// No element is further than `tolerance` from its answer, or NaN.
#[track_caller]
pub fn assert_close<T: Element>(found: &[T], expected: &[f64], tolerance: f64, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (found, expected)) in values(found).into_iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{case}: element {index} is {found}, not {expected}");
    }
}
