//! Times several implementations of the same work. They take turns, so that a change in the machine's speed affects
//! all of them alike.

use std::time::{Duration, Instant};

use iris::Context;
use itertools::Itertools;

use super::Result;

/// A sample repeats the work for at least this long, which hides the clock's cost and the skew between ranks.
const SAMPLE_TIME: Duration = Duration::from_millis(1);

/// The rounds take about this long together, if the limits on their number allow it.
const TOTAL_TIME: Duration = Duration::from_millis(600);
const MIN_ROUNDS: usize = 11;
const MAX_ROUNDS: usize = 101;

/// One way of doing the work.
pub struct Implementation<'a> {
    pub name: &'a str,
    /// Does the work once to warm the caches, and then times the given number of repeats.
    pub time: Box<dyn Fn(u32) -> Result<Duration> + 'a>,
}

impl<'a> Implementation<'a> {
    /// Times the work that `queue` puts on the default stream.
    pub fn on_stream(ctx: &'a Context, name: &'a str, queue: impl Fn() -> Result<()> + 'a) -> Self {
        let time = move |repeats| {
            queue()?;
            ctx.default_stream().synchronize()?;
            let start = Instant::now();
            (0..repeats).try_for_each(|_| queue())?;
            ctx.default_stream().synchronize()?;
            Ok(start.elapsed())
        };
        Self { name, time: Box::new(time) }
    }
}

/// The seconds of one repeat on the slowest rank, as the median over the rounds.
pub struct Times {
    /// The time of the first implementation.
    pub seconds: f64,
    /// The name and the time of the fastest other implementation, if there is one.
    pub baseline: Option<(String, f64)>,
}

/// Times each implementation, on all ranks at once. The first one's speed sets the repeats and rounds. Collective.
pub fn compare(ctx: &Context, implementations: &[Implementation]) -> Result<Times> {
    let sample = |index: usize, repeats| -> Result<Duration> {
        ctx.barrier()?;
        Ok(ctx.all_gather((implementations[index].time)(repeats)?)?.into_iter().max().unwrap_or_default())
    };
    let mut repeats = 1;
    // Take the shorter of two samples, so that one interruption cannot end the doubling early.
    while sample(0, repeats)?.min(sample(0, repeats)?) < SAMPLE_TIME {
        repeats *= 2;
    }
    let round_time = sample(0, repeats)? * implementations.len() as u32;
    let rounds = (TOTAL_TIME.div_duration_f64(round_time) as usize).clamp(MIN_ROUNDS, MAX_ROUNDS);

    let mut samples = vec![Vec::new(); implementations.len()];
    let mut order = (0..implementations.len()).collect_vec();
    for _ in 0..rounds {
        for &index in &order {
            samples[index].push(sample(index, repeats)?);
        }
        // Alternate the order, so that no implementation always follows the same one.
        order.reverse();
    }
    samples.iter_mut().for_each(|samples| samples.sort());
    let seconds = |index: usize| samples[index][rounds / 2].as_secs_f64() / f64::from(repeats);
    let fastest = (1..samples.len()).min_by_key(|&index| samples[index][rounds / 2]);
    let baseline = fastest.map(|index| (implementations[index].name.to_owned(), seconds(index)));
    Ok(Times { seconds: seconds(0), baseline })
}
