//! Times candidates against each other. Every rank works from the same gathered times, and so decides alike.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Candidate;
use crate::undo::UndoLog;
use crate::{Context, Result};

/// The fewest rounds from which a median is taken.
const MIN_ROUNDS: usize = 3;
const MAX_ROUNDS: usize = 25;

/// After the first rounds, timing stops once each candidate has had about this long, restoring its buffers included.
const BUDGET: Duration = Duration::from_millis(100);

/// The median time of each of the `runnable` candidates on its slowest rank, with its index.
pub(super) fn run(
    ctx: &Context,
    candidates: &[Candidate<'_>],
    runnable: &[usize],
) -> Result<Vec<(Duration, usize)>> {
    // The candidates take turns, so that a change in the machine's speed favours none.
    let undo = UndoLog::new(ctx.heap().clone(), ctx.rank().index(), ctx.world().host_ranks())?;
    let round =
        || runnable.iter().map(|&index| time(ctx, &candidates[index], &undo)).collect::<Result<Vec<_>>>();
    let _warm_up = round()?;
    let (mut samples, start) = (vec![Vec::new(); runnable.len()], Instant::now());
    for rounds in 1..=MAX_ROUNDS {
        for (samples, time) in samples.iter_mut().zip(round()?) {
            samples.push(time);
        }
        if rounds >= MIN_ROUNDS && longest(ctx, start.elapsed())? >= BUDGET * runnable.len() as u32 {
            break;
        }
    }
    let median = |mut samples: Vec<Duration>| {
        samples.sort_unstable();
        samples[samples.len() / 2]
    };
    Ok(samples.into_iter().map(median).zip(runnable.iter().copied()).collect())
}

/// Runs `candidate` once, and takes back what it wrote.
fn time(ctx: &Context, candidate: &Candidate<'_>, undo: &Arc<UndoLog>) -> Result<Duration> {
    ctx.barrier()?;
    let start = Instant::now();
    undo.record(|| candidate.launch())?;
    ctx.synchronize()?;
    let time = longest(ctx, start.elapsed())?;
    undo.restore(|extents| Ok(ctx.all_gather_named("autotune", extents)?.concat()))?;
    ctx.barrier()?;
    Ok(time)
}

/// The longest of the ranks' times.
fn longest(ctx: &Context, own: Duration) -> Result<Duration> {
    Ok(ctx.all_gather(own)?.into_iter().max().unwrap_or_default())
}
