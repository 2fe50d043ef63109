//! Software prefetches, of two kinds.
//!
//! A softmax loads, computes and stores in three sweeps, because reductions lie between them. So the middle sweep
//! prefetches for its [`Neighbours`]: what the next sweep will store to, and what the first will load when it runs
//! again.
//!
//! A sweep that accesses memory itself is followed by the hardware, but only to the end of each page. Fetching further
//! ahead helps if the data is beyond L2 and hurts if it is not, so a kernel asks for it with a `.cs` load or a `.wb`
//! store.

use std::collections::HashMap;

use super::access::is_nontemporal;
use super::sweep::{Chunk, Sweep};
use crate::ir::{Access, Inst, LoadCache, Op, Scalar, Shape, StoreCache, Value, instructions};
use crate::lower::memory::Variable;
use crate::lower::program::{access_of, stride_of};
use crate::lower::{Emitter, Program, Val};

/// A group with fewer instructions is too short to hide a fetch.
const MIN_INSTRUCTIONS: usize = 12;

/// More prefetches would fill the load queue and push the tiles out of the cache.
const MAX_PREFETCHES: usize = 3;

/// How many bytes ahead of a stream to fetch: about what memory delivers to one core within its latency.
const STREAM_DISTANCE: usize = 2048;

/// How many bytes ahead a `.wb` store takes ownership of lines. Twice as far is slower for data in L2.
const WRITE_BACK_DISTANCE: usize = 1024;

pub const CACHE_LINE: usize = 64;

/// The cache that a prefetch fills.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Level {
    L1,
    /// L1, with the exclusive ownership that a write needs.
    L1Exclusive,
    L2,
}

/// Fetches the line at `address`. A prefetch never faults, so any address is allowed.
pub fn prefetch<'c>(e: &Emitter<'c>, address: Val<'c>, level: Level) {
    let locality = if level == Level::L2 { 2 } else { 3 };
    let [writes, locality, is_data] = [(level == Level::L1Exclusive).into(), locality, 1].map(|n| e.u32(n));
    e.overloaded("llvm.prefetch", &[e.ptr(0)], &[address, writes, locality, is_data]);
}

/// For each group that only computes, the accesses of the groups around it. The key is the group's first result.
pub struct Neighbours(HashMap<Value, Vec<Neighbour>>);

#[derive(Clone, Copy)]
enum Neighbour {
    /// A load before the group. It will run again in the next program or iteration.
    Earlier(Access),
    Later(Access),
}

impl Neighbours {
    pub fn new(body: &[Inst]) -> Self {
        let blocks = instructions(body).flat_map(|inst| inst.op.blocks()).map(Vec::as_slice).chain([body]);
        // Near a wait or an atomic a peer may still be writing, and fetching early would take its lines away.
        let meets_peers =
            |inst: &Inst| matches!(inst.op, Op::Wait { .. } | Op::Poll { .. } | Op::Atomic { .. });
        let mut found = HashMap::new();
        for block in blocks.filter(|block| !block.iter().any(meets_peers)) {
            for (position, inst) in block.iter().enumerate() {
                if let (&Op::Fused { shape, ref body, .. }, Some(&result)) = (&inst.op, inst.results.first())
                    && body.len() >= MIN_INSTRUCTIONS
                    && body.iter().all(|inst| access_of(&inst.op).is_none())
                {
                    let later = nearest(block[position + 1..].iter(), shape, true).map(Neighbour::Later);
                    let earlier =
                        nearest(block[..position].iter().rev(), shape, false).map(Neighbour::Earlier);
                    found.insert(result, later.chain(earlier).take(MAX_PREFETCHES).collect());
                }
            }
        }
        Self(found)
    }

    /// The prefetches for the group with these `results`. `early` computes a scalar ahead of its definition, if it can.
    pub fn prefetches<'c>(
        &self,
        e: &Emitter<'c>,
        results: &[Value],
        early: impl Fn(Value) -> Option<Val<'c>>,
    ) -> Vec<Prefetch<'c>> {
        let prefetch = |&neighbour: &Neighbour| {
            let (Neighbour::Earlier(access) | Neighbour::Later(access)) = neighbour;
            let (base, stride) = (early(access.base)?, early(stride_of(access)?)?);
            let base = if matches!(neighbour, Neighbour::Earlier(_)) { predict(e, base) } else { base };
            Some(Prefetch { element: access.element, base, stride, level: Level::L2 })
        };
        let neighbours = results.first().and_then(|result| self.0.get(result));
        neighbours.into_iter().flatten().filter_map(prefetch).collect()
    }
}

/// The cached row accesses of the first group among `insts` that has this shape and any such access.
fn nearest<'k>(
    insts: impl Iterator<Item = &'k Inst>,
    wanted: Shape,
    with_stores: bool,
) -> impl Iterator<Item = Access> {
    let cached = |inst: &Inst| match inst.op {
        Op::Store { cache, .. } if !with_stores || is_nontemporal(cache) => None,
        _ => access_of(&inst.op).filter(|&access| stride_of(access).is_some()),
    };
    let accesses = |inst: &Inst| match &inst.op {
        Op::Fused { shape, body, .. } if *shape == wanted => body.iter().filter_map(cached).collect(),
        _ => Vec::new(),
    };
    insts.map(accesses).find(|accesses| !accesses.is_empty()).into_iter().flatten()
}

/// Predicts the next value of `address`: it will advance by as much as it has since this code last ran.
fn predict<'c>(e: &Emitter<'c>, address: Val<'c>) -> Val<'c> {
    let (last, now) = (Variable::zeroed(e, e.int(64)), e.address(address));
    let before = last.get(e);
    last.set(e, now);
    e.offset(address, Scalar::U8, e.select(e.ne(before, 0), e.sub(now, before), 0))
}

/// A tile of memory that a sweep prefetches in step with its own lanes.
#[derive(Clone, Copy)]
pub struct Prefetch<'c> {
    element: Scalar,
    base: Val<'c>,
    stride: Val<'c>,
    level: Level,
}

impl<'c> Prefetch<'c> {
    /// The memory ahead of `op`, if it is a `.wb` store. In a sweep that `is_streaming`, long `.cs` loads and long
    /// cached stores are prefetched too.
    pub fn ahead_of(cx: &Program<'_, 'c>, op: &Op, sweep: Sweep, is_streaming: bool) -> Option<Self> {
        let (e, access @ Access { element, .. }) = (cx.e, access_of(op)?);
        let stream_distance = STREAM_DISTANCE / if sweep.is_spread { sweep.unroll as usize } else { 1 };
        let is_stream = is_streaming && (sweep.shape.lanes() * element.bytes()) as usize >= STREAM_DISTANCE;
        let (level, distance) = match *op {
            Op::Store { cache: StoreCache::WriteBack, .. } => (Level::L1Exclusive, WRITE_BACK_DISTANCE),
            Op::Store { cache, .. } if is_stream && !is_nontemporal(cache) => {
                (Level::L1Exclusive, stream_distance)
            }
            Op::Load { cache: LoadCache::Streaming, .. } if is_stream => (Level::L1, stream_distance),
            _ => return None,
        };
        let (base, stride) = (cx.scalar(access.base), cx.scalar(stride_of(access)?));
        let row_bytes = (sweep.shape.cols * element.bytes()) as usize;
        // The memory after a short row may not belong to the tile, so such a tile looks some rows ahead instead.
        let base = if sweep.shape.rows > 1 && row_bytes <= distance {
            e.offset(base, element, e.mul(stride, distance.div_ceil(row_bytes) as u64))
        } else {
            e.field(base, distance)
        };
        Some(Self { element, base, stride, level })
    }

    /// Builds the prefetches for one iteration of `sweep`, one for each cache line.
    pub fn fetch(&self, e: &Emitter<'c>, chunks: &[Chunk<'c>], sweep: Sweep) {
        let bytes = (sweep.width * self.element.bytes()) as usize;
        let chunks_in_line = if sweep.is_spread { 1 } else { CACHE_LINE.div_ceil(bytes) };
        for chunk in chunks.iter().step_by(chunks_in_line).filter(|chunk| chunk.limit.is_none()) {
            let first = e.offset(self.base, self.element, e.add(e.mul(chunk.row, self.stride), chunk.col));
            (0..bytes).step_by(CACHE_LINE).for_each(|line| prefetch(e, e.field(first, line), self.level));
        }
    }
}
