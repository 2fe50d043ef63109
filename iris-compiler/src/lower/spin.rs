//! What every target does for the [`SpinStep`]s of a loop: it counts the rounds, and sums what each has read.

use std::mem::offset_of;

use super::emit::{Emitter, Ty, Val};
use super::program::Program;
use crate::host::Stall;
use crate::ir::{FaultId, SpinStep};

/// The clock and the abort word cost far more than a round, so they are read only once in so many.
const ROUNDS_PER_CHECK: u64 = 256;

/// The addresses of one loop's variables.
#[derive(Clone, Copy)]
pub struct Spin<'c> {
    rounds: Val<'c>,
    digest: Val<'c>,
    /// A [`Stall`].
    pub stall: Val<'c>,
    /// On a GPU, the host's clock early in the stall.
    pub host_start: Val<'c>,
}

impl<'c> Spin<'c> {
    pub fn new(e: &Emitter<'c>, variable: impl Fn(Ty<'c>) -> Val<'c>) -> Self {
        let stall = e.context.i64_type().array_type((size_of::<Stall>() / size_of::<u64>()) as u32);
        let [rounds, digest, host_start] = [(); 3].map(|()| variable(e.int(64)));
        Self { rounds, digest, stall: variable(stall.into()), host_start }
    }

    /// `check` takes the digest of a round, and ends the program if the loop must give up.
    pub fn step(self, cx: &Program<'_, 'c>, step: SpinStep, check: impl FnOnce(Val<'c>, FaultId)) {
        let e = cx.e;
        let (get, clear) = (|at| e.load(e.int(64), at, 8), |at| _ = e.store(at, e.u64(0), 8));
        let since = e.field(self.stall, offset_of!(Stall, since));
        match step {
            SpinStep::Enter => {
                let rest =
                    [offset_of!(Stall, digest), offset_of!(Stall, misses)].map(|at| e.field(self.stall, at));
                [self.rounds, self.digest, self.host_start, since].into_iter().chain(rest).for_each(clear);
            }
            SpinStep::Progress => clear(since),
            SpinStep::Read(value) => _ = e.store(self.digest, e.add(get(self.digest), cx.scalar(value)), 8),
            SpinStep::Repeat(timeout) => {
                let (rounds, digest) = (e.add(get(self.rounds), 1), get(self.digest));
                e.store(self.rounds, rounds, 8);
                clear(self.digest);
                e.if_then(e.unlikely(e.eq(e.urem(rounds, ROUNDS_PER_CHECK), 0)), || check(digest, timeout));
            }
        }
    }
}
