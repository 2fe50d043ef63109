//! Prefetches the factors that a product, or the next one, will pack.
//!
//! The inner loop is limited by how many instructions a core can issue, so each block works out beforehand where its
//! runs of lines start, and a round spends one instruction on each. Scratch is left to the hardware.

use super::blocking::UNROLL;
use super::product::{Product, Rows};
use crate::ir::Scalar;
use crate::lower::cpu::prefetch::{CACHE_LINE, Level, prefetch};
use crate::lower::emit::{Emitter, Val};

/// The most runs of one factor that a block fetches. Each takes a register.
const MOST_RUNS: u32 = 3;

/// Guesses where `b` will be when this `dot` runs again.
///
/// The usual loop moves down `b`, and the next tile of the result starts again at the top, one tile to the right. The
/// loop ends at a ragged tile, or after as many rounds as it had the last time.
pub fn guess_next_tile<'c>(e: &Emitter<'c>, element: Scalar, b: Rows<'c>) -> Val<'c> {
    let (ty, height) = (e.stored_ty(element), u64::from(b.shape.rows));
    let below = e.offset(b.base, ty, e.mul(b.stride, height));
    let variables = [(); 3].map(|()| e.variable(e.int(64)));
    let [expected, before, usual] = variables.map(|variable| e.load(e.int(64), variable, 8));

    let continues = e.eq(e.address(b.base), expected);
    let (above, usual) = (e.select(continues, before, 0), e.select(continues, usual, before));
    let rounds = e.add(above, 1);
    for (variable, value) in variables.into_iter().zip([e.address(below), rounds, usual]) {
        e.store(variable, value, 8);
    }
    let right = e.sub(e.u64(b.shape.cols.into()), e.mul(e.mul(above, height), b.stride));
    e.select(e.or(e.ult(b.rows, height), e.eq(rounds, usual)), e.offset(b.base, ty, right), below)
}

/// Rows of a factor, which blocks fetch as numbered runs of lines.
pub struct Upcoming<'c> {
    base: Val<'c>,
    stride_bytes: Val<'c>,
    row_bytes: u32,
    last_row: Val<'c>,
    run_bytes: Val<'c>,
    /// The bytes that a run moves on for each column of `a`.
    pace: u32,
    runs_in_block: u32,
    /// How many blocks have fetched from it before this strip.
    blocks_before: Val<'c>,
}

impl<'c> Upcoming<'c> {
    /// What to fetch during the strip at row `first`: the next strip of `a`, and a share of the next tile of `b`.
    pub fn during_strip(product: &Product<'_, 'c>, first: Val<'c>, height: u32) -> Vec<Self> {
        let Product { e, a, b, next_b, blocking, element, .. } = *product;
        let (bytes, blocks) = (element.bytes(), b.shape.cols.div_ceil(blocking.cols()));
        let (depth, next) = (u64::from(blocking.depth), e.add(first, u64::from(height)));

        let right = e.offset(a.base, e.stored_ty(element), e.select(e.eq(a.cols, depth), e.u64(depth), 0));
        let strip = Self {
            base: e.select(e.ult(next, a.rows), product.row_of(a, next), right),
            stride_bytes: e.mul(a.stride, u64::from(bytes)),
            row_bytes: blocking.depth * bytes,
            last_row: e.u64((blocking.rows - 1).into()),
            run_bytes: e.u64(depth * u64::from(bytes)),
            pace: bytes,
            runs_in_block: blocking.rows.div_ceil(blocks).min(MOST_RUNS),
            blocks_before: e.u64(0),
        };

        let row_bytes = b.shape.cols * bytes;
        let pace = (row_bytes / blocking.depth).clamp(1, CACHE_LINE as u32 / UNROLL);
        let all_blocks = blocks * a.shape.rows.div_ceil(blocking.rows);
        let tile = Self {
            base: next_b,
            stride_bytes: e.mul(b.stride, u64::from(bytes)),
            row_bytes,
            last_row: e.sub(b.rows, 1),
            run_bytes: e.mul(b.rows, u64::from(pace)),
            pace,
            runs_in_block: row_bytes.div_ceil(pace * all_blocks).min(MOST_RUNS),
            blocks_before: e.mul(e.udiv(first, u64::from(blocking.rows)), u64::from(blocks)),
        };
        [(a.is_far, strip), (b.is_far, tile)]
            .into_iter()
            .filter_map(|(is_far, rows)| is_far.then_some(rows))
            .collect()
    }

    /// The runs that fall to this `block` of the strip.
    pub fn runs(&self, e: &Emitter<'c>, block: Val<'c>) -> Vec<Run<'c>> {
        let first = e.mul(e.add(self.blocks_before, block), u64::from(self.runs_in_block));
        let run = |number: u64| {
            let (byte, row_bytes) = (e.mul(e.add(first, number), self.run_bytes), u64::from(self.row_bytes));
            let row = e.umin(e.udiv(byte, row_bytes), self.last_row);
            let offset = e.add(e.mul(row, self.stride_bytes), e.urem(byte, row_bytes));
            Run { start: e.offset(self.base, e.int(8), offset), pace: self.pace }
        };
        (0..self.runs_in_block.into()).map(run).collect()
    }
}

/// Adjacent lines, which may be anywhere: a prefetch never faults.
pub struct Run<'c> {
    start: Val<'c>,
    pace: u32,
}

impl<'c> Run<'c> {
    /// Fetches the line for the round that starts at column `k` of `a`.
    pub fn fetch(&self, e: &Emitter<'c>, k: Val<'c>) {
        prefetch(e, e.offset(self.start, e.int(8), e.mul(k, u64::from(self.pace))), Level::Second);
    }
}
