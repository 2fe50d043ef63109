//! Brings a factor from device memory into its panel, with zeros for its dead lanes.
//!
//! Rows that start and end aligned move in chunks of 16 bytes, with no branch: on NVIDIA straight into shared memory, on AMD
//! by way of registers. Any others move lane by lane.

use super::super::Lowering;
use super::super::layout::WIDE_BYTES;
use super::super::primitives::MOST_LOAD_OFFSET;
use super::shared_tile::Panel;
use crate::Target;
use crate::ir::{Factor, LoadCache, Scalar, Source, Value};
use crate::lower::emit::{Emitter, Val};

/// How many loads of single lanes a thread has in flight.
const LANES_AT_ONCE: u32 = 8;

/// The live lanes of a factor in device memory.
#[derive(Clone, Copy)]
pub(super) struct Rows<'c> {
    base: Val<'c>,
    stride: Val<'c>,
    /// An `i32`, as `cols` is.
    rows: Val<'c>,
    cols: Val<'c>,
}

/// A part of a panel that falls to this thread.
#[derive(Clone, Copy)]
pub(super) struct Part<'c> {
    row: Val<'c>,
    col: Val<'c>,
    exists: Val<'c>,
}

/// Whether a copy into shared memory can run behind the thread that started it.
pub(super) fn copies_asynchronously(target: Target) -> bool {
    matches!(target, Target::Nvidia(_))
}

impl<'c> Rows<'c> {
    /// `None` for a factor that is a tile.
    pub fn of(e: &Emitter<'c>, factor: Factor, scalar: impl Fn(Value) -> Val<'c>) -> Option<Self> {
        let Source::Memory { base, stride, .. } = factor.source else { return None };
        let stride = if factor.shape.rows == 1 { e.u64(0) } else { scalar(stride) };
        let [rows, cols] = [factor.rows, factor.cols].map(|count| e.resize(scalar(count), 32));
        Some(Self { base: scalar(base), stride, rows, cols })
    }

    /// Those from a row and a column on.
    pub fn from(self, e: &Emitter<'c>, [row, col]: [Val<'c>; 2], panel: Panel) -> Self {
        let rest = |count, skipped| e.lanewise("llvm.usub.sat", [count, skipped]);
        let base = self.at(e, panel.element, row, col);
        Self { base, rows: rest(self.rows, row), cols: rest(self.cols, col), ..self }
    }

    fn at(self, e: &Emitter<'c>, element: Scalar, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        e.offset(self.base, e.ty(element), e.add(e.mul(e.resize(row, 64), self.stride), e.resize(col, 64)))
    }

    fn holds(self, e: &Emitter<'c>, Part { row, col, exists }: Part<'c>) -> Val<'c> {
        e.and(exists, e.and(e.ult(row, self.rows), e.ult(col, self.cols)))
    }
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn copies_asynchronously(&self) -> bool {
        copies_asynchronously(self.plan.gpu)
    }

    /// Fills the panel, or starts to, where copies are asynchronous.
    pub(super) fn fetch(&self, rows: Rows<'c>, panel: Panel, shared: Val<'c>) {
        let always = self.e.bool(true);
        let by_chunks = || match self.copies_asynchronously() {
            true => self.copy_chunks(rows, always, panel, shared),
            false => self.store_chunks(&self.load_chunks(rows, always, panel), panel, shared),
        };
        self.either(self.moves_by_chunks(rows, panel), by_chunks, || self.copy_lanes(rows, panel, shared));
    }

    pub(super) fn moves_by_chunks(&self, rows: Rows<'c>, panel: Panel) -> Val<'c> {
        let (e, bytes) = (self.e, panel.element.bytes());
        // A load takes all of its chunk or none.
        let lengths = e.mul(e.or(e.resize(rows.stride, 32), rows.cols), e.u32(bytes));
        let is_aligned =
            e.eq(e.and(e.or(e.resize(e.address(rows.base), 32), lengths), e.u32(WIDE_BYTES - 1)), 0);
        if self.copies_asynchronously() {
            return is_aligned;
        }
        e.and(is_aligned, e.ult(rows.stride, u64::from(MOST_LOAD_OFFSET / bytes / (panel.shape.rows + 1))))
    }

    /// Starts the copies, if `enabled`.
    pub(super) fn copy_chunks(&self, rows: Rows<'c>, enabled: Val<'c>, panel: Panel, shared: Val<'c>) {
        let e = self.e;
        for part @ Part { row, col, exists } in self.chunks(panel) {
            let (to, from) = (panel.at(e, shared, row, col), rows.at(e, panel.element, row, col));
            self.primitives.copy_async(to, from, rows.holds(e, part), e.and(enabled, exists));
        }
    }

    /// This thread's chunks, or zeros unless `enabled`.
    pub(super) fn load_chunks(&self, rows: Rows<'c>, enabled: Val<'c>, panel: Panel) -> Vec<Val<'c>> {
        let e = self.e;
        let rows = Rows { rows: e.select(enabled, rows.rows, 0), ..rows };
        let load = |part: Part<'c>| {
            let lanes = e.add(e.mul(part.row, e.resize(rows.stride, 32)), part.col);
            let offset = e.mul(lanes, e.u32(panel.element.bytes()));
            self.primitives.load_or_zero(rows.base, offset, rows.holds(e, part))
        };
        self.chunks(panel).map(load).collect()
    }

    pub(super) fn store_chunks(&self, chunks: &[Val<'c>], panel: Panel, shared: Val<'c>) {
        let e = self.e;
        for (Part { row, col, exists }, &chunk) in self.chunks(panel).zip(chunks) {
            e.if_then(exists, || {
                self.store_chunk(panel.at(e, shared, row, col), e.u32(0), Scalar::U32, chunk)
            });
        }
    }

    /// Neighbouring threads take neighbouring lanes, so that a warp's loads coalesce.
    pub(super) fn copy_lanes(&self, rows: Rows<'c>, panel: Panel, shared: Val<'c>) {
        let (e, element, threads) = (self.e, panel.element, self.plan.threads);
        let count = LANES_AT_ONCE.min(panel.shape.lanes().div_ceil(threads));
        e.for_range(e.u32(0), e.u32(panel.shape.lanes()), e.u32(count * threads), |first| {
            let first = e.add(first, self.primitives.hide(self.thread));
            // Spare threads repeat the last lane. Were they to skip its store, its load would stay in flight.
            let number = |index| e.umin(e.add(first, e.u32(index * threads)), e.u32(panel.shape.lanes() - 1));
            let parts: Vec<_> = (0..count).map(|index| self.part(panel, 1, number(index))).collect();
            let load = |&part: &Part<'c>| {
                self.or_zero(rows.holds(e, part), e.int(8 * element.bytes()), || {
                    let address = rows.at(e, element, part.row, part.col);
                    self.primitives.load(address, element.bytes(), LoadCache::Default)
                })
            };
            let lanes: Vec<_> = parts.iter().map(load).collect();
            for (Part { row, col, .. }, lane) in parts.into_iter().zip(lanes) {
                e.store(panel.at(e, shared, row, col), lane, element.bytes());
            }
        });
    }

    pub(super) fn chunks(&self, panel: Panel) -> impl Iterator<Item = Part<'c>> {
        let firsts = (0..panel.shape.lanes() / panel.width()).step_by(self.plan.threads as usize);
        firsts.map(move |first| self.part(panel, panel.width(), self.e.add(self.thread, self.e.u32(first))))
    }

    /// The part of that `number`, when the panel is cut into parts of `width` lanes.
    fn part(&self, panel: Panel, width: u32, number: Val<'c>) -> Part<'c> {
        let (e, per_row) = (self.e, self.e.u32(panel.shape.cols / width));
        let (row, col) = (e.udiv(number, per_row), e.mul(e.urem(number, per_row), e.u32(width)));
        Part { row, col, exists: e.ult(row, e.u32(panel.shape.rows)) }
    }
}
