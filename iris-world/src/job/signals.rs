//! What a launcher must know and change of its own process's signals.

use std::fmt::Display;
use std::fs;
use std::sync::{Mutex, PoisonError};

use libc::{SIG_DFL, SIG_IGN};
use rustix::process::Signal;

/// Whether this process ignores `signal`. A process inherits that from its parent.
pub(super) fn is_ignored(signal: Signal) -> bool {
    is_ignored_by("self", signal)
}

/// `process` is its name in /proc.
pub(super) fn is_ignored_by(process: impl Display, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{process}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
}

/// Stops this process, and returns when it is continued.
pub(super) fn stop_until_continued() {
    // Unlike `kill`, this stops the calling thread before it returns.
    // SAFETY: stopping runs no code.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// While one of these lives, SIGCHLD is not ignored. If it were, Linux would discard the exit statuses of children.
#[derive(Debug)]
pub(super) struct KeepExitStatuses(());

/// How many guards live, and whether SIGCHLD was ignored before them.
static GUARDS: Mutex<(usize, bool)> = Mutex::new((0, false));

impl KeepExitStatuses {
    pub(super) fn new() -> Self {
        let (count, was_ignored) = &mut *GUARDS.lock().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        if is_ignored(Signal::CHILD) {
            *was_ignored = true;
            // SAFETY: the default action runs no code.
            unsafe { libc::signal(libc::SIGCHLD, SIG_DFL) };
        }
        Self(())
    }
}

impl Drop for KeepExitStatuses {
    fn drop(&mut self) {
        let (count, was_ignored) = &mut *GUARDS.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        if *count == 0 && std::mem::take(was_ignored) {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGCHLD, SIG_IGN) };
        }
    }
}
