//! How a product is cut into matrix instructions, and so which layouts its operands have.

use itertools::{Itertools, chain, iproduct};

use super::window_bytes;
use crate::ir::{Dot, Factor, Scalar, Shape};
use crate::layout::{
    COLS, Layout, LinearMap, ROWS, bits_for, col_bits, is_inside, row_bits, split, transposed,
};
use crate::lower::gpu::hopper;
use crate::lower::gpu::plan::{KernelPlan, MAX_UNROLLED_LANES, WIDE_BYTES};
use crate::lower::gpu::shared_memory::SPARE_BYTES;
use crate::matrix::{Fragments, MatrixInstruction};

/// With a K below this, an instruction for 16-bit floats would mostly multiply padding.
const MIN_DEPTH: u32 = 8;

/// Which factor of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    A,
    B,
}

impl Side {
    /// The bits of the factor's positions that run along K.
    pub fn depth_mask(self) -> u32 {
        if self == Self::A { COLS } else { ROWS }
    }

    /// The position of lane `k` along K.
    pub fn at_depth(self, k: u32) -> u32 {
        if self == Self::A { k } else { transposed(k) }
    }
}

/// The instructions' tiles repeat over the warps first, and then over each warp's registers. So a size that is no
/// power of two leaves whole registers unused, and those cost nothing.
///
/// K is taken in *steps*. A step has as many instructions as it takes to make a thread's loads 16 bytes wide.
#[derive(Clone, Debug)]
pub struct Tiling {
    /// `None` for scalar FMAs.
    pub instruction: Option<MatrixInstruction>,
    /// Whether a warpgroup does the work of its warps' instructions with `wgmma`.
    pub is_wgmma: bool,
    pub fragments: Fragments,
    /// The result's size as a matrix.
    pub shape: Shape,
    /// The position in the result of each bit of a warp's number. Spare warps repeat the work of others.
    pub warps: LinearMap,
    /// The positions of a warp's instructions down the result, and across it.
    pub repeats: [LinearMap; 2],
    /// The bits of K in one instruction, and in one step.
    instruction_bits: u32,
    step_bits: u32,
    /// Whether the lanes of K may change places. `ldmatrix` fixes them.
    reorders: bool,
}

impl Tiling {
    pub fn new(dot: &Dot, plan: &KernelPlan) -> Self {
        let (shape, depth) = (dot.shape(), dot.a.shape.cols);
        // A long and thin product may have no room in shared memory for a wide step, or even for one instruction.
        let fits = |depth| window_bytes(dot, depth) + SPARE_BYTES <= plan.features.shared_bytes;
        let suits = |it: &MatrixInstruction| {
            (depth >= MIN_DEPTH || it.factor_type() == Scalar::F32)
                && fits((it.fragments().a.span() & COLS) + 1)
        };
        let large =
            plan.features.large_matrix_instruction(dot.element).filter(|_| wants_large_instructions(plan));
        let instruction = large.or(plan.features.matrix_instruction(dot.element)).filter(suits);
        let fragments = instruction.map_or_else(|| fma_fragments(plan.warp), MatrixInstruction::fragments);
        let [row, col] = split(fragments.c.span()).map(u32::count_ones);
        let (rows, cols) = (bits_for(shape.rows).max(row), bits_for(shape.cols).max(col));

        let levels = (plan.threads / plan.warp).ilog2();
        let cost = |&(down, across): &(u32, u32)| {
            let [tall, wide] = [(shape.rows, row, down), (shape.cols, col, across)]
                .map(|(size, bits, warps)| size.div_ceil(1 << (bits + warps)) << bits);
            // The least work comes first, then whole rows if they are wanted, then the least reading of shared memory.
            (
                tall * wide,
                if plan.products.keeps_rows_together { across } else { 0 },
                tall + wide,
                down + across,
            )
        };
        let choices =
            iproduct!(0..=rows - row, 0..=cols - col).filter(|(down, across)| down + across <= levels);
        let (down, across) = choices.min_by_key(cost).unwrap_or_default();
        let warps = chain!(row_bits(row..row + down), col_bits(col..col + across), std::iter::repeat(0));
        let repeats = [row_bits(row + down..rows).collect(), col_bits(col + across..cols).collect()];
        let is_wgmma = hopper::takes_wgmma(&plan.features, dot);
        let (warps, repeats) = match is_wgmma {
            true => hopper::warp_positions(shape, plan.threads),
            false => (warps.take(levels as usize).collect(), repeats),
        };

        let reorders = instruction.is_none() || !plan.features.has_ldmatrix;
        let instruction_bits = (fragments.a.span() & COLS).count_ones();
        let loaded = fragments.a.registers.size() * dot.element.bytes();
        let wider = if reorders { bits_for(WIDE_BYTES.div_ceil(loaded)) } else { 0 };
        let wider = if fits(1 << (instruction_bits + wider)) { wider } else { 0 };
        Self {
            instruction,
            is_wgmma,
            fragments,
            shape,
            warps,
            repeats,
            instruction_bits,
            step_bits: (instruction_bits + wider).min(bits_for(depth).max(instruction_bits)),
            reorders,
        }
    }

    /// The layout of the accumulator as a matrix. Its registers run through a fragment, then across, then down.
    pub fn accumulator(&self) -> Layout {
        let (Layout { registers, threads }, [down, across]) = (&self.fragments.c, &self.repeats);
        Layout::new(
            chain!(registers.iter(), across.iter(), down.iter()),
            chain(threads.iter(), self.warps.iter()),
        )
    }

    /// The layout of the result as a tile, in which a single column is a row.
    pub fn result_layout(&self) -> Layout {
        if self.shape.cols == 1 { self.accumulator().then(transposed) } else { self.accumulator() }
    }

    /// The numbers of a warp's instructions down the result or across it, less those that would only multiply padding.
    pub fn live_repeats(&self, side: Side) -> impl Iterator<Item = u32> + Clone {
        let repeats = &self.repeats[side as usize];
        (0..repeats.size()).filter(|&number| is_inside(repeats.apply(number), self.shape))
    }

    /// The lanes of the accumulator that a thread really holds.
    pub fn accumulator_lanes(&self) -> u32 {
        let instructions = self.live_repeats(Side::A).count() * self.live_repeats(Side::B).count();
        instructions as u32 * self.fragments.c.registers.size()
    }

    /// How much of K one step takes, and how many instructions deep it is.
    pub fn step(&self) -> [u32; 2] {
        [1 << self.step_bits, 1 << (self.step_bits - self.instruction_bits)]
    }

    /// The order in which to take `depth` lanes of K: a map from the lane as the instructions number it to the real one.
    ///
    /// Any order gives a product, as long as both factors use it. So where it is free, it follows the threads of the
    /// first factor if that is `held` in registers, and otherwise gives each thread adjacent lanes.
    pub fn depth_order(&self, depth: u32, held: Option<&Layout>) -> LinearMap {
        let (a, bits) = (&self.fragments.a, bits_for(depth).max(self.step_bits));
        let mut order = col_bits(0..bits).collect_vec();
        if !self.reorders {
            return order.into_iter().collect();
        }
        let by_threads = a.threads.iter().enumerate().filter(|(_, bit)| bit & COLS != 0).collect_vec();
        let first = self.step_bits - by_threads.len() as u32;
        let followed =
            held.map(|held| by_threads.iter().map(|&(place, _)| held.threads.bases[place]).collect_vec());
        let taken = followed.filter(|taken| taken.iter().all(|bit| order.contains(bit)));
        let taken = taken.unwrap_or_else(|| col_bits(first..self.step_bits).collect());
        let mut free = col_bits(0..bits).filter(|bit| !taken.contains(bit));
        for bit in &mut order {
            let place = by_threads.iter().position(|(_, it)| it == bit);
            *bit = place.map_or_else(|| free.next().unwrap_or(0), |place| taken[place]);
        }
        order.into_iter().collect()
    }

    /// The layout of one step of a factor, and the position of each step. A step's registers run through a fragment,
    /// then along K, then through the repeats.
    pub fn operand(&self, side: Side, order: &LinearMap) -> (Layout, LinearMap) {
        let (fragment, depth) =
            (if side == Side::A { &self.fragments.a } else { &self.fragments.b }, side.depth_mask());
        let reordered =
            |position: u32| position & !depth | side.at_depth(order.apply(side.at_depth(position & depth)));
        let along = |bits| col_bits(bits).map(move |k| side.at_depth(k));
        let repeats = self.repeats[side as usize].iter();
        let step = Layout::new(
            chain!(fragment.registers.iter(), along(self.instruction_bits..self.step_bits), repeats),
            chain(fragment.threads.iter(), self.warps.iter().map(|position| position & !depth)),
        );
        (step.then(reordered), along(self.step_bits..order.bases.len() as u32).map(reordered).collect())
    }

    /// The layout of a whole factor: its steps, one after the other.
    pub fn whole_operand(&self, side: Side, order: &LinearMap) -> Layout {
        let (step, steps) = self.operand(side, order);
        Layout::new(chain(step.registers.iter(), steps.iter()), step.threads.iter())
    }

    /// Whether the instructions can take a factor that the threads hold.
    pub fn takes_registers(&self, side: Side) -> bool {
        self.instruction.is_some() && (side == Side::A || !self.is_wgmma)
    }

    /// The layout in which the product can take a factor's tile straight from registers, if that fits in them.
    pub fn preferred_layout(&self, factor: Factor, side: Side) -> Option<Layout> {
        let depth = if side == Side::A { factor.shape.cols } else { factor.shape.rows };
        let layout = self.whole_operand(side, &self.depth_order(depth, None));
        let fits = self.takes_registers(side) && layout.registers.size() <= MAX_UNROLLED_LANES;
        fits.then(|| if holds_transpose(factor) { layout.then(transposed) } else { layout })
    }
}

/// Whether the kernel reduces or multiplies its products' rows, and each product has 32 of them for every warp.
fn wants_large_instructions(plan: &KernelPlan) -> bool {
    const SIDE: u32 = 32;
    let fills = |dot: &Dot| dot.shape().rows >= SIDE * plan.threads / plan.warp && dot.shape().cols >= SIDE;
    plan.products.keeps_rows_together && plan.products.dots.iter().all(fills)
}

/// Whether the factor's source holds its transpose, as that of a single column does.
pub fn holds_transpose(factor: Factor) -> bool {
    factor.is_transposed || factor.shape.cols == 1
}

/// Scalar FMAs as an instruction with a K of one, in which a thread has four adjacent lanes of one row.
fn fma_fragments(warp: u32) -> Fragments {
    let c = Layout::new(col_bits(0..2), chain(col_bits(2..4), row_bits(0..warp.ilog2() - 2)));
    let [a, b] = [ROWS, COLS].map(|axis| c.then(|position| position & axis).without_copies());
    Fragments { a, b, c }
}
