//! A loop that only multiplies, with its loads running rounds ahead of its products.
//!
//! The loop itself is lowered as any other. A *producer* beside it repeats its scalar work, some rounds early, to
//! learn what those rounds will load and whether they will run at all. It so loads nothing that the loop would not.

use std::collections::HashMap;

use super::super::Lowering;
use super::super::layout::WIDE_BYTES;
use super::super::primitives::word;
use super::fetch::Rows;
use super::fragments::Fragments;
use super::shared_tile::{Panel, Stage};
use crate::ir::{Dot, Inst, Value};
use crate::lower::emit::{Emitter, Ty, Val};
use crate::lower::program::Program;

pub(super) struct Pipeline {
    pub dot: Dot,
    pub result: Value,
    pub stage: Stage,
    /// How many of them take turns in shared memory.
    pub stages: u32,
    pub steps: Vec<Step>,
    /// Each scalar parameter of the loop, its first value and its next.
    pub counters: Vec<[Value; 3]>,
}

/// What a round does, as far as the producer cares.
pub(super) enum Step {
    Compute(Inst),
    Leave { condition: Value, when: bool },
    Multiply,
}

/// What a pipeline carries from round to round.
pub(super) struct Producer<'c> {
    shared: Val<'c>,
    /// The loop's scalar parameters, in the producer's next round.
    counters: Vec<Variable<'c>>,
    /// Whether the loop gets that far.
    is_running: Variable<'c>,
    /// How many rounds have been produced and not yet consumed.
    lead: Variable<'c>,
    /// The offset of the stage that is consumed next.
    turn: Variable<'c>,
    /// Where copies are not asynchronous, the chunks of both factors for the next round.
    chunks: [Vec<Variable<'c>>; 2],
    /// Whether those are all of both factors.
    is_whole: Variable<'c>,
}

/// LLVM keeps it in registers.
#[derive(Clone, Copy)]
struct Variable<'c> {
    address: Val<'c>,
    ty: Ty<'c>,
}

impl<'c> Variable<'c> {
    fn get(self, e: &Emitter<'c>) -> Val<'c> {
        e.load(self.ty, self.address, WIDE_BYTES)
    }

    fn set(self, e: &Emitter<'c>, value: Val<'c>) {
        e.store(self.address, value, WIDE_BYTES);
    }
}

/// The factors of one round, each with its panel.
type Loads<'c> = Vec<(Rows<'c>, Panel)>;

impl Pipeline {
    fn loads<'c>(&self, e: &Emitter<'c>, scalar: impl Fn(Value) -> Val<'c>) -> Loads<'c> {
        let factors = [(self.dot.a, self.stage.a), (self.dot.b, self.stage.b)];
        factors
            .into_iter()
            .filter_map(|(factor, panel)| Some((Rows::of(e, factor, &scalar)?, panel)))
            .collect()
    }
}

impl<'c> Lowering<'_, 'c> {
    /// If the jump that sets `tiles` enters a pipeline, produces its first rounds. The first jump to a loop does.
    pub(in super::super) fn start_pipeline(
        &self,
        cx: &Program<'_, 'c>,
        mut tiles: impl Iterator<Item = Value>,
    ) {
        let (e, mut producers) = (self.e, self.products.producers.borrow_mut());
        let is_new = |pipeline: &&Pipeline| !producers.contains_key(&pipeline.dot.acc);
        let Some(pipeline) = tiles.find_map(|tile| self.products.survey.pipelines.get(&tile).filter(is_new))
        else {
            return;
        };
        let (bytes, variable) = (pipeline.stage.bytes(), |value| self.variable_from(value));
        let mut producer = Producer {
            shared: self.take_shared_memory(pipeline.stages * bytes),
            counters: pipeline.counters.iter().map(|&[_, first, _]| variable(cx.scalar(first))).collect(),
            is_running: variable(e.bool(true)),
            lead: variable(e.u32(0)),
            turn: variable(e.u32(0)),
            chunks: Default::default(),
            is_whole: variable(e.bool(true)),
        };
        if self.copies_asynchronously() {
            e.for_range(e.u32(0), e.u32((pipeline.stages - 1) * bytes), e.u32(bytes), |offset| {
                self.copy_ahead(cx, pipeline, &producer, offset)
            });
        } else {
            let room =
                |panel| self.chunks(panel).map(|_| variable(word(e, WIDE_BYTES).const_zero())).collect();
            producer.chunks = [pipeline.stage.a, pipeline.stage.b].map(room);
            self.load_ahead(cx, pipeline, &producer);
        }
        producers.insert(pipeline.dot.acc, producer);
    }

    /// One round's product. It also produces a later round.
    pub(super) fn consume(
        &self,
        cx: &Program<'_, 'c>,
        pipeline: &Pipeline,
        sums: Fragments<'c>,
    ) -> Fragments<'c> {
        let (e, producers) = (self.e, self.products.producers.borrow());
        let Some(producer) = producers.get(&pipeline.dot.acc) else {
            e.reject("a pipeline that was never entered");
            return sums;
        };
        let (bytes, turn) = (pipeline.stage.bytes(), producer.turn.get(e));
        let (shared, last) =
            (e.offset(producer.shared, e.int(8), turn), e.u32((pipeline.stages - 1) * bytes));
        let multiply = |sums| self.multiply(pipeline.stage, shared, sums);
        let sums = if self.copies_asynchronously() {
            // Past the barrier, this round's stage is complete and the last round's is free.
            self.primitives.await_copies(pipeline.stages - 2);
            self.barrier();
            let free = e.select(e.eq(turn, 0), last, e.sub(turn, e.u32(bytes)));
            if pipeline.stages == 2 {
                self.copy_ahead(cx, pipeline, producer, free);
                multiply(sums)
            } else {
                // The copies are not needed for another round, and so should not hold up this one's loads.
                let sums = multiply(sums);
                self.copy_ahead(cx, pipeline, producer, free);
                sums
            }
        } else {
            self.store_loaded(pipeline.loads(e, |value| cx.scalar(value)), producer, shared);
            self.barrier();
            self.load_ahead(cx, pipeline, producer);
            multiply(sums)
        };
        producer.turn.set(e, e.select(e.eq(turn, last), e.u32(0), e.add(turn, e.u32(bytes))));
        let lead = e.sub(producer.lead.get(e), 1);
        producer.lead.set(e, lead);
        // Whatever writes this stage next must wait for its readers.
        match pipeline.stages {
            1 => self.barrier(),
            _ => e.if_then(e.unlikely(e.eq(lead, 0)), || self.barrier()),
        }
        sums
    }

    /// Starts to fill the stage at `offset` for the producer's next round, as one group of copies.
    fn copy_ahead(
        &self,
        cx: &Program<'_, 'c>,
        pipeline: &Pipeline,
        producer: &Producer<'c>,
        offset: Val<'c>,
    ) {
        let (e, (loads, runs)) = (self.e, self.advance(cx, pipeline, producer));
        let shared = e.offset(producer.shared, e.int(8), offset);
        let mut is_whole = e.bool(true);
        for &(rows, panel) in &loads {
            let by_chunks = self.moves_by_chunks(rows, panel);
            self.copy_chunks(rows, e.and(runs, by_chunks), panel, shared);
            is_whole = e.and(is_whole, by_chunks);
        }
        self.primitives.commit_copies();
        e.if_then(e.unlikely(e.and(runs, e.not(is_whole))), || self.copy_the_rest(&loads, shared));
    }

    /// Loads the chunks of the producer's next round, for each factor that moves by chunks.
    fn load_ahead(&self, cx: &Program<'_, 'c>, pipeline: &Pipeline, producer: &Producer<'c>) {
        let (e, (loads, runs)) = (self.e, self.advance(cx, pipeline, producer));
        let mut is_whole = e.bool(true);
        for ((rows, panel), held) in loads.into_iter().zip(&producer.chunks) {
            let by_chunks = self.moves_by_chunks(rows, panel);
            let chunks = self.load_chunks(rows, e.and(runs, by_chunks), panel);
            held.iter().zip(chunks).for_each(|(held, chunk)| held.set(e, chunk));
            is_whole = e.and(is_whole, by_chunks);
        }
        producer.is_whole.set(e, is_whole);
        self.primitives.keep_loads_ahead();
    }

    /// Fills the stage at `shared` with what was loaded ahead, and with whatever could not be.
    fn store_loaded(&self, loads: Loads<'c>, producer: &Producer<'c>, shared: Val<'c>) {
        let e = self.e;
        for (&(_, panel), held) in loads.iter().zip(&producer.chunks) {
            self.store_chunks(&Vec::from_iter(held.iter().map(|chunk| chunk.get(e))), panel, shared);
        }
        e.if_then(e.unlikely(e.not(producer.is_whole.get(e))), || {
            // Other threads have just stored zeros in this one's lanes.
            self.barrier();
            self.copy_the_rest(&loads, shared);
        });
    }

    /// Copies each factor that does not move by chunks.
    fn copy_the_rest(&self, loads: &Loads<'c>, shared: Val<'c>) {
        for &(rows, panel) in loads {
            self.e.if_then(self.e.not(self.moves_by_chunks(rows, panel)), || {
                self.copy_lanes(rows, panel, shared)
            });
        }
    }

    /// Takes the producer through one round. Gives what that round loads, and whether the loop gets to do so.
    fn advance(
        &self,
        cx: &Program<'_, 'c>,
        pipeline: &Pipeline,
        producer: &Producer<'c>,
    ) -> (Loads<'c>, Val<'c>) {
        let (e, counters) = (self.e, pipeline.counters.iter().zip(&producer.counters));
        let mut ahead: HashMap<_, _> =
            counters.clone().map(|(&[param, ..], held)| (param, held.get(e))).collect();
        let (mut is_running, mut product) = (producer.is_running.get(e), (Loads::new(), e.bool(false)));
        for step in &pipeline.steps {
            let scalar = |value| ahead.get(&value).copied().unwrap_or_else(|| cx.scalar(value));
            match *step {
                Step::Compute(ref inst) => {
                    let result = cx.pure(inst, scalar);
                    ahead.extend(inst.results.iter().copied().zip(result));
                }
                Step::Leave { condition, when } => {
                    is_running = e.and(is_running, e.xor(scalar(condition), e.bool(when)))
                }
                Step::Multiply => product = (pipeline.loads(e, scalar), is_running),
            }
        }
        for (&[.., next], held) in counters {
            held.set(e, ahead.get(&next).copied().unwrap_or_else(|| cx.scalar(next)));
        }
        producer.is_running.set(e, is_running);
        producer.lead.set(e, e.add(producer.lead.get(e), e.resize(product.1, 32)));
        product
    }

    fn variable_from(&self, value: Val<'c>) -> Variable<'c> {
        let ty = value.get_type();
        let variable = Variable { address: self.reserve(ty), ty };
        variable.set(self.e, value);
        variable
    }
}
