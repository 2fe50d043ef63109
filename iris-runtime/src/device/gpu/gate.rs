//! Keeps loads and frees apart from waiting kernels.
//!
//! A driver may make a load, a free or a new stream wait for every kernel of the context, and hold up other
//! threads' launches meanwhile. If one of those kernels waits for such a launch, nothing moves. So:
//!
//! - A free that finds a waiting kernel is put off. It never waits.
//! - A load waits outside the driver, where it holds up nobody, until the waiting kernels have finished.
//! - From when a load is foreseen, the first waiting kernel is held back until it is done.
//!
//! That leaves a running kernel which waits for the very kernel that is to be loaded. The load then fails, with the
//! remedy, shortly before the wait would time out.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::driver::{Call, Driver, RawStream};
use crate::device::DeviceError;
use crate::device::error::Result;
use crate::device::lock;
use crate::device::monitor::Monitor;
use crate::log;

const POLL: Duration = Duration::from_micros(200);
const WARN_AFTER: Duration = Duration::from_secs(2);

/// One for each context. Its methods need that context to be bound.
#[derive(Default)]
pub(super) struct Gate {
    state: Mutex<State>,
    loaded: Condvar,
}

#[derive(Default)]
struct State {
    streams: Vec<Arc<Tracked>>,
    foreseen_loads: usize,
    /// In the order in which they must run.
    frees: Vec<Free>,
}

/// Something to free, once `is_due`.
pub(super) struct Free {
    pub is_due: Box<dyn Fn() -> bool + Send>,
    pub run: Box<dyn FnOnce() + Send>,
}

/// A stream, and its launches of kernels that can wait.
pub(super) struct Tracked {
    pub raw: RawStream,
    /// The application has the handle, so the stream may be capturing, or replaying a graph of waiting kernels.
    exposed: AtomicBool,
    admitted: AtomicU64,
    submitted: AtomicU64,
    finished: AtomicU64,
}

impl Tracked {
    pub(super) fn expose(&self) -> RawStream {
        self.exposed.store(true, Release);
        self.raw
    }

    pub(super) fn is_capturing(&self, driver: &dyn Driver) -> Call<bool> {
        Ok(self.exposed.load(Acquire) && driver.is_capturing(self.raw)?)
    }

    pub(super) fn synchronize(&self, driver: &dyn Driver) -> Call {
        let submitted = self.submitted.load(Acquire);
        driver.synchronize(self.raw)?;
        self.finished.fetch_max(submitted, Release);
        Ok(())
    }

    /// A stream that answers with an error runs nothing any more.
    fn may_be_waiting(&self, driver: &dyn Driver) -> bool {
        let admitted = self.admitted.load(Relaxed);
        if self.finished.load(Acquire) == admitted && !self.exposed.load(Acquire) {
            return false;
        }
        if self.submitted.load(Acquire) != admitted {
            return true;
        }
        // A query would end the capture.
        if self.is_capturing(driver).unwrap_or(false) {
            return false;
        }
        let is_idle = driver.is_idle(self.raw).unwrap_or(true);
        if is_idle {
            self.finished.fetch_max(admitted, Release);
        }
        !is_idle
    }
}

impl State {
    fn is_clear(&self, driver: &dyn Driver) -> bool {
        !self.streams.iter().any(|stream| stream.may_be_waiting(driver))
    }

    fn run_frees(&mut self) {
        self.frees.extract_if(.., |free| (free.is_due)()).for_each(|free| (free.run)());
    }
}

impl Gate {
    /// Adds a new stream, which stays until the process ends.
    pub(super) fn add_stream(&self, raw: RawStream) {
        let [admitted, submitted, finished] = [0; 3].map(AtomicU64::new);
        lock(&self.state).streams.push(Arc::new(Tracked {
            raw,
            exposed: false.into(),
            admitted,
            submitted,
            finished,
        }));
    }

    /// The oldest stream that nobody holds. Drivers deal their hardware queues to streams in turn, so those in use
    /// then share as few as they can.
    pub(super) fn take_stream(&self) -> Option<Arc<Tracked>> {
        let state = lock(&self.state);
        let stream = state.streams.iter().find(|stream| Arc::strong_count(stream) == 1)?;
        stream.exposed.store(false, Release);
        Some(stream.clone())
    }

    /// How many streams are held, and how many there are.
    pub(super) fn count_streams(&self) -> (usize, usize) {
        let streams = &lock(&self.state).streams;
        (streams.iter().filter(|stream| Arc::strong_count(stream) > 1).count(), streams.len())
    }

    /// Launches a kernel that can wait.
    pub(super) fn admit<T>(&self, driver: &dyn Driver, stream: &Tracked, launch: impl FnOnce() -> T) -> T {
        // If a kernel is waiting already, it may be waiting for this one.
        let is_held = |state: &mut State| state.foreseen_loads > 0 && state.is_clear(driver);
        let state =
            self.loaded.wait_while(lock(&self.state), is_held).unwrap_or_else(PoisonError::into_inner);
        stream.admitted.fetch_add(1, Relaxed);
        // A launch blocks when the driver's queue is full, and the kernel at its head may need another rank's.
        drop(state);
        let outcome = launch();
        stream.submitted.fetch_add(1, Release);
        outcome
    }

    /// Holds back waiting kernels while `prepare` compiles a kernel and loads it.
    pub(super) fn foresee<T>(&self, prepare: impl FnOnce() -> T) -> T {
        struct Foreseen<'a>(&'a Gate);
        impl Drop for Foreseen<'_> {
            fn drop(&mut self) {
                lock(&self.0.state).foreseen_loads -= 1;
                self.0.loaded.notify_all();
            }
        }
        lock(&self.state).foreseen_loads += 1;
        let _foreseen = Foreseen(self);
        prepare()
    }

    /// Runs `work`, which must not use the gate, while no kernel of the context is waiting.
    pub(super) fn when_clear<T>(
        &self,
        driver: &dyn Driver,
        monitor: &Monitor,
        action: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let (start, mut has_warned) = (Instant::now(), false);
        let patience = monitor.settings().timeout / 10 * 9;
        loop {
            let mut state = lock(&self.state);
            if state.is_clear(driver) {
                state.run_frees();
                return work();
            }
            drop(state);
            monitor.check()?;
            let blocked = || DeviceError::BehindWait { action: action.into() };
            if start.elapsed() > patience {
                return Err(blocked());
            }
            if start.elapsed() > WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                log::warn!(monitor, Device, "still waiting: {}", blocked());
            }
            std::thread::sleep(POLL);
        }
    }

    /// Frees now if it can, and otherwise at the next load or free that finds the context clear. The last rank's
    /// teardown is one.
    pub(super) fn free(&self, driver: &dyn Driver, free: Free) {
        let mut state = lock(&self.state);
        state.frees.push(free);
        if state.is_clear(driver) {
            state.run_frees();
        }
    }
}
