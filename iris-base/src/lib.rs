//! What every layer of Iris shares: the clocks, the wait, worker threads and the writing of files.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("Iris runs on x86-64 Linux only");

mod clock;
mod failure;
mod files;
mod handle;
mod rank_list;
mod wait;
mod worker;

pub use clock::{estimated_ns, monotonic_ns, running_ns};
pub use failure::{Failure, FirstFailure};
pub use files::{check_file_size, memory_file, write_atomically};
pub use handle::{Handle, Sharing};
pub use rank_list::name_ranks;
pub use wait::{Deadline, MAX_SLEEP, Pace, Stopwatch, warning_after};
pub use worker::Worker;
