//! How many threads a program has, and which lanes of a tile each of them holds.

use std::collections::{HashMap, HashSet};

use crate::ir::{Class, Inst, Kernel, Op, Scalar, Shape, instructions};
use crate::lower::program::{access_of, stride_of};
use crate::{Target, Warp};

/// The widest access that one thread makes.
pub const WIDE_BYTES: u32 = 16;

/// In a block of this size, every thread can still have all the registers that it can name.
const MAX_THREADS: u32 = 256;
const USUAL_WARPS: u32 = 4;
/// If a tile would take more rounds than this with the usual warps, the block gets [`MAX_THREADS`].
const USUAL_ROUNDS: u32 = 2;
/// Past either limit, a thread keeps its share of a tile in memory, and loops over it.
const MAX_UNROLLED_ROUNDS: u32 = 16;
const MAX_UNROLLED_LANES: u32 = 64;

/// The choices that hold for a whole kernel.
pub struct KernelPlan {
    /// The GPU whose instructions and limits apply. For simt, it is the one that simt stands for.
    pub gpu: Target,
    /// A power of two: whole warps, or one thread for a kernel with no tiles.
    pub threads: u32,
    pub warp: u32,
    widths: HashMap<Shape, u32>,
    /// Whether the kernel waits on peers. It then runs few blocks, so it gives up occupancy to avoid spills.
    pub waits: bool,
    /// The shapes of matrix products. Such a tile may take twice the usual registers, because its accumulator already
    /// has.
    products: HashSet<Shape>,
}

/// How a tile is distributed. Its lanes are cut into *chunks* of `width`. In each *round* every thread takes one chunk:
/// thread `t` takes chunk `round * threads + t`. So neighbouring threads hold neighbouring memory.
///
/// The layout depends only on the shape. The passes rely on that when they place barriers.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub shape: Shape,
    /// A power of two that divides a row.
    pub width: u32,
    pub threads: u32,
    /// Whether the rounds are unrolled. If not, a thread keeps its chunks in memory.
    pub in_registers: bool,
}

impl KernelPlan {
    pub fn new(kernel: &Kernel, gpu: Target) -> Self {
        let warp = gpu.warp().map_or(1, Warp::width);
        let (mut widths, mut products) = (HashMap::new(), HashSet::new());
        for inst in instructions(&kernel.body) {
            choose_widths(kernel, inst, &mut widths);
            if let Op::Dot(dot) = inst.op {
                products.insert(dot.shape().laid_out());
            }
        }
        let threads = match widths.iter().map(|(shape, width)| shape.lanes() / width).max() {
            None => 1,
            Some(chunks) if chunks > USUAL_WARPS * warp * USUAL_ROUNDS => MAX_THREADS,
            Some(chunks) => chunks.next_power_of_two().clamp(warp, USUAL_WARPS * warp),
        };
        let waits = kernel.contains(|op| matches!(op, Op::Wait { .. }));
        Self { gpu, threads, warp, widths, products, waits }
    }

    /// Whether some tile takes too many registers for full occupancy.
    pub fn is_heavy(&self) -> bool {
        self.widths.keys().any(|&shape| self.layout(shape).rounds() > USUAL_ROUNDS)
    }

    /// Whether `shape` is that of a matrix product.
    pub fn is_product(&self, shape: Shape) -> bool {
        self.products.contains(&shape)
    }

    /// The most lanes of an accumulator that one thread holds.
    pub fn accumulator_lanes(&self) -> u32 {
        self.products.iter().map(|shape| shape.lanes().div_ceil(self.threads)).max().unwrap_or(0)
    }

    pub fn layout(&self, shape: Shape) -> Layout {
        let (width, threads) = (self.widths.get(&shape).copied().unwrap_or(1), self.threads);
        let rounds = (shape.lanes() / width).div_ceil(threads);
        let share = if self.is_product(shape) { rounds.div_ceil(2) } else { rounds };
        let in_registers = share <= MAX_UNROLLED_ROUNDS && share * width <= MAX_UNROLLED_LANES;
        Layout { shape, width, threads, in_registers }
    }
}

impl Layout {
    pub fn chunks(self) -> u32 {
        self.shape.lanes() / self.width
    }

    /// How many chunks a thread holds. In the last round, some threads may have none.
    pub fn rounds(self) -> u32 {
        self.chunks().div_ceil(self.threads)
    }

    /// The layout in which neighbouring threads take neighbouring lanes. No tile is kept in this layout.
    pub fn lane_by_lane(self) -> Self {
        Self { width: 1, in_registers: false, ..self }
    }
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
        (Op::Dot(dot), ..) => want(dot.shape().laid_out(), WIDE_BYTES / Scalar::F32.bytes()),
        (Op::Fused { shape, .. } | Op::Reduce { shape, .. } | Op::Permute { from: shape, .. }, ..) => {
            want(*shape, 1)
        }
        _ => {}
    }
}
