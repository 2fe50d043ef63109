//! Matrix products.
//!
//! Both factors go to [`shared_tile`]s in shared memory, from which each warp takes what it needs to [`multiply`] its
//! part of the [`tiling`]. The sums stay where the matrix instructions leave them, as [`fragments`], until something
//! other than a product wants them. A loop that only multiplies becomes a [`pipeline`], which loads rounds ahead.

mod analysis;
mod fetch;
mod fragments;
mod multiply;
mod pipeline;
mod shared_tile;
mod tiling;

use std::cell::RefCell;
use std::collections::HashMap;

use super::Lowering;
use crate::ir::{Dot, Factor, Source, Value};
use crate::lower::emit::Val;
use crate::lower::flow::Join;
use crate::lower::program::Program;
pub(super) use analysis::Survey;
use fetch::Rows;
use fragments::Fragments;
use shared_tile::{Panel, Stage};

/// The state of lowering a kernel's products.
pub(super) struct Products<'c> {
    survey: Survey,
    fragments: RefCell<HashMap<Value, Fragments<'c>>>,
    /// The pipelines that have been entered, by the parameter that holds their sums.
    producers: RefCell<HashMap<Value, pipeline::Producer<'c>>>,
}

impl Products<'_> {
    pub fn new(survey: Survey) -> Self {
        Self { survey, fragments: RefCell::default(), producers: RefCell::default() }
    }
}

impl<'c> Lowering<'_, 'c> {
    pub(super) fn dot(&self, cx: &Program<'_, 'c>, dot: &Dot, result: Value) {
        let stage = Stage::new(dot, &self.plan);
        let sums = self.fragments_of(cx, dot.acc, stage.tiling);
        let sums = match self.products.survey.pipelines.get(&dot.acc).filter(|it| it.result == result) {
            Some(pipeline) => self.consume(cx, pipeline, sums),
            None => self.multiply_by_slabs(cx, dot, stage, sums),
        };
        self.define_fragments(cx, result, sums);
    }

    /// Takes as much of K at a time as the stage holds.
    fn multiply_by_slabs(
        &self,
        cx: &Program<'_, 'c>,
        dot: &Dot,
        stage: Stage,
        sums: Fragments<'c>,
    ) -> Fragments<'c> {
        let (e, depth, shared) = (self.e, stage.depth(), self.take_shared_memory(stage.bytes()));
        let is_ragged = !dot.a.shape.cols.is_multiple_of(depth);
        self.accumulate(dot.a.shape.cols, depth, sums, |start, sums| {
            let zero = e.u32(0);
            for (factor, panel, origin) in [(dot.a, stage.a, [zero, start]), (dot.b, stage.b, [start, zero])]
            {
                self.fill_panel(cx, factor, origin, panel, shared, is_ragged);
            }
            if dot.reads_memory() && self.copies_asynchronously() {
                self.primitives.commit_copies();
                self.primitives.await_copies(0);
            }
            self.barrier();
            let sums = self.multiply(stage, shared, sums);
            self.barrier();
            sums
        })
    }

    /// Fills `panel` with the lanes of `factor` from the row and column `origin` on.
    fn fill_panel(
        &self,
        cx: &Program<'_, 'c>,
        factor: Factor,
        origin: [Val<'c>; 2],
        panel: Panel,
        shared: Val<'c>,
        is_ragged: bool,
    ) {
        if let Some(rows) = Rows::of(self.e, factor, |value| cx.scalar(value)) {
            return self.fetch(rows.from(self.e, origin, panel), panel, shared);
        }
        if is_ragged {
            self.clear_panel(panel, shared);
        }
        if let Source::Tile(tile) = factor.source {
            self.store_tile(cx, factor, tile, origin, panel, shared);
        }
    }

    /// A loop from zero up to `end` that carries the sums.
    fn accumulate(
        &self,
        end: u32,
        step: u32,
        sums: Fragments<'c>,
        round: impl FnOnce(Val<'c>, Fragments<'c>) -> Fragments<'c>,
    ) -> Fragments<'c> {
        let e = self.e;
        if end <= step {
            return round(e.u32(0), sums);
        }
        let mut head = Join::new(e, "depth");
        head.arrive(e, &[sums, vec![e.u32(0)]].concat());
        let mut sums = head.enter(e).unwrap_or_default();
        let index = sums.pop().unwrap_or(e.u32(0));
        let (sums, next) = (round(index, sums), e.add(index, e.u32(step)));
        let (again, done) = (e.block("again"), e.block("done"));
        e.branch(e.ult(next, e.u32(end)), again, done);
        e.enter(again);
        head.arrive(e, &[&sums[..], &[next]].concat());
        e.enter(done);
        sums
    }
}
