//! The assignments of a jump, from slot to slot.

use super::Cpu;
use super::access::copy;
use super::sweep::Sweep;
use crate::ir::{Shape, Value};
use crate::lower::program::Program;

impl<'c> Cpu<'_, 'c> {
    /// Sets each tile to its source, as if all were read before any is written.
    pub(super) fn assign_at_once(&mut self, cx: &Program<'_, 'c>, moves: &[(Value, Value)]) {
        let e = cx.e;
        let (copies, fills): (Vec<_>, Vec<_>) = moves.iter().partition(|&&(_, source)| cx.is_tile(source));
        // Each has its tile, and the offsets to write and to read. The spare room's is `None`.
        let mut pending: Vec<_> = copies
            .into_iter()
            .map(|(tile, source)| (tile, self.slots.offset(tile), self.slots.offset(source)))
            .collect();
        pending.retain(|&(_, to, from)| to != from);

        while let Some(&(tile, blocked, _)) = pending.first() {
            let is_unread = |place| pending.iter().all(|&(.., from)| from != place);
            let (tile, to, from) = match pending.iter().position(|&(_, to, _)| is_unread(to)) {
                Some(ready) => pending.remove(ready),
                // Only cycles are left. Putting one tile aside opens its cycle.
                None => {
                    pending
                        .iter_mut()
                        .filter(|(.., from)| *from == blocked)
                        .for_each(|(.., from)| *from = None);
                    (tile, None, blocked)
                }
            };
            let (element, lanes) = (cx.scalar_of(tile), shape_of(cx, tile).lanes());
            let [to, from] = [to, from].map(|place| match place {
                Some(offset) => e.field(self.scratch, offset),
                None => self.spare(e, element, lanes),
            });
            copy(e, to, from, e.u64((lanes * element.bytes()).into()));
        }
        fills.into_iter().for_each(|(tile, scalar)| self.fill(cx, tile, scalar));
    }

    pub(super) fn fill(&self, cx: &Program<'_, 'c>, tile: Value, scalar: Value) {
        let (e, element) = (cx.e, cx.scalar_of(tile));
        let sweep = Sweep::new(e, Shape::line(shape_of(cx, tile).lanes()), [element], 4);
        sweep.everywhere(e, |chunk| chunk.write(e, self.slot(e, tile), element, cx.scalar(scalar)));
    }
}

pub fn shape_of(cx: &Program<'_, '_>, tile: Value) -> Shape {
    cx.kernel.type_of(tile).shape.unwrap_or(Shape::line(1))
}
