//! The layout of a product's factors in shared memory.

use super::multiply::MatrixUnit;
use super::tiling::Tiling;
use crate::ir::{Dot, Factor, Scalar, Shape, Value};
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::layout::{KernelPlan, WIDE_BYTES};
use crate::lower::gpu::primitives::word;
use crate::lower::gpu::tiles::{ChunkArray, Round, Tiles, store_chunk};
use crate::lower::{Emitter, Val};

/// The most of K in one stage. It bounds the size of the code, because the steps along K are unrolled.
const MAX_DEPTH: u32 = 128;

/// This many chunks of 16 bytes span all the banks.
const BANK_CHUNKS: u32 = 8;

/// The shared memory that one iteration of a product reads: a tile of each factor, with zeros past the live part of K.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub unit: MatrixUnit,
    pub tiling: Tiling,
    pub a: SharedTile,
    pub b: SharedTile,
}

/// A row-major tile in shared memory. Each row is a whole number of 16-byte chunks.
#[derive(Clone, Copy, Debug)]
pub struct SharedTile {
    pub element: Scalar,
    pub shape: Shape,
    /// Its offset in its stage, in bytes.
    start: u32,
    /// Whether a row's chunks change places, so that the same chunk of eight rows lies in different banks.
    is_swizzled: bool,
}

/// Lanes of a thread's chunk that are adjacent in one row of a matrix.
pub struct RowSlice<'c> {
    pub row: Val<'c>,
    pub col: Val<'c>,
    /// Their numbers in the chunk.
    pub lanes: std::ops::Range<u32>,
}

impl Stage {
    /// A stage for all of the product's K, or for an equal part of it if all does not fit.
    pub fn new(dot: &Dot, plan: &KernelPlan) -> Self {
        let (element, unit) = (dot.element, MatrixUnit::new(dot, plan.gpu));
        let tiling = Tiling::new(dot.shape(), plan);
        let (Shape { rows, cols }, step) = (tiling.padded(), unit.step(element));
        let fitting = crate::features::Features::of(plan.gpu).map_or(0, |it| it.shared_bytes)
            / ((rows + cols) * element.bytes());
        let parts = dot.a.shape.cols.div_ceil((fitting.min(MAX_DEPTH) / step).max(1) * step);
        let depth = dot.a.shape.cols.div_ceil(parts).next_multiple_of(step);
        let a = SharedTile { element, shape: Shape { rows, cols: depth }, start: 0, is_swizzled: true };
        // The other units read along the rows of B, and such reads span the banks without a swizzle.
        let is_swizzled = matches!(unit, MatrixUnit::Mma(_));
        let b = SharedTile { element, shape: Shape { rows: depth, cols }, start: a.bytes(), is_swizzled };
        Self { unit, tiling, a, b }
    }

    pub fn depth(self) -> u32 {
        self.a.shape.cols
    }

    pub fn bytes(self) -> u32 {
        self.a.bytes() + self.b.bytes()
    }
}

impl SharedTile {
    /// The lanes in a chunk.
    pub fn width(self) -> u32 {
        WIDE_BYTES / self.element.bytes()
    }

    pub fn chunks(self) -> u32 {
        self.bytes() / WIDE_BYTES
    }

    fn pitch(self) -> u32 {
        self.shape.cols * self.element.bytes()
    }

    fn bytes(self) -> u32 {
        self.shape.rows * self.pitch()
    }

    /// The address of a lane, in the stage at `shared`.
    pub fn address<'c>(self, e: &Emitter<'c>, shared: Val<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let mut in_row = e.mul(col, self.element.bytes());
        if self.is_swizzled {
            let span = BANK_CHUNKS.min(1 << (self.pitch() / WIDE_BYTES).trailing_zeros());
            let twist = e.urem(e.udiv(row, BANK_CHUNKS / span), span);
            in_row = e.xor(in_row, e.mul(twist, WIDE_BYTES));
        }
        let offset = e.add(e.mul(row, self.pitch()), in_row);
        e.field(e.offset(shared, Scalar::U8, offset), self.start as usize)
    }

    /// The address `rows` rows below `address`. In a swizzled tile `rows` must be a multiple of eight. The distance is
    /// a constant, so it takes no register.
    pub fn below<'c>(self, e: &Emitter<'c>, address: Val<'c>, rows: u32) -> Val<'c> {
        e.field(address, (rows * self.pitch()) as usize)
    }

    /// Fills the tile with zeros, and ends with a barrier.
    pub fn clear<'c>(self, block: &ThreadBlock<'_, 'c>, shared: Val<'c>) {
        let (e, start) = (block.e, block.e.field(shared, self.start as usize));
        let array = ChunkArray { start, element: Scalar::U32, width: WIDE_BYTES / 4 };
        let clear = |chunk| array.set(e, chunk, word(e, WIDE_BYTES).const_zero());
        e.for_range(block.thread, self.chunks(), block.plan.threads, clear);
        block.barrier();
    }

    /// Stores the lanes of `tile`, which is `factor`, from the row and column `origin` on, as far as this tile reaches.
    pub fn store<'c>(
        self,
        tiles: &Tiles<'_, 'c>,
        shared: Val<'c>,
        factor: Factor,
        tile: Value,
        origin: [Val<'c>; 2],
    ) {
        let e = tiles.e;
        let [rows, cols] = [factor.rows, factor.cols].map(|count| e.resize(tiles.cx.scalar(count), 32));
        tiles.for_rounds(tiles.layout(factor.shape.laid_out()), |round| {
            let chunk = tiles.read(tile, round);
            for RowSlice { row, col, lanes } in RowSlice::split(e, round, factor.shape, self.element) {
                let columns = e.add(col, e.const_vector(32, 0..lanes.len() as u32));
                let (values, live) = (e.pick(chunk, lanes), e.and(e.ult(columns, cols), e.ult(row, rows)));
                let values = e.select(live, values, values.get_type().const_zero());
                let (row, col) = (e.sub(row, origin[0]), e.sub(col, origin[1]));
                let inside = e.and(e.ult(row, self.shape.rows), e.ult(col, self.shape.cols));
                e.if_then(round.exists.map_or(inside, |exists| e.and(inside, exists)), || {
                    store_chunk(e, self.address(e, shared, row, col), self.element, values)
                });
            }
        });
    }
}

impl<'c> RowSlice<'c> {
    /// Cuts the chunk of `round` into slices of up to 16 bytes. `shape` is the tile's shape as a matrix.
    pub fn split(e: &Emitter<'c>, round: Round<'c>, shape: Shape, element: Scalar) -> Vec<Self> {
        let length = if shape.cols == 1 { 1 } else { round.layout.width.min(WIDE_BYTES / element.bytes()) };
        let slice = |first: u32| {
            let along = e.add(round.col, first);
            // A matrix of one column is laid out as one row.
            let (row, col) = if shape.cols == 1 { (along, e.u32(0)) } else { (round.row, along) };
            Self { row, col, lanes: first..first + length }
        };
        (0..round.layout.width).step_by(length as usize).map(slice).collect()
    }
}
