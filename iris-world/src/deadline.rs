//! The warning that comes before a wait's timeout.

use std::fmt::Display;
use std::time::Duration;

use iris_base::{Deadline, warning_after};
use iris_observe::log::{self, Origin};

/// Logs the warning once it is due. `awaited` says who is late, and for what.
pub(crate) fn warn_if_due<T: Display>(deadline: &mut Deadline, origin: Origin, awaited: impl FnOnce() -> T) {
    if let Some(awaited) = deadline.take_warning(awaited) {
        warn(origin, deadline.timeout(), awaited);
    }
}

/// Logs that a wait with this `timeout` has grown long.
pub(crate) fn warn(origin: Origin, timeout: Duration, awaited: impl Display) {
    let waited = humantime::format_duration(warning_after(timeout));
    let limit = match timeout {
        Duration::MAX => "There is no deadline".into(),
        timeout => format!("The job ends at {}", humantime::format_duration(timeout)),
    };
    log::warn!(origin, World, "still waiting after {waited} for {awaited}. {limit} (IRIS_TIMEOUT)");
}
