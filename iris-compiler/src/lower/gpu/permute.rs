//! Moves lanes between threads, through a window of shared memory.

use super::Lowering;
use super::layout::Layout;
use super::tiles::Round;
use crate::ir::{Permutation, Shape, Value};
use crate::lower::emit::Val;
use crate::lower::flow::Join;
use crate::lower::program::Program;

/// Small enough not to limit occupancy. A larger source passes through in parts.
const WINDOW_BYTES: u32 = 16 << 10;

/// Chunks change places only within aligned groups of so many, which span all the banks.
const SWIZZLED_CHUNKS: u32 = 8;

impl<'c> Lowering<'_, 'c> {
    pub(super) fn permute(
        &self,
        cx: &Program<'_, 'c>,
        tile: Value,
        from: Shape,
        by: Permutation,
        result: Value,
    ) {
        let (e, scalar) = (self.e, cx.scalar_of(result));
        let shape = cx.kernel.type_of(result).shape.unwrap_or(from);
        let (source, target) = (self.plan.layout(from), self.plan.layout(shape));
        if !cx.is_tile(tile) || stays_in_place(source, target, by) {
            return self
                .for_rounds(target, |round| self.write(cx, result, round, self.read(cx, tile, round)));
        }

        // Only the source's lanes from `first` to `end` are wanted.
        let last = u64::from(by.offset)
            + u64::from(shape.rows - 1) * u64::from(by.row_step)
            + u64::from(shape.cols - 1) * u64::from(by.col_step);
        let end = (last.min(u64::from(from.lanes() - 1)) as u32 + 1).next_multiple_of(source.width);
        let first = by.offset.min(end - 1) / source.width * source.width;
        let lanes =
            (end - first).next_multiple_of(SWIZZLED_CHUNKS * source.width).min(WINDOW_BYTES / scalar.bytes());
        let window = self.window(lanes * scalar.bytes());
        let spread = |chunk| if by.col_step > 1 { self.swizzle(chunk) } else { chunk };
        let run = run_length(source, target, by);

        let is_one_part = lanes >= end - first;
        let part = |start: Val<'c>| {
            self.for_rounds(source, |round| {
                let place = e.sub(round.chunk, e.udiv(start, e.u32(source.width)));
                let inside = e.ult(place, e.u32(lanes / source.width));
                e.if_then(inside, || {
                    self.store_chunk(window, spread(place), scalar, self.read(cx, tile, round))
                });
            });
            self.barrier();
            self.for_rounds(target, |round| {
                let places = self.sources(round, by, start);
                let fetch = |lane| {
                    let (place, width) =
                        (e.umin(e.extract(places, e.u32(lane)), e.u32(lanes - 1)), e.u32(source.width));
                    let place = e.add(e.mul(spread(e.udiv(place, width)), width), e.urem(place, width));
                    self.load_chunk(window, e.udiv(place, e.u32(run)), scalar, run)
                };
                let fetched = || {
                    self.concatenate(&(0..target.width).step_by(run as usize).map(fetch).collect::<Vec<_>>())
                };
                let chunk = if is_one_part {
                    fetched()
                } else {
                    self.replace_lanes(self.read(cx, result, round), e.ult(places, e.u32(lanes)), fetched)
                };
                self.write(cx, result, round, chunk);
            });
            self.barrier();
        };
        if is_one_part {
            return part(e.u32(first));
        }

        let zero = e.ty(scalar).const_zero();
        self.for_rounds(target, |round| self.write(cx, result, round, zero));
        let state = || self.registers(cx, &[(result, result)]);
        let mut head = Join::new(e, "part");
        head.arrive(e, &[state(), vec![e.u32(first)]].concat());
        let mut registers = head.enter(e).unwrap_or_default();
        let start = registers.pop().unwrap_or(e.u32(first));
        self.adopt(cx, &[result], registers);
        part(start);
        let (next, again, done) = (e.add(start, e.u32(lanes)), e.block("again"), e.block("done"));
        e.branch(e.ult(next, e.u32(end)), again, done);
        e.enter(again);
        head.arrive(e, &[state(), vec![next]].concat());
        e.enter(done);
    }

    /// `old`, with its `picked` lanes from `new`. The branch also keeps one round's loads from crowding the next's.
    fn replace_lanes(&self, old: Val<'c>, picked: Val<'c>, new: impl Fn() -> Val<'c>) -> Val<'c> {
        let e = self.e;
        let arm = |any| vec![self.pack(if any { e.select(picked, new(), old) } else { old })];
        e.bitcast(e.choose(self.any(picked), arm)[0], old.get_type())
    }

    /// Where a chunk goes in the window, so that those a power of two apart lie in different banks.
    fn swizzle(&self, chunk: Val<'c>) -> Val<'c> {
        let (e, bits) = (self.e, u64::from(SWIZZLED_CHUNKS.ilog2()));
        let folded = e.xor(e.xor(e.lshr(chunk, bits), e.lshr(chunk, 2 * bits)), e.lshr(chunk, 3 * bits));
        e.xor(chunk, e.and(folded, e.u32(SWIZZLED_CHUNKS - 1)))
    }

    /// The source's lane that each lane of the chunk takes, counted from `start`.
    fn sources(&self, round: Round<'c>, by: Permutation, start: Val<'c>) -> Val<'c> {
        let e = self.e;
        // `start` comes first, or every lane's number would be hoisted out of the loop into a register of its own.
        let row = e.add(e.sub(e.u32(by.offset), start), e.mul(round.row, e.u32(by.row_step)));
        let steps = (0..round.layout.width).map(|lane| lane.wrapping_mul(by.col_step).into());
        e.add(e.add(row, e.mul(round.col, e.u32(by.col_step))), e.const_vector(e.int(32), steps))
    }
}

/// Whether every thread already holds the lanes that it takes, in the same rounds.
fn stays_in_place(source: Layout, target: Layout, by: Permutation) -> bool {
    let keeps_numbers = by.offset == 0
        && (target.shape.cols == 1 || by.col_step == 1)
        && (target.shape.rows == 1 || by.row_step == target.shape.cols);
    keeps_numbers && source.width == target.width && source.chunks() == target.chunks()
}

/// How many neighbouring lanes of the result are always an aligned run of the source, and so one load.
fn run_length(source: Layout, target: Layout, by: Permutation) -> u32 {
    let row_step = if target.shape.rows == 1 { 0 } else { by.row_step };
    if by.col_step == 1 {
        1 << (by.offset | row_step | source.width | target.width).trailing_zeros()
    } else {
        1
    }
}
