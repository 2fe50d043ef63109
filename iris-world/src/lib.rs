//! The ranks of one job: how they meet, wait for each other and learn of each other's failures.
//!
//! Ranks meet over sockets ([`rendezvous`]), which afterwards only pass descriptors and reveal deaths. All else goes
//! through shared memory ([`control`]), where each collective call posts what it is ([`collective`]). One thread a
//! rank ([`watch`]) carries failures between that memory and the device. After a timeout each rank says where it is
//! ([`statement`]), and the first to time out reports that ([`hang`]). Long before its
//! [`deadline`], a wait warns of who is [`late`].
//!
//! All that is within one host. A world may have several ([`hosts`]), joined by MPI ([`network`]).

#[path = "world/collective.rs"]
mod collective;
mod control;
#[path = "world/cores.rs"]
mod cores;
mod deadline;
#[path = "hang/deadlock.rs"]
mod deadlock;
mod departure;
mod device;
mod error;
#[path = "world/exchange.rs"]
mod exchange;
mod exit;
#[path = "control/calls.rs"]
mod group_calls;
#[path = "hang/report.rs"]
mod hang;
mod health;
mod hosts;
mod job;
#[path = "hang/warning.rs"]
mod late;
mod launcher;
mod link;
pub mod network;
mod operation;
#[path = "control/process.rs"]
mod process;
mod rendezvous;
#[path = "job/sockets.rs"]
mod report;
#[path = "membership.rs"]
mod seat;
#[path = "hang/statement.rs"]
mod statement;
#[path = "counters.rs"]
mod stream_barriers;
mod watch;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use iris_ir::abi::MAX_RANKS;

pub use collective::{MAX_PAYLOAD, Turn};
use deadline::Stopwatch;
pub use device::{Device, KernelWait};
pub use error::WorldError;
pub use group_calls::{GroupCalls, Peers, Uncounted};
pub use hosts::Hosts;
pub use job::{Job, JobFailure};
pub use launcher::Launch;
pub use launcher::launcher;
pub use operation::Operation;
pub use seat::{Seat, Supervisor};
pub use stream_barriers::BarrierCounter;

use collective::Progress;
use hang::HangReport;
use health::Health;
use iris_base::{Failure as Error, FirstFailure, Sharing};
use iris_observe::log::{self, Origin, Source};
use iris_observe::timeline;
use link::Link;
use watch::Watcher;

type Result<T, E = Error> = std::result::Result<T, E>;

/// One rank's membership of a world. Dropping it leaves the world.
pub struct World {
    rank: usize,
    hosts: Arc<Hosts>,
    /// This rank's.
    host: usize,
    timeout: Duration,
    sharing: Sharing,
    progress: Mutex<Progress>,
    health: Arc<Health>,
    links: Arc<[Link]>,
    _watcher: Watcher,
}

impl World {
    pub fn new(seat: Seat, timeout: Duration) -> Result<Self> {
        let Seat { world_id, rank, hosts, sharing, launcher, control, links, reporter, fabric, .. } = seat;
        let (size, host) = (hosts.world_size(), hosts.host_of(rank));
        let origin = Origin::new(world_id, rank, size);
        let (device, first_failure, has_answered, groups) = Default::default();
        let health = Arc::new(Health {
            rank,
            origin,
            control,
            device,
            reporter,
            fabric,
            first_failure,
            publication: std::sync::Once::new(),
            has_answered,
            groups,
        });
        if sharing == Sharing::Processes {
            health.control.register_process(rank);
        }
        exit::leave_at_exit(&health);
        let links: Arc<[Link]> = links.into();
        let watcher = Watcher::start(health.clone(), links.clone(), timeout)
            .map_err(|error| health.fail(error.into()))?;
        log::info!(
            origin,
            World,
            "joined as rank {rank} of {size} ({launcher}, process {})",
            std::process::id()
        );
        if hosts.count() > 1 {
            let (name, count, ranks) =
                (hosts.name(host), hosts.count(), iris_base::name_ranks(&hosts.beside(rank)));
            log::info!(origin, World, "on host {name}, number {host} of {count}, which has {ranks}");
        }
        Ok(Self {
            rank,
            hosts,
            host,
            timeout,
            sharing,
            progress: Mutex::default(),
            health,
            links,
            _watcher: watcher,
        })
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.hosts.world_size()
    }

    pub fn hosts(&self) -> &Arc<Hosts> {
        &self.hosts
    }

    /// This rank's host.
    pub fn host(&self) -> usize {
        self.host
    }

    #[inline]
    pub fn host_ranks(&self) -> &[usize] {
        self.hosts.ranks(self.host)
    }

    /// How long a kernel may wait. It may be for a rank that waits for another host, whose error says more.
    pub fn kernel_timeout(&self) -> Duration {
        self.timeout.saturating_add(if self.hosts.count() > 1 {
            network::LEADER_GRACE
        } else {
            Duration::ZERO
        })
    }

    /// Where this rank is among its host's.
    pub fn place(&self) -> usize {
        self.health.control.place(self.rank).unwrap_or(0)
    }

    /// Whether the peers are threads or processes.
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// This rank's first failure, for its device to report into.
    pub fn first_failure(&self) -> Arc<FirstFailure> {
        self.health.first_failure.clone()
    }

    /// From now on the world's failures stop this device's kernels, and its faults end the world. The watcher sees a
    /// fault within a short time; the function that this returns tells the peers at once.
    pub fn watch(&self, device: Box<dyn Device>) -> impl Fn() + Send + Sync + use<> {
        self.health.device.get_or_init(|| device);
        exit::watch_status();
        let health = Arc::downgrade(&self.health);
        move || health.upgrade().iter().for_each(|health| health.check_device())
    }

    /// The first cause, if this rank or any other has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Ends the world with `error` unless it has ended already, and returns this rank's first cause.
    pub fn fail(&self, error: impl Into<Error>) -> Error {
        self.health.fail(error.into())
    }

    /// Where each rank was, if the world's first failure is a timeout.
    pub fn hang_report(&self) -> Option<String> {
        self.health.check_device();
        self.check().err()?;
        let control = &self.health.control;
        control.has_timed_out().then(|| HangReport::gather(control, self.rank).to_string())
    }

    /// Tells the peers that this rank will make no more calls, and finishes its queued work. A kernel that waits
    /// is told to stop once no rank can end its wait. Gives the failure of that work, if no call has returned it.
    pub fn leave(&self) -> Option<Arc<FirstFailure>> {
        let Health { control, origin, .. } = &*self.health;
        if control.has_left(self.rank) {
            return None;
        }
        // A failure that has already happened is the cause, rather than the departure that follows from it.
        self.health.check_device();
        self.health.first_cause();
        control.leave(self.rank);
        self.health.device().inspect(|device| device.finish());
        self.health.check_device();
        let unheard = self.health.unheard_failure();
        self.health.finish();
        log::info!(origin, World, "left the world");
        unheard
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(WorldError::Panicked { rank: self.rank, message: String::new() });
        }
        exit::refuse_success(self.rank, self.leave());
        crate::timeline::flush();
    }
}

impl Source for World {
    #[inline]
    fn origin(&self) -> Origin {
        self.health.origin
    }
}

fn check_size(requested: usize) -> Result<(), WorldError> {
    if (1..=MAX_RANKS).contains(&requested) { Ok(()) } else { Err(WorldError::Size { requested }) }
}

/// The standard library keys this hash from the system's source of randomness.
fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
