//! Adds the product of a stage's two tiles to a thread's part of the accumulator.

use itertools::iproduct;

use super::Fragments;
use super::shared_tile::Stage;
use super::tiling::BLOCK;
use crate::ir::{Dot, Scalar};
use crate::lower::Val;
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::layout::WIDE_BYTES;
use crate::lower::gpu::tiles::load_chunk;
use crate::matrix::MatrixInstruction::{self, *};
use crate::matrix::MatrixLoad::{LdMatrix, LdMatrixTransposed};
use crate::{Gfx, Target, Warp};

/// The threads of a warp of 64 that share a row of A, each with its own part of K.
const MFMA_PARTS: u32 = 4;

/// The hardware that multiplies.
#[derive(Clone, Copy, Debug)]
pub enum MatrixUnit {
    /// NVIDIA's tensor cores.
    Mma(MatrixInstruction),
    /// CDNA's matrix cores, and how many lanes of each factor a thread gives one instruction.
    Mfma(MatrixInstruction, u32),
    /// Scalar FMAs, in a warp of 32.
    Fma,
}

impl MatrixUnit {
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
            // Tensor cores would round an `f32` to 11 bits, and with a short K they would mostly multiply padding.
            _ if element == Scalar::F32 || dot.a.shape.cols < BLOCK / 2 => Self::Fma,
            _ if matches!(target, Target::Amd(_)) => Self::Fma,
            _ => Self::Mma(if is_f16 { Mma16x8x16F16 } else { Mma16x8x16Bf16 }),
        }
    }

    /// How much of K one step takes.
    pub fn step(self, element: Scalar) -> u32 {
        let chunk = WIDE_BYTES / element.bytes();
        match self {
            Self::Mma(_) => BLOCK,
            Self::Mfma(..) => MFMA_PARTS * chunk,
            Self::Fma => chunk,
        }
    }
}

impl Stage {
    /// Adds the product of the stage at `shared` to `acc`.
    pub fn multiply<'c>(
        self,
        block: &ThreadBlock<'_, 'c>,
        shared: Val<'c>,
        mut acc: Fragments<'c>,
    ) -> Fragments<'c> {
        let (step, multiplier) = (self.unit.step(self.a.element), Multiplier { block, stage: self, shared });
        let starts = (0..self.depth()).step_by(step as usize);
        match self.unit {
            MatrixUnit::Mma(mma) => starts.for_each(|k| multiplier.mma_step(mma, k, &mut acc)),
            MatrixUnit::Mfma(mfma, lanes) => {
                starts.for_each(|k| multiplier.mfma_step(mfma, lanes, k, &mut acc))
            }
            MatrixUnit::Fma => {
                acc = block.e.fold_range([0, self.depth(), step], acc, |k, acc| multiplier.fma_step(k, acc))
            }
        }
        acc
    }
}

/// Builds one step along K, which starts at `k`, for each kind of [`MatrixUnit`].
struct Multiplier<'a, 'c> {
    block: &'a ThreadBlock<'a, 'c>,
    stage: Stage,
    shared: Val<'c>,
}

impl<'c> Multiplier<'_, 'c> {
    /// One `ldmatrix` loads 16 by 16 lanes, as four quarters in column-major order. From A that is one operand of
    /// `mma`. From B, transposed, it is two.
    fn mma_step(&self, mma: MatrixInstruction, k: u32, acc: &mut [Val<'c>]) {
        let Self { block: &ThreadBlock { e, primitives, .. }, stage: Stage { tiling, a, b, .. }, shared } =
            *self;
        let ([top, left], [side, row]) =
            (tiling.first_block(self.block), tiling.split_lane(self.block, BLOCK));
        let col = e.mul(side, BLOCK / 2);
        let load = |instruction, address| primitives.load_matrix(instruction, address);

        let first = a.address(e, shared, e.add(top, row), e.add(col, k));
        let from_a: Vec<_> = tiling.block_tops().map(|top| load(LdMatrix, a.below(e, first, top))).collect();
        for block in 0..tiling.blocks.cols {
            let first = b.address(e, shared, row, e.add(e.add(left, col), block * BLOCK));
            let both = load(LdMatrixTransposed, b.below(e, first, k));
            for half in 0..2 {
                let from_b = e.pick(both, 2 * half..2 * half + 2);
                for (acc, &from_a) in acc.chunks_mut(tiling.fragments_across() as usize).zip(&from_a) {
                    let fragment = &mut acc[(2 * block + half) as usize];
                    *fragment = primitives.matrix(mma, [from_a, from_b, *fragment]);
                }
            }
        }
    }

    /// A thread reads 16 bytes of each of its rows of A, and the same part of K from its columns of B. It does not
    /// matter which lanes of K share an instruction, so each instruction takes the next `lanes` of them.
    fn mfma_step(&self, mfma: MatrixInstruction, lanes: u32, k: u32, acc: &mut [Val<'c>]) {
        let Self { block: &ThreadBlock { e, primitives, .. }, stage: Stage { tiling, a, b, .. }, shared } =
            *self;
        let ([top, _], [_, left]) = (tiling.first_block(self.block), tiling.first_lane(self.block));
        let ([part, row], width, group) = (tiling.split_lane(self.block, BLOCK), a.width(), tiling.group());
        let own = e.mul(part, width);
        let load = |address, count| load_chunk(e, address, a.element, count);

        let first = a.address(e, shared, e.add(top, row), e.add(own, k));
        let from_a: Vec<_> = tiling.block_tops().map(|top| load(a.below(e, first, top), width)).collect();
        let mut from_b = Vec::new();
        for block in (0..tiling.blocks.cols).step_by(group as usize) {
            let first = b.address(e, shared, own, e.add(left, block * BLOCK));
            let rows: Vec<_> = (k..k + width).map(|k| load(b.below(e, first, k), group)).collect();
            let rows = e.concatenate(&rows);
            from_b.extend((0..group).map(|col| e.pick(rows, (0..width).map(|k| k * group + col))));
        }
        let factor = if mfma == Mfma16x16x4F32 { Scalar::F32 } else { a.element };
        for first in (0..width).step_by(lanes as usize) {
            let operand = |&all| e.cast(a.element, factor, e.pick(all, first..first + lanes));
            let [from_a, from_b] = [&from_a, &from_b].map(|all| Vec::from_iter(all.iter().map(operand)));
            for (acc, &from_a) in acc.chunks_mut(from_b.len()).zip(&from_a) {
                for (fragment, &from_b) in acc.iter_mut().zip(&from_b) {
                    *fragment = primitives.matrix(mfma, [from_b, from_a, *fragment]);
                }
            }
        }
    }

    /// A fragment is two rows, eight apart, by two adjacent columns.
    fn fma_step(&self, k: Val<'c>, mut acc: Fragments<'c>) -> Fragments<'c> {
        let Self { block: &ThreadBlock { e, .. }, stage: Stage { tiling, a, b, .. }, shared } = *self;
        let ([top, left], width, half) = (tiling.first_lane(self.block), a.width(), BLOCK / 2);
        let load = |at, count| e.cast(a.element, Scalar::F32, load_chunk(e, at, a.element, count));

        let (first_of_a, first_of_b) = (a.address(e, shared, top, k), b.address(e, shared, k, left));
        let rows = |top| [top, top + half].map(|row| load(a.below(e, first_of_a, row), width));
        let from_a: Vec<_> = tiling.block_tops().map(rows).collect();
        for (k, index) in iproduct!(0..width, 0..tiling.fragments_across()) {
            let address = e.field(b.below(e, first_of_b, k), (index * half * b.element.bytes()) as usize);
            let from_b = e.pick(load(address, 2), [0, 1, 0, 1]);
            for (acc, &[upper, lower]) in acc.chunks_mut(tiling.fragments_across() as usize).zip(&from_a) {
                let (from_a, fragment) =
                    (e.shuffle(upper, lower, [k, k, width + k, width + k]), &mut acc[index as usize]);
                *fragment = e.fma(Scalar::F32, [from_a, from_b, *fragment]);
            }
        }
        acc
    }
}
