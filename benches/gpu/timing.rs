//! Times several contenders at the same work. They take turns, so that a change in the card's clock affects all alike.

use std::time::{Duration, Instant};

use iris::prelude::*;

use crate::Result;

/// One way of doing the work.
pub struct Contender<'a> {
    pub name: String,
    /// Queues the work once on the default stream.
    pub queue: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Contender<'a> {
    pub fn new(name: impl Into<String>, queue: impl Fn() -> Result<()> + 'a) -> Self {
        Self { name: name.into(), queue: Box::new(queue) }
    }
}

/// The quartiles of a contender's samples, in seconds.
#[derive(Clone, Copy)]
pub struct Time {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

/// What a sample measures.
#[derive(Clone, Copy)]
pub enum Clock {
    /// One run, between two of the device's events, with none of its data in the L2 cache.
    Device,
    /// The mean of many runs back to back, by the host's clock.
    Host,
}

pub struct Timer<'a> {
    ctx: &'a Context,
    /// Copying one of these to the other evicts everything from the L2 cache.
    evictors: [Buffer<u32>; 2],
    warm_up_rounds: usize,
    rounds: usize,
    /// The runs in one sample of [`Clock::Host`].
    repeats: u32,
}

impl<'a> Timer<'a> {
    pub fn new(ctx: &'a Context, is_virtual: bool) -> Result<Self> {
        let (warm_up_rounds, rounds, repeats) = if is_virtual { (0, 1, 2) } else { (3, 41, 2000) };
        // An H100's cache has 50 MiB, and the last level of an MI300's 256 MiB.
        let len = if is_virtual || !ctx.device().is_gpu() { 1024 } else { 64 << 20 };
        Ok(Self { ctx, evictors: [ctx.zeros(len)?, ctx.zeros(len)?], warm_up_rounds, rounds, repeats })
    }

    pub fn compare(&self, contenders: &[&Contender], clock: Clock) -> Result<Vec<Time>> {
        self.times(contenders, clock, self.rounds)
    }

    /// Keeps the fastest of the `candidates`, as an autotuner does.
    pub fn fastest<'c>(&self, mut candidates: Vec<Contender<'c>>) -> Result<Option<Contender<'c>>> {
        let times =
            self.times(&candidates.iter().collect::<Vec<_>>(), Clock::Device, self.rounds.div_ceil(4))?;
        let fastest = (0..times.len()).min_by(|&a, &b| times[a].median.total_cmp(&times[b].median));
        Ok(fastest.map(|index| candidates.swap_remove(index)))
    }

    fn times(&self, contenders: &[&Contender], clock: Clock, rounds: usize) -> Result<Vec<Time>> {
        let mut samples = vec![Vec::new(); contenders.len()];
        let mut order: Vec<_> = (0..contenders.len()).collect();
        for _ in 0..self.warm_up_rounds + rounds {
            for &index in &order {
                samples[index].push(self.sample(contenders[index], clock)?);
            }
            // So that no contender always follows the same one.
            order.reverse();
        }
        let quartiles = |mut samples: Vec<Duration>| {
            let samples = &mut samples[self.warm_up_rounds..];
            samples.sort();
            let [low, median, high] = [1, 2, 3].map(|quarter| samples[rounds * quarter / 4].as_secs_f64());
            Time { low, median, high }
        };
        Ok(samples.into_iter().map(quartiles).collect())
    }

    fn sample(&self, contender: &Contender, clock: Clock) -> Result<Duration> {
        let stream = self.ctx.default_stream();
        match clock {
            Clock::Device => {
                // The host queues the work while this copy runs, so the time leaves out the cost of a launch.
                stream.put(&self.evictors[0], &self.evictors[1], self.ctx.rank())?;
                let start = stream.record()?;
                (contender.queue)()?;
                let end = stream.record()?;
                end.synchronize()?;
                Ok(end.duration_since(&start)?)
            }
            Clock::Host => {
                let start = Instant::now();
                (0..self.repeats).try_for_each(|_| (contender.queue)())?;
                stream.synchronize()?;
                Ok(start.elapsed() / self.repeats)
            }
        }
    }
}
