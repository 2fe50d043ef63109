//! The mbarriers through which a pipeline's producer and its consumers take turns with each stage.
//!
//! Round `r` uses stage `r % stages`, and each stage has two barriers:
//!
//! | Barrier | Its phase for round `r` ends when | Who waits |
//! |---|---|---|
//! | `filled` | the round's tiles have landed | the consumers |
//! | `requested` | every consumer warp has begun to wait for those tiles | the producer, to fill round `r + ahead` |
//!
//! A consumer that requests a round is done with all earlier ones, so `ahead` is one less than the stages. It is two
//! less if products stay in flight for one more round.

use super::primitives::{HopperPrimitives, Mbarrier};
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Val};

/// The most stages of a pipeline that has a producer.
pub const MAX_STAGES: u32 = 8;

/// The space that the barriers take.
pub const QUEUE_BYTES: u32 = (2 * MAX_STAGES + 1) * Mbarrier::BYTES;

#[derive(Clone, Copy)]
pub struct Queue<'a, 'c> {
    pub e: &'a Emitter<'c>,
    /// The address of the barriers in shared memory.
    pub start: Val<'c>,
    pub stages: u32,
}

/// A round, as its stage and the parity of its phase.
#[derive(Clone, Copy)]
pub struct Cursor<'c> {
    stage: Variable<'c>,
    parity: Variable<'c>,
}

impl<'c> Queue<'_, 'c> {
    fn barrier(&self, first: u32, stage: Val<'c>) -> Mbarrier<'c> {
        let e = self.e;
        Mbarrier(e.add(e.add(self.start, e.mul(stage, Mbarrier::BYTES)), first * Mbarrier::BYTES))
    }

    pub fn filled(&self, stage: Val<'c>) -> Mbarrier<'c> {
        self.barrier(0, stage)
    }

    pub fn requested(&self, stage: Val<'c>) -> Mbarrier<'c> {
        self.barrier(MAX_STAGES, stage)
    }

    /// Its one phase ends when every consumer warp has left the program in the middle of the pipeline.
    pub fn abandoned(&self) -> Mbarrier<'c> {
        self.barrier(2 * MAX_STAGES, self.e.u32(0))
    }

    /// Every barrier, with how many arrivals it takes.
    pub fn barriers(&self, consumer_warps: u32) -> impl Iterator<Item = (Mbarrier<'c>, u32)> {
        let stages = (0..self.stages).map(|stage| self.e.u32(stage));
        let pairs = stages.flat_map(move |it| [(self.filled(it), 1), (self.requested(it), consumer_warps)]);
        pairs.chain([(self.abandoned(), consumer_warps)])
    }

    /// A cursor that starts `early` rounds before the first. The phases of those rounds count as ended.
    pub fn cursor(&self, early: u32) -> Cursor<'c> {
        let [stage, parity] = [(self.stages - early) % self.stages, u32::from(early > 0)];
        let [stage, parity] = [stage, parity].map(|number| Variable::new(self.e, self.e.u32(number)));
        Cursor { stage, parity }
    }

    /// Returns the stage and the parity of the cursor's round, and moves it to the next.
    pub fn advance(&self, cursor: Cursor<'c>) -> [Val<'c>; 2] {
        let (e, stage, parity) = (self.e, cursor.stage.get(self.e), cursor.parity.get(self.e));
        let wraps = e.eq(stage, self.stages - 1);
        cursor.stage.set(e, e.select(wraps, e.u32(0), e.add(stage, 1)));
        cursor.parity.set(e, e.xor(parity, e.resize(wraps, 32)));
        [stage, parity]
    }
}

/// Waits for the phase of `barrier` that has this parity.
pub fn wait<'c>(
    e: &Emitter<'c>,
    primitives: &dyn HopperPrimitives<'c>,
    barrier: Mbarrier<'c>,
    parity: Val<'c>,
) {
    e.repeat([], |[]| ([], e.not(primitives.try_wait(barrier, parity))));
}
