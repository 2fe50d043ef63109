//! A rank's handle on its world, and the collective calls that it makes through it.

mod collective;
mod cores;
mod exchange;

use std::sync::{Arc, Once};
use std::time::Duration;
use std::{process, thread};

use iris_base::{Failure, FirstFailure, Sharing, Worker, name_ranks};
use iris_observe::log::{self, Origin, Source};
use parking_lot::Mutex;

pub use collective::CollectiveGuard;
use collective::Progress;

use crate::counters::{BarrierCounter, GroupCounter, Groups, UncountedCall};
use crate::device::Device;
use crate::error::{Result, WorldError};
use crate::hang::HangReport;
use crate::health::Health;
use crate::hosts::Hosts;
use crate::link::Link;
use crate::membership::Membership;
use crate::network::{Channel, LEADER_GRACE, LeaderBarrier};
use crate::{exit, watch};

/// One rank's handle on its world. Dropping it leaves the world.
pub struct World {
    rank: usize,
    hosts: Arc<Hosts>,
    timeout: Duration,
    sharing: Sharing,
    progress: Mutex<Progress>,
    health: Arc<Health>,
    groups: Arc<Groups>,
    links: Arc<[Link]>,
    _watcher: Worker,
}

impl World {
    /// Starts the rank's watcher. Every wait of the rank gives up after `timeout`.
    pub fn new(membership: Membership, timeout: Duration) -> Result<Self> {
        let Membership { world_id, rank, hosts, sharing, launcher, control, links, job, fabric } = membership;
        let (size, host) = (hosts.world_size(), hosts.host_of(rank));
        let origin = log::origin_of(world_id, rank, size);
        if sharing == Sharing::Processes {
            control.register_process(rank);
        }
        let (publication, (device, first_failure, has_answered)) = (Once::new(), Default::default());
        let health =
            Health { rank, origin, control, fabric, job, device, first_failure, publication, has_answered };
        let (health, groups, links) =
            (Arc::new(health), Arc::<Groups>::default(), Arc::<[Link]>::from(links));
        let watcher = Worker::spawn(format!("iris watch {rank}"), {
            let (health, groups, links) = (health.clone(), groups.clone(), links.clone());
            move |stop| watch::watch(&health, &groups, &links, timeout, stop)
        });
        let _watcher = watcher.map_err(|error| health.fail(WorldError::system("start a thread")(error)))?;
        log::info!(origin, World, "joined as rank {rank} of {size} ({launcher}, process {})", process::id());
        if hosts.count() > 1 {
            let (name, count, ranks) = (hosts.name(host), hosts.count(), name_ranks(hosts.ranks(host)));
            log::info!(origin, World, "on host {name}, number {host} of {count}, which has {ranks}");
        }
        let progress = Mutex::default();
        Ok(Self { rank, hosts, timeout, sharing, progress, health, groups, links, _watcher })
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks, on all hosts.
    #[inline]
    pub fn size(&self) -> usize {
        self.hosts.world_size()
    }

    /// Which rank is on which host.
    pub fn hosts(&self) -> &Arc<Hosts> {
        &self.hosts
    }

    /// The ranks of this host, ascending.
    pub fn host_ranks(&self) -> &[usize] {
        self.health.control.ranks()
    }

    /// This rank's index in [`host_ranks`](Self::host_ranks).
    pub fn local_rank(&self) -> usize {
        self.health.control.local_rank(self.rank).unwrap_or(0)
    }

    /// How long a kernel may wait. With several hosts it outlasts the wait for another host, whose error says more.
    pub fn kernel_timeout(&self) -> Duration {
        let grace = if self.hosts.count() > 1 { LEADER_GRACE } else { Duration::ZERO };
        self.timeout.saturating_add(grace)
    }

    /// Whether the peers are threads or processes.
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// This rank's first failure, for its device to report into.
    pub fn first_failure(&self) -> Arc<FirstFailure> {
        self.health.first_failure.clone()
    }

    /// From now on the world's failures stop this device's kernels, and the device's faults end the world.
    ///
    /// The watcher finds a fault within its period. Call the function that this returns to tell the peers at once.
    pub fn watch(&self, device: Box<dyn Device>) -> impl Fn() + Send + Sync + use<> {
        self.health.device.get_or_init(|| device);
        exit::leave_at_exit(&self.health);
        let health = Arc::downgrade(&self.health);
        move || health.upgrade().iter().for_each(|health| health.poll_device())
    }

    /// Fails if this rank or any other has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Ends the world with `error` unless it has ended already, and returns this rank's first failure.
    pub fn fail(&self, error: impl Into<Failure>) -> Failure {
        self.health.fail(error.into())
    }

    /// Where each rank was, if the world's first failure is a timeout.
    pub fn hang_report(&self) -> Option<String> {
        self.health.poll_device();
        self.check().err()?;
        let control = &self.health.control;
        control.has_timed_out().then(|| HangReport::gather(control, self.rank).to_string())
    }

    /// Starts to count the calls of a new group, on the default stream. All `members` are on this host, and each calls
    /// this between the same two collective calls. `describe` puts a call into words.
    pub fn group_counter(
        &self,
        members: &[usize],
        describe: fn(u64) -> String,
        uncounted: UncountedCall,
    ) -> Result<GroupCounter> {
        let Some(member) = members.iter().position(|member| *member == self.rank) else {
            return Err(self.fail(WorldError::Group { problem: "this rank is not a member".into() }));
        };
        // One collective call can make several groups, but they share no member.
        let id = self.progress.lock().calls << 16 | members[0] as u64;
        let slot = self.groups.insert(describe, uncounted).map_err(|error| self.fail(error))?;
        let (control, groups) = (self.health.control.clone(), self.groups.clone());
        control.calls(self.rank).start_group(slot, id, member);
        Ok(GroupCounter { control, groups, rank: self.rank, slot, members: members.len() })
    }

    /// The counter of this rank's stream barriers.
    pub fn barrier_counter(&self) -> BarrierCounter {
        BarrierCounter { control: self.health.control.clone(), rank: self.rank }
    }

    /// The barrier between hosts, if the world has several and this rank leads one.
    pub fn leader_barrier(&self) -> Option<LeaderBarrier> {
        let fabric = self.health.fabric.clone().filter(|fabric| fabric.is_leader())?;
        Some(LeaderBarrier { health: self.health.clone(), fabric })
    }

    /// A new channel, unless the world has one host. The call waits for nobody, but every rank must make it equally often.
    pub fn channel(&self) -> Option<Channel> {
        let fabric = self.health.fabric.clone()?;
        Some(Channel { first_tag: fabric.open_channel(), health: self.health.clone(), fabric })
    }

    /// Tells the peers that this rank will make no more calls, and finishes its queued work. A waiting kernel is
    /// stopped once no rank can end its wait. Returns whether that work failed and no call has returned the failure.
    pub fn leave(&self) -> bool {
        let health = &*self.health;
        if health.control.status(self.rank).has_left() {
            return false;
        }
        // A failure that has already happened is the cause, rather than the departure that follows from it.
        health.poll_device();
        health.first_cause();
        health.control.leave(self.rank);
        health.device().inspect(|device| device.finish());
        health.poll_device();
        let has_unreported_error = exit::note_unreported_error(health);
        exit::finish(health);
        log::info!(health.origin, World, "left the world");
        has_unreported_error
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            self.fail(WorldError::Panicked { rank: self.rank, message: String::new() });
        }
        self.leave();
        iris_observe::timeline::flush();
    }
}

impl Source for World {
    #[inline]
    fn origin(&self) -> Origin {
        self.health.origin
    }
}
