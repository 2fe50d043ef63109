//! A worker's scratch memory: a slot for each tile that leaves registers, then room for temporaries.

use std::cell::Cell;
use std::collections::HashMap;

use super::access::copy;
use super::permute::Permuted;
use super::slots::{Slots, padded};
use super::sweep::{Chunk, Sweep};
use crate::ir::{Scalar, Shape, Value};
use crate::lower::{Program, Val, reject};

pub struct Scratch<'a, 'c> {
    pub cx: &'a Program<'a, 'c>,
    /// The tiles that have no slot, because they are read straight from the slot of another tile.
    pub views: HashMap<Value, Permuted>,
    start: Val<'c>,
    slots: Slots,
    /// The most room that any one instruction has needed for temporaries.
    temporary_bytes: Cell<usize>,
}

impl<'a, 'c> Scratch<'a, 'c> {
    pub fn new(cx: &'a Program<'a, 'c>, start: Val<'c>) -> Self {
        let views = Permuted::find_views(cx.kernel);
        Self { cx, start, slots: Slots::assign(cx.kernel, &views), views, temporary_bytes: Cell::new(0) }
    }

    /// The size that the code lowered so far needs.
    pub fn bytes(&self) -> usize {
        self.slots.bytes + self.temporary_bytes.get()
    }

    /// The address of a tile's first lane.
    pub fn slot(&self, tile: Value) -> Val<'c> {
        let offset =
            self.slots.offset(tile).unwrap_or_else(|| reject(format!("{tile:?}, a tile with no slot")));
        self.cx.e.field(self.start, offset)
    }

    /// Room for `lanes` elements, padded like a slot. Every call returns the same address, so it lasts one instruction.
    pub fn temporary(&self, element: Scalar, lanes: u32) -> Val<'c> {
        self.temporary_bytes.update(|most| most.max(padded((lanes * element.bytes()) as usize)));
        self.cx.e.field(self.start, self.slots.bytes)
    }

    /// The lanes of `value` in `chunk`. A scalar stands for a tile that has it in every lane.
    pub fn read(&self, value: Value, chunk: &Chunk<'c>) -> Val<'c> {
        let (cx, element) = (self.cx, self.cx.element_of(value));
        match self.views.get(&value) {
            Some(view) => view.read(cx.e, self.slot(view.tile), element, chunk),
            None if cx.is_tile(value) => chunk.read(cx.e, self.slot(value), element),
            None => cx.scalar(value),
        }
    }

    /// Sets every lane of `tile` to `scalar`.
    pub fn fill(&self, tile: Value, scalar: Value) {
        let (cx, e, element) = (self.cx, self.cx.e, self.cx.element_of(tile));
        let sweep = Sweep::new(e, Shape::line(cx.shape_of(tile).lanes()), [element], 4);
        sweep.everywhere(e, |chunk| chunk.write(e, self.slot(tile), element, cx.scalar(scalar)));
    }

    /// Writes the lanes of `source`, a tile of `shape`, to the slot of `tile`, whatever that tile's type.
    pub fn copy_bytes(&self, source: Value, shape: Shape, tile: Value) {
        let (e, element) = (self.cx.e, self.cx.element_of(source));
        let sweep = Sweep::new(e, shape, [element], 4);
        sweep.everywhere(e, |chunk| chunk.write(e, self.slot(tile), element, self.read(source, chunk)));
    }

    /// Assigns each `(tile, source)`, as if all the sources were read before any tile is written.
    pub fn assign_in_parallel(&self, moves: &[(Value, Value)]) {
        let (cx, e, offset) = (self.cx, self.cx.e, |tile| self.slots.offset(tile));
        let (copies, fills): (Vec<_>, Vec<_>) = moves.iter().partition(|&&(_, source)| cx.is_tile(source));
        // Each copy is a tile, the offset to write and the offset to read. An offset of `None` means the temporary.
        let copies = copies.into_iter().map(|(tile, source)| (tile, offset(tile), offset(source)));
        let mut pending: Vec<_> = copies.filter(|(_, to, from)| to != from).collect();

        while let Some(&(tile, blocked, _)) = pending.first() {
            let is_unread = |place| pending.iter().all(|&(.., from)| from != place);
            let (tile, to, from) = match pending.iter().position(|&(_, to, _)| is_unread(to)) {
                Some(ready) => pending.remove(ready),
                // Only cycles are left. Copying one tile to the temporary breaks its cycle.
                None => {
                    pending.iter_mut().filter(|copy| copy.2 == blocked).for_each(|copy| copy.2 = None);
                    (tile, None, blocked)
                }
            };
            let (element, lanes) = (cx.element_of(tile), cx.shape_of(tile).lanes());
            let [to, from] = [to, from].map(|place| match place {
                Some(offset) => e.field(self.start, offset),
                None => self.temporary(element, lanes),
            });
            copy(e, to, from, e.u64((lanes * element.bytes()).into()));
        }
        fills.into_iter().for_each(|(tile, scalar)| self.fill(tile, scalar));
    }
}
