//! Places the tiles that cannot stay in registers in scratch memory.
//!
//! This is linear-scan allocation over the instructions in order. Slots are reused as early as possible, to stay in
//! the cache: a group writes its result over an operand that it reads for the last time, and a value that a jump will
//! pass on prefers the slot that it is bound for, which saves the copy.

use std::collections::{HashMap, HashSet};

use super::permute::Permuted;
use crate::ir::{Block, Dot, Inst, Kernel, Label, Op, Value};

/// The most bytes that one vector of a sweep holds. A vector that starts in a slot or at its end may be read whole.
pub const LONGEST_VECTOR: usize = 128;

/// The room that a tile of `bytes` takes.
pub fn padded(bytes: usize) -> usize {
    (bytes + LONGEST_VECTOR).next_multiple_of(64)
}

/// Each tile's place in scratch. Two slots are the same or do not overlap.
pub struct Slots {
    offsets: HashMap<Value, usize>,
    bytes: usize,
}

impl Slots {
    pub fn assign(kernel: &Kernel, views: &HashMap<Value, Permuted>) -> Self {
        let mut lives = Lives { views: views.clone(), ..Lives::default() };
        lives.walk(kernel, &kernel.body);
        let bytes_of = |tile: Value| {
            let ty = kernel.type_of(tile);
            (ty.shape.map_or(1, |shape| shape.lanes()) * ty.scalar.bytes()) as usize
        };

        let mut slots = Self { offsets: HashMap::new(), bytes: 0 };
        // Each slot's offset, its tiles' exact size, and when its latest tile is last read.
        let mut places: Vec<(usize, usize, Time)> = Vec::new();
        for &tile in &lives.order {
            let (Span { start, end }, bytes) = (lives.spans[&tile], bytes_of(tile));
            let mut onward =
                std::iter::successors(lives.bound_for.get(&tile), |next| lives.bound_for.get(next));
            let preferred = onward.by_ref().take(8).find_map(|next| slots.offset(*next));
            let free = places.iter_mut().filter(|&&mut (_, size, until)| size == bytes && until < start);
            let offset = match free.max_by_key(|&&mut (offset, _, until)| (Some(offset) == preferred, until))
            {
                Some((offset, _, until)) => {
                    *until = end;
                    *offset
                }
                None => {
                    places.push((slots.bytes, bytes, end));
                    slots.bytes += padded(bytes);
                    slots.bytes - padded(bytes)
                }
            };
            slots.offsets.insert(tile, offset);
        }
        slots
    }

    pub fn offset(&self, tile: Value) -> Option<usize> {
        self.offsets.get(&tile).copied()
    }

    /// The size of all the slots.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The values of a fused body that are read after the next barrier.
pub fn crossing_barriers(body: &[Inst]) -> HashSet<Value> {
    let (mut earlier, mut crossing) = (HashSet::new(), HashSet::new());
    for stretch in body.split(|inst| inst.op == Op::Barrier) {
        crossing.extend(
            stretch.iter().flat_map(|inst| inst.op.operands()).filter(|value| earlier.contains(value)),
        );
        earlier.extend(stretch.iter().flat_map(|inst| &inst.results).copied());
    }
    crossing
}

type Time = usize;

/// From when a tile is written to when it is last read, both included.
#[derive(Clone, Copy)]
struct Span {
    start: Time,
    end: Time,
}

#[derive(Default)]
struct Lives {
    views: HashMap<Value, Permuted>,
    now: Time,
    /// The tiles that need slots, by the start of their spans.
    order: Vec<Value>,
    spans: HashMap<Value, Span>,
    /// The result or loop parameter that a jump passes each tile to.
    bound_for: HashMap<Value, Value>,
    /// The results and the parameters of each construct.
    constructs: HashMap<Label, [Vec<Value>; 2]>,
}

impl Lives {
    fn walk(&mut self, kernel: &Kernel, block: &Block) {
        for inst in block {
            self.now += 1;
            match &inst.op {
                Op::Fused { body, .. } if !body.iter().any(|inst| inst.op == Op::Barrier) => {
                    // A sweep reads all its operands' lanes before it writes the same lanes of its results.
                    body.iter().for_each(|inner| self.read(&inner.op));
                    self.now += 1;
                    self.define(kernel, &inst.results);
                }
                Op::Fused { body, .. } => {
                    let crossing = crossing_barriers(body);
                    let defined = body.iter().flat_map(|inner| &inner.results).copied();
                    let kept =
                        defined.filter(|value| crossing.contains(value) || inst.results.contains(value));
                    self.define(kernel, &kept.collect::<Vec<_>>());
                    body.iter().for_each(|inner| self.read(&inner.op));
                }
                Op::Dot(dot) => {
                    // The sums grow in place, while the factors are still being read.
                    self.read(&inst.op);
                    self.now += 1;
                    self.read(&Op::Dot(Dot { acc: inst.results[0], ..*dot }));
                    self.define(kernel, &inst.results);
                }
                Op::Scope { label, .. } | Op::If { label, .. } | Op::Loop { label, .. } => {
                    self.construct(kernel, *label, inst);
                }
                Op::Break { label, values } | Op::Continue { label, values } => {
                    self.read(&inst.op);
                    if let Some([results, params]) = self.constructs.get(label) {
                        let targets = if matches!(inst.op, Op::Break { .. }) { results } else { params };
                        self.bound_for.extend(values.iter().copied().zip(targets.iter().copied()));
                    }
                }
                other => {
                    self.read(other);
                    self.define(kernel, &inst.results);
                }
            }
        }
    }

    /// Jumps write parameters and results early, when only what outlives the construct is still needed.
    fn construct(&mut self, kernel: &Kernel, label: Label, inst: &Inst) {
        let params = if let Op::Loop { params, .. } = &inst.op { params.clone() } else { Vec::new() };
        self.read(&inst.op);
        self.now += 1;
        let (start, older) = (self.now, self.order.len());
        self.define(kernel, &params);
        self.constructs.insert(label, [inst.results.clone(), params]);
        // Only one arm of an `if` runs, so they can be walked in any order. One that only passes a tile on goes first, or
        // that tile would hold its slot all through the other.
        let mut blocks = inst.op.blocks();
        blocks.sort_by_key(|block| !matches!(block[..], [Inst { op: Op::Break { .. }, .. }]));
        blocks.into_iter().for_each(|block| self.walk(kernel, block));
        if matches!(inst.op, Op::Loop { .. }) {
            for tile in &self.order[..older] {
                self.spans
                    .entry(*tile)
                    .and_modify(|span| span.end = if span.end > start { self.now } else { span.end });
            }
        }
        self.now += 1;
        self.define(kernel, &inst.results);
    }

    fn read(&mut self, op: &Op) {
        for operand in op.operands() {
            // A view reads other lanes than those being written, so its source must outlast the writing.
            let (tile, end) =
                self.views.get(&operand).map_or((operand, self.now), |view| (view.tile, self.now + 1));
            self.spans.entry(tile).and_modify(|span| span.end = end.max(span.end));
        }
    }

    fn define(&mut self, kernel: &Kernel, values: &[Value]) {
        for &tile in values.iter().filter(|&&value| kernel.type_of(value).shape.is_some()) {
            if self.views.contains_key(&tile) {
                continue;
            }
            self.order.push(tile);
            self.spans.insert(tile, Span { start: self.now, end: self.now });
        }
    }
}
