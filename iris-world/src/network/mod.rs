//! What ranks do with the [`Fabric`] between hosts: the transfers of groups (here), the collective calls of the hosts'
//! `leaders`, and the merging of `traces`. Unlike the fabric's own calls, these wait, and their errors end the world.

mod leaders;
mod traces;
mod wait;

use std::convert::Infallible;
use std::fmt::Display;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use iris_base::Failure;

pub use leaders::LeaderBarrier;
pub(crate) use leaders::{gather_among_leaders, join, split};
pub(crate) use traces::{merge_timelines, start_timeline};
use wait::{Purpose, Waiter};

use crate::error::Result;
use crate::fabric::{self, Fabric, Memory, Message, MessageId};
use crate::health::Health;

/// How much past the timeout a rank waits for a rank of its own host, which may itself be waiting for another host.
pub(crate) const LEADER_GRACE: Duration = Waiter::GRACE.saturating_mul(4);

/// A private channel to the ranks of other hosts. An error of any call ends the world.
pub struct Channel {
    pub(crate) health: Arc<Health>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) first_tag: usize,
}

/// A message that has been started, with its memory. [`Channel::wait`] finishes it.
pub struct Pending<M>((Message<M>, MessageId));

impl Channel {
    /// Messages of one sender, receiver and lane match in the order in which they were started.
    pub const LANES: usize = fabric::TAGS_PER_CHANNEL;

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
        let started = self.fabric.receive(memory, from, self.first_tag + lane);
        started.map(Pending).map_err(|error| self.fail(error))
    }

    /// Waits for one message, while MPI makes progress on all. `operation` names the call in errors.
    pub fn wait<M: Memory>(&self, message: Pending<M>, operation: &dyn Display) -> Result<M> {
        let Self { health, fabric, .. } = self;
        let waiter = Waiter { health, fabric, operation, purpose: Purpose::Transfer };
        waiter.finish(message.0).map_err(|error| self.fail(error))
    }

    /// Whether MPI makes progress while the calling thread is blocked elsewhere. The watcher then polls it.
    pub fn progresses_by_itself(&self) -> bool {
        self.fabric.communicator.takes_any_thread()
    }

    /// Runs `work` on another thread, while this one lets MPI make progress.
    pub fn progress_during<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let work = scope.spawn(work);
            let poll = || {
                self.health.poll_hosts();
                Ok::<_, Infallible>(work.is_finished().then_some(()))
            };
            let Ok(()) = fabric::wait(poll, |_| Ok(()));
            work.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    /// Ends the world on every host unless it has ended already, and returns this rank's first failure.
    pub fn fail(&self, error: impl Into<Failure>) -> Failure {
        self.health.fail(error.into())
    }
}
