//! Keeps a call on the host while waiting kernels are in its way. There it holds up no other thread, as it would
//! inside the driver.

use std::fmt;
use std::time::Duration;

use crate::DeviceError;
use crate::error::Result;
use crate::log;
use crate::monitor::Monitor;
use iris_base::Stopwatch;

const POLL: Duration = Duration::from_micros(200);

/// A call that is held for longer than this is probably one that the waiting kernel needs.
const STALL: Duration = Duration::from_secs(2);

/// The time that one call has been held.
pub(super) struct Hold<'a> {
    monitor: &'a Monitor,
    start: Stopwatch,
    /// The tries that have failed since it stalled.
    stalled_tries: u32,
    /// Why no spare context can take the call, once that is known.
    pub no_spare: Option<String>,
}

impl<'a> Hold<'a> {
    pub(super) fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, start: Stopwatch::start(), stalled_tries: 0, no_spare: None }
    }

    /// Whether `time` has passed. A short timeout shortens it, so that the waiting kernel does not time out first.
    pub(super) fn has_lasted(&self, time: Duration) -> bool {
        self.start.elapsed() >= time.min(self.monitor.options().timeout / 4)
    }

    pub(super) fn has_stalled(&self) -> bool {
        self.has_lasted(STALL)
    }

    /// Whether the waiting kernel is about to time out.
    pub(super) fn has_expired(&self) -> bool {
        self.start.elapsed() > self.monitor.options().timeout / 10 * 9
    }

    /// Sleeps before the next try, unless the rank has failed.
    pub(super) fn pause(&self) -> Result<()> {
        self.monitor.check()?;
        std::thread::sleep(POLL);
        Ok(())
    }

    /// As [`pause`](Self::pause), for an `action` that nothing but a clear context makes possible.
    pub(super) fn wait_to(&mut self, action: impl fmt::Display) -> Result<()> {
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
