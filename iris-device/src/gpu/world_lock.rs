//! Makes the worlds of one process use its GPUs one at a time.
//!
//! Ranks size their grids as if their world had the GPU to itself, and each takes a hardware queue. So worlds that a
//! test harness starts side by side would leave each other no room. But an application may keep two worlds on purpose,
//! so a world never waits for the lock for ever.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::Duration;

use iris_base::Pace;
use iris_observe::log;
use parking_lot::Mutex;

use super::driver::Ordinal;
use crate::options::DeviceOptions;

/// Once no world has ended for this long, a new world stops waiting, if all the worlds have at most [`FEW_RANKS`].
const SHARE_AFTER: Duration = Duration::from_secs(5);

/// This many ranks can have four hardware queues each.
const FEW_RANKS: usize = 8;

/// As [`SHARE_AFTER`], for worlds of any size.
const CROWD_AFTER: Duration = Duration::from_secs(60);

const PACE: Pace = Pace::sleeping(Duration::from_millis(5));

static RUNNING: Mutex<Running> = Mutex::new(Running { worlds: BTreeMap::new(), ended: 0 });

struct Running {
    worlds: BTreeMap<u64, RunningWorld>,
    /// How many worlds have ended so far.
    ended: u64,
}

#[derive(Default)]
struct RunningWorld {
    /// The world's ranks in this process, and how many of them have a [`WorldLock`].
    ranks: usize,
    locks: usize,
    /// The thread that started the world, and those of its ranks.
    threads: Vec<ThreadId>,
    ranks_on_gpu: HashMap<Ordinal, Arc<AtomicU64>>,
}

/// One rank's share of its world's lock.
pub(super) struct WorldLock {
    world: u64,
    ranks_on_gpu: Arc<AtomicU64>,
}

impl WorldLock {
    /// Waits for other worlds to end, unless the thread that starts this world belongs to one of them.
    pub(super) fn acquire(options: &DeviceOptions, gpu: Ordinal) -> Self {
        let (world, ranks) = (log::world_id(options.origin), options.process_ranks);
        let is_related =
            |(&id, other): (&u64, &RunningWorld)| id == world || other.threads.contains(&options.starter);
        let lock_if_free =
            || Some(RUNNING.lock()).filter(|it| it.worlds.is_empty() || it.worlds.iter().any(is_related));
        // The count of ended worlds that was last seen, and this wait's age when that count last changed.
        let (mut ended, mut last_end) = (0, Duration::ZERO);
        let check_limit = |waited| {
            let running = RUNNING.lock();
            if running.ended != ended {
                (ended, last_end) = (running.ended, waited);
            }
            let total = ranks + running.worlds.values().map(|other| other.ranks).sum::<usize>();
            let limit = match options.origin.world_size() == Some(ranks) {
                true => last_end + if total <= FEW_RANKS { SHARE_AFTER } else { CROWD_AFTER },
                // The ranks in other processes are waiting for this one, and would time out.
                false => SHARE_AFTER.min(options.timeout / 2),
            };
            if waited < limit { Ok(()) } else { Err(()) }
        };
        let mut running = PACE.wait(lock_if_free, check_limit).unwrap_or_else(|()| {
            log::info!(options.origin, Device, "sharing the GPUs with another world of this process");
            RUNNING.lock()
        });

        let new = || RunningWorld { ranks, threads: vec![options.starter], ..RunningWorld::default() };
        let own = running.worlds.entry(world).or_insert_with(new);
        own.locks += 1;
        own.threads.push(thread::current().id());
        let ranks_on_gpu = own.ranks_on_gpu.entry(gpu).or_default().clone();
        ranks_on_gpu.fetch_add(1, Relaxed);
        Self { world, ranks_on_gpu }
    }

    /// How many of the world's ranks in this process use this rank's GPU. It is final once they have all started.
    #[inline]
    pub(super) fn ranks_on_gpu(&self) -> u64 {
        self.ranks_on_gpu.load(Relaxed)
    }
}

impl Drop for WorldLock {
    fn drop(&mut self) {
        let mut running = RUNNING.lock();
        let Some(own) = running.worlds.get_mut(&self.world) else { return };
        own.locks -= 1;
        if own.locks == 0 {
            running.worlds.remove(&self.world);
            running.ended += 1;
        }
    }
}
