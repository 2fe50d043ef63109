//! What the system says of a peer's process.
//!
//! Ranks may be in different PID namespaces, so none tells another its pid. Each holds a POSIX lock on one byte of the
//! control block's file instead. The system releases it when the process ends, and gives whoever asks about it the
//! holder's pid as the asker's namespace has it, if at all.

use std::fs;
use std::os::fd::{AsRawFd, BorrowedFd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    /// Or not known to be otherwise.
    Running,
    /// By a signal or a debugger.
    Stopped,
    Gone,
}

/// Locks `byte` until this process ends, or closes any descriptor of `file`. Says whether it could.
pub(super) fn hold(file: BorrowedFd, byte: usize) -> bool {
    lock_command(file, libc::F_SETLK, byte).is_some()
}

/// The condition of the process that locked `byte` with [`hold`]. That must not be the calling process.
pub(super) fn condition(file: BorrowedFd, byte: usize) -> Condition {
    match lock_command(file, libc::F_GETLK, byte) {
        Some(lock) if lock.l_type == libc::F_UNLCK as i16 => Condition::Gone,
        Some(lock) if is_stopped(lock.l_pid) => Condition::Stopped,
        _ => Condition::Running,
    }
}

fn lock_command(file: BorrowedFd, command: i32, byte: usize) -> Option<libc::flock> {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a `flock`, and neither waits.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock)
}

fn is_stopped(pid: i32) -> bool {
    // A /proc that was mounted for another namespace has other numbers.
    let is_own_table =
        fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string());
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let state = status.lines().find_map(|line| line.strip_prefix("State:")).unwrap_or_default();
    is_own_table && state.trim().starts_with(['T', 't'])
}
