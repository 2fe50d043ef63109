//! The time that one wait on the host has taken, and may still take.

use std::fmt::Display;
use std::marker::PhantomData;
use std::time::Duration;

use iris_base::running_ns;
use iris_ir::abi::warning_after_ns;

use crate::log::{self, Origin};

/// The longest sleep of a wait. A [`Stopwatch`] takes a much longer gap between two readings for a stop.
pub(super) const NAP: Duration = Duration::from_millis(100);

/// Measures a wait, less the time for which the process was stopped. Read it at least once in every [`NAP`].
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch {
    start_ns: u64,
    /// Each thread has its own clock.
    one_thread: PhantomData<*const ()>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { start_ns: running_ns(), one_thread: PhantomData }
    }

    pub fn elapsed(self) -> Duration {
        Duration::from_nanos(running_ns() - self.start_ns)
    }
}

/// A wait that warns once when it grows long, and gives up at its timeout.
pub(super) struct Deadline {
    stopwatch: Stopwatch,
    timeout: Duration,
    has_warned: bool,
}

impl Deadline {
    /// Starts now. With a `timeout` of [`Duration::MAX`] it warns, but never passes.
    pub(super) fn after(timeout: Duration) -> Self {
        Self { stopwatch: Stopwatch::start(), timeout, has_warned: false }
    }

    pub(super) fn waited(&self) -> Duration {
        self.stopwatch.elapsed()
    }

    /// Whether the wait has lasted `grace` longer than its timeout.
    pub(super) fn has_passed(&self, grace: Duration) -> bool {
        self.waited() >= self.timeout.saturating_add(grace)
    }

    /// Logs the warning, if it is due. `awaited` says who is late, and for what.
    pub(super) fn warn_if_due<T: Display>(&mut self, origin: Origin, awaited: impl FnOnce() -> T) {
        if !self.has_warned && self.waited() >= warning_after(self.timeout) {
            self.has_warned = true;
            warn(origin, self.timeout, awaited());
        }
    }
}

fn warning_after(timeout: Duration) -> Duration {
    Duration::from_nanos(warning_after_ns(timeout.as_nanos().try_into().unwrap_or(u64::MAX)))
}

/// Says that a wait with this `timeout` has grown long.
pub(super) fn warn(origin: Origin, timeout: Duration, awaited: impl Display) {
    let waited = humantime::format_duration(warning_after(timeout));
    let limit = match timeout {
        Duration::MAX => "There is no deadline".into(),
        timeout => format!("The job ends at {}", humantime::format_duration(timeout)),
    };
    log::warn!(origin, World, "still waiting after {waited} for {awaited}. {limit} (IRIS_TIMEOUT)");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_comes_after_a_minute_or_half_of_a_short_timeout() {
        let after = |timeout| warning_after(timeout).as_secs();
        assert_eq!(
            [Duration::from_secs(1800), Duration::MAX, Duration::from_secs(10)].map(after),
            [60, 60, 5]
        );
    }
}
