//! The one collective step of a host's ranks: post an operation, wait for every peer's, and compare. In a world of
//! several hosts, their leaders meet between two such steps.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;
use std::{hint, thread};

use super::control::POST_PAYLOAD;
use super::deadline::{Deadline, NAP};
use super::network::{self, LEADER_GRACE};
use super::operation::MAX_ENCODED;
use super::{Operation, World, WorldError};
use crate::Result;

/// The most bytes that one rank may give to a host collective.
pub const MAX_PAYLOAD: usize = 8 << 20;

/// A few microseconds: enough for a peer on another core, and little to waste when the peer needs this core.
const SPINS: u32 = 128;

/// How long to keep offering the core to others before sleeping, which costs a wake-up of some 50 µs.
const YIELD_FOR: Duration = Duration::from_micros(200);

/// The right to make this rank's collective calls, held for all the steps of one call.
pub struct Turn<'a> {
    pub world: &'a World,
    progress: MutexGuard<'a, Progress>,
    /// A rank that may take any time to make this call, until it is known to have made it.
    unhurried: Option<usize>,
}

/// How far a rank has come. It is the same on all ranks that agree.
#[derive(Default)]
pub(super) struct Progress {
    /// The calls that the user has made, `init` being the first.
    pub(super) calls: u64,
    /// A call takes one step or several.
    steps: u64,
}

thread_local! {
    /// A constructor runs the user's closure, and a call from there would wait for its own thread.
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

impl World {
    /// Waits until no other thread of this rank is in a collective call.
    pub fn turn(&self) -> Result<Turn<'_>> {
        if HAS_TURN.replace(true) {
            return Err(WorldError::Nested.into());
        }
        let mut progress = self.progress.lock().unwrap_or_else(PoisonError::into_inner);
        progress.calls += 1;
        self.health.control.group_calls(self.rank).note_thread();
        if let Some(fabric) = &self.health.fabric {
            fabric.count_call();
        }
        Ok(Turn { world: self, progress, unhurried: None })
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        HAS_TURN.set(false);
    }
}

impl Turn<'_> {
    /// Starts this call's deadline only once `rank` has made the call. If that rank is on another host, this rank
    /// cannot see when it does, and leaves the deadline to that host.
    pub fn without_deadline_for(mut self, rank: usize) -> Self {
        self.unhurried = Some(rank);
        self
    }

    /// Returns when every rank has come here with the same `operation`.
    pub fn barrier(&mut self, operation: Operation) -> Result<()> {
        self.barrier_on_host(operation)?;
        let health = &*self.world.health;
        let Some(fabric) = &health.fabric else { return Ok(()) };
        if fabric.is_leader() {
            fabric.meet(health, operation, Vec::new(), self.unhurried.is_none())?;
        }
        self.step(operation, 0, &[], LEADER_GRACE)
    }

    pub(super) fn barrier_on_host(&mut self, operation: Operation) -> Result<()> {
        self.step(operation, 0, &[], Duration::ZERO)
    }

    /// As [`barrier`](Self::barrier), and returns each rank's `payload`, in order of rank.
    pub fn all_gather(&mut self, operation: Operation, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        let World { health, hosts, .. } = self.world;
        let Some(fabric) = &health.fabric else {
            return self.all_gather_on_host(operation, payload);
        };
        // A payload that is too large sends only its length, so that all hosts refuse it alike.
        let own = [&payload.len().to_le_bytes()[..], if payload.len() > MAX_PAYLOAD { &[] } else { payload }]
            .concat();
        let host = self.gather_on_host(operation, &own, usize::MAX, Duration::ZERO)?;
        let mut all = Vec::new();
        if fabric.is_leader() {
            let block = network::join(host.iter().map(Vec::as_slice));
            all = fabric.meet(health, operation, block, self.unhurried.is_none())?.concat();
        }
        let all = self.hear_leader(operation, &all)?;
        let mut gathered = vec![Vec::new(); hosts.world_size()];
        for (rank, part) in (0..hosts.count()).flat_map(|host| hosts.ranks(host)).zip(network::split(&all)) {
            let (length, payload) = part.split_first_chunk().unwrap_or((&[0; _], &[]));
            let (rank, bytes) = (*rank, usize::from_le_bytes(*length));
            if bytes > MAX_PAYLOAD {
                return Err(WorldError::ValueTooLarge { rank, bytes }.into());
            }
            gathered[rank] = payload.into();
        }
        Ok(gathered)
    }

    /// As [`all_gather`](Self::all_gather), among the ranks of this host.
    pub(super) fn all_gather_on_host(
        &mut self,
        operation: Operation,
        payload: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        self.gather_on_host(operation, payload, MAX_PAYLOAD, Duration::ZERO)
    }

    /// Gives all ranks of this host the `payload` of their leader, who has been with the other hosts.
    pub(super) fn hear_leader(&mut self, operation: Operation, payload: &[u8]) -> Result<Vec<u8>> {
        if self.world.host_ranks().len() == 1 {
            return Ok(payload.into());
        }
        let payload = if self.world.place() == 0 { payload } else { &[] };
        Ok(self.gather_on_host(operation, payload, usize::MAX, LEADER_GRACE)?.swap_remove(0))
    }

    fn gather_on_host(
        &mut self,
        operation: Operation,
        payload: &[u8],
        limit: usize,
        grace: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        let control = &self.world.health.control;
        let mut gathered = vec![Vec::new(); control.ranks().len()];
        let mut parts = payload.chunks(POST_PAYLOAD);
        loop {
            self.step(operation, payload.len(), parts.next().unwrap_or_default(), grace)?;
            let mut complete = true;
            for (rank, received) in control.ranks().zip(&mut gathered) {
                let post = control.post(rank, self.progress.steps);
                let bytes = post.total.load(Relaxed);
                if bytes > limit {
                    // Every rank sees this in the same step, so the world can go on.
                    return Err(WorldError::ValueTooLarge { rank, bytes }.into());
                }
                if received.len() < bytes {
                    post.payload.append_to(received);
                }
                complete &= received.len() >= bytes;
            }
            if complete {
                return Ok(gathered);
            }
        }
    }

    /// One step among the ranks of this host, which may last `grace` longer than the timeout.
    fn step(&mut self, operation: Operation, total: usize, part: &[u8], grace: Duration) -> Result<()> {
        let world = self.world;
        world.health.check()?;
        self.progress.steps += 1;
        let Progress { calls: call, steps: sequence } = *self.progress;
        let unhurried = self.unhurried;
        // A rank of this host will have come by the end of this step.
        self.unhurried.take_if(|rank| world.health.control.place(*rank).is_some());
        let mut buffer = [0; MAX_ENCODED];
        let step = Step {
            world,
            call,
            sequence,
            operation,
            encoded: operation.encode(&mut buffer),
            grace,
            unhurried,
            arrived: Cell::new(0),
        };

        let device = world.health.device.get();
        device.inspect(|device| device.enter_step(sequence));

        let post = world.health.control.post(world.rank, step.sequence);
        post.total.store(total, Relaxed);
        post.operation.store(step.encoded);
        if !part.is_empty() {
            post.payload.store(part);
        }
        post.sequence.store(step.sequence, SeqCst);

        step.wait()?;
        world.health.control.wake_sleepers();
        device.inspect(|device| device.leave_step(sequence));
        step.compare()
    }
}

/// One step that this rank has posted.
struct Step<'a> {
    world: &'a World,
    call: u64,
    sequence: u64,
    operation: Operation<'a>,
    encoded: &'a [u8],
    grace: Duration,
    /// The deadline starts when this rank has arrived.
    unhurried: Option<usize>,
    /// The host's first so many ranks are known to have arrived.
    arrived: Cell<usize>,
}

impl Step<'_> {
    fn has_arrived(&self, rank: usize) -> bool {
        self.world.health.control.post(rank, self.sequence).sequence.load(SeqCst) == self.sequence
    }

    fn is_complete(&self) -> bool {
        let ranks = self.world.host_ranks();
        while ranks.get(self.arrived.get()).is_some_and(|rank| self.has_arrived(*rank)) {
            self.arrived.update(|count| count + 1);
        }
        self.arrived.get() == ranks.len()
    }

    fn wait(&self) -> Result<()> {
        for _ in 0..SPINS {
            if self.is_complete() {
                return Ok(());
            }
            hint::spin_loop();
        }
        self.wait_patiently()
    }

    #[cold]
    fn wait_patiently(&self) -> Result<()> {
        let World { health, timeout, .. } = self.world;
        let mut deadline = Deadline::after(*timeout);
        while !self.is_complete() && deadline.waited() < YIELD_FOR {
            thread::yield_now();
        }
        while !self.is_complete() {
            let verdict = self.look_for_trouble().and_then(|()| self.check_deadline(&mut deadline));
            // A step that every rank reached succeeds, whatever a faster rank has done since.
            if verdict.is_err() && !self.is_complete() {
                return verdict;
            }
            // Only the last rank to arrive wakes the others, so a nap is how soon two ranks that disagree find out
            // while a third is still away.
            health.control.sleep(NAP, || {
                self.is_complete() || self.deserter().is_some() || health.control.first_failure().is_some()
            });
        }
        Ok(())
    }

    fn check_deadline(&self, deadline: &mut Deadline) -> Result<()> {
        let World { health, timeout, .. } = self.world;
        let is_away = |rank| health.control.place(rank).is_none() || !self.has_arrived(rank);
        let missing: Vec<_> = health.control.ranks().filter(|&rank| is_away(rank)).collect();
        if missing.is_empty() || self.unhurried.is_some_and(is_away) {
            *deadline = Deadline::after(*timeout);
            return Ok(());
        }
        let operation = self.operation;
        if deadline.has_passed(self.grace) {
            let timeout =
                WorldError::Timeout { missing, operation: operation.to_string(), timeout: *timeout };
            return Err(health.fail(timeout.into()));
        }
        deadline
            .warn_if_due(health.origin, || format!("{} to reach {operation}", health.name_late(&missing)));
        Ok(())
    }

    fn look_for_trouble(&self) -> Result<()> {
        let World { health, rank: waiter, .. } = self.world;
        health.listen();
        health.check()?;
        self.compare()?;
        let operation = || self.operation.to_string();
        if let Some(stranded) = health.fabric.as_ref().and_then(|fabric| fabric.stranded_peer()) {
            return Err(
                health.fail(WorldError::mismatch(self.call, [(*waiter, operation()), stranded]).into())
            );
        }
        if let Some(rank) = self.deserter() {
            return Err(
                health.fail(WorldError::Left { rank, waiter: *waiter, operation: operation() }.into())
            );
        }
        Ok(())
    }

    /// A rank that has left without coming here. It may arrive and leave at any time, so the order matters.
    fn deserter(&self) -> Option<usize> {
        let control = &self.world.health.control;
        control.ranks().find(|&rank| control.has_left(rank) && !self.has_arrived(rank))
    }

    /// Fails the world if a rank that has arrived is in another operation.
    fn compare(&self) -> Result<()> {
        let World { health, rank: own, .. } = self.world;
        let posted = |rank| &health.control.post(rank, self.sequence).operation;
        let differs = |&rank: &usize| self.has_arrived(rank) && !posted(rank).equals(self.encoded);
        let Some(other) = health.control.ranks().find(differs) else { return Ok(()) };
        let ranks = [other.min(*own), other.max(*own)];
        let operations = ranks.map(|rank| Operation::describe(&posted(rank).to_vec()));
        Err(health.fail(WorldError::Mismatch { sequence: self.call, ranks, operations }.into()))
    }
}
