//! Adds the product of a stage's two panels to a thread's sums.

use super::super::Lowering;
use super::super::layout::WIDE_BYTES;
use super::fragments::Fragments;
use super::shared_tile::Stage;
use super::tiling::BLOCK;
use crate::ir::{Dot, Scalar};
use crate::lower::emit::Val;
use crate::matrix::MatrixInstruction::{self, *};
use crate::{Gfx, Target, Warp};

/// The threads of a warp of 64 that share a row of A, each with its own part of K.
const MFMA_PARTS: u32 = 4;

/// What does the arithmetic.
#[derive(Clone, Copy, Debug)]
pub(super) enum Engine {
    /// NVIDIA's tensor cores.
    Mma(MatrixInstruction),
    /// CDNA's matrix cores, and how many lanes of each factor a thread gives one instruction.
    Mfma(MatrixInstruction, u32),
    /// Each thread by itself, in a warp of 32.
    Fma,
}

impl Engine {
    pub fn new(dot: &Dot, target: Target) -> Self {
        let (element, is_f16) = (dot.element, dot.element == Scalar::F16);
        // The MI200's instructions for `f16` and `bf16` flush subnormals to zero, and the one for `f32` does not.
        let flushes_halves = target == Target::Amd(Gfx::Gfx90a);
        match target.warp() {
            Some(Warp::W64) if element == Scalar::F32 || flushes_halves => Self::Mfma(Mfma16x16x4F32, 1),
            Some(Warp::W64) if target == Target::Amd(Gfx::Gfx950) => {
                Self::Mfma(if is_f16 { Mfma16x16x32F16 } else { Mfma16x16x32Bf16 }, 8)
            }
            Some(Warp::W64) => Self::Mfma(if is_f16 { Mfma16x16x16F16 } else { Mfma16x16x16Bf16 }, 4),
            // Tensor cores would round an `f32` to 11 bits, and mostly multiply padding if K is this short.
            _ if element == Scalar::F32 || dot.a.shape.cols < BLOCK / 2 => Self::Fma,
            _ if matches!(target, Target::Amd(_)) => Self::Fma,
            _ => Self::Mma(if is_f16 { Mma16x8x16F16 } else { Mma16x8x16Bf16 }),
        }
    }

    /// How much of K it takes at a time.
    pub fn step(self, element: Scalar) -> u32 {
        let chunk = WIDE_BYTES / element.bytes();
        match self {
            Self::Mma(_) => BLOCK,
            Self::Mfma(..) => MFMA_PARTS * chunk,
            Self::Fma => chunk,
        }
    }
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn multiply(&self, stage: Stage, shared: Val<'c>, mut sums: Fragments<'c>) -> Fragments<'c> {
        let step = stage.engine.step(stage.a.element);
        let starts = (0..stage.depth()).step_by(step as usize);
        match stage.engine {
            Engine::Mma(mma) => starts.for_each(|k| self.mma_step(mma, stage, shared, k, &mut sums)),
            Engine::Mfma(mfma, lanes) => {
                starts.for_each(|k| self.mfma_step(mfma, lanes, stage, shared, k, &mut sums))
            }
            Engine::Fma => {
                sums = self
                    .accumulate(stage.depth(), step, sums, |k, sums| self.fma_step(stage, shared, k, sums))
            }
        }
        sums
    }

    /// One `ldmatrix` takes 16 by 16 lanes, as quarters that go down before they go across. That is one operand
    /// from A and, transposed, two from B.
    fn mma_step(&self, mma: MatrixInstruction, stage: Stage, shared: Val<'c>, k: u32, sums: &mut [Val<'c>]) {
        let (e, Stage { tiling, a, b, .. }) = (self.e, stage);
        let ([top, left], [side, row]) = (self.first_block(tiling), self.split_lane(BLOCK));
        let col = e.mul(side, e.u32(BLOCK / 2));
        let load = |instruction, address| self.primitives.matrix(instruction, &[address]);

        let first = a.at(e, shared, e.add(top, row), e.add(col, e.u32(k)));
        let from_a: Vec<_> = (0..tiling.blocks.rows)
            .map(|block| load(LdMatrix, a.below(e, first, block * tiling.row_step())))
            .collect();
        for block in 0..tiling.blocks.cols {
            let first = b.at(e, shared, row, e.add(e.add(left, col), e.u32(block * BLOCK)));
            let both = load(LdMatrixTransposed, b.below(e, first, k));
            for half in 0..2 {
                let from_b = e.shuffle(both, both, 2 * half..2 * half + 2);
                for (sums, &from_a) in sums.chunks_mut(tiling.fragments_across() as usize).zip(&from_a) {
                    let sum = &mut sums[(2 * block + half) as usize];
                    *sum = self.primitives.matrix(mma, &[from_a, from_b, *sum]);
                }
            }
        }
    }

    /// A thread reads 16 bytes of each of its rows of A, and the same part of K from its columns of B. Which lanes
    /// of K meet in one instruction is of no account, so each takes the next `lanes` of them.
    fn mfma_step(
        &self,
        mfma: MatrixInstruction,
        lanes: u32,
        stage: Stage,
        shared: Val<'c>,
        k: u32,
        sums: &mut [Val<'c>],
    ) {
        let (e, Stage { tiling, a, b, .. }) = (self.e, stage);
        let ([top, _], [_, left]) = (self.first_block(tiling), self.first_sum(tiling));
        let ([part, row], width, group) = (self.split_lane(BLOCK), a.width(), tiling.group());
        let own = e.mul(part, e.u32(width));
        let load = |address, count| self.load_chunk(address, e.u32(0), a.element, count);

        let first = a.at(e, shared, e.add(top, row), e.add(own, e.u32(k)));
        let from_a: Vec<_> = (0..tiling.blocks.rows)
            .map(|block| load(a.below(e, first, block * tiling.row_step()), width))
            .collect();
        let mut from_b = Vec::new();
        for block in (0..tiling.blocks.cols).step_by(group as usize) {
            let first = b.at(e, shared, own, e.add(left, e.u32(block * BLOCK)));
            let rows: Vec<_> = (k..k + width).map(|k| load(b.below(e, first, k), group)).collect();
            let rows = self.concatenate(&rows);
            from_b.extend((0..group).map(|col| e.shuffle(rows, rows, (0..width).map(|k| k * group + col))));
        }
        let factor = if mfma == Mfma16x16x4F32 { Scalar::F32 } else { a.element };
        for first in (0..width).step_by(lanes as usize) {
            let operand = |&all| e.cast(a.element, factor, e.shuffle(all, all, first..first + lanes));
            let [from_a, from_b] = [&from_a, &from_b].map(|all| Vec::from_iter(all.iter().map(operand)));
            for (sums, &from_a) in sums.chunks_mut(from_b.len()).zip(&from_a) {
                for (sum, &from_b) in sums.iter_mut().zip(&from_b) {
                    *sum = self.primitives.matrix(mfma, &[from_a, from_b, *sum]);
                }
            }
        }
    }

    /// A fragment is two rows, eight apart, by two adjacent columns.
    fn fma_step(&self, stage: Stage, shared: Val<'c>, k: Val<'c>, mut sums: Fragments<'c>) -> Fragments<'c> {
        let (e, Stage { tiling, a, b, .. }) = (self.e, stage);
        let ([top, left], width, half) = (self.first_sum(tiling), a.width(), BLOCK / 2);
        let load = |address, count| {
            e.cast(a.element, Scalar::F32, self.load_chunk(address, e.u32(0), a.element, count))
        };

        let (first_of_a, first_of_b) = (a.at(e, shared, top, k), b.at(e, shared, k, left));
        let rows = |top| [top, top + half].map(|row| load(a.below(e, first_of_a, row), width));
        let from_a: Vec<_> = (0..tiling.blocks.rows).map(|block| rows(block * tiling.row_step())).collect();
        for (k, index) in (0..width).flat_map(|k| (0..tiling.fragments_across()).map(move |index| (k, index)))
        {
            let address = e.field(b.below(e, first_of_b, k), (index * half * b.element.bytes()) as usize);
            let pair = load(address, 2);
            let from_b = e.shuffle(pair, pair, [0, 1, 0, 1]);
            for (sums, &[upper, lower]) in sums.chunks_mut(tiling.fragments_across() as usize).zip(&from_a) {
                let (from_a, sum) = (e.shuffle(upper, lower, [k, k, width + k, width + k]), index as usize);
                sums[sum] = e.fma(Scalar::F32, [from_a, from_b, sums[sum]]);
            }
        }
        sums
    }
}
