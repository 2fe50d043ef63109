//! Times several ways of doing one thing, in turns, so that a change in the machine's speed reaches all alike.

use std::time::{Duration, Instant};

use iris::Context;

use super::Result;

/// A sample repeats the work until it takes about this long, which hides the clock and the ranks' skew.
const SAMPLE: Duration = Duration::from_millis(1);

/// Rounds go on for about this long, within the limits of [`ROUNDS`].
const RACE: Duration = Duration::from_millis(600);

const ROUNDS: [u32; 2] = [11, 101];

/// One way of doing the work.
pub struct Contender<'a> {
    pub name: String,
    /// Does the work once, which leaves the caches as its own repeats do, and then times that many repeats.
    pub time: Box<dyn Fn(u32) -> Result<Duration> + 'a>,
}

impl<'a> Contender<'a> {
    /// Work that `queue` puts on the default stream.
    pub fn on_stream(ctx: &'a Context, name: &str, queue: impl Fn() -> Result<()> + 'a) -> Self {
        let time = move |repeats| {
            queue()?;
            ctx.default_stream().synchronize()?;
            let start = Instant::now();
            (0..repeats).try_for_each(|_| queue())?;
            ctx.default_stream().synchronize()?;
            Ok(start.elapsed())
        };
        Self { name: name.into(), time: Box::new(time) }
    }
}

/// For each contender, the median over the rounds of the slowest rank's seconds for one repeat. Collective.
///
/// The first contender's speed sets the length of the race. All ranks run the same contender at the same time.
pub fn race(ctx: &Context, contenders: &[Contender]) -> Result<Vec<f64>> {
    let sample = |contender: &Contender, repeats| -> Result<Duration> {
        ctx.barrier()?;
        Ok(ctx.all_gather((contender.time)(repeats)?)?.into_iter().max().unwrap_or_default())
    };
    let mut repeats = 1;
    // The lesser of two, so that one interruption does not leave the samples short.
    while sample(&contenders[0], repeats)?.min(sample(&contenders[0], repeats)?) < SAMPLE {
        repeats *= 2;
    }
    let round = sample(&contenders[0], repeats)? * contenders.len() as u32;
    let rounds = (RACE.div_duration_f64(round) as u32).clamp(ROUNDS[0], ROUNDS[1]);

    let mut samples = vec![Vec::new(); contenders.len()];
    for round in 0..rounds as usize {
        // Backwards every other round, so that none always follows the same rival.
        for turn in 0..contenders.len() {
            let index = if round % 2 == 0 { turn } else { contenders.len() - 1 - turn };
            samples[index].push(sample(&contenders[index], repeats)?);
        }
    }
    let median = |mut samples: Vec<Duration>| *samples.select_nth_unstable(rounds as usize / 2).1;
    Ok(samples.into_iter().map(|samples| median(samples).as_secs_f64() / f64::from(repeats)).collect())
}
