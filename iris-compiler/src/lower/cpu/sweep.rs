//! A sweep: the loop nest that visits a tile's lanes, row by row and vector by vector.
//!
//! A row has a masked head that reaches an aligned address, a body of whole vectors, and a masked tail.

use inkwell::values::BasicValue;
use itertools::Itertools;

use super::access::Mask;
use super::slots::MAX_VECTOR_BYTES;
use crate::ir::{Scalar, Shape};
use crate::lower::{Emitter, Val};

/// The shape of the loops.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub shape: Shape,
    /// The lanes in a vector, a power of two.
    pub width: u32,
    /// The vectors in an iteration of the main loop, a power of two.
    pub unroll: u32,
    /// Whether an iteration takes one vector from each of `unroll` equal parts of the row, instead of adjacent vectors.
    pub is_spread: bool,
}

/// The columns of one row to visit.
pub struct Columns<'c> {
    /// The column at which whole vectors start. It is less than the width, and `None` means zero.
    pub head: Option<Val<'c>>,
    /// Every lane before this column is live. It is at most `end`.
    pub full: Val<'c>,
    pub end: Val<'c>,
}

/// One vector's worth of lanes.
#[derive(Clone, Copy)]
pub struct Chunk<'c> {
    pub row: Val<'c>,
    /// The first lane's column.
    pub col: Val<'c>,
    pub width: u32,
    /// The column at which a head or a tail must stop. `None` if every lane is live.
    pub limit: Option<Val<'c>>,
    /// The columns of the tile.
    pitch: u32,
}

impl Sweep {
    /// Chooses a width at which the narrowest of `types` fills a register, unless the widest would then need more than
    /// two.
    pub fn new(e: &Emitter<'_>, shape: Shape, types: impl IntoIterator<Item = Scalar>, unroll: u32) -> Self {
        let (narrowest, widest) =
            types.into_iter().map(Scalar::bytes).minmax().into_option().unwrap_or((1, 1));
        let register = e.target.vector_bytes().min(MAX_VECTOR_BYTES as u32 / 2);
        // No instruction works on vectors of 128-bit integers, so more lanes would only be more code.
        let width = if widest > 8 { 2 } else { (register / narrowest).min(2 * register / widest) };
        let width = width.min(shape.cols.next_power_of_two());
        Self { shape, width, unroll: unroll.min(1 << (shape.cols / width).max(1).ilog2()), is_spread: false }
    }

    /// Visits every lane.
    pub fn everywhere<'c>(self, e: &Emitter<'c>, mut visit: impl FnMut(&Chunk<'c>)) {
        let cols = e.u64(self.shape.cols.into());
        let columns = |_| Columns { head: None, full: cols, end: cols };
        self.run(e, e.u64(self.shape.rows.into()), columns, |chunks| chunks.iter().for_each(&mut visit));
    }

    /// Visits the first `rows` rows. `visit` is called up to three times: to emit the unrolled loop, the loop over the
    /// whole vectors that it leaves, and one masked loop for both the head and the tail.
    pub fn run<'c>(
        self,
        e: &Emitter<'c>,
        rows: Val<'c>,
        columns: impl FnOnce(Val<'c>) -> Columns<'c>,
        mut visit: impl FnMut(&[Chunk<'c>]),
    ) {
        each_row(e, self.shape, rows, |row| match columns(row) {
            Columns { head: None, full, end } => self.span(e, row, [e.u64(0), full, end], &mut visit),
            Columns { head: Some(head), full, end } => {
                let first_stop = e.select(e.ne(head, 0), e.umin(head, end), end);
                e.repeat([e.u64(0), first_stop], |[start, stop]| {
                    // The head is too short to hold a whole vector.
                    self.span(e, row, [start, e.umin(e.umax(full, start), stop), stop], &mut visit);
                    ([stop, end], e.unlikely(e.ult(stop, end)))
                });
            }
        });
    }

    /// Visits the columns from `start` to `end` of one row. Those before `full` need no mask.
    fn span<'c>(
        self,
        e: &Emitter<'c>,
        row: Val<'c>,
        [start, full, end]: [Val<'c>; 3],
        visit: &mut impl FnMut(&[Chunk<'c>]),
    ) {
        let (width, pitch) = (self.width, self.shape.cols);
        let chunk = |col, limit| Chunk { row, col, width, limit, pitch };
        let mut done = start;
        for vectors in [self.unroll, 1].into_iter().dedup().filter(|_| pitch >= width) {
            let step = vectors * width;
            let stop = e.add(start, e.round_down(e.sub(full, start), step));
            let is_spread = self.is_spread && vectors > 1;
            let gap = if is_spread { e.udiv(e.sub(stop, start), vectors) } else { e.u64(width.into()) };
            let mut iteration = |col| {
                let starts = (0..vectors).map(|part| e.add(col, e.mul(gap, part)));
                visit(&starts.map(|col| chunk(col, None)).collect::<Vec<_>>());
            };
            // A small tile's bounds are constants, and a single iteration needs no loop.
            if done.is_const() && stop == e.add(done, step) {
                iteration(done);
            } else if is_spread {
                e.for_range(start, e.add(start, gap), width, iteration);
            } else {
                e.for_range(done, stop, step, iteration);
            }
            done = stop;
        }
        e.for_range(done, end, width, |col| visit(&[chunk(col, Some(end))]));
    }
}

/// Runs `visit` for each of the first `rows` rows, with no loop for a 1-D tile.
pub fn each_row<'c>(e: &Emitter<'c>, shape: Shape, rows: Val<'c>, visit: impl FnOnce(Val<'c>)) {
    if shape.rows == 1 {
        e.if_then(e.ne(rows, 0), || visit(e.u64(0)));
    } else {
        e.for_range(e.u64(0), rows, 1, visit);
    }
}

impl<'c> Chunk<'c> {
    /// How many of the lanes are in the tile's first `rows` rows and `cols` columns.
    pub fn count_within(&self, e: &Emitter<'c>, rows: Val<'c>, cols: Val<'c>) -> Val<'c> {
        self.count_before(e, e.select(e.ult(self.row, rows), cols, 0))
    }

    /// True in the lanes that [`count_within`](Self::count_within) counts.
    pub fn within(&self, e: &Emitter<'c>, rows: Val<'c>, cols: Val<'c>) -> Val<'c> {
        Mask::First(self.count_within(e, rows, cols)).lanes(e, self.width)
    }

    /// True in the lanes before column `end`.
    pub fn before(&self, e: &Emitter<'c>, end: Val<'c>) -> Val<'c> {
        Mask::First(self.count_before(e, end)).lanes(e, self.width)
    }

    fn count_before(&self, e: &Emitter<'c>, end: Val<'c>) -> Val<'c> {
        e.umin(e.saturating_sub(end, self.col), self.width)
    }

    /// These lanes of the tile in `slot`.
    pub fn read(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar) -> Val<'c> {
        e.loaded(element, self.read_stored(e, slot, element))
    }

    /// Writes these lanes of the tile in `slot`. Those past the limit belong to another chunk, and keep their values.
    pub fn write(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar, value: Val<'c>) {
        let mut value = e.splat(e.stored(element, value), self.width);
        if let Some(limit) = self.limit {
            value = e.select(self.before(e, limit), value, self.read_stored(e, slot, element));
        }
        e.store(self.address(e, slot, element), value, element.bytes());
    }

    fn read_stored(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar) -> Val<'c> {
        e.load(e.vector(e.stored_ty(element), self.width), self.address(e, slot, element), element.bytes())
    }

    fn address(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar) -> Val<'c> {
        e.offset(e.offset(slot, element, e.mul(self.row, self.pitch)), element, self.col)
    }
}
