//! The ways into a world: as a thread, as a launcher's process, or as a rank of an MPI communicator.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::control::Control;
use super::launcher::{JobId, Placement};
use super::link::Link;
use super::network::{Fabric, Joined};
use super::report::Reporter;
use super::{Hosts, Launch, WorldError, check_size, random_id, rendezvous};
use iris_base::Sharing;

/// Each rank takes two mappings for every rank's heap, and Linux gives a process 65,530 by default.
pub(super) const MAX_THREAD_RANKS: usize = 128;

/// How many times this process has met its launcher's other ranks. Each meeting has its own address.
static MEETINGS: AtomicU64 = AtomicU64::new(0);

/// A rank's place in a world whose ranks have all met.
pub struct Seat {
    pub(super) world_id: u64,
    pub(super) rank: usize,
    pub(super) hosts: Arc<Hosts>,
    pub(super) sharing: Sharing,
    pub(super) launcher: &'static str,
    pub(super) control: Arc<Control>,
    /// A host's first rank has a link to each of its others, in order; those have one, to the first.
    pub(super) links: Vec<Link>,
    pub(super) reporter: Option<Reporter>,
    pub(super) fabric: Option<Arc<Fabric>>,
    /// Whether MPI found the ranks. The timeline then starts late, since its file and its clock depend on the host.
    pub is_from_mpi: bool,
}

impl Seat {
    /// The seats of a world whose ranks are threads of this process.
    pub fn for_threads(size: usize) -> Result<Vec<Self>, WorldError> {
        check_size(size)?;
        if size > MAX_THREAD_RANKS {
            return Err(WorldError::TooManyThreads { requested: size });
        }
        let hosts = Arc::new(Hosts::one(size));
        let (control, world_id) = (Arc::new(Control::create(&hosts.beside(0))?), random_id());
        let pairs: Result<(Vec<_>, Vec<_>), _> = (1..size).map(|_| Link::pair()).collect();
        let (hub, spokes) = pairs.map_err(WorldError::system("connect the ranks"))?;
        let links = [hub].into_iter().chain(spokes.into_iter().map(|link| vec![link]));
        let seat = |(rank, links)| Self {
            world_id,
            rank,
            hosts: hosts.clone(),
            sharing: Sharing::Threads,
            launcher: "ranks are threads",
            control: control.clone(),
            links,
            reporter: None,
            fabric: None,
            is_from_mpi: false,
        };
        Ok(links.enumerate().map(seat).collect())
    }

    /// The rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// A view of the world's first failure that outlasts the ranks, for the thread that starts them.
    pub fn supervisor(&self) -> Supervisor {
        Supervisor(self.control.clone())
    }

    /// This process's seat among those that its launcher started.
    pub fn for_process(launch: Launch, timeout: Duration) -> Result<Self, WorldError> {
        match launch {
            Launch::Alone => Ok(Self { launcher: "no launcher", ..Self::for_threads(1)?.remove(0) }),
            Launch::OneHost(placement) => Self::on_one_host(placement, timeout),
            Launch::SeveralHosts { launcher, world_size } => {
                let joined = Joined::world(timeout)?;
                let size = joined.hosts.world_size();
                if size != world_size {
                    let problem = format!(
                        "there are {world_size}, but MPI sees {size}; use the launcher of the MPI that this program \
                         was built with, or `srun --mpi=pmix`"
                    );
                    return Err(WorldError::Launcher { launcher: launcher.into(), problem });
                }
                Self::after(joined, launcher, timeout)
            }
        }
    }

    /// This process's seat among those of an application's communicator.
    #[cfg(feature = "mpi")]
    pub fn for_communicator(
        communicator: &impl mpi::traits::Communicator,
        timeout: Duration,
    ) -> Result<Self, WorldError> {
        let joined = Joined::new(super::network::Communicator::of(communicator)?, timeout)?;
        Self::after(joined, "the application's communicator", timeout)
    }

    fn on_one_host(placement: Placement, timeout: Duration) -> Result<Self, WorldError> {
        let Placement { launcher, rank, world_size, job } = placement;
        let (hosts, reporter) = (Arc::new(Hosts::one(world_size)), Reporter::new(job));
        let met = rendezvous::meet(
            placement,
            &hosts.beside(0),
            &MEETINGS.fetch_add(1, Relaxed).to_string(),
            timeout,
        );
        let (world_id, control, links) = met.inspect_err(|failure| reporter.send(failure))?;
        let (control, sharing, reporter) = (Arc::new(control), Sharing::Processes, Some(reporter));
        Ok(Self {
            world_id,
            rank,
            hosts,
            sharing,
            launcher,
            control,
            links,
            reporter,
            fabric: None,
            is_from_mpi: false,
        })
    }

    fn after(joined: Joined, launcher: &'static str, timeout: Duration) -> Result<Self, WorldError> {
        let Joined { world_id, rank, hosts, fabric } = joined;
        let (ranks, job) = (hosts.beside(rank), JobId::new(&format!("{world_id} {}", hosts.host_of(rank))));
        let place = ranks.partition_point(|&other| other < rank);
        let met = rendezvous::meet(
            Placement { launcher, rank: place, world_size: ranks.len(), job },
            &ranks,
            "host",
            timeout,
        );
        let (_, control, links) =
            met.inspect_err(|failure| fabric.iter().for_each(|fabric| fabric.fail(failure, true)))?;
        let (control, sharing) = (Arc::new(control), Sharing::Processes);
        Ok(Self {
            world_id,
            rank,
            hosts,
            sharing,
            launcher,
            control,
            links,
            reporter: None,
            fabric,
            is_from_mpi: true,
        })
    }
}

/// What the thread that starts a world of threads knows of it.
pub struct Supervisor(Arc<Control>);

impl Supervisor {
    /// Ends the world for a rank that could not start.
    pub fn fail(&self, rank: usize, failure: &WorldError) {
        self.0.publish_failure(rank, failure, false);
    }

    /// The rank that failed first.
    pub fn first_to_fail(&self) -> Option<usize> {
        self.0.first_failure().map(|(rank, _)| rank)
    }
}
