//! What a rank says of itself, in the control block, where its peers can read it even once it has stopped.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::{Duration, Instant};

use iris_ir::ir::Cause;
use serde::{Deserialize, Serialize};

use super::control::Bytes;
use super::operation::clip;
use crate::Device;

/// How many of its last calls a rank shows.
pub(super) const CALLS: u64 = 6;

/// The most bytes of a name, a path and what a wait lacks. With these a statement fits [`STATEMENT_BYTES`].
const MAX_NAME: usize = 80;
const MAX_PATH: usize = 160;
const MAX_AWAITED: usize = 160;
const STATEMENT_BYTES: usize = 2048;

/// How long an aborted kernel has to leave its wait. One that is still running then was not waiting.
const SETTLE_WITHIN: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Statement {
    /// The last few, oldest first, each with its number.
    pub calls: Vec<(u64, Place)>,
    /// What it was doing at the world's timeout. `None` until it has heard of one.
    pub activity: Option<Activity>,
}

/// A call or a kernel, and a line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    pub name: String,
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Activity {
    /// It has no unfinished kernel.
    OnHost,
    /// A launch has not finished, and does not wait.
    Computing,
    Waiting {
        place: Place,
        /// What the wait lacks, in words.
        awaited: String,
    },
    Left,
}

impl Statement {
    pub(super) fn of(device: Option<&dyn Device>, activity: Option<Activity>) -> Self {
        let calls = device.into_iter().flat_map(|device| device.history().latest(CALLS));
        let calls = calls.map(|(number, name, at)| (number, Place::new(name, at.file(), at.line())));
        Self { calls: calls.collect(), activity }
    }
}

impl Place {
    /// The end of a long path says more than its start.
    fn new(name: &str, file: &str, line: u32) -> Self {
        let file = &file[file.ceil_char_boundary(file.len().saturating_sub(MAX_PATH))..];
        Self { name: clip(name, MAX_NAME).into(), file: file.into(), line }
    }
}

impl Activity {
    /// Of a device that has just been aborted: a kernel tells which wait it was in only as it leaves it.
    pub(super) fn of(device: &dyn Device) -> Self {
        let (start, queued) = (Instant::now(), device.checkpoint());
        loop {
            let is_idle = !device.holds_up_host() && queued();
            if let Some(fault) = device.abandoned_wait() {
                let place = Place::new(&fault.kernel, &fault.location.file, fault.location.line);
                let awaited = match (&fault.cause, fault.details) {
                    (Cause::Stalled, _) => "a loop that polls memory".into(),
                    (Cause::DescribedTimeout(it), details) => format!("where {}", (it.describe)(details)),
                    (_, [seen, wanted]) => format!("which compares with {wanted} and sees {seen}"),
                };
                return Self::Waiting { place, awaited: clip(&awaited, MAX_AWAITED).into() };
            }
            if is_idle {
                return Self::OnHost;
            }
            if start.elapsed() >= SETTLE_WITHIN {
                return Self::Computing;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Where one writer keeps a statement. There are two, so that a rank that stops while it writes leaves the last whole.
#[repr(C)]
pub(super) struct Statements {
    written: AtomicU32,
    both: [Bytes<{ STATEMENT_BYTES / 8 }>; 2],
}

impl Statements {
    pub(super) fn write(&self, statement: &Statement) {
        let number = self.written.load(Relaxed).wrapping_add(1);
        self.both[number as usize % 2].store(&postcard::to_stdvec(statement).unwrap_or_default());
        self.written.store(number, Release);
    }

    pub(super) fn read(&self) -> Statement {
        let latest = &self.both[self.written.load(Acquire) as usize % 2];
        postcard::from_bytes(&latest.to_vec()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_statement_fits_its_slot() {
        let long = "é".repeat(1000);
        let place = Place::new(&long, &format!("{long}/main.rs"), u32::MAX);
        assert!(place.file.ends_with("é/main.rs"));
        let calls = vec![(u64::MAX, place.clone()); CALLS as usize];
        let activity = Some(Activity::Waiting { place, awaited: "x".repeat(MAX_AWAITED) });
        assert!(postcard::to_stdvec(&Statement { calls, activity }).unwrap().len() <= STATEMENT_BYTES);
    }
}
