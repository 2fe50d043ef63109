//! Fetches memory before it is needed.
//!
//! A softmax loads, computes and stores in three sweeps, since reductions lie between them. So the middle sweep
//! prefetches what the next will store to, and what the first will load when it runs again.
//!
//! The hardware follows a sweep that accesses memory itself, but only to the end of each page. Fetching further ahead
//! helps when the data is beyond L2 and hinders when it is not, so a kernel asks for it with a `.cs` load or a `.wb` store.

use std::collections::HashMap;

use super::Cpu;
use super::access::streams;
use super::sweep::{Chunk, Sweep};
use crate::ir::{Access, Addressing, Inst, LoadCache, Op, Scalar, Shape, StoreCache, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// A shorter group has no time to hide a fetch in.
const LEAST_INSTRUCTIONS: usize = 12;

/// More would fill the load queue and push the tiles out of the cache.
const MOST_PREFETCHES: usize = 3;

/// How many bytes ahead of a stream to fetch: about what memory delivers to one core within its latency.
const STREAM_DISTANCE: usize = 2048;

/// How far ahead a `.wb` store claims lines. Twice as far was slower for data in the second cache.
const CLAIM_DISTANCE: usize = 1024;

pub const CACHE_LINE: usize = 64;

/// The cache that a prefetch fills.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    First,
    /// As the line's owner, ready to write it.
    FirstToWrite,
    Second,
}

/// Fetches the line at `address`, which may be anywhere.
pub fn prefetch<'c>(e: &Emitter<'c>, address: Val<'c>, level: Level) {
    let locality = if level == Level::Second { 2 } else { 3 };
    let [writes, locality, is_data] =
        [(level == Level::FirstToWrite).into(), locality, 1].map(|flag| e.u32(flag));
    e.intrinsic("llvm.prefetch", &[e.ptr(0)], &[address, writes, locality, is_data]);
}

/// An access near a group that only computes.
#[derive(Clone, Copy)]
pub enum Neighbour {
    /// A load before the group, which will run again in the next program or round.
    Earlier(Access),
    Later(Access),
}

impl Neighbour {
    /// Adds the neighbours of the groups in `block`, by each group's first result.
    pub fn find_all(block: &[Inst], found: &mut HashMap<Value, Vec<Self>>) {
        block.iter().flat_map(|inst| inst.op.blocks()).for_each(|inner| Self::find_all(inner, found));
        // Near a wait or an atomic, a peer may still be writing, and fetching early would take its lines away.
        if block.iter().any(|inst| matches!(inst.op, Op::Wait { .. } | Op::Atomic { .. })) {
            return;
        }
        let is_access = |inst: &Inst| matches!(inst.op, Op::Load { .. } | Op::Store { .. });
        for (position, inst) in block.iter().enumerate() {
            if let (Op::Fused { shape, body, .. }, Some(&result)) = (&inst.op, inst.results.first())
                && body.len() >= LEAST_INSTRUCTIONS
                && !body.iter().any(is_access)
            {
                let later = nearest(block[position + 1..].iter(), *shape, true).into_iter().map(Self::Later);
                let earlier =
                    nearest(block[..position].iter().rev(), *shape, false).into_iter().map(Self::Earlier);
                found.insert(result, later.chain(earlier).take(MOST_PREFETCHES).collect());
            }
        }
    }
}

fn nearest<'k>(insts: impl Iterator<Item = &'k Inst>, shape: Shape, with_stores: bool) -> Vec<Access> {
    insts.map(|inst| accesses(inst, shape, with_stores)).find(|all| !all.is_empty()).unwrap_or_default()
}

/// The row accesses of `inst` that go through the caches, if it is a group of this shape.
fn accesses(inst: &Inst, wanted: Shape, with_stores: bool) -> Vec<Access> {
    let Op::Fused { shape, body, .. } = &inst.op else { return Vec::new() };
    let cached = body.iter().filter(|_| *shape == wanted).filter_map(|inst| match inst.op {
        Op::Load { access, .. } => Some(access),
        Op::Store { access, cache, .. } if with_stores && !streams(cache) => Some(access),
        _ => None,
    });
    cached.filter(|access| stride_of(access).is_some()).collect()
}

fn stride_of(access: &Access) -> Option<Value> {
    if let Addressing::Rows { stride } = access.lanes?.addressing { Some(stride) } else { None }
}

/// A tile of memory to fetch, lane by lane with a sweep. It may be anywhere: a prefetch never faults.
#[derive(Clone, Copy)]
pub struct Prefetch<'c> {
    element: Scalar,
    base: Val<'c>,
    stride: Val<'c>,
    level: Level,
}

impl<'c> Prefetch<'c> {
    /// What lies ahead of the `.wb` stores of `body`. If it `is_streaming`, also what lies ahead of its long `.cs` loads,
    /// and of its other long stores through the caches.
    pub fn ahead_of(cx: &Program<'_, 'c>, body: &[&Inst], sweep: Sweep, is_streaming: bool) -> Vec<Self> {
        let stream_distance = STREAM_DISTANCE / if sweep.is_spread { sweep.unroll as usize } else { 1 };
        let is_stream = |access: Access| {
            is_streaming && (sweep.shape.lanes() * access.element.bytes()) as usize >= STREAM_DISTANCE
        };
        let ahead = |inst: &&Inst| {
            let (access, level, distance) = match inst.op {
                Op::Store { access, cache: StoreCache::WriteBack, .. } => {
                    (access, Level::FirstToWrite, CLAIM_DISTANCE)
                }
                Op::Store { access, cache, .. } if !streams(cache) && is_stream(access) => {
                    (access, Level::FirstToWrite, stream_distance)
                }
                Op::Load { access, cache: LoadCache::Streaming } if is_stream(access) => {
                    (access, Level::First, stream_distance)
                }
                _ => return None,
            };
            let (e, element) = (cx.e, access.element);
            let (base, stride) = (cx.scalar(access.base), cx.scalar(stride_of(&access)?));
            let row_bytes = (sweep.shape.cols * element.bytes()) as usize;
            // What follows a short row in memory may be no part of the tile.
            let base = if sweep.shape.rows > 1 && row_bytes <= distance {
                e.offset(base, e.stored_ty(element), e.mul(stride, distance.div_ceil(row_bytes) as u64))
            } else {
                e.field(base, distance)
            };
            Some(Self { element, base, stride, level })
        };
        body.iter().filter_map(ahead).collect()
    }

    /// Fetches for one round of `sweep`, once for each cache line.
    pub fn fetch(&self, e: &Emitter<'c>, chunks: &[Chunk<'c>], sweep: Sweep) {
        let bytes = (sweep.width * self.element.bytes()) as usize;
        let chunks_in_line = if sweep.is_spread { 1 } else { CACHE_LINE.div_ceil(bytes) };
        for chunk in chunks.iter().step_by(chunks_in_line).filter(|chunk| chunk.limit.is_none()) {
            let index = e.add(e.mul(chunk.row, self.stride), chunk.col);
            let first = e.offset(self.base, e.stored_ty(self.element), index);
            for line in (0..bytes).step_by(CACHE_LINE) {
                prefetch(e, e.field(first, line), self.level);
            }
        }
    }
}

impl<'c> Cpu<'_, 'c> {
    /// What the group with these results should fetch.
    pub(super) fn prefetches(&self, cx: &Program<'_, 'c>, results: &[Value]) -> Vec<Prefetch<'c>> {
        let neighbours = results.first().and_then(|result| self.neighbours.get(result)).into_iter().flatten();
        let prefetch = |&neighbour: &Neighbour| {
            let (Neighbour::Earlier(access) | Neighbour::Later(access)) = neighbour;
            let (base, stride) =
                (self.demands.early(cx, access.base)?, self.demands.early(cx, stride_of(&access)?)?);
            let base = if matches!(neighbour, Neighbour::Earlier(_)) { predict(cx.e, base) } else { base };
            Some(Prefetch { element: access.element, base, stride, level: Level::Second })
        };
        neighbours.filter_map(prefetch).collect()
    }
}

/// Guesses that `address` will move on by as much as it did since this code last ran.
fn predict<'c>(e: &Emitter<'c>, address: Val<'c>) -> Val<'c> {
    let (memory, now) = (e.variable(e.int(64)), e.address(address));
    let before = e.load(e.int(64), memory, 8);
    e.store(memory, now, 8);
    e.offset(address, e.int(8), e.select(e.ne(before, 0), e.sub(now, before), 0))
}
