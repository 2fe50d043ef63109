//! Makes the worlds of one process use its GPUs one at a time.
//!
//! Ranks size their grids as if their world had the GPU to itself, and each takes a hardware queue. Worlds that a test
//! harness starts side by side would crowd each other out. But an application may keep two worlds on purpose, so a
//! world that waits for the lock never waits for ever.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::driver::Ordinal;
use crate::log;
use crate::{DeviceOptions, lock};

/// When no world has ended for this long, another joins the running ones if they have [`FEW_RANKS`] together.
const SHARE_AFTER: Duration = Duration::from_secs(5);

/// As many as can have four hardware queues each.
const FEW_RANKS: usize = 8;

/// After this long it joins them whatever their size.
const CROWD_AFTER: Duration = Duration::from_secs(60);

static HOLDERS: Mutex<Holders> = Mutex::new(Holders { worlds: Vec::new(), last_release: None });
static CHANGED: Condvar = Condvar::new();

struct Holders {
    worlds: Vec<Holder>,
    last_release: Option<Instant>,
}

struct Holder {
    world: u64,
    /// Its ranks in this process, and how many of them have the lock.
    ranks: usize,
    guards: usize,
    /// The thread that started it, and those of its ranks.
    threads: Vec<ThreadId>,
    ranks_on_gpu: HashMap<Ordinal, Arc<AtomicU64>>,
}

/// One rank's share of its world's lock.
pub(super) struct WorldLock {
    world: u64,
    ranks_on_gpu: Arc<AtomicU64>,
}

impl WorldLock {
    /// Waits for other worlds to end, unless the thread that starts this one belongs to one of them.
    pub(super) fn acquire(options: &DeviceOptions, gpu: Ordinal) -> Self {
        let (world, ranks, start) = (options.origin.world, options.process_ranks, Instant::now());
        let mut holders = lock(&HOLDERS);
        let is_kin = |holder: &Holder| holder.world == world || holder.threads.contains(&options.starter);
        while !holders.worlds.is_empty() && !holders.worlds.iter().any(is_kin) {
            let total = ranks + holders.worlds.iter().map(|holder| holder.ranks).sum::<usize>();
            let left = match options.origin.world_size() == Some(ranks) {
                true => {
                    let since = holders.last_release.map_or(start, |release| release.max(start));
                    if total <= FEW_RANKS { SHARE_AFTER } else { CROWD_AFTER }.saturating_sub(since.elapsed())
                }
                // The ranks in other processes are waiting for this one, and would time out.
                false => SHARE_AFTER.min(options.timeout / 2).saturating_sub(start.elapsed()),
            };
            if left.is_zero() {
                log::info!(options.origin, Device, "sharing the GPUs with another world of this process");
                break;
            }
            holders = CHANGED.wait_timeout(holders, left).unwrap_or_else(PoisonError::into_inner).0;
        }

        let index = holders.worlds.iter().position(|holder| holder.world == world).unwrap_or_else(|| {
            let threads = vec![options.starter];
            holders.worlds.push(Holder { world, ranks, guards: 0, threads, ranks_on_gpu: HashMap::new() });
            CHANGED.notify_all();
            holders.worlds.len() - 1
        });
        let holder = &mut holders.worlds[index];
        holder.guards += 1;
        holder.threads.push(thread::current().id());
        let ranks_on_gpu = holder.ranks_on_gpu.entry(gpu).or_default().clone();
        ranks_on_gpu.fetch_add(1, Relaxed);
        Self { world, ranks_on_gpu }
    }

    /// How many of the world's ranks in this process have this rank's GPU. It is final once they have all started.
    #[inline]
    pub(super) fn ranks_on_gpu(&self) -> u64 {
        self.ranks_on_gpu.load(Relaxed)
    }
}

impl Drop for WorldLock {
    fn drop(&mut self) {
        let mut holders = lock(&HOLDERS);
        let Some(index) = holders.worlds.iter().position(|holder| holder.world == self.world) else { return };
        holders.worlds[index].guards -= 1;
        if holders.worlds[index].guards == 0 {
            holders.worlds.swap_remove(index);
            holders.last_release = Some(Instant::now());
            CHANGED.notify_all();
        }
    }
}
