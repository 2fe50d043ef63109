//! Decides how one sweep runs its instructions: which lanes, how wide, how far unrolled, aligned to what.

use super::Cpu;
use super::access::streams;
use super::demand::{Demand, Extent, live_lanes};
use super::prefetch::Prefetch;
use super::reduce::Fold;
use super::sweep::Sweep;
use crate::ir::{
    Access, Addressing, BinaryOp, Constant, Inst, LoadCache, Op, Scalar, Shape, StoreCache, Value,
};
use crate::lower::emit::Val;
use crate::lower::program::Program;

/// A row at least this long is worth a head, so that its plain stores never straddle cache lines.
const ALIGNED_ROW_BYTES: u32 = 4096;

const PAGE_BYTES: u32 = 4096;

/// The rows and the columns of an [`Extent`].
pub type Bounds<'c> = [Val<'c>; 2];

/// Whether a sweep is worth code that only makes it faster.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heat {
    Hot,
    /// It runs only when accesses turn out to overlap.
    Cold,
}

pub struct Plan<'k, 'c> {
    pub body: Vec<&'k Inst>,
    /// The tiles to leave in their slots.
    pub outputs: Vec<Value>,
    /// The reductions to take on the way, with their tiles.
    pub folds: Vec<(Value, Fold, Bounds<'c>)>,
    pub sweep: Sweep,
    /// Between them, these hold every lane to compute.
    pub needed: Vec<Bounds<'c>>,
    /// The extents of the accesses and reports. A whole vector lies in all of them, and in those of the folds.
    pub extents: Vec<Extent>,
    /// The store that the head aligns.
    pub aligned: Option<Access>,
    pub prefetches: Vec<Prefetch<'c>>,
}

impl<'k, 'c> Plan<'k, 'c> {
    /// `kept` has the values that are read after `body`.
    pub fn new(
        cpu: &Cpu<'_, 'c>,
        cx: &Program<'_, 'c>,
        mut shape: Shape,
        body: &'k [Inst],
        kept: &[Value],
        heat: Heat,
    ) -> Self {
        let body: Vec<_> = body.iter().filter(|inst| inst.op != Op::Barrier).collect();
        let defined = body.iter().flat_map(|inst| &inst.results).copied();
        let mut outputs: Vec<_> = defined.filter(|value| kept.contains(value)).collect();
        let early =
            |Extent { rows, cols }| Some([cpu.demands.early(cx, rows)?, cpu.demands.early(cx, cols)?]);

        let (mut extents, mut demand, mut folds) = (Vec::new(), Demand::NONE, Vec::new());
        for inst in &body {
            let Some(extent) = live_lanes(&inst.op).map(Extent::from) else { continue };
            if !extents.contains(&extent) {
                extents.push(extent);
            }
            if !matches!(inst.op, Op::Load { .. }) {
                demand.include(&Demand::Within(vec![extent]));
            }
        }
        outputs.retain(|&tile| {
            demand.include(cpu.demands.on(tile));
            let (before, candidates) = (folds.len(), cpu.folds.get(&tile).into_iter().flatten());
            folds.extend(candidates.filter_map(|&fold| Some((tile, fold, early(fold.extent)?))));
            cpu.demands.reads_of(tile) > folds.len() - before
        });
        let needed = match demand {
            Demand::Within(extents) => extents.into_iter().map(early).collect(),
            Demand::All => None,
        };
        let mut prefetches = cpu.prefetches(cx, kept);
        let knows_position = body.iter().any(|inst| {
            matches!(inst.op, Op::Iota(_) | Op::Within { .. })
                || inst.op.operands().iter().any(|operand| cpu.views.contains_key(operand))
        });
        if needed.is_none()
            && extents.is_empty()
            && folds.is_empty()
            && prefetches.is_empty()
            && !knows_position
        {
            shape = Shape::line(shape.lanes());
        }
        let needed =
            needed.unwrap_or_else(|| vec![[shape.rows, shape.cols].map(|size| cx.e.u64(size.into()))]);

        let unroll = if heat == Heat::Hot { unrolling(cx, &body) } else { 1 };
        let mut sweep = Sweep::new(cx.e, shape, body.iter().flat_map(|inst| elements(cx, inst)), unroll);
        let is_long = |access: Access| shape.cols * access.element.bytes() >= ALIGNED_ROW_BYTES;
        let stores = || body.iter().filter_map(|inst| whole_vector_store(cx, &inst.op));
        let plain =
            || stores().find(|&(access, _)| heat == Heat::Hot && outputs.is_empty() && is_long(access));
        let aligned = stores().find(|&(_, streams)| streams).or_else(plain).map(|(access, _)| access);
        let is_streaming = heat == Heat::Hot
            && body.iter().any(|inst| matches!(inst.op, Op::Load { cache: LoadCache::Streaming, .. }));
        if is_streaming {
            // Memory serves several pages at once faster than one, if each store fills a cache line.
            let fills_pages = |access: Access| {
                let bytes = access.element.bytes();
                sweep.width * bytes >= 64 && shape.cols * bytes >= sweep.unroll * PAGE_BYTES
            };
            sweep.is_spread = stores().any(|(access, streams)| streams && fills_pages(access));
        }
        prefetches.extend(Prefetch::ahead_of(cx, &body, sweep, is_streaming));
        Self { body, outputs, folds, sweep, needed, extents, aligned, prefetches }
    }

    /// The source and the destination, if all that the sweep does is a `.cg` copy of long rows. `memmove` can then use
    /// string moves, which write whole cache lines without reading them first.
    pub fn plain_copy(&self, cx: &Program<'_, '_>) -> Option<[Access; 2]> {
        let [load, store] = self.body[..] else { return None };
        let Op::Load { access: from, cache: LoadCache::Default | LoadCache::All | LoadCache::Global } =
            load.op
        else {
            return None;
        };
        let Op::Store { access: to, value, cache: StoreCache::Global } = store.op else { return None };
        let is_plain = load.results == [value] && self.outputs.is_empty() && self.folds.is_empty();
        let is_long = self.sweep.shape.cols * to.element.bytes() >= ALIGNED_ROW_BYTES;
        // Loading a `bool` makes it zero or one.
        (is_plain && is_long && to.element != Scalar::Bool && is_whole(cx, from) && is_whole(cx, to))
            .then_some([from, to])
    }
}

/// Whether `mask` is the constant true.
pub fn is_always(cx: &Program<'_, '_>, mask: Value) -> bool {
    cx.kernel.constant_of(mask) == Some(Constant::from(true))
}

/// Several vectors at once hide the latency of arithmetic and keep more accesses in flight, until the registers
/// run out.
fn unrolling(cx: &Program<'_, '_>, body: &[&Inst]) -> u32 {
    let goes_lane_by_lane = |inst: &&Inst| match inst.op {
        Op::Load { access, .. } | Op::Store { access, .. } => {
            access.lanes.is_some_and(|lanes| matches!(lanes.addressing, Addressing::Indexed { .. }))
        }
        Op::Binary(BinaryOp::Div, x, _) => cx.scalar_of(x).is_integer(),
        _ => matches!(inst.op, Op::Binary(BinaryOp::Rem, ..) | Op::Report { .. }),
    };
    let has_room = || cx.e.target.vector_bytes() == 64 || most_live_tiles(cx, body) <= 3;
    match body.len() {
        _ if body.iter().any(goes_lane_by_lane) => 1,
        0..=8 => 4,
        9..=32 if has_room() => 4,
        9..=64 => 2,
        _ => 1,
    }
}

/// The most results of `body` that are waiting to be read at one time. AVX2 has 16 registers, and AVX-512 has 32.
fn most_live_tiles(cx: &Program<'_, '_>, body: &[&Inst]) -> usize {
    let live_after = |done: usize| {
        let is_read = |tile: &&Value| body[done..].iter().any(|inst| inst.op.operands().contains(tile));
        let results = body[..done].iter().flat_map(|inst| &inst.results);
        results.filter(|&&value| cx.is_tile(value)).filter(is_read).count()
    };
    (0..body.len()).map(live_after).max().unwrap_or(0)
}

/// The types that set the vector's width. A `bool` counts only in memory: in registers it is a mask.
fn elements(cx: &Program<'_, '_>, inst: &Inst) -> Vec<Scalar> {
    let tiles =
        inst.op.operands().into_iter().chain(inst.results.iter().copied()).filter(|&value| cx.is_tile(value));
    let mut elements: Vec<_> =
        tiles.map(|tile| cx.scalar_of(tile)).filter(|&scalar| scalar != Scalar::Bool).collect();
    if let Op::Load { access, .. } | Op::Store { access, .. } = inst.op {
        elements.push(access.element);
    }
    elements
}

/// The access of a store that needs no mask on a whole vector, and whether it streams.
fn whole_vector_store(cx: &Program<'_, '_>, op: &Op) -> Option<(Access, bool)> {
    let &Op::Store { access, cache, .. } = op else { return None };
    is_whole(cx, access).then_some((access, streams(cache)))
}

fn is_whole(cx: &Program<'_, '_>, access: Access) -> bool {
    access.lanes.is_some_and(|lanes| {
        matches!(lanes.addressing, Addressing::Rows { .. }) && is_always(cx, lanes.live.mask)
    })
}
