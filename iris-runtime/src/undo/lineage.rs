//! Tells the threads that a candidate starts from the rank's other threads.
//!
//! A new thread inherits no thread-local value, but Linux gives it its creator's timer slack: how late a sleep may end. So
//! a candidate runs with a slack of its own, a few microseconds over the usual one.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use rustix::thread::{current_timer_slack, set_current_timer_slack};

/// How many lineages in a row differ in their slack, each by a nanosecond.
const MARKS: u64 = 10_000;

/// A thread, and all that descend from what it runs while it is [marked](Self::mark).
pub(super) struct Lineage {
    root: ThreadId,
    usual_slack: u64,
    slack: u64,
}

impl Lineage {
    pub(super) fn of_this_thread() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let usual_slack = current_timer_slack().unwrap_or(0);
        let slack = usual_slack + 1 + COUNT.fetch_add(1, Ordering::Relaxed) % MARKS;
        Self { root: thread::current().id(), usual_slack, slack }
    }

    /// Says whether the threads that the root starts from now on belong to it. The root calls this.
    pub(super) fn mark(&self, is_marked: bool) {
        // Where the system refuses, the lineage is the root alone.
        let _ =
            set_current_timer_slack(NonZeroU64::new(if is_marked { self.slack } else { self.usual_slack }));
    }

    pub(super) fn has_this_thread(&self) -> bool {
        thread::current().id() == self.root || current_timer_slack() == Ok(self.slack)
    }
}
