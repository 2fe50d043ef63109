//! Messages between the ranks of different hosts, for the library of collectives. They travel by MPI.
//!
//! The hosts find each other in `join`, and each rank then has a `fabric`. On it go the data of groups (here), the
//! `meeting`s of the world's collective calls, `notices` of failures and departures, and `traces`.

#[path = "../fabric/mod.rs"]
mod fabric;
#[path = "../fabric/join.rs"]
mod join;
#[path = "leaders.rs"]
mod meeting;
#[path = "../fabric/message.rs"]
mod message;
#[cfg_attr(feature = "mpi", path = "../fabric/mpi/mod.rs")]
#[cfg_attr(not(feature = "mpi"), path = "../fabric/no_mpi.rs")]
mod mpi;
#[path = "../fabric/notices.rs"]
mod notices;
mod traces;
mod wait;

use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;
use std::time::Instant;

#[cfg(feature = "mpi")]
pub(super) use self::mpi::Communicator;
pub(super) use fabric::Fabric;
pub(super) use join::Joined;
pub use meeting::Envoy;
pub(super) use meeting::{join, split};
pub use message::Memory;

use super::health::Health;
use crate::{Error, Result, World};
use fabric::Ticket;
use message::Message;
use wait::{Purpose, Waiter};

/// How much past the timeout a rank waits for one of its own host, which may be waiting for the others.
pub(super) const LEADER_GRACE: Duration = Waiter::GRACE.saturating_mul(4);

/// A private channel to the ranks of other hosts. An error of any call ends the world.
pub struct Channel {
    health: Arc<Health>,
    fabric: Arc<Fabric>,
    first_tag: usize,
}

/// A message that has been started, with its memory. [`Channel::wait`] finishes it.
pub struct Pending<M>((Message<M>, Ticket));

impl World {
    /// A new channel, unless the world has one host. It is local, but every rank must ask equally often.
    pub fn channel(&self) -> Option<Channel> {
        let fabric = self.health.fabric.clone()?;
        Some(Channel { first_tag: fabric.open_channel(), health: self.health.clone(), fabric })
    }
}

impl Channel {
    /// Messages of one sender, receiver and lane match in the order in which they were started.
    pub const LANES: usize = 8;

    /// Whether there is such a lane, and `peer` is a rank of another host.
    pub fn reaches(&self, peer: usize, lane: usize) -> bool {
        let hosts = &self.fabric.hosts;
        lane < Self::LANES && peer < hosts.world_size() && hosts.host_of(peer) != self.fabric.host()
    }

    /// Starts to send `memory` on a lane that the channel [reaches](Self::reaches).
    pub fn send<M: Memory>(&self, memory: M, to: usize, lane: usize) -> Result<Pending<M>> {
        self.health.check()?;
        self.fabric.send(memory, to, self.first_tag + lane).map(Pending).map_err(|error| self.fail(error))
    }

    /// Starts to receive exactly the bytes of `memory` on a lane that the channel [reaches](Self::reaches).
    pub fn receive<M: Memory>(&self, memory: M, from: usize, lane: usize) -> Result<Pending<M>> {
        self.health.check()?;
        self.fabric
            .receive(memory, from, self.first_tag + lane)
            .map(Pending)
            .map_err(|error| self.fail(error))
    }

    /// Waits for one message, and moves all others on meanwhile. `operation` names the call in errors.
    pub fn wait<M: Memory>(&self, message: Pending<M>, operation: &dyn Display) -> Result<M> {
        let waiter =
            Waiter { health: &self.health, fabric: &self.fabric, operation, purpose: Purpose::Transfer };
        waiter.finish(message.0).map_err(|error| self.fail(error))
    }

    /// Whether MPI makes progress while the calling thread is blocked elsewhere.
    pub fn progresses_by_itself(&self) -> bool {
        self.fabric.communicator.takes_any_thread()
    }

    /// Runs `work` on another thread, while this one lets MPI make progress.
    pub fn progress_during<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let (work, start) = (scope.spawn(work), Instant::now());
            while !work.is_finished() {
                self.health.listen();
                wait::pause(start.elapsed());
            }
            work.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    /// Ends the world on every host unless it has ended already, and gives this rank's first failure.
    pub fn fail(&self, error: impl Into<Error>) -> Error {
        self.health.fail(error.into())
    }
}

/// Nothing under these locks panics half way through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
