//! Keeps the process alive when a log line exceeds `ulimit -f`. Checking the file's size first would not be enough,
//! because other ranks append to the same stderr.

use std::{io, mem, ptr};

use rustix::process::{Resource, getrlimit};

/// Runs `write` with SIGXFSZ blocked, so that exceeding the limit gives an error and does not kill the process.
pub(super) fn survive(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let Some(limit) = getrlimit(Resource::Fsize).current else { return write() };
    // SAFETY: zeros are a valid set, and the calls change only these sets and this thread's mask.
    let (signal, mask) = unsafe {
        let (mut signal, mut mask) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&raw mut signal);
        libc::sigaddset(&raw mut signal, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signal, &raw mut mask);
        (signal, mask)
    };
    let outcome = write().map_err(|error| {
        if error.kind() != io::ErrorKind::FileTooLarge {
            return error;
        }
        // The signal was sent to this thread. Consume it, or it would arrive as soon as it is unblocked.
        // SAFETY: the set is valid, and the call does not wait.
        unsafe { libc::sigtimedwait(&signal, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 }) };
        io::Error::new(error.kind(), format!("`ulimit -f` allows only {} KiB", limit / 1024))
    });
    // SAFETY: it is the mask that this thread had.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut()) };
    outcome
}
