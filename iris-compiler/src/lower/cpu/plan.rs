//! Decides how a sweep runs its instructions: over which lanes, how wide, how far unrolled, and aligned to which store.

use itertools::Itertools;

use super::access::is_nontemporal;
use super::demand::{Demand, Demands, Extent};
use super::prefetch::{Neighbours, Prefetch};
use super::reduce::FusedReduction;
use super::scratch::Scratch;
use super::sweep::Sweep;
use crate::ir::{
    Access, BinaryOp, Class, Inst, LoadCache, Op, Scalar, Shape, StoreCache, Value, instructions,
};
use crate::lower::program::{access_of, stride_of};
use crate::lower::{Program, Val};

/// A row at least this long is worth peeling a head from, so that its plain stores never straddle cache lines.
const ALIGNED_ROW_BYTES: u32 = 4096;

const PAGE_BYTES: u32 = 4096;

/// The rows and the columns of an [`Extent`], in registers.
pub type Bounds<'c> = [Val<'c>; 2];

pub struct SweepPlan<'k, 'c> {
    pub body: Vec<&'k Inst>,
    /// The tiles to write to their slots.
    pub outputs: Vec<Value>,
    pub reductions: Vec<(FusedReduction, Bounds<'c>)>,
    pub sweep: Sweep,
    /// The sweep computes the union of these.
    pub needed: Vec<Bounds<'c>>,
    /// The extents of the accesses and reports. A vector needs no mask if it is inside all these and all the
    /// reductions'.
    pub extents: Vec<Extent>,
    /// The store whose address the peeled head aligns.
    pub aligned: Option<Access>,
    pub prefetches: Vec<Prefetch<'c>>,
}

/// The analyses of the whole kernel from which sweeps are planned.
pub struct Planner<'a, 'c> {
    pub scratch: &'a Scratch<'a, 'c>,
    pub demands: Demands<'a>,
    reductions: Vec<FusedReduction>,
    neighbours: Neighbours,
}

impl<'a, 'c> Planner<'a, 'c> {
    pub fn new(scratch: &'a Scratch<'a, 'c>) -> Self {
        let (cx, body) = (scratch.cx, &scratch.cx.kernel.body);
        let reductions = instructions(body).filter_map(|inst| FusedReduction::of(cx, inst)).collect();
        Self { scratch, demands: Demands::new(cx.kernel), reductions, neighbours: Neighbours::new(body) }
    }

    /// Plans the sweep for `body`, after which the values `kept` are read. Unless `is_hot`, it favours small code.
    pub fn plan<'k>(
        &self,
        mut shape: Shape,
        body: &'k [Inst],
        kept: &[Value],
        is_hot: bool,
    ) -> SweepPlan<'k, 'c> {
        let (cx, demands) = (self.scratch.cx, &self.demands);
        let body: Vec<_> = body.iter().filter(|inst| inst.op != Op::Barrier).collect();
        let early = |scalar| demands.compute_early(cx, scalar);
        let bounds = |Extent { rows, cols }| Some([early(rows)?, early(cols)?]);

        let extents: Vec<_> = body.iter().filter_map(|inst| Extent::of(&inst.op)).unique().collect();
        let (mut demand, mut reductions, mut outputs) = (Demand::NONE, Vec::new(), Vec::new());
        for inst in body.iter().filter(|inst| inst.op.has_side_effect()) {
            Extent::of(&inst.op).inspect(|&extent| demand.include(&Demand::Within(vec![extent])));
        }
        for &tile in body.iter().flat_map(|inst| &inst.results).filter(|value| kept.contains(value)) {
            demand.include(demands.on(tile));
            let (before, candidates) =
                (reductions.len(), self.reductions.iter().filter(|it| it.tile == tile));
            reductions.extend(candidates.filter_map(|&it| Some((it, bounds(it.extent)?))));
            // A tile that only the fused reductions read is never stored.
            outputs.extend((demands.uses_of(tile) > reductions.len() - before).then_some(tile));
        }
        let needed = match demand {
            Demand::Within(extents) => extents.into_iter().map(bounds).collect(),
            Demand::All => None,
        };
        let mut prefetches = self.neighbours.prefetches(cx.e, kept, early);

        // Where nothing depends on rows or columns, the tile is swept as one long row.
        let reads_view =
            |op: &Op| op.operands().iter().any(|operand| self.scratch.views.contains_key(operand));
        let uses_position =
            body.iter().any(|inst| inst.op.effects().class == Class::Position || reads_view(&inst.op));
        let is_ragged = needed.is_some() || !extents.is_empty() || !reductions.is_empty();
        if !is_ragged && !uses_position && prefetches.is_empty() {
            shape = Shape::line(shape.lanes());
        }
        let needed = needed.unwrap_or_else(|| vec![[shape.rows, shape.cols].map(|n| cx.e.u64(n.into()))]);

        let unroll = if is_hot { unrolling(cx, &body) } else { 1 };
        let mut sweep = Sweep::new(cx.e, shape, body.iter().flat_map(|inst| elements(cx, inst)), unroll);
        let (nontemporal, plain) = (unmasked_stores(cx, &body, true), unmasked_stores(cx, &body, false));
        let is_worth_aligning = |access: &&Access| is_hot && outputs.is_empty() && is_long(shape, **access);
        let aligned = nontemporal.first().or(plain.iter().find(is_worth_aligning)).copied();

        let loads_stream = |inst: &&Inst| matches!(inst.op, Op::Load { cache: LoadCache::Streaming, .. });
        let is_streaming = is_hot && body.iter().any(loads_stream);
        // Memory serves several pages at once faster than it serves one, provided that each store fills a cache line.
        let fills_pages =
            |bytes| sweep.width * bytes >= 64 && shape.cols * bytes >= sweep.unroll * PAGE_BYTES;
        sweep.is_spread = is_streaming && nontemporal.iter().any(|store| fills_pages(store.element.bytes()));
        prefetches
            .extend(body.iter().filter_map(|inst| Prefetch::ahead_of(cx, &inst.op, sweep, is_streaming)));
        SweepPlan { body, outputs, reductions, sweep, needed, extents, aligned, prefetches }
    }
}

impl SweepPlan<'_, '_> {
    /// The source and the destination, if the sweep is only a `.cg` copy of long rows. `memmove` can then use string
    /// moves, which write whole cache lines without reading them first.
    pub fn as_memmove(&self, cx: &Program<'_, '_>) -> Option<[Access; 2]> {
        use LoadCache::{All, Default, Global};
        let [load, store] = self.body[..] else { return None };
        let Op::Load { access: from, cache: Default | All | Global } = load.op else { return None };
        let Op::Store { access: to, value, cache: StoreCache::Global } = store.op else { return None };
        // A `bool` is not copied byte for byte, because loading it makes it zero or one.
        let is_copy = load.results == [value] && to.element != Scalar::Bool;
        let is_all = self.outputs.is_empty() && self.reductions.is_empty();
        let is_dense = is_long(self.sweep.shape, to) && cx.is_unmasked(from) && cx.is_unmasked(to);
        (is_copy && is_all && is_dense).then_some([from, to])
    }
}

fn is_long(shape: Shape, access: Access) -> bool {
    shape.cols * access.element.bytes() >= ALIGNED_ROW_BYTES
}

/// The vectors in one iteration. More of them hide latency and keep more accesses in flight, until registers run out.
fn unrolling(cx: &Program<'_, '_>, body: &[&Inst]) -> u32 {
    let goes_lane_by_lane = |inst: &&Inst| match inst.op {
        Op::Binary(BinaryOp::Div, x, _) => cx.element_of(x).is_integer(),
        Op::Binary(BinaryOp::Rem, ..) | Op::Report { .. } => true,
        _ => access_of(&inst.op).is_some_and(|access| stride_of(access).is_none()),
    };
    // AVX-512 has 32 vector registers, and AVX2 only 16.
    let has_room = || cx.e.target.vector_bytes() == 64 || max_live_tiles(cx, body) <= 3;
    match body.len() {
        _ if body.iter().any(goes_lane_by_lane) => 1,
        0..=8 => 4,
        9..=32 if has_room() => 4,
        9..=64 => 2,
        _ => 1,
    }
}

/// The register pressure of `body`: the most results that are waiting to be read at one time.
fn max_live_tiles(cx: &Program<'_, '_>, body: &[&Inst]) -> usize {
    let live_after = |done: usize| {
        let is_read = |tile: &&Value| body[done..].iter().any(|inst| inst.op.operands().contains(tile));
        let results = body[..done].iter().flat_map(|inst| &inst.results);
        results.filter(|&&value| cx.is_tile(value)).filter(is_read).count()
    };
    (0..body.len()).map(live_after).max().unwrap_or(0)
}

/// The types in `inst` that decide the vector width. A `bool` counts only in memory, because in registers it is a mask.
fn elements(cx: &Program<'_, '_>, inst: &Inst) -> impl Iterator<Item = Scalar> {
    let values = inst.op.operands().into_iter().chain(inst.results.iter().copied());
    let elements = values.filter(|&value| cx.is_tile(value)).map(|tile| cx.element_of(tile));
    elements
        .filter(|&element| element != Scalar::Bool)
        .chain(access_of(&inst.op).map(|access| access.element))
}

/// The stores of `body` that need no mask on a whole vector: either the non-temporal ones or the others.
fn unmasked_stores(cx: &Program<'_, '_>, body: &[&Inst], nontemporal: bool) -> Vec<Access> {
    let stores = body.iter().filter_map(|inst| match inst.op {
        Op::Store { access, cache, .. } if is_nontemporal(cache) == nontemporal => Some(access),
        _ => None,
    });
    stores.filter(|&access| cx.is_unmasked(access)).collect()
}
