//! What the system says of a peer's process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// A rank's process, in the control block. It stays zero for a rank that is a thread, or cannot see itself in /proc.
#[repr(C)]
pub(super) struct Process {
    id: AtomicI32,
    /// The device of /proc. Ranks in different containers have different ones, and cannot use each other's ids.
    table: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    /// Or not known to be otherwise.
    Running,
    /// By a signal or a debugger.
    Stopped,
    Gone,
}

impl Process {
    pub(super) fn set_to_own(&self) {
        let id = std::process::id();
        if fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*id.to_string())
            && let Ok(table) = fs::metadata("/proc")
        {
            self.table.store(table.dev(), Relaxed);
            self.id.store(id.cast_signed(), Release);
        }
    }

    /// As the process `observer` finds it.
    pub(super) fn condition(&self, observer: &Self) -> Condition {
        let Some(id) = Pid::from_raw(self.id.load(Acquire)) else { return Condition::Running };
        if self.table.load(Relaxed) != observer.table.load(Relaxed) {
            return Condition::Running;
        }
        let Ok(status) = fs::read_to_string(format!("/proc/{}/status", id.as_raw_nonzero())) else {
            // /proc can hide a process that lives.
            return if test_kill_process(id) == Err(Errno::SRCH) {
                Condition::Gone
            } else {
                Condition::Running
            };
        };
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim();
        match field("State:").as_bytes() {
            [b'T' | b't', ..] => Condition::Stopped,
            // The state is the main thread's, and the others can outlive it.
            [b'Z' | b'X', ..] if matches!(field("Threads:"), "0" | "1") => Condition::Gone,
            _ => Condition::Running,
        }
    }
}
