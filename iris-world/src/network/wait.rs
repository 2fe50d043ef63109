//! Waits for another host, which end with the world, with the peer's departure or with the timeout.

use std::fmt::Display;
use std::thread;
use std::time::{Duration, Instant};

use super::Fabric;
use super::fabric::{Route, Ticket};
use super::message::{Memory, Message};
use crate::deadline::Deadline;
use crate::health::Health;
use crate::{Result, WorldError};

/// How often a wait looks for trouble.
const LOOK_EVERY: Duration = Duration::from_millis(5);

/// After this long a rank tells its peer what it waits for.
const LONG_WAIT: Duration = Duration::from_millis(400);

/// What a rank sent before it left has this long to follow the news of that.
const STRAGGLERS: Duration = Duration::from_millis(400);

/// One rank's waits within one call.
#[derive(Clone, Copy)]
pub(super) struct Waiter<'a> {
    pub health: &'a Health,
    pub fabric: &'a Fabric,
    pub operation: &'a dyn Display,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A message of a group's call.
    Transfer,
    /// A collective call of the whole world, between the hosts' leaders.
    Meeting { has_deadline: bool },
    /// Between ranks that have left.
    Farewell,
}

impl Waiter<'_> {
    /// A leader waits this much past the timeout. By then the other host may have said which of its ranks is late.
    pub const GRACE: Duration = Duration::from_millis(250);

    pub fn finish<M: Memory>(self, (mut message, ticket): (Message<M>, Ticket)) -> Result<M> {
        self.until(message.peer, ticket, || message.poll())
    }

    pub fn send(self, bytes: Vec<u8>, to: usize, tag: usize) -> Result<()> {
        self.finish(self.fabric.send(bytes, to, tag)?).map(drop)
    }

    /// The next message, whatever its length.
    pub fn receive(self, from: usize, tag: usize) -> Result<Vec<u8>> {
        let (mpi, mut message) = (self.fabric.mpi()?, None);
        self.until(from, self.fabric.count(Route { from, to: self.fabric.rank, tag }), || {
            if message.is_none() {
                message = mpi.probe(Some(from), tag)?.map(Message::accept).transpose()?;
            }
            message.as_mut().map_or(Ok(None), Message::poll)
        })
    }

    fn until<T>(
        self,
        peer: usize,
        ticket: Ticket,
        mut poll: impl FnMut() -> Result<Option<T>, WorldError>,
    ) -> Result<T> {
        let Health { control, rank, .. } = self.health;
        self.fabric.mpi()?;
        let (start, mut next_look, mut has_told) =
            (Instant::now(), LOOK_EVERY, self.purpose != Purpose::Transfer);
        let mut deadline = Deadline::after(self.fabric.timeout);
        let outcome = loop {
            if let Some(outcome) = poll()? {
                break outcome;
            }
            let waited = deadline.waited();
            if waited >= next_look {
                next_look = waited + LOOK_EVERY;
                control.set_awaited(*rank, Some(peer));
                if waited >= LONG_WAIT && !std::mem::replace(&mut has_told, true) {
                    self.fabric.tell_of_long_wait(peer, ticket, self.operation.to_string());
                }
                let verdict = self
                    .look_for_trouble(peer, start)
                    .and_then(|()| self.check_deadline(peer, &mut deadline));
                if let Err(trouble) = verdict {
                    // A message that has come counts, whatever a faster rank has done since.
                    break poll()?.ok_or(trouble)?;
                }
            }
            pause(waited);
        };
        if next_look != LOOK_EVERY {
            control.set_awaited(*rank, None);
        }
        Ok(outcome)
    }

    fn look_for_trouble(self, peer: usize, start: Instant) -> Result<()> {
        let Self { health, fabric, purpose, .. } = self;
        health.listen();
        health.check()?;
        let operation = || self.operation.to_string();
        if matches!(purpose, Purpose::Meeting { .. })
            && let Some(stranded) = fabric.stranded_peer()
        {
            let sequence = fabric.calls.load(std::sync::atomic::Ordering::Relaxed);
            return Err(WorldError::mismatch(sequence, [(health.rank, operation()), stranded]).into());
        }
        let is_gone = |heard: Instant| heard.max(start).elapsed() >= STRAGGLERS;
        if purpose != Purpose::Farewell && fabric.departure(peer).is_some_and(is_gone) {
            return Err(WorldError::Left { rank: peer, waiter: health.rank, operation: operation() }.into());
        }
        Ok(())
    }

    fn check_deadline(self, peer: usize, deadline: &mut Deadline) -> Result<()> {
        let Self { health, fabric, operation, purpose } = self;
        let grace = match purpose {
            Purpose::Meeting { has_deadline: false } => return Ok(()),
            Purpose::Meeting { has_deadline: true } => Self::GRACE,
            Purpose::Transfer | Purpose::Farewell => Duration::ZERO,
        };
        let host = fabric.hosts.name(fabric.hosts.host_of(peer));
        if deadline.has_passed(grace) {
            let (host, operation, timeout) = (host.into(), operation.to_string(), fabric.timeout);
            return Err(
                WorldError::Silent { rank: peer, host, waiter: health.rank, operation, timeout }.into()
            );
        }
        deadline
            .warn_if_due(health.origin, || format!("rank {peer} on host {host} to answer in {operation}"));
        Ok(())
    }
}

/// Between two polls. Over TCP data moves only during a poll, so a wait sleeps only once it has lasted long.
pub(super) fn pause(waited: Duration) {
    match waited.as_millis() {
        ..50 => thread::yield_now(),
        50..1000 => thread::sleep(Duration::from_micros(50)),
        1000.. => thread::sleep(Duration::from_micros(500)),
    }
}
