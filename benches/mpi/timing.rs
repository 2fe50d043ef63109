//! Times two libraries in turns, with a barrier that belongs to neither.

use std::cell::Cell;
use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use iris::prelude::*;

use crate::Result;

/// A sample repeats a call until the slower library takes this long.
const SAMPLE: Duration = Duration::from_millis(5);

/// Pairs of samples go on for about this long, within the limits of [`PAIRS`].
const RACE: Duration = Duration::from_millis(300);

const PAIRS: [u32; 2] = [9, 101];

/// Times the given number of rounds.
type Side<'a> = &'a dyn Fn(usize) -> Duration;

/// What two libraries took for one round, on the slowest rank.
pub struct Pair {
    /// Each one's median.
    pub seconds: [f64; 2],
    /// The quartiles of the first one's time over the second's, pair by pair.
    pub ratios: [f64; 3],
    /// The seconds of a bare barrier meanwhile. It shows how far apart the cores were, which in a VM can change.
    pub barrier: f64,
}

pub struct Timer<'a> {
    ctx: &'a Context,
    /// The fewest pairs in a race.
    pub least_pairs: u32,
    /// How many barriers each rank has reached.
    counts: Vec<*mut u64>,
    reached: Cell<u64>,
    _memory: Buffer<u64>,
}

impl<'a> Timer<'a> {
    pub fn new(ctx: &'a Context) -> Result<Self> {
        let memory = ctx.zeros::<u64>(1)?;
        let counts = ctx.ranks().map(|rank| memory.as_ptr_on(rank)).collect::<iris::Result<_>>()?;
        Ok(Self { ctx, least_pairs: PAIRS[0], counts, reached: Cell::new(0), _memory: memory })
    }

    /// Rounds back to back, after a quarter as many that are not timed: the other library has had the caches.
    pub fn all(&self, rounds: usize, call: impl Fn()) -> Duration {
        (0..rounds.div_ceil(4)).for_each(|_| call());
        self.barrier();
        let start = Instant::now();
        (0..rounds).for_each(|_| call());
        start.elapsed()
    }

    /// Rounds one by one, each after a `prepare` and a barrier that are not timed. Nor are the first rounds.
    pub fn each(&self, rounds: usize, prepare: impl Fn(usize), call: impl Fn()) -> Duration {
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

    pub fn race(&self, first: Side, second: Side) -> Result<Pair> {
        let sample = |side: Side, rounds: usize| -> Result<f64> {
            Ok(self.ctx.all_gather(side(rounds))?.into_iter().max().unwrap_or_default().as_secs_f64()
                / rounds as f64)
        };
        // The first calls compile, connect and fault pages in.
        sample(first, 1)?;
        sample(second, 1)?;
        let slower = sample(first, 2)?.max(sample(second, 2)?);
        let rounds = (SAMPLE.as_secs_f64() / slower).ceil() as usize;
        let pairs = ((RACE.as_secs_f64() / (2.0 * slower * (rounds + 1) as f64)) as u32)
            .clamp(self.least_pairs, PAIRS[1]);

        let mut samples = Vec::new();
        for pair in 0..pairs {
            let (a, b) = match pair % 2 {
                0 => (sample(first, rounds)?, sample(second, rounds)?),
                _ => sample(second, rounds).and_then(|b| Ok((sample(first, rounds)?, b)))?,
            };
            samples.push([a, b, a / b, sample(&|rounds| self.all(rounds, || self.barrier()), 100)?]);
        }
        let [a, b, ratios, barrier] =
            [0, 1, 2, 3].map(|column| quartiles(samples.iter().map(|row| row[column]).collect()));
        Ok(Pair { seconds: [a[1], b[1]], ratios, barrier: barrier[1] })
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
