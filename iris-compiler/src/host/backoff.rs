//! The slow part of a kernel's waits on the CPU: pausing, and deciding when to give up.

use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{ptr, thread};

use iris_base::{Pace, running_ns, warning_after};

use crate::abi::{Environment, LONG_WAIT_NS, Status};

/// The state of one wait. It is a single word, because compiled code keeps it.
#[derive(Debug)]
#[repr(transparent)]
pub struct Backoff {
    /// The time of the first pause, or zero until then, plus the [`NO_DEADLINE`](Self::NO_DEADLINE) bit.
    pub(crate) state: u64,
}

impl Backoff {
    /// The bit that marks a wait which may last for ever.
    const NO_DEADLINE: u64 = 1 << 63;

    /// The state of a wait that is about to start.
    pub fn new(has_deadline: bool) -> Self {
        Self { state: if has_deadline { 0 } else { Self::NO_DEADLINE } }
    }

    /// Polls until `is_done`, as compiled CPU code does. Returns false if the wait gave up.
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    pub unsafe fn wait_until(self, environment: &Environment, mut is_done: impl FnMut() -> bool) -> bool {
        // SAFETY: the caller's promise.
        let check = |waited| unsafe { self.may_continue(environment, waited) }.then_some(()).ok_or(());
        Pace::MEMORY.wait(|| is_done().then_some(()), check).is_ok()
    }

    /// Lets other threads run, for longer as the wait grows older. Returns false if the wait must give up. The caller
    /// must then poll once more, because a peer may have signalled just before it left.
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    pub(crate) unsafe extern "C" fn pause(&mut self, environment: &Environment) -> bool {
        let now = running_ns();
        if self.state & !Self::NO_DEADLINE == 0 {
            self.state |= now;
        }
        let waited = Duration::from_nanos(now - (self.state & !Self::NO_DEADLINE));
        // SAFETY: the caller's promise.
        if !unsafe { self.may_continue(environment, waited) } {
            return false;
        }
        Pace::MEMORY.pause(waited);
        true
    }

    /// Returns false if the deadline has passed, the host has aborted, or this rank has faulted already. It also tells
    /// the host when the wait has become long or overdue.
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    unsafe fn may_continue(&self, environment: &Environment, waited: Duration) -> bool {
        // SAFETY: the caller's promise.
        let status = unsafe { &*ptr::with_exposed_provenance::<Status>(environment.status as usize) };
        let timeout = Duration::from_nanos(environment.timeout_ns);
        let has_deadline = self.state & Self::NO_DEADLINE == 0;
        if waited >= Duration::from_nanos(LONG_WAIT_NS) {
            status.long_wait.store(1, Ordering::Relaxed);
            if has_deadline && waited >= warning_after(timeout) {
                status.overdue_wait.store(1, Ordering::Relaxed);
            }
        }
        let stop = status.abort.load(Ordering::Acquire) | environment.fault_claim.load(Ordering::Relaxed);
        stop == 0 && !(has_deadline && waited >= timeout)
    }
}

/// Detects that a hand-written spin loop makes no progress, from digests of what its iterations have read.
///
/// It keeps one digest, and counts the loop as stalled for as long as that digest keeps coming back. So it also catches
/// a loop that polls several flags in turn.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Stall {
    /// When `digest` was taken. Zero if none has been.
    pub(crate) since: u64,
    pub(crate) digest: u64,
    /// How many checks in a row have seen a different digest.
    pub(crate) misses: u64,
}

impl Stall {
    /// After this many misses the loop has moved on, and a new digest is taken. It allows one flag for each rank of a
    /// host.
    pub(crate) const LONGEST_CYCLE: u64 = 256;

    /// A lock that is held for less than this is not worth giving up the core for.
    const YIELD_AFTER_NS: u64 = 20_000;

    /// Checks the loop after an iteration that read `digest`, and returns false if it must give up. It never sleeps,
    /// because the loop may have work of its own.
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    pub unsafe extern "C" fn check(&mut self, digest: u64, environment: &Environment) -> bool {
        let now = running_ns();
        if self.since == 0 || self.misses >= Self::LONGEST_CYCLE {
            (self.since, self.digest) = (now, digest);
        }
        let is_stalled = digest == self.digest;
        self.misses = if is_stalled { 0 } else { self.misses + 1 };
        let waited = if is_stalled { now - self.since } else { 0 };
        if waited >= Self::YIELD_AFTER_NS {
            thread::yield_now();
        }
        // SAFETY: the caller's promise.
        unsafe { Backoff::new(true).may_continue(environment, Duration::from_nanos(waited)) }
    }
}
