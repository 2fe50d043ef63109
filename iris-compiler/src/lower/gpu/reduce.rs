//! Reduces a whole tile to a scalar.
//!
//! Halving pairs lanes by the highest bit of their numbers first. Those bits name the round, so a thread first
//! halves its own chunks. The next name the warp, so the first warp then halves what all left in shared memory.
//! Shuffles do the rest.

use super::Lowering;
use super::layout::Layout;
use super::tiles::{Chunks, Index};
use crate::ir::{BinaryOp, Live, Reduction, Scalar, Shape, Value};
use crate::lower::emit::Val;
use crate::lower::program::Program;

#[derive(Clone, Copy)]
struct Combiner {
    op: BinaryOp,
    scalar: Scalar,
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn reduce(
        &self,
        cx: &Program<'_, 'c>,
        reduction: Reduction,
        tile: Value,
        shape: Shape,
        live: Live,
    ) -> Val<'c> {
        let (e, layout, scalar, warp) = (self.e, self.plan.layout(shape), cx.scalar_of(tile), self.plan.warp);
        let op = reduction.operation(scalar);
        let (combiner, identity) = (Combiner { op, scalar }, e.constant(reduction.identity(scalar)));

        let mut chunks = self.allocate(scalar, layout);
        self.for_rounds(layout, |round| {
            let live = self.live(cx, round, live, self.read(cx, live.mask, round));
            let chunk = e.select(live, self.read(cx, tile, round), identity);
            self.set(&mut chunks, scalar, round.index, chunk);
        });
        let (mut own, mut width) = (self.halve_rounds(combiner, layout, chunks), layout.width);
        // Only a sum of floats depends on its order.
        if !(scalar.is_float() && reduction == Reduction::Sum) {
            let lanes = (0..width).map(|lane| e.extract(own, e.u32(lane))).collect();
            (own, width) = (self.halve(combiner, lanes), 1);
        }

        // The threads after these hold only padding.
        let threads = layout.chunks().next_power_of_two().clamp(warp, layout.threads);
        let window = (threads * width > warp).then(|| self.window(threads * width * scalar.bytes()));
        if let Some(window) = window {
            e.if_then(e.ult(self.thread, e.u32(threads)), || {
                self.store_chunk(window, self.thread, scalar, own)
            });
            self.barrier();
        }
        self.post(scalar, |slot| {
            e.if_then(e.ult(self.thread, e.u32(warp)), || {
                let column = |window| {
                    let lanes = (0..threads * width).step_by(warp as usize);
                    let load = |lane| self.load_chunk(window, e.add(self.thread, e.u32(lane)), scalar, 1);
                    self.halve(combiner, lanes.map(load).collect())
                };
                let mut value = e.extract(window.map_or(own, column), e.u32(0));
                for mask in (0..warp.ilog2()).rev().map(|bit| 1 << bit) {
                    value = e.binary(op, scalar, value, self.shuffle(scalar, value, mask));
                }
                self.once(|| self.fill(slot, scalar, value));
            });
        })
    }

    fn halve_rounds(&self, combiner: Combiner, layout: Layout, mut chunks: Chunks<'c>) -> Val<'c> {
        let (e, Combiner { op, scalar }) = (self.e, combiner);
        if let Chunks::Registers(registers) = chunks {
            return self.halve(combiner, registers);
        }
        let mut count = layout.rounds();
        while count > 1 {
            let half = count.next_power_of_two() / 2;
            e.for_range(e.u32(0), e.u32(count - half), 1, |index| {
                let [low, high] = [index, e.add(index, e.u32(half))]
                    .map(|index| self.get(&chunks, scalar, layout.width, Index::Counted(index)));
                self.set(&mut chunks, scalar, Index::Counted(index), e.binary(op, scalar, low, high));
            });
            count = half;
        }
        self.get(&chunks, scalar, layout.width, Index::Fixed(0))
    }

    /// Combines the upper half with the lower until one is left, as if padded to a power of two.
    fn halve(&self, Combiner { op, scalar }: Combiner, mut values: Vec<Val<'c>>) -> Val<'c> {
        while values.len() > 1 {
            let upper = values.split_off(values.len().next_power_of_two() / 2);
            values.iter_mut().zip(upper).for_each(|(low, high)| *low = self.e.binary(op, scalar, *low, high));
        }
        values[0]
    }

    /// Shuffles a scalar of any size, a word at a time.
    fn shuffle(&self, scalar: Scalar, value: Val<'c>, mask: u32) -> Val<'c> {
        let (e, bits, words) = (self.e, 8 * scalar.bytes(), scalar.bytes().div_ceil(4));
        let whole = e.resize(e.bitcast(value, e.int(bits)), 32 * words);
        let parts = e.bitcast(whole, e.vector(e.int(32), words));
        let shuffled = e.each_lane([parts], |[word]| self.primitives.shuffle(word, mask));
        e.bitcast(e.resize(e.bitcast(shuffled, whole.get_type()), bits), value.get_type())
    }
}
