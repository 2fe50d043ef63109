//! How the host waits for a word that another program will write: spin, then yield, then sleep.

use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{hint, ptr, thread};

use super::running_ns;
use crate::abi::{Environment, LONG_WAIT_NS, Status, warning_after_ns};

/// How often a wait polls before its first [`Backoff::pause`]: a few microseconds, enough for a peer that is running.
pub(crate) const SPINS: u32 = 128;

/// Until then a wait only yields, which costs no latency when the core has nothing else to run.
const YIELD_NS: u64 = 2_000_000;

const LONGEST_SLEEP_NS: u64 = 2_000_000;

/// As [`Backoff::wait_until`], with the usual deadline.
///
/// # Safety
///
/// `environment.status` is the address of a live [`Status`].
pub unsafe fn wait_until(environment: &Environment, is_done: impl FnMut() -> bool) -> bool {
    // SAFETY: the caller's promise.
    unsafe { Backoff::new(true).wait_until(environment, is_done) }
}

/// The slow part of one wait.
#[derive(Debug)]
#[repr(transparent)]
pub struct Backoff {
    /// The time of the first pause, or zero until then, and [`NO_DEADLINE`](Self::NO_DEADLINE).
    pub(crate) state: u64,
}

impl Backoff {
    /// The bit that marks a wait which may last for ever.
    const NO_DEADLINE: u64 = 1 << 63;

    /// For a wait that is about to start.
    pub fn new(has_deadline: bool) -> Self {
        Self { state: if has_deadline { 0 } else { Self::NO_DEADLINE } }
    }

    /// Polls until `is_done`, as compiled CPU code does. False if the wait gave up: see [`pause`](Self::pause).
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    pub unsafe fn wait_until(mut self, environment: &Environment, mut is_done: impl FnMut() -> bool) -> bool {
        for _ in 0..SPINS {
            if is_done() {
                return true;
            }
            hint::spin_loop();
        }
        loop {
            // SAFETY: the caller's promise.
            let may_go_on = unsafe { self.pause(environment) };
            if is_done() {
                return true;
            }
            if !may_go_on {
                return false;
            }
        }
    }

    /// Lets other threads run, for longer as the wait grows older.
    ///
    /// False means give up: the deadline has passed, the host has aborted, or this rank has faulted already.
    /// Poll once more first, since a peer may have signalled just before it left.
    ///
    /// # Safety
    ///
    /// `environment.status` is the address of a live [`Status`].
    pub unsafe extern "C" fn pause(&mut self, environment: &Environment) -> bool {
        let now = running_ns();
        if self.state & !Self::NO_DEADLINE == 0 {
            self.state |= now;
        }
        let waited = now - (self.state & !Self::NO_DEADLINE);
        // SAFETY: the caller's promise.
        if unsafe { must_give_up(environment, waited, self.state & Self::NO_DEADLINE == 0) } {
            return false;
        }
        if waited < YIELD_NS {
            thread::yield_now();
        } else {
            thread::sleep(Duration::from_nanos((waited / 32).min(LONGEST_SLEEP_NS)));
        }
        true
    }
}

/// Tells whether a hand-written spin gets anywhere, from digests of what its rounds have read.
///
/// It keeps one digest, and the loop is stalled for as long as that one comes back. So a loop that looks at several
/// flags in turn stalls too.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Stall {
    /// When `digest` was taken. Zero if none has been.
    pub(crate) since: u64,
    pub(crate) digest: u64,
    /// How many checks in a row have found another.
    pub(crate) misses: u64,
}

impl Stall {
    /// After more misses than this, the loop has moved on. It is enough for one flag for each rank of a host.
    pub(crate) const LONGEST_CYCLE: u64 = 256;

    /// A lock that is held for less than this is not worth giving up the core for.
    const YIELD_AFTER_NS: u64 = 20_000;

    /// False means give up, as from [`Backoff::pause`]. It never sleeps, since the loop may have work of its own.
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
        !unsafe { must_give_up(environment, waited, true) }
    }
}

/// It also tells the host of a long wait.
///
/// # Safety
///
/// `environment.status` is the address of a live [`Status`].
unsafe fn must_give_up(environment: &Environment, waited_ns: u64, has_deadline: bool) -> bool {
    // SAFETY: the caller's promise.
    let status = unsafe { &*ptr::with_exposed_provenance::<Status>(environment.status as usize) };
    if waited_ns >= LONG_WAIT_NS {
        status.long_wait.store(1, Ordering::Relaxed);
    }
    if has_deadline && waited_ns >= warning_after_ns(environment.timeout_ns).max(LONG_WAIT_NS) {
        status.overdue_wait.store(1, Ordering::Relaxed);
    }
    status.abort.load(Ordering::Acquire) | environment.fault_claim.load(Ordering::Relaxed) != 0
        || has_deadline && waited_ns >= environment.timeout_ns
}
