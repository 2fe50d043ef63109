//! Turns an endless loop, in LLVM or in the code that it made, into a failure.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

/// Far more than the few seconds that the largest kernels take.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Runs `work`. No thread can be stopped from outside, so if it stalls the process ends.
pub fn guard<T>(what: &str, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_running, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            if finished.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
                // The test harness would capture `eprintln!`, and never show it.
                let _ = writeln!(io::stderr(), "{what}: not finished after {TIME_LIMIT:?}");
                process::abort();
            }
        });
        work()
    })
}
