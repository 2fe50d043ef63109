//! The two locks on a trace file.
//!
//! Both are `fcntl` locks, each on a byte of its own, so neither can block the other. `flock` would not do for one of
//! them: on NFS, Linux turns it into an `fcntl` lock of the whole file.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use libc::{F_OFD_SETLK, F_SETLKW};

/// Held by the process that is writing. A forked child does not inherit it, so it ends with that process.
const WRITER_BYTE: i64 = 0;
/// Shared by all who have the file open as part of a job. It stays when the process closes another descriptor of it.
const MEMBER_BYTE: i64 = 1;

#[derive(Clone, Copy)]
enum Mode {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
    Unlocked = libc::F_UNLCK as isize,
}

/// Runs `work` while no other process writes to `file`.
pub(super) fn as_only_writer<T>(file: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    set(file, F_SETLKW, WRITER_BYTE, Mode::Exclusive)?;
    let outcome = work();
    set(file, F_SETLKW, WRITER_BYTE, Mode::Unlocked)?;
    outcome
}

/// Makes `file` a member of the job, and says whether it is the only one. Call it inside [`as_only_writer`].
pub(super) fn join(file: &File) -> io::Result<bool> {
    let is_alone = match set(file, F_OFD_SETLK, MEMBER_BYTE, Mode::Exclusive) {
        Ok(()) => true,
        // POSIX allows either error for a lock that another holds.
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::PermissionDenied) => {
            false
        }
        Err(error) => return Err(error),
    };
    set(file, F_OFD_SETLK, MEMBER_BYTE, Mode::Shared)?;
    Ok(is_alone)
}

/// Undoes [`join`].
pub(super) fn leave(file: &File) -> io::Result<()> {
    set(file, F_OFD_SETLK, MEMBER_BYTE, Mode::Unlocked)
}

/// rustix and the standard library lock only whole files.
fn set(file: &File, command: c_int, byte: i64, mode: Mode) -> io::Result<()> {
    let (l_type, l_whence) = (mode as i16, libc::SEEK_SET as i16);
    let request = libc::flock { l_type, l_whence, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: both commands only read a `struct flock`.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw const request) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
