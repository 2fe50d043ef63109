//! Sums as the matrix instructions hold them, and their way to and from the layout of every other tile.
//!
//! They change layouts through shared memory, a band of rows at a time.

use std::ops::Range;

use super::super::Lowering;
use super::super::tiles::{Index, Round};
use super::shared_tile::Stretch;
use super::tiling::{FRAGMENT_LANES, Run, Tiling};
use crate::ir::{Scalar::F32, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// A thread's sums, by rows of blocks. Each is a vector of four `f32`.
pub(super) type Fragments<'c> = Vec<Val<'c>>;

/// Small enough for two programs to share a compute unit.
const BAND_BYTES: u32 = 32 << 10;

/// Shifts each row of a band along the banks.
const BAND_PADDING: u32 = 8;

/// Some rows of blocks, in shared memory.
struct Band<'c> {
    tiling: Tiling,
    blocks: Range<u32>,
    shared: Val<'c>,
}

/// The shared memory that one row of blocks takes.
pub(super) fn band_bytes(tiling: Tiling) -> u32 {
    tiling.row_step() * (tiling.padded().cols + BAND_PADDING) * F32.bytes()
}

impl<'c> Band<'c> {
    fn rows(&self) -> Range<u32> {
        self.blocks.start * self.tiling.row_step()..self.blocks.end * self.tiling.row_step()
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        self.blocks.clone().flat_map(|block| self.tiling.runs(block))
    }

    /// The address of the lane so many rows and columns past `start`.
    fn step(&self, e: &Emitter<'c>, start: Val<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let pitch = e.u32(self.tiling.padded().cols + BAND_PADDING);
        e.offset(start, e.ty(F32), e.add(e.mul(row, pitch), col))
    }

    fn address_of(&self, e: &Emitter<'c>, [top, left]: [Val<'c>; 2], run: &Run) -> Val<'c> {
        let first = self.step(e, self.shared, top, left);
        self.step(e, first, e.u32(run.row - self.rows().start), e.u32(run.col))
    }

    /// Whether the stretch is in the band, and its address if so. If not, it is some address in the band.
    fn find(&self, e: &Emitter<'c>, stretch: &Stretch<'c>) -> (Val<'c>, Val<'c>) {
        let (rows, shape) = (self.rows(), self.tiling.shape);
        let row = e.sub(stretch.row, e.u32(rows.start));
        let inside = e.and(e.ult(row, e.u32(rows.len() as u32)), e.ult(stretch.col, e.u32(shape.cols)));
        (inside, e.select(inside, self.step(e, self.shared, row, stretch.col), self.shared))
    }

    /// Whether some thread's chunk of this round may be in the band.
    fn meets(&self, round: Round<'c>) -> bool {
        let Index::Fixed(index) = round.index else { return true };
        let (lanes, cols, rows) =
            (round.layout.threads * round.layout.width, self.tiling.shape.cols, self.rows());
        index * lanes < rows.end * cols && rows.start * cols < (index + 1) * lanes
    }
}

impl<'c> Lowering<'_, 'c> {
    /// `value`, which is any `f32` tile or a scalar.
    pub(super) fn fragments_of(&self, cx: &Program<'_, 'c>, value: Value, tiling: Tiling) -> Fragments<'c> {
        if !cx.is_tile(value) {
            return vec![self.e.splat(cx.scalar(value), FRAGMENT_LANES); tiling.fragments() as usize];
        }
        let held = self.products.fragments.borrow().get(&value).cloned();
        let held = held.filter(|_| self.tiling_of(value) == Some(tiling));
        held.unwrap_or_else(|| self.gather_fragments(cx, value, tiling))
    }

    /// Defines `value`, in the usual layout too if something needs that.
    pub(super) fn define_fragments(&self, cx: &Program<'_, 'c>, value: Value, sums: Fragments<'c>) {
        if let Some(tiling) = self.tiling_of(value).filter(|_| self.products.survey.spread.contains(&value)) {
            self.spread_fragments(cx, value, tiling, &sums);
        }
        self.products.fragments.borrow_mut().insert(value, sums);
    }

    /// Whether jumps carry `tile` as fragments.
    pub(in super::super) fn is_sums(&self, tile: Value) -> bool {
        self.products.survey.sums.contains_key(&tile)
    }

    /// The registers that carry each `(sums, source)` over a jump.
    pub(in super::super) fn send_sums(&self, cx: &Program<'_, 'c>, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let send = |&(sums, source)| Some(self.fragments_of(cx, source, self.tiling_of(sums)?));
        moves.iter().filter_map(send).flatten().collect()
    }

    /// Defines `tiles` from what [`Lowering::send_sums`] gave, and gives back the registers after those.
    pub(in super::super) fn receive_sums(
        &self,
        cx: &Program<'_, 'c>,
        tiles: &[Value],
        registers: Vec<Val<'c>>,
    ) -> Vec<Val<'c>> {
        let mut registers = registers.into_iter();
        for (tile, tiling) in tiles.iter().filter_map(|&tile| Some((tile, self.tiling_of(tile)?))) {
            self.define_fragments(cx, tile, registers.by_ref().take(tiling.fragments() as usize).collect());
        }
        registers.collect()
    }

    fn tiling_of(&self, sums: Value) -> Option<Tiling> {
        self.products.survey.sums.get(&sums).map(|&shape| Tiling::new(shape, &self.plan))
    }

    /// For each band, one side writes it and then the other reads it.
    fn for_bands(&self, tiling: Tiling, mut write: impl FnMut(&Band<'c>), mut read: impl FnMut(&Band<'c>)) {
        let count = (BAND_BYTES / band_bytes(tiling)).clamp(1, tiling.blocks.rows);
        let shared = self.take_shared_memory(count * band_bytes(tiling));
        for first in (0..tiling.blocks.rows).step_by(count as usize) {
            let band = Band { tiling, blocks: first..tiling.blocks.rows.min(first + count), shared };
            write(&band);
            self.barrier();
            read(&band);
            self.barrier();
        }
    }

    /// Builds `body` for each round that may have lanes in the band, with that round's stretches.
    fn for_rounds_in(&self, band: &Band<'c>, mut body: impl FnMut(Round<'c>, Vec<Stretch<'c>>)) {
        self.for_rounds(self.plan.layout(band.tiling.shape.laid_out()), |round| {
            if band.meets(round) {
                body(round, self.stretches(round, band.tiling.shape, F32));
            }
        });
    }

    fn gather_fragments(&self, cx: &Program<'_, 'c>, tile: Value, tiling: Tiling) -> Fragments<'c> {
        let (e, first) = (self.e, self.first_sum(tiling));
        let mut sums = vec![e.vector(e.ty(F32), FRAGMENT_LANES).const_zero(); tiling.fragments() as usize];
        let write = |band: &Band<'c>| {
            self.for_rounds_in(band, |round, stretches| {
                let chunk = self.read(cx, tile, round);
                for stretch in stretches {
                    let (inside, address) = band.find(e, &stretch);
                    let lanes = e.shuffle(chunk, chunk, stretch.lanes);
                    e.if_then(inside, || self.store_chunk(address, e.u32(0), F32, lanes));
                }
            })
        };
        self.for_bands(tiling, write, |band| {
            for run in band.runs() {
                let loaded =
                    self.load_chunk(band.address_of(e, first, &run), e.u32(0), F32, run.sums.len() as u32);
                for (&(fragment, lane), index) in run.sums.iter().zip(0..) {
                    sums[fragment] = e.insert(sums[fragment], e.u32(lane), e.extract(loaded, e.u32(index)));
                }
            }
        });
        sums
    }

    fn spread_fragments(&self, cx: &Program<'_, 'c>, tile: Value, tiling: Tiling, sums: &[Val<'c>]) {
        let (e, first, zero) = (self.e, self.first_sum(tiling), self.e.ty(F32).const_zero());
        self.for_rounds(self.plan.layout(tiling.shape.laid_out()), |round| self.write(cx, tile, round, zero));
        let write = |band: &Band<'c>| {
            for run in band.runs() {
                let sum =
                    |&(fragment, lane): &(usize, u32)| e.shuffle(sums[fragment], sums[fragment], [lane]);
                let lanes = self.concatenate(&run.sums.iter().map(sum).collect::<Vec<_>>());
                self.store_chunk(band.address_of(e, first, &run), e.u32(0), F32, lanes);
            }
        };
        self.for_bands(tiling, write, |band| {
            self.for_rounds_in(band, |round, stretches| {
                let old = self.read(cx, tile, round);
                let load = |stretch: Stretch<'c>| {
                    let (inside, address) = band.find(e, &stretch);
                    let new = self.load_chunk(address, e.u32(0), F32, stretch.lanes.len() as u32);
                    e.select(inside, new, e.shuffle(old, old, stretch.lanes))
                };
                self.write(
                    cx,
                    tile,
                    round,
                    self.concatenate(&stretches.into_iter().map(load).collect::<Vec<_>>()),
                );
            })
        });
    }
}
