//! Matrix products.
//!
//! The [`tiling`] says which layouts the target's instructions need. The accumulator is an ordinary tile in one of them.
//! A factor comes from registers if each warp already holds its lanes, and otherwise from shared memory: from a
//! pipeline's stage, or from the window, to which the product first copies it.

mod multiply;
mod plan;
mod tiling;

use itertools::Itertools;

use super::assign::Layouts;
use super::block::ThreadBlock;
use super::convert::Conversion;
use super::fetch::{self, Fetch};
use super::hopper::{Fenced, Hopper};
use super::pipeline::Stages;
use super::plan::{KernelPlan, MAX_UNROLLED_LANES};
use super::share::Share;
use super::shared_memory::SPARE_BYTES;
use super::shared_tile::SharedTile;
use super::tiles::Tiles;
use crate::features::Features;
use crate::ir::{Dot, Factor, Scalar, Shape, Source, Value};
use crate::layout::{Layout, LinearMap, ROW_SHIFT, extent, transposed};
use crate::lower::{Val, reject};
pub use multiply::{Multiplier, Operand};
pub use plan::{ProductPlan, tile_flow};
use tiling::holds_transpose;
pub use tiling::{Side, Tiling};

/// The most lanes of an accumulator in one thread: all the registers that a thread can name.
const MAX_ACCUMULATOR_LANES: u32 = 256;

/// The most of K that the window takes at a time. It bounds the size of the code, because the steps are unrolled.
pub const MAX_DEPTH: u32 = 128;

/// The error says why the product is too large for the target.
pub fn check_size(dot: &Dot, plan: &KernelPlan) -> Result<(), String> {
    let (tiling, limit) = (Tiling::new(dot, plan), plan.features.shared_bytes - SPARE_BYTES);
    let (bytes, lanes) = (window_bytes(dot, tiling.step()[0]), tiling.accumulator_lanes());
    let need = if bytes > limit {
        format!("{bytes} bytes of shared memory, and the limit is {limit}")
    } else if lanes > MAX_ACCUMULATOR_LANES {
        format!("{lanes} sums in each thread, and the limit is {MAX_ACCUMULATOR_LANES}")
    } else {
        return Ok(());
    };
    Err(format!("its dot of {} by {} needs {need}. Use smaller or squarer tiles", dot.a.shape, dot.b.shape))
}

/// The shared memory that `depth` lanes of K take, of the factors that are in no pipeline.
pub fn window_bytes(dot: &Dot, depth: u32) -> u32 {
    let factors = [(dot.a, Side::A), (dot.b, Side::B)].into_iter();
    let copied = factors.filter(|(factor, _)| !matches!(factor.source, Source::Shared(_)));
    copied
        .map(|(factor, side)| part_shape(dot.element, factor, side, depth).lanes() * dot.element.bytes())
        .sum()
}

/// The least window with which a product in a pipeline can do.
pub fn least_window_bytes(dot: &Dot, features: &Features) -> u32 {
    let depth = dot.a.shape.cols;
    let is_held = matches!(dot.a.source, Source::Tile(_)) && !holds_transpose(dot.a);
    let has_instruction = features.matrix_instruction(dot.element).is_some() && depth >= MAX_DEPTH;
    // A deep first factor that the threads hold can pass through the window in halves, on its way to their registers.
    let takes_halves = is_held && has_instruction && matches!(dot.b.source, Source::Shared(_));
    window_bytes(dot, if takes_halves { depth.next_power_of_two() / 2 } else { depth })
}

/// The shape in shared memory of `depth` lanes of K of a factor, as its source holds it.
fn part_shape(element: Scalar, factor: Factor, side: Side, depth: u32) -> Shape {
    let Shape { rows, cols } = factor.shape;
    let part = match side {
        Side::A => Shape { rows, cols: cols.min(depth) },
        Side::B => Shape { rows: rows.min(depth), cols },
    };
    fetch::shared_shape(element, if holds_transpose(factor) { part.transposed() } else { part })
}

/// One product, and the choices that its factors must agree on.
pub struct Product<'a> {
    dot: &'a Dot,
    tiling: Tiling,
    /// How much of K it multiplies at a time, and in which order.
    depth: u32,
    order: LinearMap,
}

impl<'a> Product<'a> {
    pub fn new(block: &ThreadBlock<'_, '_>, layouts: &Layouts, dot: &'a Dot) -> Self {
        let (tiling, mut depth) = (Tiling::new(dot, block.plan), dot.a.shape.cols);
        let is_too_deep = |depth| depth > MAX_DEPTH || window_bytes(dot, depth) > block.shared.available();
        while !dot.reads_stage() && depth > tiling.step()[0] && is_too_deep(depth) {
            depth = depth.next_power_of_two() / 2;
        }
        let held = match dot.a.source {
            Source::Tile(tile) if tiling.instruction.is_some() && !holds_transpose(dot.a) => {
                layouts.get(&tile)
            }
            _ => None,
        };
        // Only a factor whose warps hold whole rows can stay in registers.
        let held = held.filter(|layout| {
            layout
                .threads
                .iter()
                .skip(block.plan.warp.ilog2() as usize)
                .all(|bit| bit & Side::A.depth_mask() == 0)
        });
        Self {
            order: tiling.depth_order(depth, held.filter(|_| depth == dot.a.shape.cols)),
            dot,
            tiling,
            depth,
        }
    }

    fn factor(&self, side: Side) -> Factor {
        if side == Side::A { self.dot.a } else { self.dot.b }
    }

    /// The layout in which the product reads a factor, with the positions of its source.
    pub fn reader(&self, side: Side) -> Layout {
        let layout = self.tiling.whole_operand(side, &self.order);
        if holds_transpose(self.factor(side)) { layout.then(transposed) } else { layout }
    }

    pub fn lower<'c>(&self, tiles: &Tiles<'_, 'c>, stages: Option<&Stages<'_, 'c>>, result: Value) {
        let (&Tiles { e, block, .. }, Self { dot, tiling, depth, order }) = (tiles, self);
        let block = stages.map_or(block, |stages| &stages.block);
        let acc = tiles.share(dot.acc, dot.shape().laid_out(), || tiling.result_layout()).lanes;
        let acc =
            acc.chunks(tiling.fragments.c.registers.size() as usize).map(|lanes| e.gather(lanes)).collect();
        let held = [Side::A, Side::B].map(|side| self.held_factor(tiles, side));
        let acc = e.fold_range([0, dot.a.shape.cols, *depth], acc, |k, acc| {
            let mut window = 0;
            let operands = [Side::A, Side::B].map(|side| {
                let factor = self.factor(side);
                if let Source::Shared(slot) = factor.source {
                    let (tile, start) =
                        stages.unwrap_or_else(|| reject("a stage outside a pipeline")).current(slot);
                    return Operand::Shared { tile, start, is_transposed: factor.is_transposed };
                }
                let share = held[side as usize].as_ref();
                let lanes = share.and_then(|share| self.in_registers(block, side, share));
                lanes.map_or_else(
                    || self.copy_to_window(tiles, side, share, k, &mut window),
                    Operand::Registers,
                )
            });
            if dot.reads_memory() {
                fetch::complete_all(block);
            }
            let barrier = || (window > 0).then(|| block.barrier());
            let hopper = Hopper::of(block).filter(|_| tiling.is_wgmma);
            hopper.filter(|_| window > 0).inspect(|hopper| hopper.primitives.fence_proxy(Fenced::Shared));
            barrier();
            let product = Multiplier { block, tiling, order, element: dot.element, depth: *depth, operands };
            let acc = match hopper {
                Some(hopper) => {
                    hopper.multiply(&product, acc, stages.is_some_and(|it| it.in_flight.contains(result)))
                }
                None => product.run(acc),
            };
            barrier();
            acc
        });
        tiles.define(result, &acc.into_iter().flat_map(|fragment| e.lanes(fragment)).collect_vec());
    }

    /// A factor that is a tile, with zeros in its dead lanes.
    fn held_factor<'c>(&self, tiles: &Tiles<'_, 'c>, side: Side) -> Option<Share<'c>> {
        let (&Tiles { e, cx, block, .. }, factor) = (tiles, self.factor(side));
        let Source::Tile(tile) = factor.source else { return None };
        let (shape, live) = match holds_transpose(factor) {
            true => (factor.shape.transposed(), [factor.cols, factor.rows]),
            false => (factor.shape, [factor.rows, factor.cols]),
        };
        let mut share = tiles.share(tile, shape, || block.plan.blocked(shape));
        share.fill_dead(block, live.map(|count| cx.scalar(count)), e.ty(share.element).const_zero());
        Some(share)
    }

    /// The lanes of a factor as the instructions take them, if none has to leave its warp or the window is too small.
    fn in_registers<'c>(
        &self,
        block: &ThreadBlock<'_, 'c>,
        side: Side,
        share: &Share<'c>,
    ) -> Option<Vec<Val<'c>>> {
        let layout = self.reader(side);
        if window_bytes(self.dot, self.depth) > block.shared.available() && self.dot.reads_stage() {
            return Some(share.conversion(block, &layout).run(block, share));
        }
        let fits = self.depth == self.dot.a.shape.cols && layout.registers.size() <= 2 * MAX_UNROLLED_LANES;
        let conversion =
            (fits && self.tiling.takes_registers(side)).then(|| share.conversion(block, &layout))?;
        matches!(conversion, Conversion::WithinWarps(_)).then(|| conversion.run(block, share))
    }

    /// Copies the part of a factor that starts at `k` into the window, after the `used` bytes.
    fn copy_to_window<'c>(
        &self,
        tiles: &Tiles<'_, 'c>,
        side: Side,
        share: Option<&Share<'c>>,
        k: Val<'c>,
        used: &mut u32,
    ) -> Operand<'c> {
        let (&Tiles { e, cx, block, .. }, factor, element) = (tiles, self.factor(side), self.dot.element);
        let (shape, is_transposed) = (part_shape(element, factor, side, self.depth), holds_transpose(factor));
        let runs_down = (side == Side::B) != is_transposed;
        let writer = share
            .map_or_else(|| fetch::layout(block.plan, element, shape, runs_down), |it| it.layout.clone());
        let tile = shared_tile(block.plan, element, shape, &writer, &self.reader(side));
        let offset = std::mem::replace(used, *used + tile.bytes());
        let start = e.field(block.shared.window(e, *used), offset as usize);
        match (share, factor.source) {
            (Some(share), _) => {
                tile.store(block, start, share, if runs_down { e.shl(k, ROW_SHIFT) } else { k })
            }
            (None, Source::Memory { base, stride, .. }) => {
                let [rows, cols] =
                    if is_transposed { [factor.cols, factor.rows] } else { [factor.rows, factor.cols] };
                let rows_apart = if factor.source_shape().rows > 1 { cx.scalar(stride) } else { e.u64(0) };
                let live = [rows, cols].map(|count| cx.scalar(count));
                let fetch = Fetch::new(block, element, shape, writer, [cx.scalar(base), rows_apart], live);
                fetch.starting_at(if runs_down { [k, e.u32(0)] } else { [e.u32(0), k] }).fill(&tile, start);
            }
            (None, _) => reject("a factor with no source"),
        }
        Operand::Shared { tile, start, is_transposed }
    }
}

/// How to keep a factor or a pipeline's slot in shared memory. `shape` is a [`fetch::shared_shape`].
pub fn shared_tile(
    plan: &KernelPlan,
    element: Scalar,
    shape: Shape,
    writer: &Layout,
    reader: &Layout,
) -> SharedTile {
    if fetch::is_asynchronous(&plan.features) {
        SharedTile::swizzled(element, shape)
    } else {
        SharedTile::between(element, extent(shape), writer, reader)
    }
}
