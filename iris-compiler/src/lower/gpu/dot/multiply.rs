//! Adds the product of two factors to a thread's part of the accumulator.

use itertools::{Itertools, iproduct};

use super::tiling::{Side, Tiling};
use crate::ir::{Scalar, Shape};
use crate::layout::{LinearMap, ROW_SHIFT, split, transposed};
use crate::lower::Val;
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::share::Share;
use crate::lower::gpu::shared_tile::{SharedTile, Window};

/// LLVM's scheduler for AMD starts all of a product's loads at once. If they take more registers than this, it spills.
const MAX_LOADED_REGISTERS: u32 = 128;

/// Where the instructions find a factor. Its dead lanes are zeros.
#[derive(Clone)]
pub enum Operand<'c> {
    /// One lane for each register of its [whole layout](Tiling::whole_operand).
    Registers(Vec<Val<'c>>),
    Shared {
        tile: SharedTile,
        start: Val<'c>,
        is_transposed: bool,
    },
}

/// The multiplication of `depth` lanes of K.
pub struct Multiplier<'a, 'c> {
    pub block: &'a ThreadBlock<'a, 'c>,
    pub tiling: &'a Tiling,
    pub order: &'a LinearMap,
    pub element: Scalar,
    pub depth: u32,
    pub operands: [Operand<'c>; 2],
}

impl<'c> Multiplier<'_, 'c> {
    /// `acc` has one vector for each of the accumulator's fragments.
    pub fn run(&self, mut acc: Vec<Val<'c>>) -> Vec<Val<'c>> {
        let ([step, _], (_, steps)) = (self.tiling.step(), self.tiling.operand(Side::A, self.order));
        let load = |number, k| [Side::A, Side::B].map(|side| self.fragments(side, number, k));
        if self.tiling.instruction.is_none() {
            // A step has hundreds of FMAs, so a loop over the steps costs little.
            return self
                .block
                .e
                .fold_range([0, self.depth, step], acc, |k, acc| self.step(load(0, Some(k)), acc));
        }
        let numbers = (0..steps.size()).filter(|&number| steps.apply(number) < self.depth).collect_vec();
        if numbers.len() as u32 * self.loaded_registers() <= MAX_LOADED_REGISTERS {
            return numbers.into_iter().fold(acc, |acc, number| self.step(load(number, None), acc));
        }
        // Each step is loaded while the one before it multiplies, and no earlier.
        let mut loaded = load(numbers[0], None);
        for &number in &numbers[1..] {
            self.block.primitives.keep_steps_apart();
            acc = self.step(std::mem::replace(&mut loaded, load(number, None)), acc);
        }
        self.step(loaded, acc)
    }

    /// The registers that one step loads from shared memory.
    fn loaded_registers(&self) -> u32 {
        let sides = [Side::A, Side::B].into_iter();
        let shared = sides.filter(|&side| matches!(self.operands[side as usize], Operand::Shared { .. }));
        shared
            .map(|side| self.tiling.operand(side, self.order).0.registers.size() * self.element.bytes() / 4)
            .sum()
    }

    /// Multiplies the [`fragments`](Self::fragments) of one step.
    fn step(&self, [a, b]: [Vec<Val<'c>>; 2], mut acc: Vec<Val<'c>>) -> Vec<Val<'c>> {
        let (&ThreadBlock { e, primitives, .. }, tiling) = (self.block, self.tiling);
        let [_, deep] = tiling.step();
        for (inner, row, col) in
            iproduct!(0..deep, tiling.live_repeats(Side::A), tiling.live_repeats(Side::B))
        {
            let sum = &mut acc[(row * tiling.repeats[1].size() + col) as usize];
            let operands = [a[(row * deep + inner) as usize], b[(col * deep + inner) as usize], *sum];
            *sum = match tiling.instruction {
                Some(instruction) => primitives.matrix(instruction, operands),
                None => e.fma(Scalar::F32, operands),
            };
        }
        acc
    }

    /// The fragments of step `number` of a factor, or of the step that starts at `k`. They are vectors of the type that the instruction takes.
    fn fragments(&self, side: Side, number: u32, k: Option<Val<'c>>) -> Vec<Val<'c>> {
        let (block @ &ThreadBlock { e, .. }, tiling, element) = (self.block, self.tiling, self.element);
        let (layout, steps) = tiling.operand(side, self.order);
        let count = layout.registers.size() as usize;
        let lanes = match self.operands[side as usize] {
            Operand::Registers(ref lanes) => lanes[number as usize * count..][..count].to_vec(),
            Operand::Shared { ref tile, start, is_transposed } => {
                let stored = |position| if is_transposed { transposed(position) } else { position };
                let runs_down = stored(side.at_depth(1)) != 1;
                let position = |k| if runs_down { e.shl(k, ROW_SHIFT) } else { k };
                let window = k.map(|k| Window { position: position(k), bits: stored(steps.span()) });
                tile.load(block, start, &layout.then(stored), (stored(steps.apply(number)), window))
            }
        };
        let mut share = Share { element, shape: Shape::line(1), layout, lanes };
        if self.depth.next_power_of_two() < tiling.step()[0] {
            // The step is deeper than the factor, whose lanes would repeat.
            let limits = split(!side.depth_mask() | side.at_depth(self.depth)).map(|limit| e.u32(limit));
            share.fill_outside(block, limits, e.ty(element).const_zero());
        }
        let fragment = if side == Side::A { &tiling.fragments.a } else { &tiling.fragments.b };
        let wide = tiling.instruction.map_or(Scalar::F32, |instruction| instruction.factor_type());
        let vectors = share.lanes.chunks(fragment.registers.size() as usize).map(|lanes| e.gather(lanes));
        vectors.map(|vector| e.cast(element, wide, vector)).collect_vec()
    }
}
