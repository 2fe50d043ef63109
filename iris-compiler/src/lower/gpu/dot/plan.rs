//! What a kernel's products ask of its block of threads.

use std::collections::HashSet;

use crate::features::Features;
use crate::ir::{Axis, Dot, Kernel, Op, Shape, Slot, Source, Value, copies, instructions, reachable};
use crate::lower::gpu::hopper;
use crate::lower::gpu::plan::{USUAL_WARPS, padded};
use crate::lower::program::access_of;

/// The rows of every matrix instruction.
const INSTRUCTION_ROWS: u32 = 16;

/// How many lanes of the largest accumulator a thread holds: at least, usually, and in a kernel with registers to spare.
const FEWEST_LANES: u32 = 16;
const USUAL_LANES: u32 = 64;
const MOST_LANES: u32 = 128;

/// With a greater K, the addresses of a thread's loads leave no registers to spare.
const LIGHT_DEPTH: u32 = 32;

pub struct ProductPlan {
    pub dots: Vec<Dot>,
    /// Whether a product's rows are reduced or multiplied again, as in attention. A warp then holds whole rows, so that
    /// those steps stay inside it.
    pub keeps_rows_together: bool,
    /// Whether the kernel loads tiles of a product's shape, which take registers beside the accumulator.
    pub loads_results: bool,
}

impl ProductPlan {
    pub fn new(kernel: &Kernel) -> Self {
        let ops = || instructions(&kernel.body).map(|inst| &inst.op);
        let dots: Vec<_> =
            ops().filter_map(|op| if let Op::Dot(dot) = op { Some(*dot) } else { None }).collect();
        let derived = if dots.is_empty() { HashSet::new() } else { derived_from_products(kernel) };
        let keeps_rows_together = ops().any(|op| match *op {
            Op::Reduce { along: Some(Axis::Cols), tile, .. } => derived.contains(&tile),
            Op::Dot(dot) => matches!(dot.a.source, Source::Tile(tile) if derived.contains(&tile)),
            _ => false,
        });
        let mut loads =
            ops().filter(|op| op.effects().reads.is_some()).filter_map(|op| access_of(op)?.shape());
        let loads_results = loads.any(|shape| dots.iter().any(|dot| dot.shape().laid_out() == shape));
        Self { dots, keeps_rows_together, loads_results }
    }

    /// Whether `shape` is that of a product's result.
    pub fn has_shape(&self, shape: Shape) -> bool {
        self.dots.iter().any(|dot| dot.shape().laid_out() == shape)
    }

    /// The lanes of the largest accumulator.
    pub fn largest(&self) -> u32 {
        self.dots.iter().map(|dot| dot.shape().lanes()).max().unwrap_or(0)
    }

    /// Whether `slot` is a factor whose K runs down its rows.
    pub fn runs_down(&self, slot: Slot) -> bool {
        let holds = |source| source == Source::Shared(slot);
        self.dots
            .iter()
            .any(|Dot { a, b, .. }| holds(a.source) && a.is_transposed || holds(b.source) && !b.is_transposed)
    }

    /// The threads that suit the products, if there are any. The fewer the warps, the less each factor is read from
    /// shared memory.
    pub fn threads(&self, features: &Features, waits: bool) -> Option<u32> {
        let (warp, usual) = (features.warp.width(), USUAL_WARPS * features.warp.width());
        let threads = |dot: &Dot| {
            // An instruction pads a thin result.
            let Shape { rows, cols } = padded(dot.shape());
            let lanes = rows.max(INSTRUCTION_ROWS) * cols.max(INSTRUCTION_ROWS);
            let is_light = dot.element.is_half() && dot.a.shape.cols <= LIGHT_DEPTH;
            let has_room = features.has_ldmatrix && is_light && !waits && !self.loads_results;
            let needed = match self.keeps_rows_together {
                true => (lanes / USUAL_LANES).max(rows / INSTRUCTION_ROWS * warp),
                false => (lanes / if has_room { MOST_LANES } else { USUAL_LANES })
                    .max(usual.min(lanes / FEWEST_LANES)),
            };
            let factors = padded(dot.a.shape).lanes().max(padded(dot.b.shape).lanes());
            needed.max(usual.min(factors / USUAL_LANES)).max(hopper::fewest_threads(features, dot))
        };
        self.dots.iter().map(threads).max()
    }
}

/// The tiles that are computed from the result of a product.
fn derived_from_products(kernel: &Kernel) -> HashSet<Value> {
    let dots = instructions(&kernel.body).filter(|inst| matches!(inst.op, Op::Dot(_)));
    reachable(dots.map(|inst| inst.results[0]).collect(), tile_flow(kernel))
}

/// Each `(from, to)` where the tile `to` is computed from `from`, or receives it through a jump.
pub fn tile_flow(kernel: &Kernel) -> Vec<(Value, Value)> {
    let mut edges = copies(&kernel.body);
    for inst in instructions(&kernel.body).filter(|inst| inst.op.blocks().is_empty()) {
        for &result in inst.results.iter().filter(|&&result| kernel.is_tile(result)) {
            edges.extend(inst.op.operands().into_iter().map(|operand| (operand, result)));
        }
    }
    edges
}
