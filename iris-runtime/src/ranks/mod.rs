//! Starts the ranks of a world: as threads of this process, or as processes.

mod job;
mod threads;

pub use job::Job;
pub(crate) use threads::{run_rank, run_threads};
pub use threads::{run_ranks, run_ranks_with};
