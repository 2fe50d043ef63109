//! Finds out whether a peer's process has ended or is stopped.
//!
//! Ranks may be in different PID namespaces, so none tells another its pid. Each holds a POSIX lock on one byte of the
//! control block's file instead. Linux releases the lock when the process ends. Until then it gives anyone who asks the
//! holder's pid, translated to the asker's namespace. A process cannot see its own lock.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, process};

use crate::procfs::Stat;

/// Locks `byte` until this process ends or closes any descriptor of `file`. Returns whether it could.
pub(super) fn lock(file: BorrowedFd, byte: usize) -> bool {
    lock_command(file, libc::F_SETLK, byte).is_some()
}

/// Whether the other process that locked `byte` has ended.
pub(super) fn is_gone(file: BorrowedFd, byte: usize) -> bool {
    lock_command(file, libc::F_GETLK, byte).is_some_and(|lock| lock.l_type == libc::F_UNLCK as i16)
}

/// Whether another process holds the lock on `byte`, and is known to be stopped.
pub(super) fn is_stopped(file: BorrowedFd, byte: usize) -> bool {
    let holder = lock_command(file, libc::F_GETLK, byte).and_then(|lock| Stat::of(lock.l_pid));
    // A /proc that was mounted for another namespace gives the pid to another process.
    let is_own_proc = || fs::read_link("/proc/self").is_ok_and(|link| link == *process::id().to_string());
    holder.is_some_and(|holder| matches!(holder.state, 'T' | 't')) && is_own_proc()
}

fn lock_command(file: BorrowedFd, command: i32, byte: usize) -> Option<libc::flock> {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a `flock`, and neither waits.
    (unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock)
}
