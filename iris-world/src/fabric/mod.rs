//! One rank's connection to the ranks of other hosts, over MPI.
//!
//! The ranks learn each other's hosts in `join`. From then on the fabric starts and counts `message`s, and carries
//! `notices` of failures and departures.

mod join;
mod message;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
mod notices;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};
use std::time::Duration;

use iris_base::Pace;
use iris_observe::timeline::ClockReading;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(crate) use self::mpi::Communicator;
pub(crate) use join::MpiWorld;
pub use message::Memory;
pub(crate) use message::Message;
use notices::Notices;

use crate::error::WorldError;
use crate::hosts::Hosts;

/// MPI's tags are divided into channels of this many.
pub(crate) const TAGS_PER_CHANNEL: usize = 8;

/// The tags of channel 0, which is Iris's own.
pub(crate) mod tag {
    pub const NOTICE: usize = 0;
    pub const COLLECTIVE: usize = 1;
    pub const STREAM_BARRIER: usize = 2;
    pub const TIMELINE: usize = 3;
}

pub(crate) struct Fabric {
    pub communicator: Communicator,
    pub hosts: Arc<Hosts>,
    pub rank: usize,
    pub timeout: Duration,
    /// On a leader that traces: its host's trace file, and how the host's clock stood to rank 0's at the start.
    pub trace: Mutex<Option<(PathBuf, ClockReading)>>,
    notices: Mutex<Notices>,
    calls: AtomicU64,
    traffic: Mutex<Traffic>,
    max_channels: usize,
}

/// Messages of one route match in the order in which they were started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Route {
    pub from: usize,
    pub to: usize,
    pub tag: usize,
}

/// Names a message by its number on its route. The sender and the receiver give it the same number.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct MessageId {
    route: Route,
    number: u64,
}

#[derive(Default)]
struct Traffic {
    /// How many messages this rank has started on each route.
    started: HashMap<Route, u64>,
    /// The thread that last used each channel.
    threads: HashMap<usize, ThreadId>,
    channels: usize,
}

impl Fabric {
    fn new(
        communicator: Communicator,
        hosts: Arc<Hosts>,
        rank: usize,
        timeout: Duration,
    ) -> Result<Arc<Self>, WorldError> {
        let max_channels = communicator.max_tag()? / TAGS_PER_CHANNEL - 1;
        let (notices, trace, calls, traffic) = Default::default();
        let fabric = Arc::new(Self {
            communicator,
            hosts,
            rank,
            timeout,
            notices,
            trace,
            calls,
            traffic,
            max_channels,
        });
        let closing = fabric.clone();
        fabric.communicator.before_finalize(Box::new(move || closing.close()))?;
        Ok(fabric)
    }

    pub fn host(&self) -> usize {
        self.hosts.host_of(self.rank)
    }

    pub fn is_leader(&self) -> bool {
        self.hosts.leader(self.host()) == self.rank
    }

    pub fn count_call(&self) {
        self.calls.fetch_add(1, Relaxed);
    }

    /// How many collective calls this rank has begun.
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// Opens a channel and returns its first tag. Every rank's nth channel has the same tags.
    pub fn open_channel(&self) -> usize {
        let mut traffic = self.traffic.lock();
        traffic.channels = traffic.channels % self.max_channels + 1;
        let channel = traffic.channels;
        traffic.threads.insert(channel, thread::current().id());
        channel * TAGS_PER_CHANNEL
    }

    /// The communicator, if this thread may use it.
    pub fn mpi(&self) -> Result<&Communicator, WorldError> {
        let cause = "it has been finalised, or only the thread that made the context may use it; \
                     for other threads, initialise it with `Threading::Multiple`";
        Some(&self.communicator)
            .filter(|mpi| mpi.is_usable_here())
            .ok_or_else(|| WorldError::Mpi { cause: cause.into() })
    }

    pub fn send<M: Memory>(
        &self,
        memory: M,
        to: usize,
        tag: usize,
    ) -> Result<(Message<M>, MessageId), WorldError> {
        let message = Message::send(self.mpi()?, memory, to, tag, false)?;
        Ok((message, self.count(Route { from: self.rank, to, tag })))
    }

    pub fn receive<M: Memory>(
        &self,
        memory: M,
        from: usize,
        tag: usize,
    ) -> Result<(Message<M>, MessageId), WorldError> {
        let message = Message::receive(self.mpi()?, memory, from, tag)?;
        Ok((message, self.count(Route { from, to: self.rank, tag })))
    }

    pub fn count(&self, route: Route) -> MessageId {
        let mut traffic = self.traffic.lock();
        traffic.threads.insert(route.tag / TAGS_PER_CHANNEL, thread::current().id());
        let number = traffic.started.entry(route).or_default();
        *number += 1;
        MessageId { route, number: *number }
    }

    /// Whether this rank has yet to start its end of the message, on a channel that this thread used last.
    fn must_start(&self, MessageId { route, number }: MessageId) -> bool {
        let traffic = self.traffic.lock();
        traffic.started.get(&route).is_none_or(|&started| started < number)
            && traffic.threads.get(&(route.tag / TAGS_PER_CHANNEL)) == Some(&thread::current().id())
    }

    /// The ranks with which this one has exchanged any message, and itself.
    fn contacts(&self) -> HashSet<usize> {
        self.traffic.lock().started.keys().flat_map(|route| [route.from, route.to]).collect()
    }

    /// The ranks of all other hosts.
    fn remote_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.world_size()).filter(|&rank| self.hosts.host_of(rank) != self.host())
    }
}

/// [`Pace::wait`] for a `poll` that calls MPI. Over TCP, data moves only during a poll, so this wait yields for longer
/// and sleeps for less than the others do.
pub(crate) fn wait<T, E>(
    mut poll: impl FnMut() -> Result<Option<T>, E>,
    check: impl FnMut(Duration) -> Result<(), E>,
) -> Result<T, E> {
    const PACE: Pace = Pace { yield_for: Duration::from_millis(50), ..Pace::sleeping(Duration::ZERO) };
    let sleep =
        |waited: Duration| thread::sleep(Duration::from_micros(if waited.as_secs() < 1 { 50 } else { 500 }));
    PACE.wait_with_sleep(|| poll().transpose(), check, sleep)?
}
