//! The threads that share the programs of one launch.
//!
//! The grid is cut into one share for each thread, so that a repeated launch finds its data in the same core's
//! cache. A thread claims its own share piece by piece, then helps with the others. The launching thread goes
//! through the shares in order, so the lowest unfinished program is always running: programs that wait for the
//! same program of another rank cannot deadlock.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Runs a range of programs.
pub(super) type Work<'a> = dyn Fn(Range<u64>) + Sync + 'a;

/// How long a thread spins before it sleeps: several times what waking it costs.
const SPIN: Duration = Duration::from_micros(100);

/// A share is claimed in this many pieces, so that uneven programs still balance.
const PIECES: u64 = 8;

// The gate: workers inside in the low bits, then whether more may enter, then the launch's number.
const INSIDE: u64 = (1 << 20) - 1;
const OPEN: u64 = 1 << 20;
const LAUNCH: u64 = 1 << 21;

/// The most threads in a pool.
pub(super) const MAX_THREADS: usize = 4096;

pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Started by the first launch that needs them.
    workers: OnceLock<Vec<JoinHandle<()>>>,
    turn: Mutex<()>,
}

struct Shared {
    gate: Padded,
    job: UnsafeCell<Option<Job>>,
    /// The next unclaimed program of each share.
    cursors: Box<[Padded]>,
    stop: AtomicBool,
}

// SAFETY: `job` is written only by the holder of `turn` while the gate is shut and empty, and read only inside it.
unsafe impl Sync for Shared {}

#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicU64);

#[derive(Clone, Copy)]
struct Job {
    /// Not truly static: it lives until the last worker has left the gate.
    work: &'static Work<'static>,
    programs: u64,
    share: u64,
    launcher: &'static thread::Thread,
}

impl Pool {
    /// A pool of `threads`, counting the one that launches.
    pub(super) fn new(threads: usize) -> Self {
        let cursors = (0..threads.clamp(1, MAX_THREADS)).map(|_| Padded::default()).collect();
        let shared =
            Shared { gate: Padded::default(), job: UnsafeCell::new(None), cursors, stop: false.into() };
        Self { shared: Arc::new(shared), workers: OnceLock::new(), turn: Mutex::new(()) }
    }

    pub(super) fn threads(&self) -> usize {
        self.shared.cursors.len()
    }

    /// Runs every program once, and returns when all have finished. `work` must not unwind.
    pub(super) fn run(&self, programs: u64, work: &Work<'_>) {
        // Another stream's kernel may hold the pool while it waits for this one.
        let Ok(_turn) = self.turn.try_lock() else { return work(0..programs) };
        let workers = self.workers.get_or_init(|| self.start());
        let shared = &*self.shared;
        let launcher = thread::current();
        let share = programs.div_ceil(self.threads() as u64);
        // SAFETY: this function returns only when every worker has left the gate, and none can enter again.
        let (work, launcher) = unsafe {
            std::mem::transmute::<
                (&Work<'_>, &thread::Thread),
                (&'static Work<'static>, &'static thread::Thread),
            >((work, &launcher))
        };
        let job = Job { work, programs, share, launcher };
        // SAFETY: this thread holds the turn, and the gate is shut and empty.
        unsafe { *shared.job.get() = Some(job) };
        for (index, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(index as u64 * share, Relaxed);
        }
        shared.gate.0.fetch_add(LAUNCH | OPEN, Release);
        workers.iter().take(programs as usize).for_each(|worker| worker.thread().unpark());

        shared.take_part(job, 0);
        // Every program is claimed, so a worker that has not woken yet is not waited for.
        shared.gate.0.fetch_and(!OPEN, AcqRel);
        spin_then_park(|| shared.gate.0.load(Acquire) & INSIDE == 0);
    }

    /// A thread that cannot be started only costs speed: the others take its share.
    fn start(&self) -> Vec<JoinHandle<()>> {
        let spawn = |index| {
            let shared = self.shared.clone();
            thread::Builder::new()
                .name(format!("iris-worker-{index}"))
                .spawn(move || shared.serve(index))
                .ok()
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
    fn serve(&self, index: usize) {
        let mut served = 0;
        loop {
            let is_new = |gate: u64| gate & OPEN != 0 && gate / LAUNCH != served;
            spin_then_park(|| is_new(self.gate.0.load(Relaxed)) || self.stop.load(Acquire));
            if self.stop.load(Acquire) {
                return;
            }
            let Ok(gate) =
                self.gate.0.fetch_update(Acquire, Relaxed, |gate| is_new(gate).then_some(gate + 1))
            else {
                continue;
            };
            served = gate / LAUNCH;
            // SAFETY: this thread is inside the gate.
            let job = unsafe { *self.job.get() }.expect("an open gate has a job");
            self.take_part(job, index);
            let launcher = job.launcher.clone();
            if self.gate.0.fetch_sub(1, Release) & (OPEN | INSIDE) == 1 {
                launcher.unpark();
            }
        }
    }

    fn take_part(&self, job: Job, own: usize) {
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

/// Whoever makes `ready` true must then unpark this thread.
fn spin_then_park(ready: impl Fn() -> bool) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN {
            std::hint::spin_loop();
        } else {
            thread::park();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::sync::atomic::AtomicU32;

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
