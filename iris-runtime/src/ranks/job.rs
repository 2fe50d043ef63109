//! Ranks as processes.

use std::process::Command;
use std::time::Duration;

use iris_world::JobFailure;

use crate::error::Result;

/// Processes of this host that form one world when they call [`init`](crate::init).
///
/// They are killed when the job is dropped, and when the thread that started it ends. If this process ignores
/// SIGCHLD, it stops doing so while the job lives, or the ranks' exit statuses would be lost.
#[derive(Debug)]
pub struct Job(iris_world::Job);

impl Job {
    /// Starts one rank for each of `commands`, in order.
    pub fn start(commands: impl IntoIterator<Item = Command, IntoIter: ExactSizeIterator>) -> Result<Self> {
        Ok(Self(iris_world::Job::start(commands)?))
    }

    /// This job, with another time for its ranks to end in after a forwarded signal. The default is 30 seconds.
    #[must_use]
    pub fn with_grace(self, grace: Duration) -> Self {
        Self(self.0.with_grace(grace))
    }

    /// Waits for every rank to end. The first failure ends the others within two seconds, unless they are in their
    /// grace.
    ///
    /// `next_signal` is polled for the numbers of signals to forward:
    ///
    /// | Signal | Effect |
    /// |---|---|
    /// | SIGUSR1, SIGUSR2 | is sent to each rank, but not to its children |
    /// | SIGTSTP | stops the job and this process. The job continues when this process does |
    /// | any other | is sent to the ranks and their children. Any that remain are killed after the [grace](Self::with_grace), or at a second such signal other than SIGHUP |
    pub fn wait(self, next_signal: impl FnMut() -> Option<i32>) -> Result<(), JobFailure> {
        self.0.wait(next_signal)
    }
}
