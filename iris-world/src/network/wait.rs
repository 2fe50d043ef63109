//! Waits for a message of another host. A wait also ends with the world, with the peer's departure or at the timeout.

use std::fmt::Display;
use std::time::{Duration, Instant};

use iris_base::Deadline;

use crate::deadline::warn_if_due;
use crate::error::{Result, WorldError};
use crate::fabric::{self, Fabric, Memory, Message, MessageId, Route};
use crate::health::Health;

/// How often a wait checks whether it can still succeed.
const CHECK_PERIOD: Duration = Duration::from_millis(5);

/// After this long a rank tells its peer what it waits for.
const LONG_WAIT: Duration = Duration::from_millis(400);

/// A message that a rank sent before it left may arrive up to this long after the notice that it left.
const MAX_REORDERING: Duration = Duration::from_millis(400);

/// What the waits of one call have in common.
#[derive(Clone, Copy)]
pub(super) struct Waiter<'a> {
    pub health: &'a Health,
    pub fabric: &'a Fabric,
    pub operation: &'a dyn Display,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A message of a group's call, or of a stream barrier.
    Transfer,
    /// A collective call of the whole world, between the hosts' leaders.
    Collective { has_deadline: bool },
    /// A message between ranks that have left the world.
    Shutdown,
}

impl Waiter<'_> {
    /// A leader waits this much past the timeout. By then the other host may have said which of its ranks is late.
    pub const GRACE: Duration = Duration::from_millis(250);

    pub fn finish<M: Memory>(self, (mut message, id): (Message<M>, MessageId)) -> Result<M> {
        self.wait(message.peer, id, || message.poll())
    }

    pub fn send(self, bytes: Vec<u8>, to: usize, tag: usize) -> Result<()> {
        self.finish(self.fabric.send(bytes, to, tag)?).map(drop)
    }

    /// Receives the next message, whatever its length.
    pub fn receive(self, from: usize, tag: usize) -> Result<Vec<u8>> {
        let (mpi, mut message) = (self.fabric.mpi()?, None);
        self.wait(from, self.fabric.count(Route { from, to: self.fabric.rank, tag }), || {
            if message.is_none() {
                message = mpi.probe(Some(from), tag)?.map(Message::accept).transpose()?;
            }
            message.as_mut().map_or(Ok(None), Message::poll)
        })
    }

    fn wait<T>(
        self,
        peer: usize,
        id: MessageId,
        mut poll: impl FnMut() -> Result<Option<T>, WorldError>,
    ) -> Result<T> {
        self.fabric.mpi()?;
        let published = &self.health.control.status(self.health.rank).remote_peer;
        let (start, mut deadline) = (Instant::now(), Deadline::after(self.fabric.timeout));
        let (mut next_check, mut must_tell) = (CHECK_PERIOD, self.purpose == Purpose::Transfer);
        let check = |waited| {
            if waited < next_check {
                return Ok(());
            }
            next_check = waited + CHECK_PERIOD;
            published.replace(Some(peer as u64));
            if waited >= LONG_WAIT && std::mem::take(&mut must_tell) {
                self.fabric.tell_of_long_wait(peer, id, self.operation.to_string());
            }
            self.check_peer(peer, start).and_then(|()| self.check_deadline(peer, &mut deadline))
        };
        // After an error the wait stays published, for the report of the hang.
        let outcome = fabric::wait(|| Ok(poll()?), check)?;
        if next_check != CHECK_PERIOD {
            published.replace(None);
        }
        Ok(outcome)
    }

    /// Fails if the world has ended, or if the message can never come.
    fn check_peer(self, peer: usize, start: Instant) -> Result<()> {
        let Self { health, fabric, purpose, operation } = self;
        health.poll_hosts();
        health.check()?;
        if matches!(purpose, Purpose::Collective { .. })
            && let Some(blocked) = fabric.peer_blocked_on_this_thread()
        {
            let own = (health.rank, operation.to_string());
            return Err(WorldError::mismatch(fabric.calls(), [own, blocked]).into());
        }
        let is_gone = |heard: Instant| heard.max(start).elapsed() >= MAX_REORDERING;
        if purpose != Purpose::Shutdown && fabric.departure(peer).is_some_and(is_gone) {
            return Err(WorldError::left(peer, health.rank, operation).into());
        }
        Ok(())
    }

    fn check_deadline(self, peer: usize, deadline: &mut Deadline) -> Result<()> {
        let Self { health, fabric, operation, purpose } = self;
        let grace = match purpose {
            Purpose::Collective { has_deadline: false } => return Ok(()),
            Purpose::Collective { has_deadline: true } => Self::GRACE,
            Purpose::Transfer | Purpose::Shutdown => Duration::ZERO,
        };
        let host = fabric.hosts.name(fabric.hosts.host_of(peer));
        if deadline.has_passed(grace) {
            let (host, operation, waiter) = (host.into(), operation.to_string(), health.rank);
            return Err(
                WorldError::Silent { rank: peer, host, waiter, operation, timeout: fabric.timeout }.into()
            );
        }
        warn_if_due(deadline, health.origin, || {
            format!("rank {peer} on host {host} to answer in {operation}")
        });
        Ok(())
    }
}
