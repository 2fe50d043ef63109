//! The ways into a world: as a thread, as a launcher's process, or as a rank of an MPI communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use iris_base::Sharing;

use crate::control::Control;
use crate::error::{MAX_THREAD_RANKS, WorldError, check_size};
use crate::fabric::{Fabric, MpiWorld};
use crate::hosts::Hosts;
use crate::ids::{JobId, random_id};
use crate::launcher::{Launch, Placement};
use crate::link::Link;
use crate::{job, rendezvous};

/// How many worlds this process has formed with its launcher's other ranks. Each one meets at its own address.
static WORLDS: AtomicU64 = AtomicU64::new(0);

/// A rank's place in a world whose ranks have all met. [`World::new`](crate::World::new) takes it.
pub struct Membership {
    pub(crate) world_id: u64,
    pub(crate) rank: usize,
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) sharing: Sharing,
    pub(crate) launcher: &'static str,
    pub(crate) control: Arc<Control>,
    /// A host's first rank has a link to each of the others, in order. Each of those has one link, to the first.
    pub(crate) links: Vec<Link>,
    pub(crate) job: Option<JobId>,
    pub(crate) fabric: Option<Arc<Fabric>>,
}

impl Membership {
    /// The memberships of a world whose ranks are threads of this process.
    pub fn for_threads(size: usize) -> Result<Vec<Self>, WorldError> {
        check_size(size)?;
        if size > MAX_THREAD_RANKS {
            return Err(WorldError::TooManyThreads { requested: size });
        }
        let hosts = Arc::new(Hosts::one(size));
        let (control, world_id) = (Arc::new(Control::create(hosts.ranks(0))?), random_id());
        let pairs: Result<(Vec<_>, Vec<_>), _> = (1..size).map(|_| Link::pair()).collect();
        let (first, others) = pairs.map_err(WorldError::system("connect the ranks"))?;
        let links = [first].into_iter().chain(others.into_iter().map(|link| vec![link]));
        let membership = |(rank, links)| Self {
            world_id,
            rank,
            hosts: hosts.clone(),
            sharing: Sharing::Threads,
            launcher: "ranks are threads",
            control: control.clone(),
            links,
            job: None,
            fabric: None,
        };
        Ok(links.enumerate().map(membership).collect())
    }

    /// Meets the other processes that this one's launcher started.
    pub fn for_process(launch: Launch, timeout: Duration) -> Result<Self, WorldError> {
        match launch {
            Launch::Alone => Ok(Self { launcher: "no launcher", ..Self::for_threads(1)?.remove(0) }),
            Launch::OneHost(placement @ Placement { rank, world_size, job, .. }) => {
                let purpose = WORLDS.fetch_add(1, Relaxed).to_string();
                let met = Self::meet(placement, &purpose, Arc::new(Hosts::one(world_size)), rank, timeout);
                Ok(Self { job: Some(job), ..met.inspect_err(|failure| job::report_failure(job, failure))? })
            }
            Launch::SeveralHosts { launcher, world_size } => {
                let world = MpiWorld::of_launcher(timeout)?;
                let size = world.hosts.world_size();
                if size != world_size {
                    let problem = format!(
                        "there are {world_size}, but MPI sees {size}; use the launcher of the MPI that this program \
                         was built with, or `srun --mpi=pmix`"
                    );
                    return Err(WorldError::Launcher { launcher: launcher.into(), problem });
                }
                Self::in_mpi_world(world, launcher, timeout)
            }
        }
    }

    /// Meets the other processes of an application's communicator.
    #[cfg(feature = "mpi")]
    pub fn for_communicator(
        communicator: &impl mpi::traits::Communicator,
        timeout: Duration,
    ) -> Result<Self, WorldError> {
        let world = MpiWorld::new(crate::fabric::Communicator::duplicate(communicator)?, timeout)?;
        Self::in_mpi_world(world, "the application's communicator", timeout)
    }

    fn in_mpi_world(world: MpiWorld, launcher: &'static str, timeout: Duration) -> Result<Self, WorldError> {
        let MpiWorld { world_id, rank, hosts, fabric } = world;
        let (ranks, job) =
            (hosts.host_ranks(rank), JobId::new(&format!("{world_id} {}", hosts.host_of(rank))));
        let local_rank = ranks.partition_point(|&other| other < rank);
        let placement = Placement { launcher, rank: local_rank, world_size: ranks.len(), job };
        let met = Self::meet(placement, "host", hosts, rank, timeout)
            .inspect_err(|failure| fabric.iter().for_each(|fabric| fabric.fail(failure, true)))?;
        Ok(Self { world_id, fabric, ..met })
    }

    /// Meets the other processes of `rank`'s host.
    fn meet(
        placement: Placement,
        purpose: &str,
        hosts: Arc<Hosts>,
        rank: usize,
        timeout: Duration,
    ) -> Result<Self, WorldError> {
        let (world_id, control, links) =
            rendezvous::meet(placement, hosts.host_ranks(rank), purpose, timeout)?;
        let (control, sharing, launcher) = (Arc::new(control), Sharing::Processes, placement.launcher);
        Ok(Self { world_id, rank, hosts, sharing, launcher, control, links, job: None, fabric: None })
    }

    /// The member's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Whether MPI found the ranks. The timeline then starts late, because its file and its clock depend on the host.
    pub fn is_from_mpi(&self) -> bool {
        self.sharing == Sharing::Processes && self.job.is_none()
    }

    /// A handle for the thread that starts a world of threads. It outlasts the ranks.
    pub fn supervisor(&self) -> Supervisor {
        Supervisor(self.control.clone())
    }
}

/// Lets the thread that starts a world of threads end that world, and see which rank ended it.
pub struct Supervisor(Arc<Control>);

impl Supervisor {
    /// Ends the world on behalf of a rank whose thread could not start.
    pub fn fail(&self, rank: usize, failure: &WorldError) {
        self.0.publish_failure(rank, failure, false);
    }

    /// The rank that failed first.
    pub fn first_to_fail(&self) -> Option<usize> {
        self.0.first_to_fail()
    }
}
