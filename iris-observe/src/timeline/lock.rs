//! The two locks on a trace file.
//!
//! Both are `fcntl` locks, each on its own byte, so neither blocks the other. Neither can be a `flock`: on NFS, Linux
//! turns that into an `fcntl` lock of the whole file.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

/// A lock on one byte of a file. rustix and the standard library lock only whole files.
pub(super) struct ByteLock {
    offset: i64,
    command: c_int,
}

/// Held while a process writes. It belongs to the process, so a forked child does not inherit it. Taking it blocks.
pub(super) const WRITER: ByteLock = ByteLock { offset: 0, command: libc::F_SETLKW };

/// Shared by the processes of a job. It belongs to the open file, so closing another descriptor does not release it.
pub(super) const MEMBER: ByteLock = ByteLock { offset: 1, command: libc::F_OFD_SETLK };

impl ByteLock {
    /// Sets the lock to `F_RDLCK`, `F_WRLCK` or `F_UNLCK`. Returns false if another holder prevents that.
    pub fn set(&self, file: &File, mode: c_int) -> io::Result<bool> {
        let (l_type, l_whence) = (mode as i16, libc::SEEK_SET as i16);
        let request = libc::flock { l_type, l_whence, l_start: self.offset, l_len: 1, l_pid: 0 };
        // SAFETY: both commands only read a `struct flock`.
        while unsafe { libc::fcntl(file.as_raw_fd(), self.command, &raw const request) } != 0 {
            let error = io::Error::last_os_error();
            match error.kind() {
                ErrorKind::Interrupted => {}
                // POSIX allows either error for a lock that another holds.
                ErrorKind::WouldBlock | ErrorKind::PermissionDenied if self.command != libc::F_SETLKW => {
                    return Ok(false);
                }
                _ => return Err(error),
            }
        }
        Ok(true)
    }
}
