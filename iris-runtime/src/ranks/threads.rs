//! Ranks as threads of this process.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::thread;

use iris_device::DeviceError;
use iris_race::Observer;
use iris_world::{Membership, WorldError};
use parking_lot::Mutex;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::log;
use crate::settings::Settings;

/// As much as a main thread has, so that a program behaves alike as a thread and as a process.
const STACK_BYTES: usize = 8 << 20;

/// Runs `body` on each of `world_size` ranks, as up to 128 threads, and returns their results in order of rank.
///
/// If a rank returns an error or panics, the others' waits end, and the first cause is returned. So is the fault of
/// a last kernel that no call waited for.
///
/// ```
/// # extern crate iris_runtime as iris;
/// let sums = iris::run_ranks(3, |ctx| Ok(ctx.all_gather(ctx.rank().index())?.iter().sum::<usize>()))?;
/// assert_eq!(sums, [3, 3, 3]);
/// # Ok::<(), iris::Error>(())
/// ```
pub fn run_ranks<T: Send>(world_size: usize, body: impl Fn(&Context) -> Result<T> + Sync) -> Result<Vec<T>> {
    run_ranks_with(Settings::from_env()?, world_size, body)
}

/// As [`run_ranks`], with `settings` in place of the environment's.
pub fn run_ranks_with<T: Send>(
    settings: Settings,
    world_size: usize,
    body: impl Fn(&Context) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    // Only this closure knows `T`, so the caller's crate does not compile the rest.
    let results = Mutex::new(Vec::new());
    let run = |ctx: &Context| {
        let (result, mut results) = (body(ctx)?, results.lock());
        results.resize_with(world_size, || None);
        results[ctx.rank().index()] = Some(result);
        Ok(())
    };
    run_threads(&settings, world_size, &run).map_err(|(_, error)| error)?;
    Ok(results.into_inner().into_iter().flatten().collect())
}

/// Runs `body` on each rank. An error comes with the rank that returned it, unless no rank started.
pub(crate) fn run_threads(
    settings: &Settings,
    world_size: usize,
    body: &(dyn Fn(&Context) -> Result<()> + Sync),
) -> Result<(), (Option<usize>, Error)> {
    log::start(settings).map_err(|error| (None, error.into()))?;
    let memberships = Membership::for_threads(world_size).map_err(|error| (None, error.into()))?;
    let (supervisor, starter) = (memberships[0].supervisor(), thread::current().id());
    let run = |membership| match Context::new(membership, settings.clone(), starter) {
        Ok(ctx) => (run_rank(&ctx, body), Some(ctx)),
        Err(error) => (Err(error), None),
    };
    // Every context outlives every rank, so no heap is freed while a peer's kernel still writes to it.
    let (outcomes, _contexts): (Vec<_>, Vec<_>) = thread::scope(|scope| {
        let start = |membership: Membership| {
            let rank = membership.rank();
            let thread = thread::Builder::new().name(format!("rank {rank}")).stack_size(STACK_BYTES);
            thread.spawn_scoped(scope, move || run(membership)).map_err(|error| {
                let failure = WorldError::system("start a rank's thread")(error);
                supervisor.fail(rank, &failure);
                failure
            })
        };
        let threads: Vec<_> = memberships.into_iter().map(start).collect();
        let finish = |thread: Result<thread::ScopedJoinHandle<_>, WorldError>| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(failure) => (Err(failure.into()), None),
        };
        threads.into_iter().map(finish).unzip()
    });
    // A race wins over an earlier failure, which is most often about a wrong value that the race caused.
    let raced =
        outcomes.iter().position(|outcome| matches!(outcome, Err(Error::Device(DeviceError::Race(_)))));
    if let Some(first) = raced.or(supervisor.first_to_fail())
        && let Err(error) = &outcomes[first]
    {
        return Err((Some(first), error.clone()));
    }
    outcomes
        .into_iter()
        .enumerate()
        .try_for_each(|(rank, outcome)| outcome.map_err(|error| (Some(rank), error)))
}

/// Runs `body`, tells the peers how it ended, and leaves the world.
pub(crate) fn run_rank(ctx: &Context, body: &dyn Fn(&Context) -> Result<()>) -> Result<()> {
    let world = ctx.world();
    // Unwind safety: after a panic the context is only told of it, and then dropped.
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(ctx))).unwrap_or_else(|payload| {
        Err(WorldError::Panicked { rank: world.rank(), message: panic_message(&*payload) }.into())
    });
    if let Err(error) = &outcome {
        world.fail(error.clone());
    }
    // The caller gets a kernel's failure that no call has returned.
    let unreturned = world.leave().then(|| world.check()).and_then(Result::err).map(Error::from);
    let race =
        ctx.heap().observer().and_then(Observer::race).map(|race| DeviceError::Race(race.clone()).into());
    race.or(unreturned).map_or(outcome, Err)
}

fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or_default().into()
}
