//! What a rank says of itself for the report of a hang. It is in the control block, so it outlasts the rank's process.

use std::time::Duration;

use iris_base::Pace;
use iris_ir::ir::Cause;
use iris_observe::log::latest_calls;
use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::device::Device;
use crate::operation::clip;

/// How many of its last calls a rank shows.
pub(super) const MAX_CALLS: u64 = 6;

/// The most bytes of a name, a path and the description of a wait. With these a statement fits the control block.
const MAX_NAME: usize = 80;
const MAX_PATH: usize = 160;
const MAX_AWAITED: usize = 160;

/// How long an aborted kernel has to leave its wait. One that is still running after that was not waiting.
const SETTLE_WITHIN: Duration = Duration::from_millis(300);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Statement {
    /// The rank's last calls, oldest first, each with its number.
    pub(super) calls: Vec<(u64, CallSite)>,
    /// What the rank was doing when the world timed out. `None` until it has heard of a timeout.
    pub(super) activity: Option<Activity>,
}

/// The name of a call or a kernel, and a line of source.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CallSite {
    pub name: String,
    pub file: String,
    pub line: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Activity {
    /// The rank has no unfinished kernel.
    OnHost,
    /// A kernel has not finished, and is not waiting.
    Computing,
    /// A kernel was waiting at `site`. `awaited` says for what.
    Waiting {
        site: CallSite,
        awaited: String,
    },
    Left,
}

impl Statement {
    /// Replaces the statement of `rank`. Only one thread at a time may do so.
    pub fn publish(control: &Control, rank: usize, device: Option<&dyn Device>, activity: Option<Activity>) {
        let calls = device.into_iter().flat_map(|device| latest_calls(device.history(), MAX_CALLS));
        let calls = calls.map(|(number, name, at)| (number, CallSite::new(name, at.file(), at.line())));
        let statement = Self { calls: calls.collect(), activity };
        control.statement(rank).write(&postcard::to_stdvec(&statement).unwrap_or_default());
    }

    pub(super) fn read(control: &Control, rank: usize) -> Self {
        postcard::from_bytes(&control.statement(rank).read()).unwrap_or_default()
    }
}

impl CallSite {
    /// Keeps the end of a long path, which says more than its start.
    fn new(name: &str, file: &str, line: u32) -> Self {
        let file = &file[file.ceil_char_boundary(file.len().saturating_sub(MAX_PATH))..];
        Self { name: clip(name, MAX_NAME).into(), file: file.into(), line }
    }
}

impl Activity {
    /// What a device was doing when it was aborted, just now. A kernel tells which wait it was in only as it leaves it.
    pub fn of(device: &dyn Device) -> Self {
        let (has_run_queued_work, mut is_idle) = (device.checkpoint(), false);
        Pace::sleeping(Duration::from_millis(1)).wait_at_most(SETTLE_WITHIN, || {
            is_idle = !device.holds_up_host() && has_run_queued_work();
            is_idle || device.abandoned_wait().is_some()
        });
        let Some(wait) = device.abandoned_wait() else {
            return if is_idle { Self::OnHost } else { Self::Computing };
        };
        let awaited = match (&wait.cause, wait.details) {
            (Cause::Stalled, _) => "a loop that polls memory".into(),
            (Cause::DescribedTimeout(it), details) => format!("where {}", (it.describe)(details)),
            (_, [seen, wanted]) => format!("which compares with {wanted} and sees {seen}"),
        };
        let site = CallSite::new(&wait.kernel, &wait.location.file, wait.location.line);
        Self::Waiting { site, awaited: clip(&awaited, MAX_AWAITED).into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::MAX_STATEMENT;

    #[test]
    fn the_largest_statement_fits_its_slot() {
        let long = "é".repeat(1000);
        let site = CallSite::new(&long, &format!("{long}/main.rs"), u32::MAX);
        assert!(site.file.ends_with("é/main.rs"));
        let calls = vec![(u64::MAX, site.clone()); MAX_CALLS as usize];
        let activity = Some(Activity::Waiting { site, awaited: "x".repeat(MAX_AWAITED) });
        assert!(postcard::to_stdvec(&Statement { calls, activity }).unwrap().len() <= MAX_STATEMENT);
    }
}
