//! The loops of one product.

use super::F32_BYTES;
use super::ahead::UpcomingRows;
use super::blocking::{Blocking, UNROLL};
use crate::ir::{LoadCache, Scalar, Shape};
use crate::lower::cpu::access::{Mask, VectorAccess};
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Ty, Val};

/// A factor before packing.
#[derive(Clone, Copy)]
pub struct Rows<'c> {
    pub base: Val<'c>,
    pub stride: Val<'c>,
    /// The live rows and columns.
    pub rows: Val<'c>,
    pub cols: Val<'c>,
    pub shape: Shape,
    /// Whether it is outside scratch, and so worth prefetching.
    pub is_in_heap: bool,
}

#[derive(Clone, Copy)]
pub struct Product<'e, 'c> {
    pub e: &'e Emitter<'c>,
    pub element: Scalar,
    pub blocking: Blocking,
    pub a: Rows<'c>,
    pub b: Rows<'c>,
    /// Where the next product's `b` is likely to be.
    pub next_b: Val<'c>,
    /// Room for all of `b`.
    pub panels: Val<'c>,
    /// Room for one block's rows of `a`.
    pub strip: Val<'c>,
}

/// The rows, and the vectors in each row, of the block of the accumulator that is in registers.
type Block = [u32; 2];

impl<'c> Product<'_, 'c> {
    /// Adds the product to the accumulator at `acc`, whose shape is a whole number of blocks.
    ///
    /// The loops are a function of their own. Equal products share it, and nothing else competes for its registers.
    pub fn add_to(self, acc: Val<'c>) {
        let Self { e, element, a, b, next_b, panels, strip, .. } = self;
        let [place_of_a, place_of_b] = [a, b].map(|factor| if factor.is_in_heap { "far" } else { "near" });
        let (m, k, n) = (a.shape.rows, a.shape.cols, b.shape.cols);
        let name = format!("iris_dot_{element}_{m}x{n}x{k}_{place_of_a}_{place_of_b}");
        let depth = e.umin(a.cols, b.rows);
        let args = [acc, panels, strip, a.base, a.stride, b.base, b.stride, next_b, a.rows, b.cols, depth];
        e.call_helper(&name, &["noinline"], None, args, |args| {
            let [acc, panels, strip, a_base, a_stride, b_base, b_stride, next_b, rows, cols, depth] = args;
            let a = Rows { base: a_base, stride: a_stride, rows, cols: depth, ..a };
            let b = Rows { base: b_base, stride: b_stride, rows: depth, cols, ..b };
            Self { a, b, next_b, panels, strip, ..self }.run(acc);
            None
        });
    }

    fn run(&self, acc: Val<'c>) {
        let (e, Blocking { rows, last_rows, .. }) = (self.e, self.blocking);
        self.pack_panels();
        // A tall block may include dead rows only if short blocks would include as many.
        let reach = e.add(self.a.rows, last_rows - 1);
        let tall_end = e.sub(reach, e.urem(reach, rows));
        e.for_range(e.u64(0), tall_end, rows, |row| self.run_strip(acc, row, rows));
        if last_rows < rows {
            e.for_range(tall_end, self.a.rows, last_rows, |row| self.run_strip(acc, row, last_rows));
        }
    }

    fn pack_panels(&self) {
        let (e, b, blocking) = (self.e, self.b, self.blocking);
        e.for_range(e.u64(0), b.rows, 1, |k| {
            let to = self.lane(self.panels, e.mul(k, blocking.cols()));
            self.pack_row(self.row_of(b, k), b.cols, blocking.vectors, |col| self.panel(to, col));
        });
    }

    /// Where the panel that starts at column `col` is, if the first is at `first`.
    fn panel(&self, first: Val<'c>, col: Val<'c>) -> Val<'c> {
        self.lane(first, self.e.mul(col, self.blocking.panel_lanes() / self.blocking.cols()))
    }

    /// Copies the first `cols` elements of `row` as `f32`s, in runs of `vectors` vectors, and pads the last run with
    /// zeros. `place` maps the first column of a run to its destination.
    fn pack_row(&self, row: Val<'c>, cols: Val<'c>, vectors: u32, place: impl Fn(Val<'c>) -> Val<'c>) {
        let (e, element, width) = (self.e, self.element, self.blocking.width);
        let pack = |start, is_whole: bool| {
            for offset in (0..vectors).map(|vector| u64::from(vector * width)) {
                let col = e.add(start, offset);
                let left = e.umin(e.saturating_sub(cols, col), width);
                let mask = if is_whole { Mask::All } else { Mask::First(left) };
                let address = e.offset(row, element, col);
                let lanes = VectorAccess { element, width, address, mask }.load(e, LoadCache::Default);
                self.store(self.lane(place(start), e.u64(offset)), e.widen(element, lanes));
            }
        };
        let whole = e.round_down(cols, vectors * width);
        e.for_range(e.u64(0), whole, vectors * width, |start| pack(start, true));
        e.if_then(e.ult(whole, cols), || pack(whole, false));
    }

    /// Multiplies the `height` rows of `a` from `first` on by every panel.
    fn run_strip(&self, acc: Val<'c>, first: Val<'c>, height: u32) {
        let (e, a, blocking) = (self.e, self.a, self.blocking);
        let (strip_pitch, pitch) = (blocking.strip_pitch(), self.acc_pitch());
        e.for_range(e.u64(0), height, 1, |row| {
            let (to, row) = (self.lane(self.strip, e.mul(row, strip_pitch)), e.add(first, row));
            let zero = |col| self.store(self.lane(to, col), self.vector().const_zero());
            let pack =
                || self.pack_row(self.row_of(a, row), a.cols, blocking.strip_run(), |col| self.lane(to, col));
            e.if_else(e.likely(e.ult(row, a.rows)), pack, || {
                e.for_range(e.u64(0), a.cols, blocking.width, zero)
            });
        });
        let upcoming = UpcomingRows::during_strip(self, first, height);
        let run_block = |col, vectors| {
            let place = self.lane(acc, e.add(e.mul(first, pitch), col));
            self.run_block(place, col, [height, vectors], &upcoming);
        };
        // A wide block is halved where its right half would be dead.
        let (step, half) = (blocking.cols(), if blocking.vectors > 2 { blocking.vectors / 2 } else { 0 });
        let wide_end = e.round_down(e.add(self.b.cols, step - 1 - half * blocking.width), step);
        e.for_range(e.u64(0), wide_end, step, |col| run_block(col, blocking.vectors));
        if half > 0 {
            e.if_then(e.ult(wide_end, self.b.cols), || run_block(wide_end, half));
        }
    }

    /// Adds the strip times the panel at `col` to the block of the accumulator at `place`.
    fn run_block(&self, place: Val<'c>, col: Val<'c>, [height, vectors]: Block, ahead: &[UpcomingRows<'c>]) {
        let (e, blocking, depth) = (self.e, self.blocking, self.a.cols);
        let lanes = (0..u64::from(height)).flat_map(|row| {
            (0..vectors).map(move |vector| row * self.acc_pitch() + u64::from(vector * blocking.width))
        });
        let places: Vec<_> = lanes.map(|lane| self.lane(place, e.u64(lane))).collect();
        let acc: Vec<_> = places.iter().map(|&place| Variable::new(e, self.load(place))).collect();

        let (panel, unrolled) = (self.panel(self.panels, col), e.round_down(depth, UNROLL));
        if blocking.depth >= UNROLL {
            let block = e.udiv(col, blocking.cols());
            let runs: Vec<_> = ahead.iter().flat_map(|rows| rows.runs(e, block)).collect();
            e.for_range(e.u64(0), unrolled, UNROLL, |k| {
                runs.iter().for_each(|run| run.fetch(e, k));
                (0..UNROLL.into()).for_each(|step: u64| self.step(panel, k, step, vectors, &acc));
            });
        }
        e.for_range(unrolled, depth, 1, |k| self.step(panel, k, 0, vectors, &acc));
        places.iter().zip(&acc).for_each(|(&place, vector)| self.store(place, vector.get(e)));
    }

    /// Adds the outer product of column `k + ahead` of the strip and that row of the `panel`.
    fn step(&self, panel: Val<'c>, k: Val<'c>, ahead: u64, vectors: u32, acc: &[Variable<'c>]) {
        let (e, blocking) = (self.e, self.blocking);
        let cols = u64::from(blocking.cols());
        let row = self.lane(self.lane(panel, e.mul(k, cols)), e.u64(ahead * cols));
        let lanes = (0..vectors).map(|vector| u64::from(vector * blocking.width));
        let from_b: Vec<_> = lanes.map(|lane| self.load(self.lane(row, e.u64(lane)))).collect();
        for (row, acc) in (0..).zip(acc.chunks(from_b.len())) {
            let lane = e.u64(row * u64::from(blocking.strip_pitch()) + ahead);
            let place = self.lane(self.lane(self.strip, k), lane);
            let from_a = e.splat(e.load_scalar(Scalar::F32, place), blocking.width);
            for (vector, &from_b) in acc.iter().zip(&from_b) {
                // This is an FMA on a target that has one, and otherwise a multiplication and an addition.
                vector.set(e, e.lanewise("llvm.fmuladd", [from_a, from_b, vector.get(e)]));
            }
        }
        // Without this LLVM would start the next step's loads early, and spill part of the accumulator to hold them.
        acc.iter().for_each(|vector| vector.set(e, e.opaque(vector.get(e))));
    }

    fn acc_pitch(&self) -> u64 {
        self.b.shape.cols.next_multiple_of(self.blocking.cols()).into()
    }

    pub fn row_of(&self, factor: Rows<'c>, row: Val<'c>) -> Val<'c> {
        self.e.offset(factor.base, self.element, self.e.mul(row, factor.stride))
    }

    /// The `f32` that is `index` after `start`.
    fn lane(&self, start: Val<'c>, index: Val<'c>) -> Val<'c> {
        self.e.offset(start, Scalar::F32, index)
    }

    fn vector(&self) -> Ty<'c> {
        self.e.vector(self.e.ty(Scalar::F32), self.blocking.width)
    }

    fn load(&self, place: Val<'c>) -> Val<'c> {
        self.e.load(self.vector(), place, F32_BYTES)
    }

    fn store(&self, place: Val<'c>, lanes: Val<'c>) {
        self.e.store(place, lanes, F32_BYTES);
    }
}
