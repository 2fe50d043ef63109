//! Converts an accumulator between the layout of the matrix instructions and the layout of every other tile.
//!
//! The lanes pass through shared memory, one *band* of rows at a time.

use std::ops::Range;

use super::Fragments;
use super::shared_tile::RowSlice;
use super::tiling::{FRAGMENT_LANES, Run, Tiling};
use crate::ir::{Scalar::F32, Value};
use crate::lower::gpu::tiles::{Round, Tiles, constant_index, load_chunk, store_chunk};
use crate::lower::{Emitter, Val};

/// With bands of this size, two programs still fit on one compute unit.
const BAND_BYTES: u32 = 32 << 10;

/// The lanes of padding after each row of a band, which shift the next row to other banks.
const BAND_PADDING: u32 = 8;

/// Some rows of blocks, in shared memory.
struct Band<'c> {
    tiling: Tiling,
    blocks: Range<u32>,
    shared: Val<'c>,
}

/// The shared memory that one row of blocks takes.
pub fn band_bytes(tiling: Tiling) -> u32 {
    tiling.row_step() * (tiling.padded().cols + BAND_PADDING) * F32.bytes()
}

impl<'c> Band<'c> {
    fn rows(&self) -> Range<u32> {
        self.blocks.start * self.tiling.row_step()..self.blocks.end * self.tiling.row_step()
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        self.blocks.clone().flat_map(|block| self.tiling.runs(block))
    }

    /// The address of the lane that is `row` rows and `col` columns past `start`.
    fn step(&self, e: &Emitter<'c>, start: Val<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        e.offset(start, F32, e.add(e.mul(row, self.tiling.padded().cols + BAND_PADDING), col))
    }

    /// The address of a run, for the thread whose first lane is at `[top, left]`.
    fn address_of(&self, e: &Emitter<'c>, [top, left]: [Val<'c>; 2], run: &Run) -> Val<'c> {
        self.step(e, self.step(e, self.shared, top, left), e.u32(run.row - self.rows().start), e.u32(run.col))
    }

    /// Whether `slice` is in the band, and its address. If it is not, the address is that of some lane of the band.
    fn find(&self, e: &Emitter<'c>, slice: &RowSlice<'c>) -> (Val<'c>, Val<'c>) {
        let row = e.sub(slice.row, self.rows().start);
        let inside = e.and(e.ult(row, self.rows().len() as u32), e.ult(slice.col, self.tiling.shape.cols));
        (inside, e.select(inside, self.step(e, self.shared, row, slice.col), self.shared))
    }

    /// Whether any thread's chunk of this round may be in the band.
    fn meets(&self, Round { layout, index, .. }: Round<'c>) -> bool {
        let (lanes, cols, rows) = (layout.threads * layout.width, self.tiling.shape.cols, self.rows());
        constant_index(index)
            .is_none_or(|index| index * lanes < rows.end * cols && rows.start * cols < (index + 1) * lanes)
    }
}

/// One conversion, in either direction.
pub struct Conversion<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    tiling: Tiling,
    /// The row and the column of this thread's first lane of the accumulator.
    first: [Val<'c>; 2],
}

impl<'a, 'c> Conversion<'a, 'c> {
    pub fn new(tiles: &'a Tiles<'a, 'c>, tiling: Tiling) -> Self {
        Self { tiles, tiling, first: tiling.first_lane(tiles.block) }
    }

    pub fn tile_to_fragments(&self, tile: Value) -> Fragments<'c> {
        let (tiles, e) = (self.tiles, self.tiles.e);
        let mut acc =
            vec![e.vector(e.ty(F32), FRAGMENT_LANES).const_zero(); self.tiling.fragments() as usize];
        let write = |band: &Band<'c>| {
            self.for_rounds_in(band, |round, slices| {
                let chunk = tiles.read(tile, round);
                for slice in slices {
                    let ((inside, address), lanes) = (band.find(e, &slice), e.pick(chunk, slice.lanes));
                    e.if_then(inside, || store_chunk(e, address, F32, lanes));
                }
            })
        };
        self.for_bands(write, |band| {
            for run in band.runs() {
                let loaded = load_chunk(e, band.address_of(e, self.first, &run), F32, run.lanes.len() as u32);
                for (&(fragment, lane), index) in run.lanes.iter().zip(0..) {
                    acc[fragment] = e.insert(acc[fragment], lane, e.lane(loaded, index));
                }
            }
        });
        acc
    }

    pub fn fragments_to_tile(&self, acc: &[Val<'c>], tile: Value) {
        let (tiles, e, shape) = (self.tiles, self.tiles.e, self.tiling.shape.laid_out());
        tiles.for_rounds(tiles.layout(shape), |round| tiles.write(tile, round, e.ty(F32).const_zero()));
        let write = |band: &Band<'c>| {
            for run in band.runs() {
                let lanes = run.lanes.iter().map(|&(fragment, lane)| e.pick(acc[fragment], [lane]));
                let lanes = e.concatenate(&lanes.collect::<Vec<_>>());
                store_chunk(e, band.address_of(e, self.first, &run), F32, lanes);
            }
        };
        self.for_bands(write, |band| {
            self.for_rounds_in(band, |round, slices| {
                let old = tiles.read(tile, round);
                let load = |slice: RowSlice<'c>| {
                    let (inside, address) = band.find(e, &slice);
                    let new = load_chunk(e, address, F32, slice.lanes.len() as u32);
                    e.select(inside, new, e.pick(old, slice.lanes))
                };
                tiles.write(tile, round, e.concatenate(&Vec::from_iter(slices.into_iter().map(load))));
            })
        });
    }

    /// For each band, runs `write` and then `read`, with a barrier after each.
    fn for_bands(&self, mut write: impl FnMut(&Band<'c>), mut read: impl FnMut(&Band<'c>)) {
        let (block, tiling) = (self.tiles.block, self.tiling);
        let count = (BAND_BYTES / band_bytes(tiling)).clamp(1, tiling.blocks.rows);
        let shared = block.take_shared_memory(count * band_bytes(tiling));
        for first in (0..tiling.blocks.rows).step_by(count as usize) {
            let band = Band { tiling, blocks: first..tiling.blocks.rows.min(first + count), shared };
            write(&band);
            block.barrier();
            read(&band);
            block.barrier();
        }
    }

    /// Builds `body` for each round that may have lanes in the band, with the slices of that round's chunk.
    fn for_rounds_in(&self, band: &Band<'c>, mut body: impl FnMut(Round<'c>, Vec<RowSlice<'c>>)) {
        let (tiles, shape) = (self.tiles, self.tiling.shape);
        tiles.for_rounds(tiles.layout(shape.laid_out()), |round| {
            if band.meets(round) {
                body(round, RowSlice::split(tiles.e, round, shape, F32));
            }
        });
    }
}
