//! Ranks as child processes: what `iris run` and `#[iris::test]` start them with.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{self, Pid, Signal};

use super::launcher::{IRIS_JOB, IRIS_RANK, IRIS_WORLD_SIZE, JobId};
use super::report::Reports;
use super::{WorldError, check_size, random_id};
use crate::Result;

/// Leads the ranks' process group, and kills it when its input closes. That happens however the launcher ends,
/// SIGKILL included, and reaches the ranks' own children too.
const GUARDIAN: &str = "trap '' HUP INT QUIT TERM; echo; read -r line; kill -s KILL 0";

const POLL: Duration = Duration::from_millis(10);

/// After a failure the other ranks have this long to notice and end by themselves, and as long again after SIGTERM.
const FAILURE_GRACE: Duration = Duration::from_secs(1);

/// How long ranks have to act on a forwarded signal.
const SIGNAL_GRACE: Duration = Duration::from_secs(5);

/// Processes of this host that form one world when they call [`init`](crate::init).
///
/// They are killed when the job is dropped, and when the thread that started it ends.
#[derive(Debug)]
pub struct Job {
    ranks: Vec<Child>,
    guardian: Child,
    reports: Reports,
}

/// The rank with which a job's failure began.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JobFailure {
    /// The rank.
    pub rank: usize,
    /// How its process ended.
    pub status: ExitStatus,
    /// The world's first failure, if a rank reported one.
    pub cause: Option<WorldError>,
}

impl Job {
    /// Starts one rank for each of `commands`, in order.
    pub fn start(commands: impl IntoIterator<Item = Command, IntoIter: ExactSizeIterator>) -> Result<Self> {
        let commands = commands.into_iter();
        let world_size = commands.len();
        check_size(world_size)?;
        let name = format!("{:016x}{:016x}", random_id(), random_id());
        let reports = Reports::listen(JobId::new(&name)).map_err(WorldError::system("open a socket"))?;
        let guardian =
            start_guardian().map_err(WorldError::system("start /bin/sh to clean up after the ranks"))?;
        let mut job = Self { ranks: Vec::new(), guardian, reports };
        for (rank, mut command) in commands.enumerate() {
            command
                .env(IRIS_JOB, &name)
                .env(IRIS_RANK, rank.to_string())
                .env(IRIS_WORLD_SIZE, world_size.to_string());
            command.process_group(job.guardian.id() as i32);
            // This covers a rank that moves to a process group of its own.
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
            job.ranks.push(command.spawn().map_err(|error| WorldError::System {
                action: format!("start {:?}", command.get_program()),
                cause: error.to_string(),
            })?);
        }
        Ok(job)
    }

    /// Waits for every rank to end. The first failure ends the others.
    ///
    /// Each signal number that `next_signal` gives is sent to all ranks. They are killed five seconds after the
    /// first, or at the second.
    pub fn wait(mut self, mut next_signal: impl FnMut() -> Option<i32>) -> Result<(), JobFailure> {
        let mut running: Vec<_> = (0..self.ranks.len()).collect();
        // In the order in which they were seen.
        let mut failures: Vec<(usize, ExitStatus)> = Vec::new();
        // How many of them came before the job itself began to end ranks.
        let mut unprompted = None;
        let (mut cause, mut terminate_at, mut kill_at) = (None, None, None);
        loop {
            let seen = failures.len();
            running.retain(|&rank| match self.ranks[rank].try_wait() {
                Ok(None) => true,
                Ok(Some(status)) if !status.success() => {
                    failures.push((rank, status));
                    false
                }
                // An error means that the application has reaped the child itself.
                _ => false,
            });
            failures[seen..].sort_by_key(|(_, status)| status.signal().is_none());
            if cause.is_none() {
                cause = self.reports.first();
            }
            if running.is_empty() {
                break;
            }
            let now = Instant::now();
            if let Some(signal) = next_signal().and_then(Signal::from_named_raw) {
                self.signal(signal);
                kill_at = Some(if kill_at.is_some() { now } else { now + SIGNAL_GRACE });
            }
            if kill_at.is_some_and(|at| now >= at) {
                unprompted.get_or_insert(failures.len());
                self.signal(Signal::KILL);
            } else if kill_at.is_none()
                && !failures.is_empty()
                && now >= *terminate_at.get_or_insert(now + FAILURE_GRACE)
            {
                unprompted = Some(failures.len());
                self.signal(Signal::TERM);
                kill_at = Some(now + FAILURE_GRACE);
            }
            thread::sleep(POLL);
        }
        let culprit = cause.as_ref().and_then(WorldError::culprit);
        let blamed =
            failures[..unprompted.unwrap_or(failures.len())].iter().find(|(rank, _)| Some(*rank) == culprit);
        match blamed.or(failures.first()) {
            Some(&(rank, status)) => Err(JobFailure { rank, status, cause }),
            None => Ok(()),
        }
    }

    /// Sends `signal` once to every process of the job. Those that have ended need none, so errors are ignored.
    fn signal(&mut self, signal: Signal) {
        // No id here can have been used again: the guardian is reaped last, and a rank is checked first.
        let group = Pid::from_child(&self.guardian);
        let _ = process::kill_process_group(group, signal);
        for child in &mut self.ranks {
            let pid = Pid::from_child(child);
            if matches!(child.try_wait(), Ok(None)) && process::getpgid(Some(pid)) != Ok(group) {
                let _ = process::kill_process(pid, signal);
            }
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in self.ranks.iter_mut().chain([&mut self.guardian]) {
            let _ = child.wait();
        }
    }
}

fn start_guardian() -> io::Result<Child> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", GUARDIAN]).env_clear().process_group(0);
    let mut guardian = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    // Its first line says that a forwarded signal will no longer end it.
    if let Some(mut output) = guardian.stdout.take() {
        output.read_exact(&mut [0])?;
    }
    Ok(guardian)
}

impl JobFailure {
    /// The rank's exit status as a shell gives it: its code, or 128 plus the signal that ended it.
    pub fn exit_code(&self) -> u8 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
    }
}

impl fmt::Display for JobFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ended with {}", self.rank, self.status)?;
        self.cause.iter().try_for_each(|cause| write!(f, "; first cause: {cause}"))
    }
}

impl std::error::Error for JobFailure {}
