//! The collective calls of host code. Each is one or more [`Step`]s among the ranks of a host. In a world of several
//! hosts, the hosts' leaders meet between two such steps.

use std::cell::Cell;
use std::time::Duration;

use iris_base::{Deadline, Failure, Pace};
use parking_lot::MutexGuard;

use super::World;
use crate::control::{MAX_POST_PAYLOAD, Step, StepCounter};
use crate::deadline::warn_if_due;
use crate::error::{MAX_PAYLOAD, Result, WorldError};
use crate::hang::WaitGraph;
use crate::network::{self, LEADER_GRACE};
use crate::operation::Operation;

/// The futex wakes a sleeper within some 50 µs, so there is little to gain by yielding for long.
const PACE: Pace = Pace { yield_for: Duration::from_micros(200), ..Pace::MEMORY };

/// The right to make this rank's collective calls, held for all the steps of one call.
pub struct CollectiveGuard<'a> {
    /// The world in which the call is made.
    pub world: &'a World,
    progress: MutexGuard<'a, Progress>,
    /// The deadline starts only when this rank has made the call. `None` once it has.
    exempt_rank: Option<usize>,
}

/// How far a rank has come. It is the same on all ranks that agree.
#[derive(Default)]
pub(super) struct Progress {
    /// The collective calls that the user has made, `init` being the first.
    pub calls: u64,
    steps: StepCounter,
}

thread_local! {
    /// A buffer's constructor runs the user's closure, and a collective call from there would wait for its own thread.
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

impl World {
    /// Starts a collective call, once no other thread of this rank is in one.
    pub fn begin_collective(&self) -> Result<CollectiveGuard<'_>> {
        if IS_IN_CALL.replace(true) {
            return Err(WorldError::Nested.into());
        }
        let mut progress = self.progress.lock();
        progress.calls += 1;
        self.health.control.calls(self.rank).note_thread();
        if let Some(fabric) = &self.health.fabric {
            fabric.count_call();
        }
        Ok(CollectiveGuard { world: self, progress, exempt_rank: None })
    }
}

impl Drop for CollectiveGuard<'_> {
    fn drop(&mut self) {
        IS_IN_CALL.set(false);
    }
}

impl<'a> CollectiveGuard<'a> {
    /// Starts this call's deadline only once `rank` has made the call. If `rank` is on another host, this rank cannot
    /// see when that happens, and leaves the deadline to that host.
    pub fn without_deadline_for(mut self, rank: usize) -> Self {
        self.exempt_rank = Some(rank);
        self
    }

    /// Returns when every rank has come here with the same `operation`.
    pub fn barrier(&mut self, operation: Operation) -> Result<()> {
        self.barrier_on_host(operation)?;
        let health = &*self.world.health;
        let Some(fabric) = &health.fabric else { return Ok(()) };
        if fabric.is_leader() {
            network::gather_among_leaders(health, fabric, operation, Vec::new(), self.exempt_rank.is_none())?;
        }
        self.step(operation, 0, &[], LEADER_GRACE).map(drop)
    }

    pub(super) fn barrier_on_host(&mut self, operation: Operation) -> Result<()> {
        self.step(operation, 0, &[], Duration::ZERO).map(drop)
    }

    /// As [`barrier`](Self::barrier), and returns each rank's `payload`, in order of rank.
    pub fn all_gather(&mut self, operation: Operation, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let World { health, hosts, .. } = self.world;
        let Some(fabric) = &health.fabric else {
            return self.all_gather_on_host(operation, payload);
        };
        // A payload that is too large sends only its length, so that all hosts refuse it alike.
        let sent = if payload.len() > MAX_PAYLOAD { &[] } else { payload };
        let own = [&payload.len().to_le_bytes(), sent].concat();
        let of_host = self.gather_on_host(operation, &own, usize::MAX, Duration::ZERO)?;
        let mut all = Vec::new();
        if fabric.is_leader() {
            let (block, has_deadline) =
                (network::join(of_host.iter().map(Vec::as_slice)), self.exempt_rank.is_none());
            all = network::gather_among_leaders(health, fabric, operation, block, has_deadline)?.concat();
        }
        let all = self.broadcast_from_leader(operation, &all)?;
        let mut gathered = vec![Vec::new(); hosts.world_size()];
        for (&rank, part) in (0..hosts.count()).flat_map(|host| hosts.ranks(host)).zip(network::split(&all)) {
            let (length, payload) = part.split_first_chunk().unwrap_or((&[0; _], &[]));
            let bytes = usize::from_le_bytes(*length);
            if bytes > MAX_PAYLOAD {
                return Err(WorldError::ValueTooLarge { rank, bytes }.into());
            }
            gathered[rank] = payload.into();
        }
        Ok(gathered)
    }

    /// Aligns the hosts' clocks, and starts this rank's timeline. Either all ranks trace, or none does.
    pub fn start_timeline(&mut self, options: &iris_observe::Options) -> Result<()> {
        let (health, operation) = (&*self.world.health, Operation::new("init"));
        match (&health.fabric, &options.trace) {
            (Some(fabric), Some(path)) => network::start_timeline(health, fabric, options, path, |offset| {
                self.broadcast_from_leader(operation, offset)
            }),
            _ => Ok(options.start_timeline()?),
        }
    }

    /// As [`all_gather`](Self::all_gather), among the ranks of this host.
    pub(super) fn all_gather_on_host(
        &mut self,
        operation: Operation,
        payload: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        self.gather_on_host(operation, payload, MAX_PAYLOAD, Duration::ZERO)
    }

    /// Gives all ranks of this host the `payload` of their leader, which may have been waiting for other hosts.
    fn broadcast_from_leader(&mut self, operation: Operation, payload: &[u8]) -> Result<Vec<u8>> {
        if self.world.host_ranks().len() == 1 {
            return Ok(payload.into());
        }
        let payload = if self.world.local_rank() == 0 { payload } else { &[] };
        Ok(self.gather_on_host(operation, payload, usize::MAX, LEADER_GRACE)?.swap_remove(0))
    }

    /// Takes as many steps as the longest payload needs, unless one has more than `max_bytes`.
    fn gather_on_host(
        &mut self,
        operation: Operation,
        payload: &[u8],
        max_bytes: usize,
        grace: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        let ranks = self.world.host_ranks();
        let (mut gathered, mut parts) = (vec![Vec::new(); ranks.len()], payload.chunks(MAX_POST_PAYLOAD));
        loop {
            let step = self.step(operation, payload.len(), parts.next().unwrap_or_default(), grace)?;
            if !step.has_payload() {
                return Ok(gathered);
            }
            let mut is_complete = true;
            for (&rank, received) in ranks.iter().zip(&mut gathered) {
                let bytes = step.read_payload(rank, received);
                if bytes > max_bytes {
                    // Every rank sees this in the same step, so the world can go on.
                    return Err(WorldError::ValueTooLarge { rank, bytes }.into());
                }
                is_complete &= received.len() >= bytes;
            }
            if is_complete {
                return Ok(gathered);
            }
        }
    }

    /// Arrives at the host's next step and waits until it is complete, for up to `grace` longer than the timeout.
    fn step(&mut self, operation: Operation, total: usize, part: &[u8], grace: Duration) -> Result<Step<'a>> {
        let World { health, rank, timeout, .. } = self.world;
        health.check()?;
        let (device, number) = (health.device(), self.progress.steps.next());
        device.inspect(|device| device.enter_step(number));
        let step = self.progress.steps.arrive(&health.control, *rank, operation, total, part);

        let mut deadline = None;
        let check = |waited| {
            if waited < PACE.yield_for {
                return Ok(());
            }
            self.check_peers(&step, operation)?;
            if self.exempt_rank.is_some_and(|rank| !self.is_on_host(rank) || !step.has_arrived(rank)) {
                return Ok(());
            }
            let deadline = deadline.get_or_insert_with(|| Deadline::after(*timeout));
            if deadline.has_passed(grace) {
                let (missing, operation) = (step.missing_ranks(), operation.to_string());
                return Err(WorldError::Timeout { missing, operation, timeout: *timeout }.into());
            }
            warn_if_due(deadline, health.origin, || {
                let late = WaitGraph::read(&health.control, *rank).name_late(&step.missing_ranks());
                format!("{late} to reach {operation}")
            });
            Ok::<_, Failure>(())
        };
        let outcome = PACE.wait_with_sleep(|| step.is_complete().then_some(()), check, |_| step.sleep());
        outcome.map_err(|error| health.fail(error))?;

        device.inspect(|device| device.leave_step(number));
        self.exempt_rank = self.exempt_rank.filter(|&rank| !self.is_on_host(rank));
        Ok(step)
    }

    fn is_on_host(&self, rank: usize) -> bool {
        self.world.health.control.local_rank(rank).is_some()
    }

    /// Fails if the world has ended, or if some rank can never complete `step`.
    #[cold]
    fn check_peers(&self, step: &Step, operation: Operation) -> Result<()> {
        let World { health, rank: own, .. } = self.world;
        health.poll_hosts();
        health.first_cause().map_or(Ok(()), Err)?;
        let blocked_peer = || health.fabric.as_ref()?.peer_blocked_on_this_thread();
        if let Some(other) = step.disagreeing_rank(*own).or_else(blocked_peer) {
            let own = (*own, operation.to_string());
            return Err(WorldError::mismatch(self.progress.calls, [own, other]).into());
        }
        step.departed_rank().map_or(Ok(()), |rank| Err(WorldError::left(rank, *own, operation).into()))
    }
}
