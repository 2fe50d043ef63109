//! Matrix products.
//!
//! Both factors go to a [`shared_tile`] each, from which every warp takes what it needs to [`multiply`] its part of the
//! [`tiling`]. The accumulator stays in the layout of the matrix instructions, as [`fragments`], until something other
//! than a product needs it. A loop that only multiplies becomes a [`pipeline`], which loads for later iterations early.

mod analysis;
mod fetch;
mod fragments;
mod multiply;
mod pipeline;
mod shared_tile;
mod tiling;

use std::collections::HashMap;

use super::tiles::Tiles;
use crate::ir::{Dot, Source, Value};
use crate::lower::Val;
pub use analysis::DotAnalysis;
use fetch::{Fetch, copies_asynchronously};
use fragments::Conversion;
use pipeline::Producer;
use shared_tile::Stage;
use tiling::{FRAGMENT_LANES, Tiling};

/// A thread's part of an accumulator, by rows of blocks. Each fragment is a vector of four `f32`.
type Fragments<'c> = Vec<Val<'c>>;

/// Lowers a kernel's products, and keeps their accumulators.
pub struct Products<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    analysis: &'a DotAnalysis,
    accumulators: HashMap<Value, Fragments<'c>>,
    /// The pipelines that have been entered, by the loop parameter that holds their accumulator.
    producers: HashMap<Value, Producer<'a, 'c>>,
}

impl<'a, 'c> Products<'a, 'c> {
    pub fn new(tiles: &'a Tiles<'a, 'c>, analysis: &'a DotAnalysis) -> Self {
        Self { tiles, analysis, accumulators: HashMap::new(), producers: HashMap::new() }
    }

    pub fn lower(&mut self, dot: &Dot, result: Value) {
        let stage = Stage::new(dot, self.tiles.block.plan);
        let acc = self.fragments_of(dot.acc, stage.tiling);
        let acc = match self.producers.get(&dot.acc).filter(|producer| producer.pipeline.result == result) {
            Some(producer) => producer.consume(acc),
            None => self.multiply_unpipelined(dot, stage, acc),
        };
        self.define(result, acc);
    }

    /// Loops over K, and takes as much of it at a time as the stage holds.
    fn multiply_unpipelined(&self, dot: &Dot, stage: Stage, acc: Fragments<'c>) -> Fragments<'c> {
        let (tiles @ &Tiles { e, cx, block, .. }, depth) = (self.tiles, dot.a.shape.cols);
        let shared = block.take_shared_memory(stage.bytes());
        e.fold_range([0, depth, stage.depth()], acc, |k, acc| {
            for (factor, to, origin) in [(dot.a, stage.a, [e.u32(0), k]), (dot.b, stage.b, [k, e.u32(0)])] {
                if let Some(fetch) = Fetch::new(block, factor, to, |value| cx.scalar(value)) {
                    fetch.starting_at(origin).fill(shared);
                } else if let Source::Tile(tile) = factor.source {
                    if !depth.is_multiple_of(stage.depth()) {
                        to.clear(block, shared);
                    }
                    to.store(tiles, shared, factor, tile, origin);
                }
            }
            if dot.reads_memory() && copies_asynchronously(block.plan) {
                block.primitives.commit_copies();
                block.primitives.await_copies(0);
            }
            block.barrier();
            let acc = stage.multiply(block, shared, acc);
            block.barrier();
            acc
        })
    }

    /// Whether jumps carry `tile` as fragments.
    pub fn is_accumulator(&self, tile: Value) -> bool {
        self.analysis.accumulators.contains_key(&tile)
    }

    /// The registers that carry each `(accumulator, source)` over a jump. The first jump into a pipeline also starts
    /// it.
    pub fn send(&mut self, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let send = |&(tile, source): &(Value, Value)| self.fragments_of(source, self.tiling_of(tile));
        let registers = moves.iter().flat_map(send).collect();
        let mut pipelines = moves.iter().filter_map(|(tile, _)| self.analysis.pipelines.get(tile));
        if let Some(pipeline) = pipelines.find(|pipeline| !self.producers.contains_key(&pipeline.dot.acc)) {
            let producer = Producer::start(self.tiles.cx, self.tiles.block, pipeline);
            self.producers.insert(pipeline.dot.acc, producer);
        }
        registers
    }

    /// Defines `accumulators` from the registers that [`send`](Self::send) returned. Returns the registers after those.
    pub fn receive(&mut self, accumulators: &[Value], mut registers: Vec<Val<'c>>) -> Vec<Val<'c>> {
        for &tile in accumulators {
            self.define(tile, registers.drain(..self.tiling_of(tile).fragments() as usize).collect());
        }
        registers
    }

    fn tiling_of(&self, accumulator: Value) -> Tiling {
        Tiling::new(self.analysis.accumulators[&accumulator], self.tiles.block.plan)
    }

    /// The fragments of `value`, which is any `f32` tile or a scalar.
    fn fragments_of(&self, value: Value, tiling: Tiling) -> Fragments<'c> {
        let &Tiles { e, cx, .. } = self.tiles;
        match self.accumulators.get(&value) {
            Some(fragments) if self.tiling_of(value) == tiling => fragments.clone(),
            _ if cx.is_tile(value) => Conversion::new(self.tiles, tiling).tile_to_fragments(value),
            _ => vec![e.splat(cx.scalar(value), FRAGMENT_LANES); tiling.fragments() as usize],
        }
    }

    /// Defines an accumulator, and defines it in the usual layout too if something needs that.
    fn define(&mut self, tile: Value, fragments: Fragments<'c>) {
        if self.analysis.converted.contains(&tile) {
            Conversion::new(self.tiles, self.tiling_of(tile)).fragments_to_tile(&fragments, tile);
        }
        self.accumulators.insert(tile, fragments);
    }
}
