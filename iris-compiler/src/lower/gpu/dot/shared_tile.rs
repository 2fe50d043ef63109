//! The factors of a product as shared memory holds them.

use super::super::Lowering;
use super::super::layout::{Plan, WIDE_BYTES};
use super::super::tiles::Round;
use super::multiply::Engine;
use super::tiling::Tiling;
use crate::ir::{Dot, Factor, Scalar, Shape, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// Bounds the code of one round, whose steps along K are unrolled.
const MOST_DEPTH: u32 = 128;

/// So many chunks of 16 bytes span all the banks.
const BANK_CHUNKS: u32 = 8;

/// What one round of multiplying reads: a panel of each factor, which is zero past its live part of K.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stage {
    pub engine: Engine,
    pub tiling: Tiling,
    pub a: Panel,
    pub b: Panel,
}

/// Rows, one after the other, each of whole chunks of 16 bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panel {
    pub element: Scalar,
    pub shape: Shape,
    /// The bytes before it in its stage.
    start: u32,
    /// Whether a row's chunks change places, so that the same chunk of eight rows lies in different banks.
    is_swizzled: bool,
}

/// Lanes of a chunk that are adjacent in a row of a matrix.
pub(super) struct Stretch<'c> {
    pub row: Val<'c>,
    pub col: Val<'c>,
    /// Their numbers in the chunk.
    pub lanes: std::ops::Range<u32>,
}

impl Stage {
    /// As deep as the product, if that fits.
    pub fn new(dot: &Dot, plan: &Plan) -> Self {
        let (element, tiling, engine) =
            (dot.element, Tiling::new(dot.shape(), plan), Engine::new(dot, plan.gpu));
        let (Shape { rows, cols }, step) = (tiling.padded(), engine.step(element));
        let fitting = plan.gpu.max_shared_bytes() / ((rows + cols) * element.bytes());
        let slabs = dot.a.shape.cols.div_ceil((fitting.min(MOST_DEPTH) / step).max(1) * step);
        let depth = dot.a.shape.cols.div_ceil(slabs).next_multiple_of(step);
        let a = Panel { element, shape: Shape { rows, cols: depth }, start: 0, is_swizzled: true };
        // The other engines read along the rows of B, which spans the banks as it is.
        let is_swizzled = matches!(engine, Engine::Mma(_));
        let b = Panel { element, shape: Shape { rows: depth, cols }, start: a.bytes(), is_swizzled };
        Self { engine, tiling, a, b }
    }

    pub fn depth(self) -> u32 {
        self.a.shape.cols
    }

    pub fn bytes(self) -> u32 {
        self.a.bytes() + self.b.bytes()
    }
}

impl Panel {
    /// The lanes in a chunk.
    pub fn width(self) -> u32 {
        WIDE_BYTES / self.element.bytes()
    }

    fn pitch(self) -> u32 {
        self.shape.cols * self.element.bytes()
    }

    fn bytes(self) -> u32 {
        self.shape.rows * self.pitch()
    }

    /// The address of a lane, in the stage at `shared`.
    pub fn at<'c>(self, e: &Emitter<'c>, shared: Val<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let mut in_row = e.mul(col, e.u32(self.element.bytes()));
        if self.is_swizzled {
            let span = BANK_CHUNKS.min(1 << (self.pitch() / WIDE_BYTES).trailing_zeros());
            let twist = e.urem(e.udiv(row, e.u32(BANK_CHUNKS / span)), e.u32(span));
            in_row = e.xor(in_row, e.mul(twist, e.u32(WIDE_BYTES)));
        }
        let offset = e.add(e.mul(row, e.u32(self.pitch())), in_row);
        e.field(e.offset(shared, e.int(8), offset), self.start as usize)
    }

    /// The address so many rows below `address`, which must be a multiple of eight in a swizzled panel. It is a
    /// fixed distance, so it takes no register.
    pub fn below<'c>(self, e: &Emitter<'c>, address: Val<'c>, rows: u32) -> Val<'c> {
        e.field(address, (rows * self.pitch()) as usize)
    }
}

impl<'c> Lowering<'_, 'c> {
    /// Cuts a chunk of a tile into stretches of up to 16 bytes. `shape` is the tile's as a matrix.
    pub(super) fn stretches(&self, round: Round<'c>, shape: Shape, element: Scalar) -> Vec<Stretch<'c>> {
        let (e, width) = (self.e, round.layout.width);
        let length = if shape.cols == 1 { 1 } else { width.min(WIDE_BYTES / element.bytes()) };
        let stretch = |first| {
            let along = e.add(round.col, e.u32(first));
            let (row, col) = if shape.cols == 1 { (along, e.u32(0)) } else { (round.row, along) };
            Stretch { row, col, lanes: first..first + length }
        };
        (0..width).step_by(length as usize).map(stretch).collect()
    }

    pub(super) fn clear_panel(&self, panel: Panel, shared: Val<'c>) {
        let (e, start) = (self.e, self.e.field(shared, panel.start as usize));
        let (chunks, zeros) = (panel.bytes() / WIDE_BYTES, e.vector(e.int(32), WIDE_BYTES / 4).const_zero());
        e.for_range(self.thread, e.u32(chunks), e.u32(self.plan.threads), |chunk| {
            self.store_chunk(start, chunk, Scalar::U32, zeros)
        });
        self.barrier();
    }

    /// Stores the lanes of `tile` from the row and column `origin` on, as far as the panel reaches.
    pub(super) fn store_tile(
        &self,
        cx: &Program<'_, 'c>,
        factor: Factor,
        tile: Value,
        origin: [Val<'c>; 2],
        panel: Panel,
        shared: Val<'c>,
    ) {
        let e = self.e;
        let [rows, cols] = [factor.rows, factor.cols].map(|count| e.resize(cx.scalar(count), 32));
        self.for_rounds(self.plan.layout(factor.shape.laid_out()), |round| {
            let chunk = self.read(cx, tile, round);
            for Stretch { row, col, lanes } in self.stretches(round, factor.shape, panel.element) {
                let columns = e.add(col, e.const_vector(e.int(32), 0..lanes.len() as u64));
                let values = e.shuffle(chunk, chunk, lanes);
                let live = e.and(e.ult(columns, cols), e.ult(row, rows));
                let values = e.select(live, values, values.get_type().const_zero());
                let (row, col) = (e.sub(row, origin[0]), e.sub(col, origin[1]));
                let inside = e.and(e.ult(row, e.u32(panel.shape.rows)), e.ult(col, e.u32(panel.shape.cols)));
                e.if_then(round.exists.map_or(inside, |exists| e.and(inside, exists)), || {
                    self.store_chunk(panel.at(e, shared, row, col), e.u32(0), panel.element, values)
                });
            }
        });
    }
}
