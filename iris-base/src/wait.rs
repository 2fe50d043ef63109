//! The one way in which host code waits for another thread, process or device: spin, then yield, then sleep.

use std::marker::PhantomData;
use std::time::Duration;
use std::{hint, thread};

use crate::running_ns;

/// The longest that any wait may sleep between two polls. A [`Stopwatch`] takes a much longer gap for a stop.
pub const MAX_SLEEP: Duration = Duration::from_millis(100);

/// Linux rounds a shorter sleep up to about this.
const MIN_SLEEP: Duration = Duration::from_micros(50);

/// A wait sleeps for one part in this many of its age, so it notices its end about 3% late at worst.
const AGE_PER_SLEEP: u32 = 32;

/// How often a wait polls as it grows older.
///
/// ```
/// use std::time::Duration;
///
/// let pace = iris_base::Pace::sleeping(Duration::from_millis(1));
/// let timeout = |waited| if waited < Duration::from_millis(5) { Ok(()) } else { Err("timed out") };
/// assert_eq!(pace.wait(|| Some(7), timeout), Ok(7));
/// assert_eq!(pace.wait(|| None::<u32>, timeout), Err("timed out"));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// How many polls come before the first reading of the clock.
    pub spins: u32,
    /// Until this age the wait keeps its core.
    pub spin_for: Duration,
    /// Until this age the wait only yields, which adds no latency when the core has nothing else to run.
    pub yield_for: Duration,
    /// After that it sleeps between polls, for longer as it ages, up to this long.
    pub max_sleep: Duration,
}

impl Pace {
    /// For a word in shared memory that a running peer is about to write. The spins take a few microseconds.
    pub const MEMORY: Self =
        Self { spins: 128, yield_for: Duration::from_millis(2), ..Self::sleeping(Duration::from_millis(2)) };

    /// For an event that is slow or costly to poll: the wait neither spins nor yields.
    pub const fn sleeping(max_sleep: Duration) -> Self {
        Self { spins: 0, spin_for: Duration::ZERO, yield_for: Duration::ZERO, max_sleep }
    }

    /// Polls until `poll` gives a value, or until `check` gives the reason to stop.
    ///
    /// Once the spins are over, `check` gets the wait's age before each pause. It is where the caller looks at its
    /// abort word and its [`Deadline`]. After an error from it the wait polls once more, because a peer may have
    /// signalled just before it failed or left.
    #[inline]
    pub fn wait<T, E>(
        self,
        poll: impl FnMut() -> Option<T>,
        check: impl FnMut(Duration) -> Result<(), E>,
    ) -> Result<T, E> {
        self.wait_with_sleep(poll, check, |waited| self.sleep(waited))
    }

    /// As [`wait`](Self::wait), but sleeps by calling `sleep` with the wait's age: for a caller that has a futex or a
    /// condition variable. If `check` uses the age, `sleep` must return within [`MAX_SLEEP`].
    #[inline]
    pub fn wait_with_sleep<T, E>(
        self,
        mut poll: impl FnMut() -> Option<T>,
        check: impl FnMut(Duration) -> Result<(), E>,
        sleep: impl FnMut(Duration),
    ) -> Result<T, E> {
        for _ in 0..self.spins {
            if let Some(value) = poll() {
                return Ok(value);
            }
            hint::spin_loop();
        }
        poll().map_or_else(|| self.wait_after_spins(poll, check, sleep), Ok)
    }

    /// Polls until `is_done`, or for `limit`. Returns whether it is done.
    #[inline]
    pub fn wait_at_most(self, limit: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        self.wait(|| is_done().then_some(()), |waited| if waited < limit { Ok(()) } else { Err(()) }).is_ok()
    }

    #[cold]
    fn wait_after_spins<T, E>(
        self,
        mut poll: impl FnMut() -> Option<T>,
        mut check: impl FnMut(Duration) -> Result<(), E>,
        mut sleep: impl FnMut(Duration),
    ) -> Result<T, E> {
        let stopwatch = Stopwatch::start();
        loop {
            let waited = stopwatch.elapsed();
            if let Err(reason) = check(waited) {
                return poll().ok_or(reason);
            }
            self.pause_with_sleep(waited, &mut sleep);
            if let Some(value) = poll() {
                return Ok(value);
            }
        }
    }

    /// One pause of a wait that is `waited` old: for a loop that cannot be a closure, such as one in compiled code.
    pub fn pause(self, waited: Duration) {
        self.pause_with_sleep(waited, |waited| self.sleep(waited));
    }

    fn pause_with_sleep(self, waited: Duration, sleep: impl FnOnce(Duration)) {
        if waited < self.spin_for {
            hint::spin_loop();
        } else if waited < self.yield_for {
            thread::yield_now();
        } else {
            sleep(waited);
        }
    }

    fn sleep(self, waited: Duration) {
        thread::sleep((waited / AGE_PER_SLEEP).max(MIN_SLEEP).min(self.max_sleep).min(MAX_SLEEP));
    }
}

/// Measures a wait, less the time for which the process was stopped. Read it at least once in every [`MAX_SLEEP`].
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    start_ns: u64,
    /// Each thread has its own clock.
    one_thread: PhantomData<*const ()>,
}

impl Stopwatch {
    /// Starts now.
    pub fn start() -> Self {
        Self { start_ns: running_ns(), one_thread: PhantomData }
    }

    /// The time for which the process has run since the start.
    pub fn elapsed(self) -> Duration {
        Duration::from_nanos(running_ns() - self.start_ns)
    }
}

/// The time limit of one wait, which also says when to warn that the wait is long.
#[derive(Debug)]
pub struct Deadline {
    stopwatch: Stopwatch,
    timeout: Duration,
    has_warned: bool,
}

impl Deadline {
    /// Starts now. With a `timeout` of [`Duration::MAX`] it warns, but never passes.
    pub fn after(timeout: Duration) -> Self {
        Self { stopwatch: Stopwatch::start(), timeout, has_warned: false }
    }

    /// The whole time that the wait may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The time that the wait has taken.
    pub fn waited(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    /// Whether the wait has lasted `grace` longer than its timeout.
    pub fn has_passed(&self, grace: Duration) -> bool {
        self.waited() >= self.timeout.saturating_add(grace)
    }

    /// Describes what is `awaited`, on the first call after [`warning_after`] has passed. The caller logs it.
    pub fn take_warning<T>(&mut self, awaited: impl FnOnce() -> T) -> Option<T> {
        let is_due = !self.has_warned && self.waited() >= warning_after(self.timeout);
        self.has_warned |= is_due;
        is_due.then(awaited)
    }
}

/// How long a wait with this `timeout` lasts before Iris warns of it.
pub fn warning_after(timeout: Duration) -> Duration {
    Duration::from_secs(60).min(timeout / 2)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_warning_comes_after_a_minute_or_half_of_a_short_timeout() {
        let after = |timeout| warning_after(timeout).as_secs();
        assert_eq!(
            [Duration::from_secs(1800), Duration::MAX, Duration::from_secs(10)].map(after),
            [60, 60, 5]
        );
    }

    #[test]
    fn a_deadline_warns_once() {
        let mut deadline = Deadline::after(Duration::ZERO);
        assert_eq!([(); 2].map(|()| deadline.take_warning(|| "rank 1")), [Some("rank 1"), None]);
    }

    #[test]
    fn a_signal_that_came_just_before_the_abort_counts() {
        let signal = Cell::new(None);
        let signal_and_abort = |_| {
            signal.set(Some(7));
            Err("aborted")
        };
        assert_eq!(Pace::MEMORY.wait(|| signal.get(), signal_and_abort), Ok(7));
    }

    #[test]
    fn the_callers_sleep_starts_when_the_yields_end() {
        let slept_at = Cell::new(None);
        let outcome = Pace::MEMORY.wait_with_sleep(
            || slept_at.get(),
            |_| Ok::<_, ()>(()),
            |age| slept_at.set(Some(age)),
        );
        assert!(outcome.unwrap() >= Pace::MEMORY.yield_for);
    }
}
