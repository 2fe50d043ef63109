//! Copies a factor from device memory into its shared tile, with zeros for its dead lanes.
//!
//! Rows that start and end aligned move in chunks of 16 bytes, with no branch. On NVIDIA they go straight into shared
//! memory, and on AMD through registers. Any other rows move lane by lane.

use super::shared_tile::SharedTile;
use crate::Target;
use crate::ir::{Factor, LoadCache, Scalar, Source, Value};
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::layout::{KernelPlan, WIDE_BYTES};
use crate::lower::gpu::primitives::MAX_LOAD_OFFSET;
use crate::lower::gpu::tiles::store_chunk;
use crate::lower::{Emitter, Val};

/// How many loads of single lanes a thread has in flight.
const LANES_AT_ONCE: u32 = 8;

/// The copy of one factor. Its methods take the address of the stage to fill, as `shared`.
#[derive(Clone, Copy)]
pub struct Fetch<'a, 'c> {
    e: &'a Emitter<'c>,
    block: &'a ThreadBlock<'a, 'c>,
    to: SharedTile,
    base: Val<'c>,
    stride: Val<'c>,
    /// The live rows and columns, as `i32`s.
    rows: Val<'c>,
    cols: Val<'c>,
}

/// A chunk or a lane of the shared tile that this thread copies.
#[derive(Clone, Copy)]
pub struct Part<'c> {
    row: Val<'c>,
    col: Val<'c>,
    exists: Val<'c>,
}

/// Whether a thread can start a copy into shared memory and carry on while it runs.
pub fn copies_asynchronously(plan: &KernelPlan) -> bool {
    matches!(plan.gpu, Target::Nvidia(_))
}

impl<'a, 'c> Fetch<'a, 'c> {
    /// `None` for a factor that is a tile. `scalar` supplies the operands.
    pub fn new(
        block: &'a ThreadBlock<'a, 'c>,
        factor: Factor,
        to: SharedTile,
        scalar: impl Fn(Value) -> Val<'c>,
    ) -> Option<Self> {
        let (e, Source::Memory { base, stride, .. }) = (block.e, factor.source) else { return None };
        let stride = if factor.shape.rows == 1 { e.u64(0) } else { scalar(stride) };
        let [rows, cols] = [factor.rows, factor.cols].map(|count| e.resize(scalar(count), 32));
        Some(Self { e, block, to, base: scalar(base), stride, rows, cols })
    }

    /// The copy of the lanes from a row and a column on.
    pub fn starting_at(self, [row, col]: [Val<'c>; 2]) -> Self {
        let (e, base) = (self.e, self.source(row, col));
        Self { base, rows: e.saturating_sub(self.rows, row), cols: e.saturating_sub(self.cols, col), ..self }
    }

    /// Fills the shared tile. Where copies are asynchronous, the caller must still wait for them.
    pub fn fill(self, shared: Val<'c>) {
        let by_chunks = || match copies_asynchronously(self.block.plan) {
            true => self.copy_chunks(self.e.bool(true), shared),
            false => self.store_chunks(self.load_chunks(self.e.bool(true)), shared),
        };
        self.e.if_else(self.moves_by_chunks(), by_chunks, || self.copy_lanes(shared));
    }

    pub fn moves_by_chunks(self) -> Val<'c> {
        let (e, bytes) = (self.e, self.to.element.bytes());
        // A load takes all of its chunk or none, so the live columns must end aligned too.
        let lengths = e.mul(e.or(e.resize(self.stride, 32), self.cols), bytes);
        let is_aligned = e.eq(e.and(e.or(e.resize(e.address(self.base), 32), lengths), WIDE_BYTES - 1), 0);
        if copies_asynchronously(self.block.plan) {
            return is_aligned;
        }
        e.and(is_aligned, e.ult(self.stride, MAX_LOAD_OFFSET / bytes / (self.to.shape.rows + 1)))
    }

    /// Starts the asynchronous copies, if `enabled`.
    pub fn copy_chunks(self, enabled: Val<'c>, shared: Val<'c>) {
        for part @ Part { row, col, exists } in own_chunks(self.block, self.to) {
            let (to, from) = (self.to.address(self.e, shared, row, col), self.source(row, col));
            self.block.primitives.copy_async(to, from, 16, self.is_live(part), self.e.and(enabled, exists));
        }
    }

    /// Loads this thread's chunks into registers. They are zeros unless `enabled`.
    pub fn load_chunks(self, enabled: Val<'c>) -> Vec<Val<'c>> {
        let (e, enabled) = (self.e, Self { rows: self.e.select(enabled, self.rows, 0), ..self });
        let load = |part: Part<'c>| {
            let lanes = e.add(e.mul(part.row, e.resize(self.stride, 32)), part.col);
            let offset = e.mul(lanes, self.to.element.bytes());
            self.block.primitives.load_or_zero(e, self.base, offset, enabled.is_live(part))
        };
        own_chunks(self.block, self.to).map(load).collect()
    }

    pub fn store_chunks(self, chunks: Vec<Val<'c>>, shared: Val<'c>) {
        let e = self.e;
        for (Part { row, col, exists }, chunk) in own_chunks(self.block, self.to).zip(chunks) {
            let address = || self.to.address(e, shared, row, col);
            e.if_then(exists, || store_chunk(e, address(), Scalar::U32, chunk));
        }
    }

    /// Copies lane by lane. Neighbouring threads take neighbouring lanes, so that a warp's loads coalesce.
    pub fn copy_lanes(self, shared: Val<'c>) {
        let &ThreadBlock { e, primitives, thread, plan: &KernelPlan { threads, .. }, .. } = self.block;
        let (bytes, lanes) = (self.to.element.bytes(), self.to.shape.lanes());
        let count = LANES_AT_ONCE.min(lanes.div_ceil(threads));
        let load = |&part: &Part<'c>| {
            let load = || primitives.load(self.source(part.row, part.col), bytes, LoadCache::Default);
            e.or_zero(self.is_live(part), e.int(8 * bytes), load)
        };
        e.for_range(e.u32(0), lanes, count * threads, |first| {
            let first = e.add(first, primitives.opaque(thread));
            // Spare threads repeat the last lane. If they skipped its store, its load would stay in flight.
            let number = |index| e.umin(e.add(first, index * threads), lanes - 1);
            let parts: Vec<_> = (0..count).map(|index| part(e, self.to, 1, number(index))).collect();
            for (part, lane) in parts.iter().zip(Vec::from_iter(parts.iter().map(load))) {
                e.store(self.to.address(e, shared, part.row, part.col), lane, bytes);
            }
        });
    }

    fn source(self, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let e = self.e;
        e.offset(self.base, self.to.element, e.add(e.mul(e.resize(row, 64), self.stride), e.resize(col, 64)))
    }

    fn is_live(self, Part { row, col, exists }: Part<'c>) -> Val<'c> {
        let e = self.e;
        e.and(exists, e.and(e.ult(row, self.rows), e.ult(col, self.cols)))
    }
}

/// The chunks of `tile` that this thread copies.
pub fn own_chunks<'c>(block: &ThreadBlock<'_, 'c>, tile: SharedTile) -> impl Iterator<Item = Part<'c>> {
    let firsts = (0..tile.chunks()).step_by(block.plan.threads as usize);
    firsts.map(move |first| part(block.e, tile, tile.width(), block.e.add(block.thread, first)))
}

/// The part with this `number`, when `tile` is cut into parts of `width` lanes.
fn part<'c>(e: &Emitter<'c>, tile: SharedTile, width: u32, number: Val<'c>) -> Part<'c> {
    let per_row = tile.shape.cols / width;
    let (row, col) = (e.udiv(number, per_row), e.mul(e.urem(number, per_row), width));
    Part { row, col, exists: e.ult(row, tile.shape.rows) }
}
