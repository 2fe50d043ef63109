//! Times candidates against each other. Every rank works from the same gathered times, and so decides alike.

use std::time::{Duration, Instant};

use super::Candidate;
use crate::{Context, Result};

/// A median needs so many.
const LEAST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 25;

/// Rounds past the least are run only until each candidate has had about so long.
const BUDGET: Duration = Duration::from_millis(100);

/// The median time of each of the `runnable` candidates on its slowest rank, with its index.
pub(super) fn run(
    ctx: &Context,
    candidates: &[Candidate<'_>],
    runnable: &[usize],
) -> Result<Vec<(Duration, usize)>> {
    // The candidates take turns, so that a change in the machine's speed favours none.
    let round = || runnable.iter().map(|&index| time(ctx, &candidates[index])).collect::<Result<Vec<_>>>();
    let _warm_up = round()?;
    let (mut samples, mut spent) = (vec![Vec::new(); runnable.len()], Duration::ZERO);
    for rounds in 1..=MOST_ROUNDS {
        for (samples, time) in samples.iter_mut().zip(round()?) {
            samples.push(time);
            spent += time;
        }
        if rounds >= LEAST_ROUNDS && spent >= BUDGET * runnable.len() as u32 {
            break;
        }
    }
    let median = |mut samples: Vec<Duration>| {
        samples.sort_unstable();
        samples[samples.len() / 2]
    };
    Ok(samples.into_iter().map(median).zip(runnable.iter().copied()).collect())
}

fn time(ctx: &Context, candidate: &Candidate<'_>) -> Result<Duration> {
    ctx.barrier()?;
    let start = Instant::now();
    candidate.launch()?;
    ctx.synchronize()?;
    Ok(ctx.all_gather(start.elapsed())?.into_iter().max().unwrap_or_default())
}
