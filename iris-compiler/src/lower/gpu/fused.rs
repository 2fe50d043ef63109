//! A fused group: a fast path of unmasked wide accesses, and a general path for every other case.
//!
//! A group that neither takes nor gives a tile, as a transfer does, has a third path for full tiles that are not
//! aligned. It deals the lanes out one by one, so that a warp's narrow accesses still coalesce.

use std::collections::{HashMap, HashSet};

use super::Lowering;
use super::access::{TileAccess, is_true};
use super::layout::Layout;
use super::tiles::{Batch, Round};
use crate::ir::{Access, Axis, Fault, Inst, Op, Shape, Value};
use crate::lower::emit::{Val, lanes_of};
use crate::lower::program::Program;

/// One way through a group.
#[derive(Clone, Copy)]
struct Path<'g> {
    layout: Layout,
    /// The accesses that are known to be wholly live and aligned.
    whole: &'g [TileAccess],
    keeps_barriers: bool,
    batch: Batch,
}

/// The chunks that a stretch has computed so far, in one round.
type Locals<'c> = HashMap<Value, Val<'c>>;

impl<'c> Lowering<'_, 'c> {
    pub(super) fn fused(
        &self,
        cx: &Program<'_, 'c>,
        shape: Shape,
        independent: Value,
        body: &[Inst],
        results: &[Value],
    ) {
        let (e, layout) = (self.e, self.plan.layout(shape));
        let accesses = body.iter().filter_map(|inst| match inst.op {
            Op::Load { access, .. } | Op::Store { access, .. } => tile_access(access),
            _ => None,
        });
        let unmasked: Vec<_> = accesses.filter(|access| access.unmasked_stride(cx).is_some()).collect();
        let general =
            Path { layout, whole: &[], keeps_barriers: !is_true(cx, independent), batch: Batch::Compact };
        if unmasked.is_empty() {
            return self.path(cx, general, body, results);
        }
        let never_independent = cx.kernel.constant_of(independent) == Some(false.into());
        let fast =
            Path { layout, whole: &unmasked, keeps_barriers: never_independent, batch: Batch::Several };
        let mut is_fast = self.all_whole(cx, layout, &unmasked);
        if !never_independent {
            is_fast = e.and(is_fast, cx.scalar(independent));
        }
        let moves: Vec<_> = results.iter().map(|&result| (result, result)).collect();
        let registers = e.choose(e.likely(is_fast), |is_fast| {
            if is_fast {
                self.path(cx, fast, body, results);
            } else if layout.width > 1 && !never_independent && results.is_empty() && !takes_tiles(cx, body) {
                let narrow = Path { layout: layout.lane_by_lane(), ..fast };
                let is_narrow = e.and(self.all_whole(cx, narrow.layout, &unmasked), cx.scalar(independent));
                self.either(
                    is_narrow,
                    || self.fenced_off(|| self.path(cx, narrow, body, results)),
                    || self.path(cx, general, body, results),
                );
            } else {
                self.path(cx, general, body, results);
            }
            self.registers(cx, &moves)
        });
        self.adopt(cx, results, registers);
    }

    /// The passes placed their barriers for the usual layout, so another needs its own.
    fn fenced_off(&self, body: impl FnOnce()) {
        self.barrier();
        body();
        self.barrier();
    }

    fn path(&self, cx: &Program<'_, 'c>, path: Path<'_>, body: &[Inst], results: &[Value]) {
        let mut rest = body;
        for stretch in body.split_inclusive(|inst| path.keeps_barriers && inst.op == Op::Barrier) {
            rest = &rest[stretch.len()..];
            let used_later: HashSet<_> = rest.iter().flat_map(|inst| inst.op.operands()).collect();
            let defined = stretch.iter().flat_map(|inst| &inst.results);
            let kept: Vec<_> =
                defined.filter(|value| used_later.contains(value) || results.contains(value)).collect();
            self.for_batches(path.layout, path.batch, |rounds| {
                let mut locals = vec![Locals::new(); rounds.len()];
                // Each operation runs for the whole batch, so that its loads are in flight together.
                for inst in stretch {
                    cx.locate(inst.location);
                    for (&round, locals) in rounds.iter().zip(&mut locals) {
                        let chunk = self.lanewise(cx, path, inst, round, locals);
                        locals.extend(inst.results.iter().copied().zip(chunk));
                    }
                }
                for (&round, locals) in rounds.iter().zip(&locals) {
                    kept.iter().for_each(|&&value| self.write(cx, value, round, locals[&value]));
                }
            });
            if path.keeps_barriers && stretch.last().is_some_and(|inst| inst.op == Op::Barrier) {
                self.barrier();
            }
        }
    }

    /// Lowers one operation for one chunk, and gives its result if it has one.
    fn lanewise(
        &self,
        cx: &Program<'_, 'c>,
        path: Path<'_>,
        inst: &Inst,
        round: Round<'c>,
        locals: &Locals<'c>,
    ) -> Option<Val<'c>> {
        let e = self.e;
        let read = |value| locals.get(&value).copied().unwrap_or_else(|| self.read(cx, value, round));
        let pieces = |access| {
            let access = tile_access(access)?;
            let whole = !path.whole.is_empty() && access.unmasked_stride(cx).is_some();
            Some(self.pieces(cx, access, round, whole, &read))
        };
        let is_full = |rows, cols| {
            path.whole.iter().any(|access| (access.lanes.live.rows, access.lanes.live.cols) == (rows, cols))
        };
        let chunk = match inst.op {
            Op::Barrier => return None,
            Op::Store { access, value, cache } => {
                self.store_pieces(pieces(access)?, read(value), cache);
                return None;
            }
            Op::Report { failed, lanes: Some((_, live)), fault } => {
                self.report(
                    cx,
                    e.and(read(failed), self.live(cx, round, live, read(live.mask))),
                    fault,
                    &read,
                );
                return None;
            }
            Op::Load { access, cache } => pieces(access).map(|pieces| self.load_pieces(pieces, cache)),
            Op::Within { rows, cols } if is_full(rows, cols) => Some(e.bool(true)),
            Op::Within { rows, cols } => Some(self.within(cx, round, rows, cols)),
            Op::Iota(axis) => {
                let numbers = if axis == Axis::Rows { round.row } else { self.columns(round) };
                Some(e.resize(numbers, 8 * cx.scalar_of(inst.results[0]).bytes()))
            }
            _ => cx.pure(inst, |value| if cx.is_tile(value) { read(value) } else { cx.scalar(value) }),
        };
        let chunk =
            chunk.unwrap_or_else(|| e.unexpected(format!("{:?} in a fused group", inst.op), e.int(1)));
        Some(e.splat(chunk, round.layout.width))
    }

    /// Records a fault with the details of the chunk's first `failed` lane, if it has one.
    fn report(&self, cx: &Program<'_, 'c>, failed: Val<'c>, fault: Fault, read: &impl Fn(Value) -> Val<'c>) {
        let e = self.e;
        let lanes = 0..lanes_of(failed.get_type()).unwrap_or(1);
        let lane = |vector, lane| e.extract(vector, e.u32(lane));
        e.if_then(e.unlikely(self.any(failed)), || {
            let first = |details| {
                let pick = |later, index| e.select(lane(failed, index), lane(details, index), later);
                lanes.clone().rev().fold(e.u64(0), pick)
            };
            cx.record_fault(fault.site, fault.details.map(read).map(first));
        });
    }
}

/// Whether `body` reads a tile that it does not define.
fn takes_tiles(cx: &Program<'_, '_>, body: &[Inst]) -> bool {
    let defined: HashSet<_> = body.iter().flat_map(|inst| &inst.results).collect();
    body.iter()
        .flat_map(|inst| inst.op.operands())
        .any(|value| cx.is_tile(value) && !defined.contains(&value))
}

pub(super) fn tile_access(Access { element, base, lanes }: Access) -> Option<TileAccess> {
    Some(TileAccess { element, base, lanes: lanes? })
}
