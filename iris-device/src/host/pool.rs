//! The threads that share the programs of one launch.
//!
//! The grid is cut into one share for each thread, so that a repeated launch finds its data in the same core's
//! cache. A thread claims its own share piece by piece, and then helps with the others. The launching thread goes
//! through the shares in order, so the lowest unfinished program is always running. Programs that wait for the same
//! program of another rank therefore cannot deadlock.

use std::cell::UnsafeCell;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use iris_base::Pace;

/// Runs a range of programs.
pub(super) type Work<'a> = dyn Fn(Range<u64>) + Sync + 'a;

/// How long a thread spins before it sleeps: several times what waking it costs.
const SPIN: Duration = Duration::from_micros(100);

/// A share is claimed in this many pieces, so that uneven programs still balance.
const PIECES: u64 = 8;

const MAX_THREADS: usize = 4096;

// The fields of the pool's state word: the number of workers that have joined the job and not left it, whether more
// may join, and the job's number.
const JOINED: u64 = (1 << 20) - 1;
const OPEN: u64 = 1 << 20;
const JOB_NUMBER: u64 = 1 << 21;

pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Started by the first launch that needs them.
    workers: OnceLock<Vec<JoinHandle<()>>>,
    /// Held by the thread whose launch is using the pool.
    in_use: parking_lot::Mutex<()>,
}

#[derive(Default)]
struct Shared {
    state: CacheLine,
    job: UnsafeCell<Option<Job>>,
    /// The next unclaimed program of each share.
    cursors: Box<[CacheLine]>,
    stop: AtomicBool,
}

// SAFETY: the holder of `in_use` writes `job` only while no worker has joined or can join. Workers read it only after
// joining.
unsafe impl Sync for Shared {}

#[derive(Default)]
#[repr(align(128))]
struct CacheLine(AtomicU64);

struct Job {
    /// The lifetime is erased. The closure lives until the last worker has left the job.
    work: &'static Work<'static>,
    programs: u64,
    /// The number of programs in each share.
    share: u64,
    launcher: Thread,
}

impl Pool {
    /// A pool of `threads`, counting the one that launches.
    pub(super) fn new(threads: usize) -> Self {
        let cursors = (0..threads.clamp(1, MAX_THREADS)).map(|_| CacheLine::default()).collect();
        Self {
            shared: Arc::new(Shared { cursors, ..Shared::default() }),
            workers: OnceLock::new(),
            in_use: ().into(),
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Runs every program once, and returns when all have finished. `work` must not unwind.
    pub(super) fn run(&self, programs: u64, work: &Work<'_>) {
        // Do not wait for the pool: the kernel that has it, on another stream, may be waiting for this one.
        let Some(_in_use) = self.in_use.try_lock() else { return work(0..programs) };
        let (shared, workers) = (&*self.shared, self.workers.get_or_init(|| self.start()));
        let share = programs.div_ceil(self.threads() as u64);
        // SAFETY: this function returns only when every worker has left the job, and none can join it again.
        let work = unsafe { std::mem::transmute::<&Work<'_>, &'static Work<'static>>(work) };
        let job = Job { work, programs, share, launcher: thread::current() };
        // SAFETY: this thread holds `in_use`, and the last job has ended.
        let job = &*unsafe { &mut *shared.job.get() }.insert(job);
        for (index, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(index as u64 * share, Relaxed);
        }
        shared.state.0.fetch_add(JOB_NUMBER | OPEN, Release);
        workers.iter().take(programs as usize).for_each(|worker| worker.thread().unpark());

        shared.claim_and_run(job, 0);
        // Every program is claimed, so a worker that has not woken yet is not waited for.
        shared.state.0.fetch_and(!OPEN, AcqRel);
        spin_then_park(|| shared.state.0.load(Acquire) & JOINED == 0);
    }

    /// Starts the workers. One that cannot be started only costs speed, because the others take its share.
    fn start(&self) -> Vec<JoinHandle<()>> {
        let spawn = |index| {
            let (shared, name) = (self.shared.clone(), format!("iris-worker-{index}"));
            thread::Builder::new().name(name).spawn(move || shared.serve(index)).ok()
        };
        (1..self.threads()).map_while(spawn).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Release);
        for worker in self.workers.take().into_iter().flatten() {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    /// The loop of the worker that owns the share at `index`.
    fn serve(&self, index: usize) {
        let (state, mut last_job) = (&self.state.0, 0);
        loop {
            let has_new_job = |state: u64| state & OPEN != 0 && state / JOB_NUMBER != last_job;
            spin_then_park(|| has_new_job(state.load(Relaxed)) || self.stop.load(Acquire));
            if self.stop.load(Acquire) {
                return;
            }
            let join = |state| has_new_job(state).then_some(state + 1);
            let Ok(joined) = state.fetch_update(Acquire, Relaxed, join) else { continue };
            last_job = joined / JOB_NUMBER;
            // SAFETY: this thread has joined the job, and does not use the reference after leaving it.
            let job = unsafe { &*self.job.get() }.as_ref().expect("an open pool has a job");
            self.claim_and_run(job, index);
            let launcher = job.launcher.clone();
            if state.fetch_sub(1, Release) & (OPEN | JOINED) == 1 {
                launcher.unpark();
            }
        }
    }

    /// Runs pieces until none is left, starting with the share at `own`.
    fn claim_and_run(&self, job: &Job, own: usize) {
        let piece = job.share.div_ceil(PIECES);
        for index in (own..self.cursors.len()).chain(0..own) {
            let cursor = &self.cursors[index].0;
            let end = ((index as u64 + 1) * job.share).min(job.programs);
            while cursor.load(Relaxed) < end {
                let start = cursor.fetch_add(piece, Relaxed);
                if start < end {
                    (job.work)(start..(start + piece).min(end));
                }
            }
        }
    }
}

/// Waits until `is_ready`. The thread that makes it true must then unpark this one.
fn spin_then_park(is_ready: impl Fn() -> bool) {
    let pace = Pace { spin_for: SPIN, ..Pace::sleeping(Duration::ZERO) };
    let Ok(()) =
        pace.wait_with_sleep(|| is_ready().then_some(()), |_| Ok::<_, Infallible>(()), |_| thread::park());
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::AtomicU32;
    use std::sync::{Barrier, Mutex};

    use super::*;

    #[test]
    fn every_program_runs_once() {
        for threads in [1, 2, 3, 8] {
            let pool = Pool::new(threads);
            for programs in (1..70).chain([1000, 4099]) {
                let runs: Vec<_> = (0..programs).map(|_| AtomicU32::new(0)).collect();
                pool.run(programs, &|range| range.for_each(|i| _ = runs[i as usize].fetch_add(1, Relaxed)));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{programs} on {threads}");
            }
        }
    }

    #[test]
    fn sleeping_workers_wake() {
        let pool = Pool::new(3);
        for _ in 0..3 {
            let (together, seen) = (Barrier::new(3), Mutex::new(HashSet::new()));
            pool.run(3, &|_| {
                seen.lock().unwrap().insert(thread::current().id());
                together.wait();
            });
            assert_eq!(seen.into_inner().unwrap().len(), 3);
            thread::sleep(SPIN * 20);
        }
    }

    #[test]
    fn a_launch_does_not_wait_for_a_pool_that_waits_for_it() {
        let (pool, entered, released) = (Pool::new(2), Barrier::new(2), AtomicU32::new(0));
        thread::scope(|scope| {
            scope.spawn(|| {
                pool.run(1, &|_| {
                    entered.wait();
                    while released.load(Acquire) < 5 {
                        thread::yield_now();
                    }
                })
            });
            entered.wait();
            pool.run(5, &|range| _ = released.fetch_add(range.count() as u32, Release));
        });
        assert_eq!(released.into_inner(), 5);
    }
}
