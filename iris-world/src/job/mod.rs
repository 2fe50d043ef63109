//! Ranks as child processes: what `iris run` and `#[iris::test]` start them with.

mod descendants;
mod signals;
mod sockets;

use std::fmt;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use iris_base::{Pace, Stopwatch};
use rustix::process::{self, Pid, Signal};

use descendants::Descendants;
use signals::KeepExitStatuses;
use sockets::JobSockets;
pub(crate) use sockets::{check_not_exited, report_failure};

use crate::error::{WorldError, check_size};
use crate::ids::{JobId, random_id};
use crate::launcher::{IRIS_JOB, IRIS_RANK, IRIS_WORLD_SIZE};
use crate::procfs;

/// A shell script that leads the ranks' process group, and kills the group when its own input closes. That happens
/// however the launcher ends, even by SIGKILL, and it reaches the ranks' children too.
const GUARDIAN: &str = "trap '' HUP INT QUIT TERM; echo; read -r line; kill -s KILL 0";

const PACE: Pace = Pace::sleeping(Duration::from_millis(10));

/// After a failure the other ranks have this long to notice and end by themselves, and as long again after SIGTERM.
const FAILURE_GRACE: Duration = Duration::from_secs(1);

/// How long ranks have to act on a signal that asks them to end. torchrun allows the same.
const DEFAULT_GRACE: Duration = Duration::from_secs(30);

/// The processes of a world on this host. `iris::Job` wraps it, and has the full documentation.
#[derive(Debug)]
pub struct Job {
    ranks: Vec<Child>,
    guardian: Child,
    sockets: JobSockets,
    grace: Duration,
    _statuses: KeepExitStatuses,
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
    pub fn start(
        commands: impl IntoIterator<Item = Command, IntoIter: ExactSizeIterator>,
    ) -> Result<Self, WorldError> {
        let commands = commands.into_iter();
        let world_size = commands.len();
        check_size(world_size)?;
        let name = format!("{:016x}{:016x}", random_id(), random_id());
        let sockets = JobSockets::open(JobId::new(&name)).map_err(WorldError::system("open a socket"))?;
        let _statuses = KeepExitStatuses::new();
        let guardian =
            start_guardian().map_err(WorldError::system("start /bin/sh to clean up after the ranks"))?;
        let mut job = Self { ranks: Vec::new(), guardian, sockets, grace: DEFAULT_GRACE, _statuses };
        for (rank, mut command) in commands.enumerate() {
            command
                .env(IRIS_JOB, &name)
                .env(IRIS_RANK, rank.to_string())
                .env(IRIS_WORLD_SIZE, world_size.to_string());
            command.process_group(job.guardian.id() as i32);
            // The guardian would miss a rank that moves to a process group of its own.
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
            job.ranks.push(command.spawn().map_err(|error| WorldError::System {
                action: format!("start {:?}", command.get_program()),
                cause: error.to_string(),
            })?);
        }
        Ok(job)
    }

    /// This job, with another time for its ranks to end in after a forwarded signal. The default is 30 seconds.
    #[must_use]
    pub fn with_grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// The signals that a launcher catches and gives to [`wait`](Self::wait).
    pub fn signals_to_forward() -> Vec<i32> {
        // If one of these is ignored, it stays so here and in the ranks. That is how `nohup` works.
        let optional = [Signal::HUP, Signal::USR1, Signal::USR2, Signal::TSTP];
        let optional = optional.into_iter().filter(|&signal| !procfs::ignores("self", signal));
        [Signal::INT, Signal::TERM].into_iter().chain(optional).map(Signal::as_raw).collect()
    }

    /// Waits for every rank to end, and forwards the signals that `next_signal` gives.
    pub fn wait(mut self, mut next_signal: impl FnMut() -> Option<i32>) -> Result<(), JobFailure> {
        let mut running: Vec<_> = (0..self.ranks.len()).collect();
        // The ranks that have failed, in the order in which that was seen.
        let mut failures: Vec<(usize, ExitStatus)> = Vec::new();
        // How many of them failed before the job itself began to end ranks.
        let mut unprompted = None;
        let (mut cause, mut terminate_at, mut kill_at) = (None, None, None);
        // A rank whose exit status the application has taken, by waiting for any child.
        let mut lost = None;
        // Set once the job has been asked to end.
        let mut descendants: Option<Descendants> = None;
        // Time spent stopped is no part of a grace.
        let stopwatch = Stopwatch::start();
        loop {
            let (now, seen) = (stopwatch.elapsed(), failures.len());
            running.retain(|&rank| match self.ranks[rank].try_wait() {
                Ok(None) => true,
                Ok(Some(status)) if !status.success() => {
                    failures.push((rank, status));
                    false
                }
                Ok(Some(_)) => {
                    self.sockets.announce_exit(rank);
                    false
                }
                Err(_) => {
                    lost.get_or_insert(rank);
                    false
                }
            });
            // Of failures that are seen together, a death by a signal is the likelier cause.
            failures[seen..].sort_by_key(|(_, status)| status.signal().is_none());
            cause = cause.or_else(|| self.sockets.take_failure());
            let is_in_grace = kill_at.is_some_and(|at| now < at);
            if running.is_empty()
                && !(is_in_grace && descendants.as_mut().is_some_and(Descendants::any_lives))
            {
                break;
            }
            match next_signal().and_then(Signal::from_named_raw) {
                None => {}
                // A rank's children, such as the linker, do not expect these and would die of them.
                Some(signal @ (Signal::USR1 | Signal::USR2)) => {
                    self.running_ranks().for_each(|pid| _ = process::kill_process(pid, signal));
                }
                Some(Signal::TSTP) => self.suspend(),
                // A terminal that closes sends SIGHUP twice: once from the shell, and once from the kernel.
                Some(Signal::HUP) if kill_at.is_some() => {}
                Some(signal) => {
                    descendants = Some(self.ask_to_end(signal));
                    kill_at = Some(if kill_at.is_some() { now } else { now.saturating_add(self.grace) });
                }
            }
            if kill_at.is_some_and(|at| now >= at) {
                unprompted.get_or_insert(failures.len());
                self.signal(Signal::KILL);
            } else if kill_at.is_none()
                && !failures.is_empty()
                && now >= *terminate_at.get_or_insert(now + FAILURE_GRACE)
            {
                unprompted = Some(failures.len());
                descendants = Some(self.ask_to_end(Signal::TERM));
                kill_at = Some(now + FAILURE_GRACE);
            }
            PACE.pause(now);
        }
        let culprit = cause.as_ref().and_then(WorldError::culprit);
        let blamed =
            failures[..unprompted.unwrap_or(failures.len())].iter().find(|(rank, _)| Some(*rank) == culprit);
        match blamed.or(failures.first()) {
            Some(&(rank, status)) => Err(JobFailure { rank, status, cause }),
            None => lost.map_or(Ok(()), |rank| Err(JobFailure::status_lost(rank, cause))),
        }
    }

    /// Sends `signal` to the job, and returns the processes that get time to act on it even if their ranks end first.
    fn ask_to_end(&mut self, signal: Signal) -> Descendants {
        let descendants = Descendants::before(signal, Pid::from_child(&self.guardian));
        self.signal(signal);
        descendants
    }

    /// Stops the job and this process, and returns once both have been continued.
    fn suspend(&mut self) {
        // Not SIGTSTP: a rank that ignored it would run on, and time out waiting for the others.
        self.signal(Signal::STOP);
        // The guardian stays awake, in case this process is killed meanwhile.
        let _ = process::kill_process(Pid::from_child(&self.guardian), Signal::CONT);
        signals::stop_until_continued();
        self.signal(Signal::CONT);
    }

    /// Sends `signal` once to every process of the job. Those that have ended need none, so errors are ignored.
    fn signal(&mut self, signal: Signal) {
        // No pid here can have been reused: the guardian is reaped last, and each rank is first checked to be running.
        let group = Pid::from_child(&self.guardian);
        let _ = process::kill_process_group(group, signal);
        for pid in self.running_ranks().filter(|&pid| process::getpgid(Some(pid)) != Ok(group)) {
            let _ = process::kill_process(pid, signal);
        }
    }

    fn running_ranks(&mut self) -> impl Iterator<Item = Pid> {
        self.ranks
            .iter_mut()
            .filter_map(|child| matches!(child.try_wait(), Ok(None)).then(|| Pid::from_child(child)))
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
    // The script prints a line once it ignores the signals that the job forwards.
    if let Some(mut output) = guardian.stdout.take() {
        output.read_exact(&mut [0])?;
    }
    Ok(guardian)
}

impl JobFailure {
    /// A rank that is not known to have succeeded counts as one that exited with 1.
    fn status_lost(rank: usize, reported: Option<WorldError>) -> Self {
        let cause = reported.unwrap_or_else(|| WorldError::System {
            action: format!("get the real exit status of rank {rank}"),
            cause: "other code in this process waited for it first".into(),
        });
        Self { rank, status: ExitStatus::from_raw(1 << 8), cause: Some(cause) }
    }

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
