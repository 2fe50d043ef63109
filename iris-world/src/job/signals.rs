//! How a job changes the signal state of its own process.

use libc::{SIG_DFL, SIG_IGN};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::procfs;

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
        let (count, was_ignored) = &mut *GUARDS.lock();
        *count += 1;
        if procfs::ignores("self", Signal::CHILD) {
            *was_ignored = true;
            // SAFETY: the default action runs no code.
            unsafe { libc::signal(libc::SIGCHLD, SIG_DFL) };
        }
        Self(())
    }
}

impl Drop for KeepExitStatuses {
    fn drop(&mut self) {
        let (count, was_ignored) = &mut *GUARDS.lock();
        *count -= 1;
        if *count == 0 && std::mem::take(was_ignored) {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGCHLD, SIG_IGN) };
        }
    }
}
