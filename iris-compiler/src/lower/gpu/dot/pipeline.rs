//! Software pipelining of a loop that only multiplies: its loads run some iterations ahead of its products.
//!
//! The loop itself is lowered like any other. A *producer* beside it repeats the loop's scalar work early, to learn
//! what later iterations will load and whether they will run at all. So the pipeline loads nothing that the loop would
//! not.

use std::collections::HashMap;

use super::Fragments;
use super::fetch::{Fetch, copies_asynchronously, own_chunks};
use super::shared_tile::Stage;
use crate::ir::{Dot, Inst, Scalar, Value};
use crate::lower::gpu::block::ThreadBlock;
use crate::lower::gpu::layout::WIDE_BYTES;
use crate::lower::gpu::primitives::word;
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Program, Val};

/// A loop that can be pipelined.
pub struct Pipeline {
    pub dot: Dot,
    pub result: Value,
    pub stage: Stage,
    /// How many stages take turns in shared memory.
    pub stages: u32,
    pub steps: Vec<LoopStep>,
    /// Each scalar parameter of the loop, with its first value and its next.
    pub counters: Vec<[Value; 3]>,
}

/// A part of the loop's body that the producer must follow.
pub enum LoopStep {
    Compute(Inst),
    /// The loop ends if `condition` equals `when`.
    Leave {
        condition: Value,
        when: bool,
    },
    Multiply,
}

/// The state that a pipeline carries from one iteration to the next.
pub struct Producer<'a, 'c> {
    e: &'a Emitter<'c>,
    cx: &'a Program<'a, 'c>,
    block: &'a ThreadBlock<'a, 'c>,
    pub pipeline: &'a Pipeline,
    /// The address of the first stage.
    shared: Val<'c>,
    /// The loop's scalar parameters, in the producer's next iteration.
    counters: Vec<Variable<'c>>,
    /// Whether the loop reaches that iteration.
    is_running: Variable<'c>,
    /// How many iterations have been produced and not yet consumed.
    lead: Variable<'c>,
    /// The offset of the stage that is consumed next.
    next_stage: Variable<'c>,
    /// Whether `chunks` holds all of both factors.
    is_whole: Variable<'c>,
    /// Where copies are not asynchronous, the chunks of both factors for the next iteration.
    chunks: [Vec<Variable<'c>>; 2],
}

impl<'a, 'c> Producer<'a, 'c> {
    /// Builds the prologue, which produces the first iterations.
    pub fn start(cx: &'a Program<'a, 'c>, block: &'a ThreadBlock<'a, 'c>, pipeline: &'a Pipeline) -> Self {
        let (e, Pipeline { stage, stages, .. }) = (cx.e, pipeline);
        let (variable, is_asynchronous) =
            (|value| Variable::new(e, value), copies_asynchronously(block.plan));
        let shared = block.take_shared_memory(stages * stage.bytes());
        let counters = pipeline.counters.iter().map(|&[_, first, _]| variable(cx.scalar(first))).collect();
        let [is_running, lead, next_stage, is_whole] =
            [e.bool(true), e.u32(0), e.u32(0), e.bool(true)].map(variable);
        let room =
            |tile| own_chunks(block, tile).map(|_| variable(word(e, WIDE_BYTES).const_zero())).collect();
        let chunks = if is_asynchronous { Default::default() } else { [stage.a, stage.b].map(room) };
        let producer =
            Self { e, cx, block, pipeline, shared, counters, is_running, lead, next_stage, is_whole, chunks };
        if is_asynchronous {
            e.for_range(e.u32(0), (stages - 1) * stage.bytes(), stage.bytes(), |at| producer.copy_ahead(at));
        } else {
            producer.load_ahead();
        }
        producer
    }

    /// Builds the product of one iteration, and produces a later iteration.
    pub fn consume(&self, acc: Fragments<'c>) -> Fragments<'c> {
        let Self { e, block, pipeline: &Pipeline { stage, stages, .. }, .. } = *self;
        let (offset, last) = (self.next_stage.get(e), e.u32((stages - 1) * stage.bytes()));
        let shared = e.offset(self.shared, Scalar::U8, offset);
        let acc = if copies_asynchronously(block.plan) {
            // After the barrier, this iteration's stage is complete and the previous iteration's is free.
            block.primitives.await_copies(stages - 2);
            block.barrier();
            let free = e.select(e.eq(offset, 0), last, e.sub(offset, stage.bytes()));
            if stages == 2 {
                self.copy_ahead(free);
                stage.multiply(block, shared, acc)
            } else {
                // The next iteration does not need these copies yet, so they should not delay this one's loads.
                let acc = stage.multiply(block, shared, acc);
                self.copy_ahead(free);
                acc
            }
        } else {
            self.store_loaded(shared);
            block.barrier();
            self.load_ahead();
            stage.multiply(block, shared, acc)
        };
        self.next_stage.set(e, e.select(e.eq(offset, last), e.u32(0), e.add(offset, stage.bytes())));
        let lead = e.sub(self.lead.get(e), 1);
        self.lead.set(e, lead);
        // Whatever writes this stage next must wait for its readers.
        match stages {
            1 => block.barrier(),
            _ => e.if_then(e.unlikely(e.eq(lead, 0)), || block.barrier()),
        }
        acc
    }

    /// Starts to fill the stage at `offset` for the producer's next iteration, as one group of copies.
    fn copy_ahead(&self, offset: Val<'c>) {
        let (e, (fetches, runs)) = (self.e, self.advance());
        let (shared, mut is_whole) = (e.offset(self.shared, Scalar::U8, offset), e.bool(true));
        for fetch in &fetches {
            let by_chunks = fetch.moves_by_chunks();
            fetch.copy_chunks(e.and(runs, by_chunks), shared);
            is_whole = e.and(is_whole, by_chunks);
        }
        self.block.primitives.commit_copies();
        e.if_then(e.unlikely(e.and(runs, e.not(is_whole))), || self.copy_unaligned(&fetches, shared));
    }

    /// Loads the producer's next iteration into registers, for each factor that moves by chunks.
    fn load_ahead(&self) {
        let (e, (fetches, runs), mut is_whole) = (self.e, self.advance(), self.e.bool(true));
        for (fetch, held) in fetches.into_iter().zip(&self.chunks) {
            let by_chunks = fetch.moves_by_chunks();
            held.iter().zip(fetch.load_chunks(e.and(runs, by_chunks))).for_each(|(held, it)| held.set(e, it));
            is_whole = e.and(is_whole, by_chunks);
        }
        self.is_whole.set(e, is_whole);
        self.block.primitives.keep_loads_ahead();
    }

    /// Fills the stage at `shared` with what was loaded ahead, and with whatever could not be.
    fn store_loaded(&self, shared: Val<'c>) {
        let (e, fetches) = (self.e, self.fetches(|value| self.cx.scalar(value)));
        for (fetch, held) in fetches.iter().zip(&self.chunks) {
            fetch.store_chunks(held.iter().map(|chunk| chunk.get(e)).collect(), shared);
        }
        e.if_then(e.unlikely(e.not(self.is_whole.get(e))), || {
            // Other threads have just stored zeros in the lanes that this thread will copy.
            self.block.barrier();
            self.copy_unaligned(&fetches, shared);
        });
    }

    /// Copies each factor that does not move by chunks.
    fn copy_unaligned(&self, fetches: &[Fetch<'a, 'c>], shared: Val<'c>) {
        for fetch in fetches {
            self.e.if_then(self.e.not(fetch.moves_by_chunks()), || fetch.copy_lanes(shared));
        }
    }

    /// The copies of both factors, in the iteration whose operands `scalar` supplies.
    fn fetches(&self, scalar: impl Fn(Value) -> Val<'c>) -> Vec<Fetch<'a, 'c>> {
        let Pipeline { dot, stage, .. } = self.pipeline;
        let factors = [(dot.a, stage.a), (dot.b, stage.b)].into_iter();
        factors.filter_map(|(factor, to)| Fetch::new(self.block, factor, to, &scalar)).collect()
    }

    /// Takes the producer through one iteration. Returns that iteration's copies, and whether the loop reaches them.
    fn advance(&self) -> (Vec<Fetch<'a, 'c>>, Val<'c>) {
        let (e, cx, counters) = (self.e, self.cx, self.pipeline.counters.iter().zip(&self.counters));
        let mut ahead: HashMap<_, _> =
            counters.clone().map(|(&[param, ..], it)| (param, it.get(e))).collect();
        let (mut is_running, mut product) = (self.is_running.get(e), (Vec::new(), e.bool(false)));
        for step in &self.pipeline.steps {
            let scalar = |value| ahead.get(&value).copied().unwrap_or_else(|| cx.scalar(value));
            match *step {
                LoopStep::Compute(ref inst) => {
                    ahead.extend(inst.results.iter().copied().zip(cx.pure(inst, scalar)))
                }
                LoopStep::Leave { condition, when } => {
                    is_running = e.and(is_running, e.xor(scalar(condition), e.bool(when)))
                }
                LoopStep::Multiply => product = (self.fetches(scalar), is_running),
            }
        }
        for (&[.., next], held) in counters {
            held.set(e, ahead.get(&next).copied().unwrap_or_else(|| cx.scalar(next)));
        }
        self.is_running.set(e, is_running);
        self.lead.set(e, e.add(self.lead.get(e), e.resize(product.1, 32)));
        product
    }
}
