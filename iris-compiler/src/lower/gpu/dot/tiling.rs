//! Which sums of a product each thread holds.

use super::super::Lowering;
use super::super::layout::Plan;
use crate::ir::Shape;
use crate::lower::emit::Val;

/// The side of the square of sums that a warp's instructions work on.
pub(super) const BLOCK: u32 = 16;

/// The sums in one fragment, which is what one instruction gives a thread.
pub(super) const FRAGMENT_LANES: u32 = 4;

/// A product's result as blocks, padded so that every warp has equally many. A warp's blocks are neighbours along
/// a row, and take turns with the other warps' down a column. Spare warps repeat the work of others.
///
/// Within a block, a warp of 32 holds two fragments side by side, as `mma` has them. A warp of 64 holds one, as
/// MFMA has it, but the columns of a [`Tiling::group`] of blocks are interleaved, so that a thread's are adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub shape: Shape,
    pub warp: u32,
    /// How the warps are arranged.
    pub warps: Shape,
    /// The blocks of each.
    pub blocks: Shape,
}

/// Sums that are adjacent in a row, and held by one thread.
pub(super) struct Run {
    /// Counted from [`Lowering::first_sum`], as the column is.
    pub row: u32,
    pub col: u32,
    /// The fragment and the lane of each.
    pub sums: Vec<(usize, u32)>,
}

impl Tiling {
    pub fn new(shape: Shape, plan: &Plan) -> Self {
        let levels = (plan.threads / plan.warp).max(1).ilog2();
        let arrange = |down: u32, across: u32| {
            let warps = Shape { rows: 1 << down, cols: 1 << across };
            let blocks = Shape {
                rows: shape.rows.div_ceil(BLOCK * warps.rows),
                cols: shape.cols.div_ceil(BLOCK * warps.cols),
            };
            Self { shape, warp: plan.warp, warps, blocks }
        };
        let all = (0..=levels).flat_map(|down| (0..=levels - down).map(move |across| arrange(down, across)));
        // The least work, then the least traffic from shared memory, then the least padding.
        let cost = |it: &Self| (it.blocks.lanes(), it.blocks.rows + it.blocks.cols, it.warps.lanes());
        all.min_by_key(cost).unwrap_or(arrange(0, 0))
    }

    pub fn padded(self) -> Shape {
        Shape { rows: self.blocks.rows * self.row_step(), cols: BLOCK * self.blocks.cols * self.warps.cols }
    }

    /// The rows from one of a warp's blocks to the next.
    pub fn row_step(self) -> u32 {
        BLOCK * self.warps.rows
    }

    /// How many blocks have their columns interleaved, in a warp of 64.
    pub fn group(self) -> u32 {
        1 << self.blocks.cols.trailing_zeros().min(2)
    }

    /// A thread's fragments in one row of blocks.
    pub fn fragments_across(self) -> u32 {
        self.blocks.cols * BLOCK * BLOCK / (self.warp * FRAGMENT_LANES)
    }

    pub fn fragments(self) -> u32 {
        self.blocks.rows * self.fragments_across()
    }

    /// A thread's sums in one row of blocks.
    pub fn runs(self, block_row: u32) -> Vec<Run> {
        let (top, across) = (block_row * self.row_step(), self.fragments_across());
        let fragment = |index: u32| (block_row * across + index) as usize;
        let mut runs = Vec::new();
        if self.warp == 32 {
            for (index, half) in (0..across).flat_map(|index| [(index, 0), (index, 1)]) {
                let sums = vec![(fragment(index), 2 * half), (fragment(index), 2 * half + 1)];
                runs.push(Run { row: top + 8 * half, col: 8 * index, sums });
            }
        } else {
            for first in (0..across).step_by(self.group() as usize) {
                for lane in 0..FRAGMENT_LANES {
                    let sums = (first..first + self.group()).map(|index| (fragment(index), lane)).collect();
                    runs.push(Run { row: top + lane, col: BLOCK * first, sums });
                }
            }
        }
        runs
    }
}

impl<'c> Lowering<'_, 'c> {
    /// The row and the column at which this warp's first block starts.
    pub(super) fn first_block(&self, tiling: Tiling) -> [Val<'c>; 2] {
        let (e, Tiling { warps, blocks, .. }) = (self.e, tiling);
        let warp = e.udiv(self.thread, e.u32(tiling.warp));
        let row = e.urem(e.udiv(warp, e.u32(warps.cols)), e.u32(warps.rows));
        [e.mul(row, e.u32(BLOCK)), e.mul(e.urem(warp, e.u32(warps.cols)), e.u32(BLOCK * blocks.cols))]
    }

    /// This thread's number in its warp, divided by `divisor`, and the remainder.
    pub(super) fn split_lane(&self, divisor: u32) -> [Val<'c>; 2] {
        let (e, lane) = (self.e, self.e.urem(self.thread, self.e.u32(self.plan.warp)));
        [e.udiv(lane, e.u32(divisor)), e.urem(lane, e.u32(divisor))]
    }

    /// The row and the column of this thread's first sum.
    pub(super) fn first_sum(&self, tiling: Tiling) -> [Val<'c>; 2] {
        let (e, [top, left]) = (self.e, self.first_block(tiling));
        let (threads_across, rows, cols) =
            if tiling.warp == 32 { (4, 1, 2) } else { (BLOCK, FRAGMENT_LANES, tiling.group()) };
        let [down, across] = self.split_lane(threads_across);
        [e.add(top, e.mul(down, e.u32(rows))), e.add(left, e.mul(across, e.u32(cols)))]
    }
}
