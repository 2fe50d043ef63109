//! What every layer of Iris shares: the clocks, the wait, worker threads and the limit on a file's size.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("Iris runs on x86-64 Linux only");

mod clock;
mod file_limit;
mod wait;
mod worker;

pub use clock::{estimated_ns, monotonic_ns, running_ns};
pub use file_limit::check_file_size;
pub use wait::{Deadline, MAX_SLEEP, Pace, Stopwatch, warning_after};
pub use worker::Worker;
