//! Assigns a slot of scratch memory to each tile that cannot stay in registers.
//!
//! This is linear-scan allocation. Slots are reused as early as possible, so that they stay in the cache. A group
//! writes its result over an operand that it reads for the last time. A tile that a jump passes on prefers the slot of
//! its destination, which saves the copy.

use std::collections::{HashMap, HashSet};

use super::permute::Permuted;
use crate::ir::{Block, Dot, Inst, Kernel, Label, Op, Value};

/// The most bytes in one vector of a sweep. A vector that starts in a slot or at its end may be read whole.
pub const MAX_VECTOR_BYTES: usize = 128;

/// The size of the slot for a tile of `bytes`.
pub fn padded(bytes: usize) -> usize {
    (bytes + MAX_VECTOR_BYTES).next_multiple_of(64)
}

/// Each tile's offset in scratch. Two slots either coincide or are disjoint.
#[derive(Default)]
pub struct Slots {
    offsets: HashMap<Value, usize>,
    /// The size of all the slots.
    pub bytes: usize,
}

struct Slot {
    offset: usize,
    /// The size of its tiles, without padding.
    bytes: usize,
    /// When its latest tile is last read.
    busy_until: Time,
}

impl Slots {
    pub fn assign(kernel: &Kernel, views: &HashMap<Value, Permuted>) -> Self {
        let (order, ranges, destinations, constructs) = Default::default();
        let mut liveness = Liveness { kernel, views, now: 0, order, ranges, destinations, constructs };
        liveness.walk(&kernel.body);
        let destinations = &liveness.destinations;

        let (mut result, mut slots) = (Self::default(), Vec::<Slot>::new());
        for &tile in &liveness.order {
            let (LiveRange { start, end }, ty) = (liveness.ranges[&tile], kernel.type_of(tile));
            let bytes = (ty.shape.map_or(1, |shape| shape.lanes()) * ty.scalar.bytes()) as usize;
            let onward = std::iter::successors(destinations.get(&tile), |next| destinations.get(next));
            let preferred = onward.take(8).find_map(|&next| result.offset(next));
            let free = slots.iter_mut().filter(|slot| slot.bytes == bytes && slot.busy_until < start);
            if let Some(slot) = free.max_by_key(|slot| (Some(slot.offset) == preferred, slot.busy_until)) {
                slot.busy_until = end;
                result.offsets.insert(tile, slot.offset);
            } else {
                slots.push(Slot { offset: result.bytes, bytes, busy_until: end });
                result.offsets.insert(tile, result.bytes);
                result.bytes += padded(bytes);
            }
        }
        result
    }

    pub fn offset(&self, tile: Value) -> Option<usize> {
        self.offsets.get(&tile).copied()
    }
}

/// The values of a fused body that are defined before one of its barriers and read after it.
pub fn crossing_barriers(body: &[Inst]) -> HashSet<Value> {
    let (mut earlier, mut crossing) = (HashSet::new(), HashSet::new());
    for segment in body.split(|inst| inst.op == Op::Barrier) {
        let operands = segment.iter().flat_map(|inst| inst.op.operands());
        crossing.extend(operands.filter(|value| earlier.contains(value)));
        earlier.extend(segment.iter().flat_map(|inst| &inst.results).copied());
    }
    crossing
}

type Time = usize;

/// From when a tile is written to when it is last read, inclusive.
#[derive(Clone, Copy)]
struct LiveRange {
    start: Time,
    end: Time,
}

struct Liveness<'k> {
    kernel: &'k Kernel,
    views: &'k HashMap<Value, Permuted>,
    now: Time,
    /// The tiles that need slots, by the start of their ranges.
    order: Vec<Value>,
    ranges: HashMap<Value, LiveRange>,
    /// The result or loop parameter that a jump passes each tile to.
    destinations: HashMap<Value, Value>,
    /// The scopes, branches and loops so far.
    constructs: HashMap<Label, &'k Inst>,
}

impl<'k> Liveness<'k> {
    fn walk(&mut self, block: &'k Block) {
        for inst @ Inst { op, results, .. } in block {
            self.now += 1;
            match op {
                Op::Fused { body, .. } if !body.iter().any(|inst| inst.op == Op::Barrier) => {
                    // A sweep reads lanes of all its operands before it writes the same lanes of its results.
                    body.iter().for_each(|inner| self.read(&inner.op));
                    self.now += 1;
                }
                Op::Fused { body, .. } => {
                    let crossing = crossing_barriers(body);
                    let defined = body.iter().flat_map(|inner| &inner.results);
                    self.define(defined.filter(|value| crossing.contains(value) || results.contains(value)));
                    body.iter().for_each(|inner| self.read(&inner.op));
                    continue;
                }
                Op::Dot(dot) => {
                    // The accumulator is updated in place, while the factors are still being read.
                    self.read(op);
                    self.now += 1;
                    self.read(&Op::Dot(Dot { acc: results[0], ..*dot }));
                }
                Op::Scope { label, .. } | Op::If { label, .. } | Op::Loop { label, .. } => {
                    self.constructs.insert(*label, inst);
                    self.construct(op);
                }
                Op::Break { label, values } | Op::Continue { label, values } => {
                    self.read(op);
                    let target = self.constructs[label];
                    let to =
                        if matches!(op, Op::Break { .. }) { &target.results } else { target.op.params() };
                    self.destinations.extend(values.iter().copied().zip(to.iter().copied()));
                }
                _ => self.read(op),
            }
            self.define(results);
        }
    }

    /// Walks a scope, a branch or a loop. A jump writes parameters and results before their ranges start. That is safe,
    /// because by then only the tiles that outlive the construct are still needed.
    fn construct(&mut self, op: &'k Op) {
        self.read(op);
        self.now += 1;
        let (start, older) = (self.now, self.order.len());
        self.define(op.params());
        // Only one arm of an `if` runs, so the arms can be walked in any order. An arm that only passes a tile on goes
        // first. Otherwise that tile would hold its slot all through the other arm.
        let mut blocks = op.blocks();
        blocks.sort_by_key(|block| !matches!(block[..], [Inst { op: Op::Break { .. }, .. }]));
        blocks.into_iter().for_each(|block| self.walk(block));
        // A tile that a loop reads stays live for all its iterations.
        for tile in self.order[..older].iter().filter(|_| matches!(op, Op::Loop { .. })) {
            self.ranges.entry(*tile).and_modify(|it| it.end = if it.end > start { self.now } else { it.end });
        }
        self.now += 1;
    }

    fn read(&mut self, op: &Op) {
        for operand in op.operands() {
            // A view reads other lanes than those being written, so its source must outlast the writing.
            let view = self.views.get(&operand);
            let (tile, end) = view.map_or((operand, self.now), |view| (view.tile, self.now + 1));
            self.ranges.entry(tile).and_modify(|range| range.end = end.max(range.end));
        }
    }

    fn define<'v>(&mut self, values: impl IntoIterator<Item = &'v Value>) {
        for &tile in values {
            if self.kernel.is_tile(tile) && !self.views.contains_key(&tile) {
                self.order.push(tile);
                self.ranges.insert(tile, LiveRange { start: self.now, end: self.now });
            }
        }
    }
}
