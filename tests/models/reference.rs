//! Matrices on the host, and the arithmetic in `f64` that kernels are checked against.

use iris::prelude::*;

/// Rounding to `bf16` changes a value by up to 2^-8 of itself. Attention rounds twice: its weights, and its result.
pub const BF16_TOLERANCE: f64 = 1.0 / 128.0;

pub struct Host {
    cols: usize,
    /// Every type that the kernels use fits `f32` exactly.
    values: Vec<f32>,
}

impl Host {
    pub fn read<T: Number>(matrix: &Buffer<T>) -> iris::Result<Self> {
        Ok(Self { cols: matrix.cols(), values: matrix.to_vec()?.into_iter().map(|it| it.cast()).collect() })
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> + Clone {
        self.values[row * self.cols..][..self.cols].iter().map(|&value| f64::from(value))
    }

    /// The sum of the first rows, each times its weight. That is one row of a product.
    pub fn weighted_rows(&self, weights: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut sums = vec![0.0; self.cols];
        for (row, weight) in weights.into_iter().enumerate() {
            sums.iter_mut().zip(self.row(row)).for_each(|(sum, value)| *sum += weight * value);
        }
        sums
    }

    /// Checks that no element is a NaN, and that each `expected` row is right to `tolerance` times its largest element.
    pub fn check(&self, expected: &[(usize, Vec<f64>)], tolerance: f64) -> Result<(), String> {
        if let Some(at) = self.values.iter().position(|value| value.is_nan()) {
            return Err(format!("row {}, column {} is a NaN", at / self.cols, at % self.cols));
        }
        for (row, expected) in expected {
            assert_eq!(expected.len(), self.cols);
            let limit = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            for (col, (found, expected)) in self.row(*row).zip(expected).enumerate() {
                if (found - expected).abs() > limit {
                    return Err(format!("row {row}, column {col} is {found}, and should be {expected}"));
                }
            }
        }
        Ok(())
    }
}

pub fn inner_product(a: impl Iterator<Item = f64>, b: impl Iterator<Item = f64>) -> f64 {
    a.zip(b).map(|(a, b)| a * b).sum()
}

pub fn softmax(x: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let largest = x.clone().fold(f64::NEG_INFINITY, f64::max);
    let powers = x.map(|x| (x - largest).exp());
    let total: f64 = powers.clone().sum();
    powers.map(|power| power / total).collect()
}

/// One row of causal attention, for heads of `len` rows.
pub fn attention([q, k, v]: &[Host; 3], len: usize, row: usize) -> Vec<f64> {
    let first = row / len * len;
    let scores: Vec<_> =
        (first..=row).map(|key| inner_product(q.row(row), k.row(key)) / (q.cols as f64).sqrt()).collect();
    let values = Host { cols: v.cols, values: v.values[first * v.cols..][..len * v.cols].into() };
    values.weighted_rows(softmax(scores.into_iter()))
}
