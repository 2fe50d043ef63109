//! Which lanes of a product's accumulator each thread holds.

use crate::ir::Shape;
use crate::lower::Val;
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::layout::KernelPlan;

/// The side of a block: the square of the accumulator that one warp's instructions work on.
pub const BLOCK: u32 = 16;

/// The lanes in a fragment, which is one thread's part of the result of one instruction.
pub const FRAGMENT_LANES: u32 = 4;

/// An accumulator cut into blocks, padded so that every warp has equally many. A warp's blocks are neighbours along
/// a row, and alternate with the other warps' down a column. Spare warps repeat the work of others.
///
/// In a warp of 32, a thread holds two fragments of each block, side by side in the layout of `mma`. In a warp of 64 it
/// holds one, in the layout of MFMA. There the columns of a [`Tiling::group`] of blocks are interleaved, so that each
/// thread's columns are adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub shape: Shape,
    pub warp: u32,
    /// How the warps are arranged.
    pub warps: Shape,
    /// How each warp's blocks are arranged.
    pub blocks: Shape,
}

/// Lanes of the accumulator that one thread holds and that are adjacent in a row.
pub struct Run {
    /// The position of the first, relative to [`Tiling::first_lane`].
    pub row: u32,
    pub col: u32,
    /// For each lane, its fragment and its place in that fragment.
    pub lanes: Vec<(usize, u32)>,
}

impl Tiling {
    pub fn new(shape: Shape, plan: &KernelPlan) -> Self {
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
        // Prefers the least work, then the least traffic from shared memory, then the least padding.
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

    /// The rows from a warp's first block to each of its blocks in one column.
    pub fn block_tops(self) -> impl Iterator<Item = u32> {
        (0..self.blocks.rows).map(move |block| block * self.row_step())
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

    /// A thread's runs in one row of blocks.
    pub fn runs(self, block_row: u32) -> Vec<Run> {
        let (top, across) = (block_row * self.row_step(), self.fragments_across());
        let fragment = |index: u32| (block_row * across + index) as usize;
        let mut runs = Vec::new();
        if self.warp == 32 {
            for (index, half) in (0..across).flat_map(|index| [(index, 0), (index, 1)]) {
                let lanes = vec![(fragment(index), 2 * half), (fragment(index), 2 * half + 1)];
                runs.push(Run { row: top + 8 * half, col: 8 * index, lanes });
            }
        } else {
            for first in (0..across).step_by(self.group() as usize) {
                for lane in 0..FRAGMENT_LANES {
                    let lanes = (first..first + self.group()).map(|index| (fragment(index), lane)).collect();
                    runs.push(Run { row: top + lane, col: BLOCK * first, lanes });
                }
            }
        }
        runs
    }

    /// The row and the column at which this warp's first block starts.
    pub fn first_block<'c>(self, block: &ThreadBlock<'_, 'c>) -> [Val<'c>; 2] {
        let (e, Self { warps, blocks, .. }) = (block.e, self);
        let warp = e.udiv(block.thread, self.warp);
        let row = e.urem(e.udiv(warp, warps.cols), warps.rows);
        [e.mul(row, BLOCK), e.mul(e.urem(warp, warps.cols), BLOCK * blocks.cols)]
    }

    /// The quotient and the remainder of this thread's number in its warp, divided by `divisor`.
    pub fn split_lane<'c>(self, block: &ThreadBlock<'_, 'c>, divisor: u32) -> [Val<'c>; 2] {
        let (e, lane) = (block.e, block.e.urem(block.thread, self.warp));
        [e.udiv(lane, divisor), e.urem(lane, divisor)]
    }

    /// The row and the column of this thread's first lane of the accumulator.
    pub fn first_lane<'c>(self, block: &ThreadBlock<'_, 'c>) -> [Val<'c>; 2] {
        let (e, [top, left]) = (block.e, self.first_block(block));
        let (threads_across, rows, cols) =
            if self.warp == 32 { (4, 1, 2) } else { (BLOCK, FRAGMENT_LANES, self.group()) };
        let [down, across] = self.split_lane(block, threads_across);
        [e.add(top, e.mul(down, rows)), e.add(left, e.mul(across, cols))]
    }
}
