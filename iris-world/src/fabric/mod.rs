//! One rank's connection to the ranks of other hosts.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::message::{Memory, Message};
use super::mpi::Communicator;
use super::notices::Notices;
use super::traces::SharedTrace;
use super::{Channel, lock};
use crate::WorldError;
use crate::hosts::Hosts;

/// The runtime's own tags. Each [`Channel`] has [`Channel::LANES`] of those that follow.
pub(super) mod tag {
    pub const NOTICE: usize = 0;
    pub const MEETING: usize = 1;
    pub const STREAM_BARRIER: usize = 2;
    pub const TIMELINE: usize = 3;
}

pub(crate) struct Fabric {
    pub(super) communicator: Communicator,
    pub(super) hosts: Arc<Hosts>,
    pub(super) rank: usize,
    pub(super) timeout: Duration,
    pub(super) notices: Mutex<Notices>,
    pub(super) trace: Mutex<Option<SharedTrace>>,
    /// How many collective calls this rank has begun.
    pub(super) calls: AtomicU64,
    traffic: Mutex<Traffic>,
    max_channels: usize,
}

/// Messages of one route match in the order in which they were started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Route {
    pub from: usize,
    pub to: usize,
    pub tag: usize,
}

/// One message, by its number on its route. The sender's and the receiver's are equal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    route: Route,
    number: u64,
}

#[derive(Default)]
struct Traffic {
    /// How many messages this rank has started.
    started: HashMap<Route, u64>,
    /// The thread that last used each channel. Channel 0 is the runtime's.
    threads: HashMap<usize, ThreadId>,
    channels: usize,
}

impl Fabric {
    pub(super) fn new(
        communicator: Communicator,
        hosts: Arc<Hosts>,
        rank: usize,
        timeout: Duration,
    ) -> Result<Arc<Self>, WorldError> {
        let max_channels = communicator.max_tag()? / Channel::LANES - 1;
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
        fabric.communicator.before_the_end(Box::new(move || closing.close()))?;
        Ok(fabric)
    }

    pub(super) fn host(&self) -> usize {
        self.hosts.host_of(self.rank)
    }

    pub fn is_leader(&self) -> bool {
        self.hosts.leader(self.host()) == self.rank
    }

    pub(crate) fn count_call(&self) {
        self.calls.fetch_add(1, Relaxed);
    }

    /// The first tag of a new channel. Ranks that open as many get the same.
    pub(super) fn open_channel(&self) -> usize {
        let mut traffic = lock(&self.traffic);
        traffic.channels = traffic.channels % self.max_channels + 1;
        let channel = traffic.channels;
        traffic.threads.insert(channel, thread::current().id());
        channel * Channel::LANES
    }

    /// The communicator, if this thread may use it.
    pub(super) fn mpi(&self) -> Result<&Communicator, WorldError> {
        let cause = "it has been finalised, or only the thread that made the context may use it; \
                     for other threads, initialise it with `Threading::Multiple`";
        Some(&self.communicator)
            .filter(|mpi| mpi.is_usable_here())
            .ok_or_else(|| WorldError::Mpi { cause: cause.into() })
    }

    pub(super) fn send<M: Memory>(
        &self,
        memory: M,
        to: usize,
        tag: usize,
    ) -> Result<(Message<M>, Ticket), WorldError> {
        let message = Message::send(self.mpi()?, memory, to, tag, false)?;
        Ok((message, self.count(Route { from: self.rank, to, tag })))
    }

    pub(super) fn receive<M: Memory>(
        &self,
        memory: M,
        from: usize,
        tag: usize,
    ) -> Result<(Message<M>, Ticket), WorldError> {
        let message = Message::receive(self.mpi()?, memory, from, tag)?;
        Ok((message, self.count(Route { from, to: self.rank, tag })))
    }

    pub(super) fn count(&self, route: Route) -> Ticket {
        let mut traffic = lock(&self.traffic);
        traffic.threads.insert(route.tag / Channel::LANES, thread::current().id());
        let number = traffic.started.entry(route).or_default();
        *number += 1;
        Ticket { route, number: *number }
    }

    /// Whether it falls to this thread to start its end of the message, and it has not.
    pub(super) fn owes(&self, Ticket { route, number }: Ticket) -> bool {
        let traffic = lock(&self.traffic);
        traffic.started.get(&route).is_none_or(|&started| started < number)
            && traffic.threads.get(&(route.tag / Channel::LANES)) == Some(&thread::current().id())
    }

    /// Whether this rank has exchanged any message with each rank.
    pub(super) fn contacts(&self) -> Vec<bool> {
        let mut contacts = vec![false; self.hosts.world_size()];
        for route in lock(&self.traffic).started.keys() {
            (contacts[route.from], contacts[route.to]) = (true, true);
        }
        contacts
    }

    /// The ranks of all other hosts.
    pub(super) fn distant_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.world_size()).filter(|&rank| self.hosts.host_of(rank) != self.host())
    }
}
