//! What a launcher's variables say about this process.

mod ancestor;
mod known;
mod pals;
mod pmi;
mod pmix;

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use iris_ir::abi::{MAX_RANKS, MAX_WORLD_SIZE};

use ancestor::Ancestor;
pub(crate) use known::likely_cause_of_absence;
use known::{LAUNCHERS, Launcher, RANK_VARIABLES, SIZE_VARIABLES, SIZES_WITH_A_RANK};

use crate::error::WorldError;
use crate::ids::JobId;

pub(crate) const IRIS_RANK: &str = "IRIS_RANK";
pub(crate) const IRIS_WORLD_SIZE: &str = "IRIS_WORLD_SIZE";
pub(crate) const IRIS_JOB: &str = "IRIS_JOB";

/// Advice for a process whose launcher Iris cannot join.
const OTHER_WAYS: &str = "Start the ranks with `iris run -n N`, or give each IRIS_RANK, IRIS_WORLD_SIZE and IRIS_JOB. \
                          To run this process alone, use `iris run -n 1`";

/// What a launcher tells of its job by other means than variables.
#[derive(Clone, Copy)]
struct JobSize {
    ranks: usize,
    local_ranks: Option<usize>,
    hosts: Option<usize>,
}

/// How this process was started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launch {
    /// By no launcher, so it is a world of one rank.
    Alone,
    /// As one of the ranks of a single host.
    OneHost(Placement),
    /// As one of the ranks of several hosts. MPI knows which.
    SeveralHosts {
        /// The launcher's name.
        launcher: &'static str,
        /// The number of ranks that it started.
        world_size: usize,
    },
}

/// This process's place among the ranks of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub(crate) launcher: &'static str,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) job: JobId,
}

/// The name of the launcher that started this process, and how many ranks it started, if there is one.
pub fn launcher() -> Result<Option<(&'static str, usize)>, WorldError> {
    Ok(match Launch::detect()? {
        Launch::Alone => None,
        Launch::OneHost(Placement { launcher, world_size, .. })
        | Launch::SeveralHosts { launcher, world_size } => Some((launcher, world_size)),
    })
}

impl Launch {
    /// Reads the variables of the innermost launcher.
    pub fn detect() -> Result<Self, WorldError> {
        let launchers = LAUNCHERS.iter().filter(|launcher| launcher.is_present());
        let innermost = launchers
            .map(|launcher| (launcher, Ancestor::that_set(launcher.variables())))
            .min_by_key(|(_, ancestor)| ancestor.generations);
        match innermost {
            Some((launcher, ancestor)) => launcher.read(&ancestor),
            None => require_alone().map(|()| Self::Alone),
        }
    }
}

/// Fails if a variable says that this process is one of many. Each would otherwise run as a world of one, and succeed.
fn require_alone() -> Result<(), WorldError> {
    let exceeds = |names: &[&'static str], limit: usize| {
        // An elastic job's size is a range, `2:4`.
        let is_more =
            |text: &String| text.rsplit(':').next().and_then(|last| last.parse().ok()) > Some(limit);
        names.iter().find_map(|&name| Some((name, variable(name).filter(is_more)?)))
    };
    let beside_ranks = SIZES_WITH_A_RANK.iter().filter(|(_, rank)| variable(rank).is_some());
    let sizes: Vec<_> = SIZE_VARIABLES.iter().chain(beside_ranks.map(|(size, _)| size)).copied().collect();
    let Some((name, value)) = exceeds(&sizes, 1).or_else(|| exceeds(RANK_VARIABLES, 0)) else {
        return Ok(());
    };
    Err(WorldError::Launcher {
        launcher: "an unknown launcher".into(),
        problem: format!(
            "{name} is {value}, so this process is one of several, but Iris cannot find the others. {OTHER_WAYS}"
        ),
    })
}

impl Launcher {
    /// The variables that say which rank of which job a process is.
    fn variables(&self) -> impl Iterator<Item = &'static str> {
        [self.rank, self.local_rank, self.world_size, self.job].concat().into_iter()
    }

    fn is_present(&self) -> bool {
        let has_size = first_set(self.world_size).is_some() || self.ask_size.is_some();
        first_set(self.rank).is_some() && has_size && (self.condition)()
    }

    fn refusal(&self, problem: String) -> WorldError {
        WorldError::Launcher { launcher: self.name.into(), problem }
    }

    /// The first of `names` that is set, and its value.
    fn number(&self, names: &[&'static str]) -> Result<Option<(&'static str, usize)>, WorldError> {
        let parse = |(name, text): (_, String)| match text.parse() {
            Ok(value) => Ok((name, value)),
            Err(_) => Err(self.refusal(format!("{name} is {text:?}, which is not a whole number"))),
        };
        first_set(names).map(parse).transpose()
    }

    fn read(&self, ancestor: &Ancestor) -> Result<Launch, WorldError> {
        let unset = |names: &[&str]| self.refusal(format!("{} is not set", names.join(" or ")));
        let (rank_name, rank) = self.number(self.rank)?.ok_or_else(|| unset(self.rank))?;
        let (mut local_size, mut hosts) = (self.number(self.local_size)?, self.number(self.hosts)?);
        let (size_name, world_size) = match (self.number(self.world_size)?, self.ask_size) {
            (Some(size), _) => size,
            (None, Some(ask)) => {
                let size = ask().map_err(|cause| {
                    let problem =
                        format!("{rank_name} is {rank}, but the number of ranks is unknown: {cause}");
                    self.refusal(format!("{problem}. {OTHER_WAYS}"))
                })?;
                local_size = local_size.or(size.local_ranks.map(|ranks| ("the number of ranks here", ranks)));
                hosts = hosts.or(size.hosts.map(|hosts| ("the number of hosts", hosts)));
                ("the number of ranks", size.ranks)
            }
            (None, None) => return Err(unset(self.world_size)),
        };
        let bad_size = || {
            self.refusal(format!(
                "{size_name} is {world_size}, and a world has 1 to {MAX_RANKS} ranks on a host, and at most \
                 {MAX_WORLD_SIZE} in all"
            ))
        };
        if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
            return Err(bad_size());
        }
        if rank >= world_size {
            return Err(self.refusal(format!("{rank_name} is {rank}, but {size_name} is only {world_size}")));
        }
        if let Some(obstacle) = (self.obstacle)().filter(|_| world_size > 1) {
            return Err(self.refusal(format!("{size_name} is {world_size}, but {obstacle}")));
        }

        let other_hosts = match local_size {
            Some(local_size) => Some(local_size).filter(|&(_, ranks)| ranks != world_size),
            None => hosts.filter(|&(_, hosts)| hosts > 1),
        };
        let not_first_host = self.number(self.local_rank)?.filter(|&(_, local)| local != rank);
        if let Some((name, value)) = other_hosts.or(not_first_host) {
            const FEATURE: &str = "turn on Iris's cargo feature `mpi` (`--features mpi`)";
            let remedy = match (cfg!(feature = "mpi"), self.instead_for_mpi) {
                (true, None) => return Ok(Launch::SeveralHosts { launcher: self.name, world_size }),
                (true, Some(instead)) => format!("start them {instead}"),
                (false, None) => FEATURE.into(),
                (false, Some(instead)) => format!("{FEATURE}, and start them {instead}"),
            };
            return Err(self.refusal(format!(
                "they are on more than one host ({name} is {value} on rank {rank} of {world_size}), \
                 and between hosts Iris uses MPI: {remedy}"
            )));
        }
        if world_size > MAX_RANKS {
            return Err(bad_size());
        }
        let job = JobId::new(&self.job_name(ancestor));
        Ok(Launch::OneHost(Placement { launcher: self.name, rank, world_size, job }))
    }

    /// A text that only this job's ranks share. If no variable names the job, the process that started the ranks
    /// does. A rank in its own PID namespace cannot see that process, but MPICH's leaves it a socket.
    fn job_name(&self, ancestor: &Ancestor) -> String {
        let values: Vec<_> = self.job.iter().filter_map(|name| variable(name)).collect();
        let inherited_socket = || {
            let file = std::fs::metadata(format!("/proc/self/fd/{}", variable("HYDI_CONTROL_FD")?)).ok()?;
            file.file_type().is_socket().then(|| format!("socket {}", file.ino()))
        };
        match values.is_empty() {
            true => ancestor
                .identity()
                .or_else(|| variable(IRIS_JOB))
                .or_else(inherited_socket)
                .unwrap_or_default(),
            false => values.join("\0"),
        }
    }
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn first_set(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| Some((name, variable(name)?)))
}
