//! Retries a call on the host while waiting kernels are in its way. If the call waited inside the driver instead, it
//! would block other threads' calls.

use std::fmt;
use std::time::Duration;

use iris_base::{Pace, Stopwatch};
use iris_observe::log;

use crate::error::{DeviceError, Result};
use crate::monitor::Monitor;

const PACE: Pace = Pace::sleeping(Duration::from_micros(200));

/// How long a launch is retried before it goes to a spare context that has its kernel.
pub(super) const SHORT_DELAY: Duration = Duration::from_millis(2);

/// How long a launch is retried before a spare context is created or loads the kernel. Creating one takes about as long.
pub(super) const LONG_DELAY: Duration = Duration::from_millis(300);

/// A call that is still blocked after this long has *stalled*: the waiting kernel probably needs it.
const STALL: Duration = Duration::from_secs(2);

/// The state of one call that is being retried.
pub(super) struct Retry<'a> {
    monitor: &'a Monitor,
    start: Stopwatch,
    /// The tries that have failed since the call stalled.
    stalled_tries: u32,
    /// Why no spare context can take the call, once that is known.
    pub no_spare: Option<String>,
}

impl<'a> Retry<'a> {
    pub(super) fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, start: Stopwatch::start(), stalled_tries: 0, no_spare: None }
    }

    /// Whether `time` has passed. It is capped at a quarter of the timeout, so that no waiting kernel times out first.
    pub(super) fn has_lasted(&self, time: Duration) -> bool {
        self.start.elapsed() >= time.min(self.monitor.timeout / 4)
    }

    pub(super) fn has_stalled(&self) -> bool {
        self.has_lasted(STALL)
    }

    /// Whether the waiting kernel is about to time out.
    pub(super) fn has_expired(&self) -> bool {
        self.start.elapsed() > self.monitor.timeout / 10 * 9
    }

    /// Sleeps before the next try. It fails if the rank has failed.
    pub(super) fn pause(&self) -> Result<()> {
        self.monitor.check()?;
        PACE.pause(self.start.elapsed());
        Ok(())
    }

    /// As [`pause`](Self::pause), for an `action` that is impossible until no kernel is waiting. It warns once the call
    /// has stalled, and fails once it has expired.
    pub(super) fn pause_or_give_up(&mut self, action: impl fmt::Display) -> Result<()> {
        self.pause()?;
        let blocked = || DeviceError::BehindWait { action: action.to_string() };
        if self.has_expired() {
            return Err(blocked());
        }
        self.stalled_tries += u32::from(self.has_stalled());
        // The first try after the stall may still get a spare context.
        if self.stalled_tries == 2 {
            let cause = self.no_spare.as_ref().map(|cause| format!(" (no spare context: {cause})"));
            log::warn!(self.monitor, Device, "still waiting{}: {}", cause.unwrap_or_default(), blocked());
        }
        Ok(())
    }
}
