//! Times two libraries in turns, and lines the ranks up with a barrier that belongs to neither.

use std::cell::Cell;
use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use iris::prelude::*;

use crate::Result;

/// A sample repeats a call until the slower library takes this long.
const SAMPLE_TIME: Duration = Duration::from_millis(5);

/// The pairs of samples take about this long together, if the limits on their number allow it.
const TOTAL_TIME: Duration = Duration::from_millis(300);
const MIN_PAIRS: u32 = 9;
const MAX_PAIRS: u32 = 101;

/// Times the given number of rounds of one library.
type Sampler<'a> = &'a dyn Fn(usize) -> Duration;

/// The times of two libraries for one round, on the slowest rank.
pub struct Comparison {
    /// Each library's median time.
    pub seconds: [f64; 2],
    /// The quartiles of the first library's time over the second's, taken over the pairs of samples.
    pub ratios: [f64; 3],
    /// The seconds of a bare barrier during the same samples. It shows the latency between the cores, which can change
    /// in a VM.
    pub barrier: f64,
}

pub struct Timer<'a> {
    ctx: &'a Context,
    /// The fewest pairs of samples that a comparison takes.
    pub min_pairs: u32,
    /// How many barriers each rank has reached.
    counts: Vec<*mut u64>,
    reached: Cell<u64>,
    _memory: Buffer<u64>,
}

impl<'a> Timer<'a> {
    pub fn new(ctx: &'a Context) -> Result<Self> {
        let memory = ctx.zeros::<u64>(1)?;
        let counts = ctx.ranks().map(|rank| memory.as_ptr_on(rank)).collect::<iris::Result<_>>()?;
        Ok(Self { ctx, min_pairs: MIN_PAIRS, counts, reached: Cell::new(0), _memory: memory })
    }

    /// Times `rounds` calls back to back. A quarter as many run first, untimed, to refill the caches after the other
    /// library's turn.
    pub fn time_together(&self, rounds: usize, call: impl Fn()) -> Duration {
        (0..rounds.div_ceil(4)).for_each(|_| call());
        self.barrier();
        let start = Instant::now();
        (0..rounds).for_each(|_| call());
        start.elapsed()
    }

    /// Times `rounds` calls one by one, each after an untimed `prepare` and barrier. A quarter as many warm up first.
    pub fn time_each(&self, rounds: usize, prepare: impl Fn(usize), call: impl Fn()) -> Duration {
        let time = |round| {
            prepare(round);
            self.barrier();
            let start = Instant::now();
            call();
            start.elapsed()
        };
        (0..rounds.div_ceil(4)).for_each(|round| _ = time(rounds + round));
        (0..rounds).map(time).sum()
    }

    /// Samples both libraries in pairs, alternating which goes first. Collective.
    pub fn compare(&self, first: Sampler, second: Sampler) -> Result<Comparison> {
        let sample = |sampler: Sampler, rounds: usize| -> Result<f64> {
            Ok(self.ctx.all_gather(sampler(rounds))?.into_iter().max().unwrap_or_default().as_secs_f64()
                / rounds as f64)
        };
        // The first calls compile, connect and fault pages in.
        sample(first, 1)?;
        sample(second, 1)?;
        let slower = sample(first, 2)?.max(sample(second, 2)?);
        let rounds = (SAMPLE_TIME.as_secs_f64() / slower).ceil() as usize;
        let pairs = ((TOTAL_TIME.as_secs_f64() / (2.0 * slower * (rounds + 1) as f64)) as u32)
            .clamp(self.min_pairs, MAX_PAIRS);

        let mut samples = Vec::new();
        for pair in 0..pairs {
            let (a, b) = match pair % 2 {
                0 => (sample(first, rounds)?, sample(second, rounds)?),
                _ => sample(second, rounds).and_then(|b| Ok((sample(first, rounds)?, b)))?,
            };
            samples.push([
                a,
                b,
                a / b,
                sample(&|rounds| self.time_together(rounds, || self.barrier()), 100)?,
            ]);
        }
        let [a, b, ratios, barrier] =
            [0, 1, 2, 3].map(|column| quartiles(samples.iter().map(|row| row[column]).collect()));
        Ok(Comparison { seconds: [a[1], b[1]], ratios, barrier: barrier[1] })
    }

    fn barrier(&self) {
        // SAFETY: `_memory` keeps each word mapped, and only these atomics touch it.
        let count = |rank: usize| unsafe { AtomicU64::from_ptr(self.counts[rank]) };
        self.reached.update(|reached| reached + 1);
        count(self.ctx.rank().index()).store(self.reached.get(), Release);
        for rank in 0..self.counts.len() {
            while count(rank).load(Acquire) < self.reached.get() {
                spin_loop();
            }
        }
    }
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}
