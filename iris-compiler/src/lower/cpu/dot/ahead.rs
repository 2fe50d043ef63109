//! Prefetches the factors that a product, or the next one, will pack.
//!
//! The inner loop is limited by how many instructions a core can issue, so each block works out beforehand where its
//! runs of lines start, and an iteration spends one instruction on each. Scratch is left to the hardware.

use super::blocking::UNROLL;
use super::product::{Product, Rows};
use crate::ir::Scalar;
use crate::lower::cpu::prefetch::{CACHE_LINE, Level, prefetch};
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Val};

/// The most runs of one factor that a block fetches. Each takes a register.
const MAX_RUNS: u32 = 3;

/// Guesses where `b` will be when this `dot` runs again.
///
/// The usual loop moves down `b`, and the next tile of the result starts again at the top, one tile to the right. The
/// loop ends at a ragged tile, or after as many iterations as it had the last time.
pub fn guess_next_tile<'c>(e: &Emitter<'c>, element: Scalar, b: Rows<'c>) -> Val<'c> {
    let height = b.shape.rows;
    let below = e.offset(b.base, element, e.mul(b.stride, height));
    // The base that would continue the loop, its iterations so far, and its iterations the last time.
    let variables = [(); 3].map(|()| Variable::zeroed(e, e.int(64)));
    let [expected, before, usual] = variables.map(|variable| variable.get(e));

    let continues = e.eq(e.address(b.base), expected);
    let (above, usual) = (e.select(continues, before, 0), e.select(continues, usual, before));
    let count = e.add(above, 1);
    for (variable, value) in variables.into_iter().zip([e.address(below), count, usual]) {
        variable.set(e, value);
    }
    let right = e.sub(e.u64(b.shape.cols.into()), e.mul(e.mul(above, height), b.stride));
    e.select(e.or(e.ult(b.rows, height), e.eq(count, usual)), e.offset(b.base, element, right), below)
}

/// Rows of a factor that will be packed soon. They are cut into numbered runs of cache lines, which the blocks share
/// out.
pub struct UpcomingRows<'c> {
    base: Val<'c>,
    stride_bytes: Val<'c>,
    row_bytes: u32,
    last_row: Val<'c>,
    run_bytes: Val<'c>,
    /// The bytes by which a run advances for each column of `a`.
    pace: u32,
    runs_in_block: u32,
    /// How many blocks have fetched from it before this strip.
    blocks_before: Val<'c>,
}

impl<'c> UpcomingRows<'c> {
    /// What to fetch during the strip at row `first`: the next strip of `a`, and a share of the next tile of `b`.
    pub fn during_strip(product: &Product<'_, 'c>, first: Val<'c>, height: u32) -> Vec<Self> {
        let Product { e, a, b, next_b, blocking, element, .. } = *product;
        let (bytes, blocks) = (element.bytes(), b.shape.cols.div_ceil(blocking.cols()));
        let (depth, next) = (u64::from(blocking.depth), e.add(first, height));

        let right = e.offset(a.base, element, e.select(e.eq(a.cols, depth), e.u64(depth), 0));
        let strip = Self {
            base: e.select(e.ult(next, a.rows), product.row_of(a, next), right),
            stride_bytes: e.mul(a.stride, bytes),
            row_bytes: blocking.depth * bytes,
            last_row: e.u64((blocking.rows - 1).into()),
            run_bytes: e.u64(depth * u64::from(bytes)),
            pace: bytes,
            runs_in_block: blocking.rows.div_ceil(blocks).min(MAX_RUNS),
            blocks_before: e.u64(0),
        };

        let row_bytes = b.shape.cols * bytes;
        let pace = (row_bytes / blocking.depth).clamp(1, CACHE_LINE as u32 / UNROLL);
        let all_blocks = blocks * a.shape.rows.div_ceil(blocking.rows);
        let tile = Self {
            base: next_b,
            stride_bytes: e.mul(b.stride, bytes),
            row_bytes,
            last_row: e.sub(b.rows, 1),
            run_bytes: e.mul(b.rows, pace),
            pace,
            runs_in_block: row_bytes.div_ceil(pace * all_blocks).min(MAX_RUNS),
            blocks_before: e.mul(e.udiv(first, blocking.rows), blocks),
        };
        a.is_in_heap.then_some(strip).into_iter().chain(b.is_in_heap.then_some(tile)).collect()
    }

    /// The runs that this `block` of the strip fetches.
    pub fn runs(&self, e: &Emitter<'c>, block: Val<'c>) -> Vec<Run<'c>> {
        let first = e.mul(e.add(self.blocks_before, block), self.runs_in_block);
        let run = |number: u64| {
            let (byte, row_bytes) = (e.mul(e.add(first, number), self.run_bytes), self.row_bytes);
            let row = e.umin(e.udiv(byte, row_bytes), self.last_row);
            let offset = e.add(e.mul(row, self.stride_bytes), e.urem(byte, row_bytes));
            Run { start: e.offset(self.base, Scalar::U8, offset), pace: self.pace }
        };
        (0..self.runs_in_block.into()).map(run).collect()
    }
}

/// Adjacent cache lines.
pub struct Run<'c> {
    start: Val<'c>,
    pace: u32,
}

impl<'c> Run<'c> {
    /// Fetches the line for the iteration that starts at column `k` of `a`.
    pub fn fetch(&self, e: &Emitter<'c>, k: Val<'c>) {
        prefetch(e, e.offset(self.start, Scalar::U8, e.mul(k, self.pace)), Level::L2);
    }
}
