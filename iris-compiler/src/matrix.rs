//! The instructions with which a warp multiplies and loads matrices, and which thread holds which of their lanes.
//!
//! A product does not change if the lanes of K are renumbered in both factors, or the columns in both B and C. The
//! layouts here use that freedom to give a thread adjacent lanes, so they may number lanes differently from a vendor's
//! manual.
//!
//! AMD's instructions leave part of a *column* of the result in each thread. Iris exchanges their factors, and so
//! computes `Cᵀ = Bᵀ × Aᵀ`. A thread then holds part of a row, which it can store at once or use as the next product's A.
//! The layouts here describe the instructions after that exchange.

use itertools::chain;

use crate::ir::Scalar;
use crate::layout::{Layout, at, bits_for, col_bits, row_bits, transposed};

/// An instruction that takes a thread's fragments of A, B and C, and returns its fragment of `C + A × B` in `f32`.
/// The numbers in a name are M, N and K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum MatrixInstruction {
    Mma16x8x16F16,
    Mma16x8x16Bf16,
    Mfma16x16x4F32,
    Mfma16x16x16F16,
    Mfma16x16x16Bf16,
    Mfma16x16x32F16,
    Mfma16x16x32Bf16,
    Mfma32x32x8F16,
    Mfma32x32x8Bf16,
    Mfma32x32x16F16,
    Mfma32x32x16Bf16,
    /// Every WMMA is 16 by 16 by 16. On RDNA 3, both halves of the warp must hold the same factors.
    WmmaRdna3F16,
    WmmaRdna3Bf16,
    WmmaRdna4F16,
    WmmaRdna4Bf16,
}

/// An instruction with which a warp loads 16-bit elements from shared memory, and deals them out among its threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum MatrixLoad {
    /// NVIDIA's load of four 8 by 8 matrices. Each 8 threads supply the addresses of one matrix's rows. Each 4 threads
    /// receive one row of every matrix, as a word each.
    LdMatrix,
    /// Each 4 threads receive one column of every matrix instead.
    LdMatrixTransposed,
    /// gfx950's `ds_read_b64_tr_b16`. Each 16 threads load 4 rows of 16 elements: 4 threads supply the addresses of one
    /// row's quarters, and each thread receives one column.
    TransposingRead,
}

impl MatrixLoad {
    /// How many bytes lie at a thread's address, which is aligned to them. A thread receives as many.
    pub fn bytes(self) -> u32 {
        match self {
            Self::LdMatrix | Self::LdMatrixTransposed => 16,
            Self::TransposingRead => 8,
        }
    }
}

/// How one warp holds the operands of a [`MatrixInstruction`]. Registers are in the order of the operands' elements.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fragments {
    /// M rows of K columns.
    pub a: Layout,
    /// K rows of N columns.
    pub b: Layout,
    /// M rows of N columns.
    pub c: Layout,
}

impl MatrixInstruction {
    /// The type of the elements of A and B.
    pub fn factor_type(self) -> Scalar {
        use MatrixInstruction::*;
        match self {
            Mma16x8x16F16 | Mfma16x16x16F16 | Mfma16x16x32F16 | WmmaRdna3F16 | WmmaRdna4F16 => Scalar::F16,
            Mma16x8x16Bf16 | Mfma16x16x16Bf16 | Mfma16x16x32Bf16 | WmmaRdna3Bf16 | WmmaRdna4Bf16 => {
                Scalar::BF16
            }
            Mfma32x32x8F16 | Mfma32x32x16F16 => Scalar::F16,
            Mfma32x32x8Bf16 | Mfma32x32x16Bf16 => Scalar::BF16,
            Mfma16x16x4F32 => Scalar::F32,
        }
    }

    pub fn fragments(self) -> Fragments {
        use MatrixInstruction::*;
        match self {
            Mma16x8x16F16 | Mma16x8x16Bf16 => {
                let threads = || chain(col_bits(1..3), row_bits(0..3));
                Fragments {
                    a: Layout::new([at(0, 1), at(8, 0), at(0, 8)], threads()),
                    b: Layout::new([at(0, 1), at(0, 8)], threads()).then(transposed),
                    c: Layout::new([at(0, 1), at(8, 0)], threads()),
                }
            }
            Mfma16x16x4F32 => Fragments::by_rows(runs(1, 4), runs(4, 16)),
            Mfma16x16x16F16 | Mfma16x16x16Bf16 => Fragments::by_rows(runs(4, 16), runs(4, 16)),
            Mfma16x16x32F16 | Mfma16x16x32Bf16 => Fragments::by_rows(runs(8, 32), runs(4, 16)),
            Mfma32x32x8F16 | Mfma32x32x8Bf16 => Fragments::by_rows(halves(4, 8), halves(4, 32)),
            Mfma32x32x16F16 | Mfma32x32x16Bf16 => Fragments::by_rows(halves(8, 16), halves(4, 32)),
            WmmaRdna4F16 | WmmaRdna4Bf16 => Fragments::by_rows(runs(8, 16), runs(8, 16)),
            WmmaRdna3F16 | WmmaRdna3Bf16 => Fragments {
                a: Layout::new(col_bits(0..4), chain(row_bits(0..4), [0])),
                // The first half of the warp gets the results for the even threads' columns. Those threads take the
                // first eight columns, so that a thread's results are adjacent.
                b: Layout::new(row_bits(0..4), chain!([at(0, 8)], col_bits(0..3), [0])),
                c: runs(8, 16),
            },
        }
    }
}

impl Fragments {
    /// The fragments of an instruction whose threads hold B's columns as they hold A's rows.
    fn by_rows(a: Layout, c: Layout) -> Self {
        Self { b: a.then(transposed), a, c }
    }
}

/// 16 rows of `cols` columns. Each 16 threads hold one row each, and of that row the next `run` adjacent lanes.
fn runs(run: u32, cols: u32) -> Layout {
    Layout::new(col_bits(0..bits_for(run)), chain(row_bits(0..4), col_bits(bits_for(run)..bits_for(cols))))
}

/// 32 rows of `cols` columns. A thread holds part of one row, and the warp's halves take turns to hold `run` lanes of it.
fn halves(run: u32, cols: u32) -> Layout {
    let bit = bits_for(run);
    Layout::new(
        chain(col_bits(0..bit), col_bits(bit + 1..bits_for(cols))),
        chain(row_bits(0..5), [at(0, run)]),
    )
}

#[cfg(test)]
mod tests;
