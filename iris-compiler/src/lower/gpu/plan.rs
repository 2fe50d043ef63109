//! The choices that hold for a whole kernel: how many threads a program has, and how they share its memory accesses.

use std::collections::{HashMap, HashSet};

use itertools::{Itertools, chain};

use super::dot::ProductPlan;
use super::hopper::{self, WARPGROUP};
use crate::Target;
use crate::features::Features;
use crate::ir::{AtomicOp, Axis, Class, Inst, Kernel, Op, Scalar, Shape, instructions};
use crate::layout::{COLS, Layout, ROW_SHIFT, bits_for, col_bits, row_bits};
use crate::lower::program::{access_of, stride_of};
use crate::lower::reject;

/// The widest access that one thread makes.
pub const WIDE_BYTES: u32 = 16;

/// In a block of this size, every thread can still have all the registers that it can name.
pub const MAX_THREADS: u32 = 256;
pub const USUAL_WARPS: u32 = 4;
/// If a tile would take more rounds than this with the usual warps, the block gets [`MAX_THREADS`].
const USUAL_ROUNDS: u32 = 2;
/// Past either limit, a thread keeps its share of a tile in memory, and loops over it.
const MAX_UNROLLED_ROUNDS: u32 = 16;
pub const MAX_UNROLLED_LANES: u32 = 64;
/// A kernel that reduces runs as one warp, and so needs no barrier, if a tile then takes at most this many registers.
const MAX_ONE_WARP_REGISTERS: u32 = 32;

pub struct KernelPlan {
    /// The GPU whose instructions and limits apply. For simt, it is the one that simt stands for.
    pub gpu: Target,
    pub features: Features,
    /// A power of two: whole warps, or one thread for a kernel that has no tiles and asks for no more.
    pub threads: u32,
    /// The threads that the block has besides, only to fill the stages of pipelines.
    pub producer_threads: u32,
    pub warp: u32,
    /// The most registers that the kernel allows each thread.
    pub registers: Option<u32>,
    /// Whether the kernel waits on peers. It then runs few blocks, so it gives up occupancy to avoid spills.
    pub waits: bool,
    pub products: ProductPlan,
    /// For each shape, how many adjacent lanes a thread holds.
    widths: HashMap<Shape, u32>,
    /// The shapes whose rows are reduced.
    reduced: HashSet<Shape>,
}

impl KernelPlan {
    pub fn new(kernel: &Kernel, gpu: Target) -> Self {
        let features = Features::of(gpu).unwrap_or_else(|| reject(format!("threads for {gpu}")));
        let (mut widths, mut reduced) = (HashMap::new(), HashSet::new());
        for inst in instructions(&kernel.body) {
            choose_widths(kernel, inst, &mut widths);
            if let Op::Reduce { along, shape, .. } = inst.op
                && (along == Some(Axis::Cols) || shape.rows == 1)
            {
                reduced.insert(shape);
            }
        }
        let (warp, waits) =
            (features.warp.width(), kernel.contains(|op| matches!(op, Op::Wait { .. } | Op::Poll { .. })));
        let products = ProductPlan::new(kernel);
        let producer_threads = hopper::producers(kernel).next().map_or(0, |_| WARPGROUP);
        let registers = kernel.bounds.registers;
        let mut plan = Self {
            gpu,
            features,
            threads: 1,
            producer_threads,
            warp,
            registers,
            waits,
            products,
            widths,
            reduced,
        };
        plan.threads = kernel.bounds.threads.unwrap_or_else(|| plan.choose_threads(kernel));
        plan
    }

    fn choose_threads(&self, kernel: &Kernel) -> u32 {
        let chunks = self.widths.iter().map(|(&shape, width)| padded(shape).lanes() / width);
        let Some(chunks) = chunks.max() else { return 1 };
        let others = self.widths.keys().filter(|&&shape| !self.products.has_shape(shape));
        let lanes = others.map(|&shape| padded(shape).lanes()).max().unwrap_or(0);
        let usual = USUAL_WARPS * self.warp;
        // A kernel that loops or waits may have few programs, and then needs several warps in each.
        let is_short = !self.waits && !kernel.contains(|op| matches!(op, Op::Loop { .. }));
        let threads = match self.products.threads(&self.features, self.waits) {
            Some(threads) => threads.max(lanes / MAX_UNROLLED_LANES),
            None if is_short && kernel.contains(|op| matches!(op, Op::Reduce { .. })) => {
                match most_registers(kernel) / MAX_ONE_WARP_REGISTERS {
                    needed if needed <= self.warp => self.warp,
                    needed => needed.max(usual),
                }
            }
            None if chunks > usual * USUAL_ROUNDS => MAX_THREADS,
            None => chunks.min(usual),
        };
        threads.clamp(self.warp, MAX_THREADS)
    }

    /// Whether the kernel has asked for few registers, so that it must compute again what it could have kept.
    pub fn is_short_of_registers(&self) -> bool {
        self.registers.is_some() && self.threads > 1
    }

    /// Whether some tile takes too many registers for full occupancy.
    pub fn is_heavy(&self) -> bool {
        self.widths.iter().any(|(shape, width)| shape.lanes() / width > USUAL_ROUNDS * self.threads)
    }

    /// The most lanes of an accumulator that one thread holds.
    pub fn accumulator_lanes(&self) -> u32 {
        self.products.largest().div_ceil(self.threads)
    }

    /// Whether a thread keeps its share of such a tile in registers. If not, it keeps it in private memory.
    pub fn fits_registers(&self, shape: Shape, layout: &Layout) -> bool {
        if *layout != self.blocked(shape) {
            return true;
        }
        // A tile with the shape of a product may take twice the usual registers, because its accumulator already has.
        let share = layout.registers.size().div_ceil(if self.products.has_shape(shape) { 2 } else { 1 });
        share <= MAX_UNROLLED_LANES && share / layout.run_length() <= MAX_UNROLLED_ROUNDS
    }

    /// The layout of every load, store and atomic of `shape`. The passes rely on there being only one when they place
    /// barriers.
    pub fn blocked(&self, shape: Shape) -> Layout {
        let width = self.widths.get(&shape).copied().unwrap_or(1);
        if self.reduced.contains(&shape) {
            self.blocked_for_reductions(shape, width)
        } else {
            self.blocked_by(shape, col_bits(0..bits_for(width)))
        }
    }

    /// A layout whose first registers have the positions `first`, and in which neighbouring threads hold the
    /// neighbouring lanes after those. Threads for which no lanes are left hold padding.
    pub fn blocked_by(&self, shape: Shape, first: impl Iterator<Item = u32> + Clone) -> Layout {
        let all = chain(col_bits(0..bits_for(shape.cols)), row_bits(0..bits_for(shape.rows)));
        self.distribute(shape, first.clone(), all.filter(|bit| !first.clone().contains(bit)))
    }

    /// Like [`blocked_by`](Self::blocked_by), but a row spans few threads, and several warps only if it must.
    ///
    /// A sum combines the highest bits of the column first. So the warps take the lowest bits that still leave whole
    /// cache lines to each, and few values are left when they have to meet in shared memory.
    fn blocked_for_reductions(&self, shape: Shape, width: u32) -> Layout {
        const LINE_CHUNKS: u32 = 8;
        let (run, cols) = (bits_for(width), bits_for(shape.cols));
        let line = cols.min(bits_for((LINE_CHUNKS * width).min(self.warp)));
        let (rows, spread) = (bits_for(shape.rows), self.threads.ilog2() - (line - run));
        let far = cols.min(line + spread.saturating_sub(rows));
        let rest =
            chain!(col_bits(run..line), col_bits(line..far).rev(), row_bits(0..rows), col_bits(far..cols));
        let mut layout = self.distribute(shape, col_bits(0..run), rest);
        layout.registers.bases.sort_by_key(|&bit| (bit & COLS == 0, bit));
        layout
    }

    /// Gives `first` to the registers, as much of `rest` as they can take to the threads, and the remainder to the
    /// registers.
    pub fn distribute(
        &self,
        shape: Shape,
        first: impl Iterator<Item = u32>,
        mut rest: impl Iterator<Item = u32>,
    ) -> Layout {
        let padding = row_bits(bits_for(shape.rows)..ROW_SHIFT);
        let threads = chain(rest.by_ref(), padding).take(self.threads.ilog2() as usize).collect_vec();
        Layout::new(chain(first, rest), threads)
    }
}

/// `shape`, with both sizes rounded up to powers of two.
pub fn padded(shape: Shape) -> Shape {
    Shape { rows: shape.rows.next_power_of_two(), cols: shape.cols.next_power_of_two() }
}

/// The most registers that any tile takes, in all threads together.
fn most_registers(kernel: &Kernel) -> u32 {
    let types = instructions(&kernel.body).flat_map(|inst| &inst.results).map(|&value| kernel.type_of(value));
    types.filter_map(|ty| Some(padded(ty.shape?).lanes() * ty.scalar.bytes().div_ceil(4))).max().unwrap_or(0)
}

/// Widens the chunks of the shapes in `inst`. A chunk should make one wide access of the narrowest element that any
/// instruction moves by rows in that shape.
fn choose_widths(kernel: &Kernel, inst: &Inst, widths: &mut HashMap<Shape, u32>) {
    let mut want = |shape: Shape, lanes: u32| {
        let width = widths.entry(shape).or_insert(1);
        *width = lanes.min(1 << shape.cols.trailing_zeros()).max(*width);
    };
    let access = access_of(&inst.op);
    let results = inst.results.iter().map(|&result| kernel.type_of(result).shape);
    results.chain(access.map(|access| access.shape())).flatten().for_each(|shape| want(shape, 1));
    match (&inst.op, inst.op.effects().class, access) {
        (_, Class::Lanewise(shape), Some(access)) if stride_of(access).is_some() => {
            want(shape, WIDE_BYTES / access.element.bytes())
        }
        (Op::Poll { .. } | Op::Atomic { op: AtomicOp::Load | AtomicOp::Store(_), .. }, _, Some(access))
            if let (Some(shape), Some(_)) = (access.shape(), stride_of(access)) =>
        {
            want(shape, WIDE_BYTES / access.element.bytes())
        }
        (Op::Repack { tile, from }, ..) => want(*from, WIDE_BYTES / kernel.type_of(*tile).scalar.bytes()),
        (Op::Dot(dot), ..) => want(dot.shape().laid_out(), WIDE_BYTES / Scalar::F32.bytes()),
        (Op::Take(slot), ..) => want(slot.shape, WIDE_BYTES / slot.element.bytes()),
        (Op::Fused { shape, .. } | Op::Reduce { shape, .. } | Op::Permute { from: shape, .. }, ..) => {
            want(*shape, 1)
        }
        _ => {}
    }
}
