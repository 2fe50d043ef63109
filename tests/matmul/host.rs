//! Matrices of `f64` on the host, from which the tests compute their expected results.

use std::num::NonZeroUsize;
use std::ops::Range;

use iris::prelude::*;
use iris::{DeviceKind, Result, Settings};

/// Runs `body` on `cpu` with `threads` threads for each rank. The number of threads decides the tile size, so fixing it
/// makes a test the same on every machine.
pub fn on_threads(ranks: usize, threads: usize, body: fn(&Context) -> Result<()>) -> Result<()> {
    let settings = Settings::default()
        .with_device(DeviceKind::Cpu)
        .with_threads(NonZeroUsize::new(threads))
        .with_heap_size(64 << 20)
        .with_log_level(iris::log::LevelFilter::WARN);
    iris::run_ranks_with(settings, ranks, body).map(drop)
}

/// What a buffer holds around the block that an operation is given. Every type holds it exactly.
const GUARD: f64 = -4096.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub rows: usize,
    pub cols: usize,
    pub values: Vec<f64>,
}

impl Host {
    pub fn from_fn(rows: usize, cols: usize, value: impl Fn(usize, usize) -> f64) -> Self {
        Self { rows, cols, values: (0..rows * cols).map(|index| value(index / cols, index % cols)).collect() }
    }

    /// Numbers from -1 to 1 that `T` holds exactly.
    pub fn random<T: Factor>(rows: usize, cols: usize, seed: usize) -> Self {
        Self::from_fn(rows, cols, |row, col| {
            let mix = |word: u64| (word ^ word >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let word = mix(mix(mix(seed as u64 + 1) ^ (row * cols + col) as u64));
            (word as i64 as f64 / i64::MAX as f64).cast::<T>().cast()
        })
    }

    pub fn at(&self, row: usize, col: usize) -> f64 {
        self.values[row * self.cols + col]
    }

    pub fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self::from_fn(rows.len(), cols.len(), |row, col| self.at(rows.start + row, cols.start + col))
    }

    /// The top left corner of a larger matrix, which has `spare` in the rest.
    pub fn padded(&self, rows: usize, cols: usize, spare: f64) -> Self {
        Self::from_fn(
            rows,
            cols,
            |row, col| if row < self.rows && col < self.cols { self.at(row, col) } else { spare },
        )
    }

    /// `self × other`, plus the one row of `bias` in every row.
    pub fn times(&self, other: &Self, bias: Option<&Self>) -> Self {
        let mut product =
            Self::from_fn(self.rows, other.cols, |_, col| bias.map_or(0.0, |bias| bias.at(0, col)));
        for (index, &x) in self.values.iter().enumerate() {
            let sums = &mut product.values[index / self.cols * other.cols..][..other.cols];
            let row = &other.values[index % self.cols * other.cols..][..other.cols];
            // A plain loop, since tests run unoptimised.
            let mut col = 0;
            while col < other.cols {
                sums[col] += x * row[col];
                col += 1;
            }
        }
        product
    }

    pub fn of<T: Factor>(buffer: &Buffer<T>) -> Result<Self> {
        let values = buffer.to_vec()?.into_iter().map(T::cast).collect();
        Ok(Self { rows: buffer.shape().rows(), cols: buffer.shape().cols(), values })
    }

    /// Asserts that `self` is `expected`, within the error of sums in `f32` and one rounding to `U`. NaNs must match.
    #[track_caller]
    pub fn assert_near<U: Factor>(&self, expected: &Self, case: &str) {
        assert_eq!((self.rows, self.cols), (expected.rows, expected.cols), "{case}");
        let (mut error, mut norm) = (0.0, 0.0);
        for (got, wanted) in self.values.iter().zip(&expected.values) {
            if !(got.is_nan() && wanted.is_nan()) {
                error += (got - wanted).powi(2);
                norm += wanted.powi(2);
            }
        }
        let bound = match U::SCALAR.name() {
            "f32" => 1e-6,
            "f16" => 2_f64.powi(-11),
            _ => 2_f64.powi(-8),
        };
        assert!(
            error.sqrt() <= bound * norm.sqrt(),
            "{case}: the relative error is {}",
            (error / norm).sqrt()
        );
    }
}

/// Where the rows of a [`Framed`] matrix start.
#[derive(Clone, Copy)]
pub enum Rows {
    AtOddPlaces,
    /// At multiples of 16 bytes. If rows also end there, a GPU copies them to shared memory asynchronously.
    Aligned,
}

/// A matrix on the device, as a block in a buffer of [`GUARD`]s.
pub struct Framed<T> {
    pub block: Buffer<T>,
    frame: Buffer<T>,
}

impl<T: Factor> Framed<T> {
    /// Every rank must call it.
    pub fn with(ctx: &Context, matrix: &Host, rows: Rows) -> Result<Self> {
        let (margin, width) = match rows {
            Rows::AtOddPlaces => (1, matrix.cols + 3),
            Rows::Aligned => (8, matrix.cols.next_multiple_of(8) + 16),
        };
        let frame = ctx.from_fn([matrix.rows + 2, width], |index| {
            let (row, col) = ((index / width).wrapping_sub(1), (index % width).wrapping_sub(margin));
            if row < matrix.rows && col < matrix.cols { matrix.at(row, col) } else { GUARD }.cast::<T>()
        })?;
        Ok(Self { block: frame.block(1..1 + matrix.rows, margin..margin + matrix.cols)?, frame })
    }

    pub fn new(ctx: &Context, matrix: &Host) -> Result<Self> {
        Self::with(ctx, matrix, Rows::AtOddPlaces)
    }

    /// A result that nothing has written yet.
    pub fn poisoned(ctx: &Context, rows: usize, cols: usize) -> Result<Self> {
        Self::new(ctx, &Host::from_fn(rows, cols, |_, _| f64::NAN))
    }

    /// Asserts that the block is near `expected`, and that nothing around it was written.
    #[track_caller]
    pub fn check(&self, expected: &Host, case: &str) -> Result<()> {
        Host::of(&self.block)?.assert_near::<T>(expected, case);
        let guards = Host::of(&self.frame)?.values.into_iter().filter(|&value| value == GUARD).count();
        assert_eq!(guards, self.frame.len() - self.block.len(), "{case}: a write outside the result");
        Ok(())
    }
}
