//! Lowers a fused group to a fast path of unmasked wide accesses, and a general path for every other case.
//!
//! A group that neither takes nor returns a tile, such as a transfer, has a third path for full tiles that are not
//! aligned. That path gives neighbouring lanes to neighbouring threads, so that a warp's narrow accesses still
//! coalesce.

use std::collections::{HashMap, HashSet};

use super::access::{Pieces, Read, TileAccess, all_whole};
use super::tiles::{Batch, Distribution, Round, Tiles};
use crate::ir::{Axis, Fault, Inst, Op, Shape, UnaryOp, Value};
use crate::lower::program::access_of;
use crate::lower::vector::width_of;
use crate::lower::{Program, Val, reject};

/// One version of a group's code.
#[derive(Clone, Copy)]
struct Path<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    distribution: &'a Distribution,
    /// The accesses that are known to be wholly live and aligned.
    whole: &'a [TileAccess],
    keeps_barriers: bool,
    batch: Batch,
}

/// The chunks that one round has computed since the last barrier.
type Locals<'c> = HashMap<Value, Val<'c>>;

pub fn lower(tiles: &Tiles<'_, '_>, shape: Shape, independent: Value, body: &[Inst], results: &[Value]) {
    let &Tiles { e, cx, block, .. } = tiles;
    let mut values = body.iter().flat_map(|inst| inst.op.operands().into_iter().chain(inst.results.clone()));
    let any_tile = values.find(|&value| cx.is_tile(value));
    let distribution = &any_tile.map_or_else(|| tiles.blocked(shape), |tile| tiles.distribution(tile));
    let unmasked =
        body.iter().filter_map(|inst| access_of(&inst.op)).filter(|&access| cx.is_unmasked(access));
    let whole = &unmasked.filter_map(TileAccess::of).collect::<Vec<_>>();
    let general = Path {
        tiles,
        distribution,
        whole: &[],
        keeps_barriers: !cx.is_true(independent),
        batch: Batch::Compact,
    };
    if whole.is_empty() {
        return general.lower(body, results);
    }
    let is_dependent = cx.kernel.constant_of(independent) == Some(false.into());
    let fast = Path { whole, keeps_barriers: is_dependent, batch: Batch::Several, ..general };
    let applies = |distribution| {
        let is_whole = all_whole(cx, distribution, whole);
        if is_dependent { is_whole } else { e.and(is_whole, cx.scalar(independent)) }
    };
    let by_lanes = &Distribution::lane_by_lane(block.plan, shape);
    let registers = e.choose(e.likely(applies(distribution)), |is_fast| {
        if is_fast {
            fast.lower(body, results);
        } else if distribution.width > 1 && !is_dependent && results.is_empty() && !takes_tiles(cx, body) {
            let narrow = || {
                // The passes placed their barriers for the usual layout, so this one needs barriers of its own.
                block.barrier();
                Path { distribution: by_lanes, ..fast }.lower(body, results);
                block.barrier();
            };
            e.if_else(applies(by_lanes), narrow, || general.lower(body, results));
        } else {
            general.lower(body, results);
        }
        tiles.send(&Vec::from_iter(results.iter().map(|&result| (result, result))))
    });
    tiles.receive(results, registers);
}

impl<'c> Path<'_, 'c> {
    fn lower(self, body: &[Inst], results: &[Value]) {
        let (tiles, mut rest) = (self.tiles, body);
        let ends_segment = |inst: &Inst| self.keeps_barriers && inst.op == Op::Barrier;
        for segment in body.split_inclusive(ends_segment) {
            rest = &rest[segment.len()..];
            let used_later: HashSet<_> = rest.iter().flat_map(|inst| inst.op.operands()).collect();
            let defined = segment.iter().flat_map(|inst| &inst.results);
            let kept = defined.filter(|value| used_later.contains(value) || results.contains(value));
            let kept: Vec<_> = kept.copied().collect();
            if kept.is_empty() {
                // Later code needs nothing from the segment, so a muted thread skips all of it with one branch.
                tiles.cx.unless_muted(|| self.segment(segment, &kept, |write| write()));
            } else {
                self.segment(segment, &kept, |write| tiles.cx.unless_muted(write));
            }
            if segment.last().is_some_and(ends_segment) {
                tiles.block.barrier();
            }
        }
    }

    /// Lowers the operations between two barriers. It passes each write to `guard`, and saves the `kept` tiles.
    fn segment(self, segment: &[Inst], kept: &[Value], guard: impl Fn(&mut dyn FnMut())) {
        let tiles = self.tiles;
        tiles.for_batches(self.distribution, self.batch, |rounds| {
            let mut locals = vec![Locals::new(); rounds.len()];
            // Each operation runs for the whole batch, so that its loads are in flight together.
            for inst in segment {
                tiles.cx.locate(inst.location);
                let mut run = || {
                    for (&round, locals) in rounds.iter().zip(&mut locals) {
                        let chunk = self.instruction(inst, round, locals);
                        locals.extend(inst.results.iter().copied().zip(chunk));
                    }
                };
                if inst.op.effects().writes.is_some() { guard(&mut run) } else { run() }
            }
            for (&round, locals) in rounds.iter().zip(&locals) {
                kept.iter().for_each(|&value| tiles.write(value, round, locals[&value]));
            }
        });
    }

    /// Lowers one operation for one chunk, and returns its result if it has one.
    fn instruction(self, inst: &Inst, round: Round<'c>, locals: &Locals<'c>) -> Option<Val<'c>> {
        let tiles @ &Tiles { e, cx, .. } = self.tiles;
        let read = |value| locals.get(&value).copied().unwrap_or_else(|| tiles.read(value, round));
        let pieces = |access| {
            let is_whole = !self.whole.is_empty() && cx.is_unmasked(access);
            Some(Pieces::new(tiles, TileAccess::of(access)?, round, is_whole, &read))
        };
        let is_full = |extent| self.whole.iter().any(|it| (it.lanes.live.rows, it.lanes.live.cols) == extent);
        let chunk = match inst.op {
            Op::Barrier => return None,
            Op::Store { access, value, cache } => {
                pieces(access)?.store(read(value), cache);
                return None;
            }
            Op::Report { failed, lanes: Some((_, live)), fault } => {
                report(cx, e.and(read(failed), round.live(cx, live, read(live.mask))), fault, &read);
                return None;
            }
            Op::Load { access, cache } => pieces(access).map(|pieces| pieces.load(cache)),
            Op::Within { rows, cols } if is_full((rows, cols)) => Some(e.bool(true)),
            Op::Within { rows, cols } => Some(round.within(cx, rows, cols)),
            Op::Unary(UnaryOp::ApproxExp2, x) => {
                Some(e.each_lane([read(x)], |[x]| tiles.block.primitives.approx_exp2(x)))
            }
            Op::Iota(axis) => {
                let numbers = if axis == Axis::Rows { round.row } else { round.columns(e) };
                Some(e.resize(numbers, 8 * cx.element_of(inst.results[0]).bytes()))
            }
            _ => cx.pure(inst, |value| if cx.is_tile(value) { read(value) } else { cx.scalar(value) }),
        };
        let chunk = chunk.unwrap_or_else(|| reject(format!("{:?} in a fused group", inst.op)));
        Some(e.splat(chunk, round.width))
    }
}

/// Records a fault with the details of the chunk's first `failed` lane, if it has one.
fn report<'c>(cx: &Program<'_, 'c>, failed: Val<'c>, fault: Fault, read: Read<'_, 'c>) {
    let e = cx.e;
    let first = |details| {
        let pick = |later, lane| e.select(e.lane(failed, lane), e.lane(details, lane), later);
        (0..width_of(failed)).rev().fold(e.u64(0), pick)
    };
    e.if_then(e.unlikely(e.any(failed)), || cx.record_fault(fault.site, fault.details.map(read).map(first)));
}

/// Whether `body` reads a tile that it does not define.
fn takes_tiles(cx: &Program<'_, '_>, body: &[Inst]) -> bool {
    let defined: HashSet<_> = body.iter().flat_map(|inst| &inst.results).collect();
    body.iter().flat_map(|inst| inst.op.operands()).any(|it| cx.is_tile(it) && !defined.contains(&it))
}
