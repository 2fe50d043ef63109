//! Who waits for whom among the ranks of a host.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use iris_base::{monotonic_ns, name_ranks};
use itertools::Itertools;

use crate::control::Control;
use crate::counters::Groups;
use crate::error::WorldError;

/// A waiting kernel tells its host again and again. After this long with no word, its wait has ended.
pub(super) const KERNEL_WAIT_ENDS_AFTER: Duration = Duration::from_secs(1);

/// The most calls that the error of a deadlock names.
const MAX_NAMED_CALLS: usize = 16;

pub(super) const STOPPED: &str = "stopped by a signal or a debugger";
pub(super) const LEFT: &str = "left the world";

/// What the ranks have published of their waits, as one of them reads it. They go on running meanwhile.
pub(crate) struct WaitGraph<'a> {
    control: &'a Control,
    /// The rank that reads.
    own: usize,
    nodes: BTreeMap<usize, Node>,
}

struct Node {
    step: u64,
    remote_peer: Option<usize>,
    waits_in_kernel: bool,
    stuck_at: Option<u64>,
    has_finished: bool,
}

/// A wait of a rank's host thread.
#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
pub(super) enum HostWait {
    #[strum(to_string = "waiting in {operation} for {missing}")]
    Collective { operation: String, missing: String },
    #[strum(to_string = "waiting for rank {peer}, on another host")]
    Network { peer: usize },
}

/// A collective call that one rank has made and another has not. The numbers tell it from the rank's later calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    OnHost { step: u64 },
    OnGroup { number: u64, word: u64 },
    StreamBarrier { number: u64 },
}

/// Ranks, each with the call in which it waits for the next one. The last waits for the first.
pub(super) type Cycle = Vec<(usize, Call)>;

impl<'a> WaitGraph<'a> {
    /// Reads the status of every rank, for the rank `own`.
    pub fn read(control: &'a Control, own: usize) -> Self {
        let long_ago = monotonic_ns().saturating_sub(KERNEL_WAIT_ENDS_AFTER.as_nanos() as u64);
        let node = |&rank: &usize| {
            let status = control.status(rank);
            let node = Node {
                step: status.step(),
                remote_peer: status.remote_peer.get().map(|peer| peer as usize),
                waits_in_kernel: status.long_wait_at.get() > Some(long_ago),
                stuck_at: status.stuck_at(),
                has_finished: status.has_finished(),
            };
            (rank, node)
        };
        Self { control, own, nodes: control.ranks().iter().map(node).collect() }
    }

    fn ranks_where(&self, is_wanted: impl Fn(usize, &Node) -> bool) -> Vec<usize> {
        self.nodes.iter().filter(|&(&rank, node)| is_wanted(rank, node)).map(|(&rank, _)| rank).collect()
    }

    pub(super) fn host_wait(&self, rank: usize) -> Option<HostWait> {
        let Node { step, remote_peer, .. } = self.nodes[&rank];
        if let Some(peer) = remote_peer {
            return Some(HostWait::Network { peer });
        }
        let missing = self.ranks_where(|_, peer| peer.step < step);
        (!missing.is_empty()).then(|| HostWait::Collective {
            operation: self.control.posted_operation(rank, step),
            missing: name_ranks(&missing),
        })
    }

    /// Names `ranks`, with what holds each up: `rank 2 and rank 1 (stopped by a signal or a debugger)`.
    pub fn name_late(&self, ranks: &[usize]) -> String {
        let alike = ranks.iter().copied().into_group_map_by(|&rank| self.obstacle(rank));
        let name = |(obstacle, ranks): (Option<String>, Vec<usize>)| match obstacle {
            Some(obstacle) => format!("{} ({obstacle})", name_ranks(&ranks)),
            None => name_ranks(&ranks),
        };
        alike.into_iter().sorted().map(name).join(" and ")
    }

    /// What holds `rank` up, or `None` if it is simply at work.
    fn obstacle(&self, rank: usize) -> Option<String> {
        match &self.nodes[&rank] {
            _ if self.control.is_stopped(rank) => Some(STOPPED.into()),
            node if node.has_finished => Some(LEFT.into()),
            _ if let Some(wait) = self.host_wait(rank) => Some(wait.to_string()),
            node => node.waits_in_kernel.then(|| "waiting in a kernel".into()),
        }
    }

    /// In words, what a kernel of the reading rank waits for.
    ///
    /// A group's calls are counted, so its late members are known. Any other kernel may wait for any rank. The
    /// likeliest are the ranks that wait for nobody, and then those that wait on the host.
    pub(super) fn awaited_by_kernel(&self, groups: &Groups) -> String {
        let peers = |is_wanted: &dyn Fn(usize) -> bool| {
            self.ranks_where(|rank, _| rank != self.own && is_wanted(rank))
        };
        let late = peers(&|peer| self.unanswered_call(groups, peer).is_some());
        if let Some(call) = late.iter().find_map(|&peer| self.unanswered_call(groups, peer)) {
            return format!("{} to reach {call}", self.name_late(&late));
        }
        let at_work = peers(&|peer| self.obstacle(peer).is_none_or(|obstacle| obstacle == STOPPED));
        let outside_kernels = peers(&|peer| !self.nodes[&peer].waits_in_kernel);
        match [at_work, outside_kernels].iter().find(|ranks| !ranks.is_empty()) {
            Some(ranks) => format!("a kernel's signal or barrier, probably from {}", self.name_late(ranks)),
            None => "a kernel's signal or barrier, while every rank of this host waits in a kernel".into(),
        }
    }

    /// In words, the reading rank's latest call on a group, if the member `peer` has made fewer calls.
    fn unanswered_call(&self, groups: &Groups, peer: usize) -> Option<String> {
        let mut shared = self.control.calls(self.own).shared_groups(self.control.calls(peer));
        shared.find_map(|(slot, own, theirs)| groups.describe(slot, own.unanswered_by(theirs)?.1))
    }

    /// A member that has finished without answering one of the reading rank's calls on a group, and that call.
    pub(super) fn abandoned_call(&self, groups: &Groups) -> Option<(usize, String)> {
        let mut finished = self.ranks_where(|_, node| node.has_finished).into_iter();
        finished.find_map(|peer| Some((peer, self.unanswered_call(groups, peer)?)))
    }

    /// If every unfinished rank is stuck behind a kernel, the latest time by which all their watchers had seen that.
    pub(super) fn all_stuck_at(&self) -> Option<u64> {
        let mut unfinished = self.nodes.values().filter(|node| !node.has_finished);
        unfinished.try_fold(u64::MAX, |oldest, node| Some(oldest.min(node.stuck_at?)))
    }

    /// The shortest cycle through the reading rank, by a breadth-first search.
    ///
    /// Ranks in a cycle never move again, provided that each makes its calls one after another. So a rank counts only
    /// if one thread has made all its collective calls, and a call in a kernel counts only on the default stream.
    pub(super) fn find_cycle(&self, groups: &Groups) -> Option<Cycle> {
        let slowest = self.nodes.values().map(|node| node.step).min()?;
        let waiting = self.ranks_where(|_, node| node.step > slowest || node.stuck_at.is_some());
        let mut unreached = BTreeSet::from_iter(waiting);
        let mut paths = VecDeque::from_iter(unreached.take(&self.own).map(|own| (own, Cycle::new())));
        while let Some((rank, path)) = paths.pop_front() {
            let path_to = |peer| Some([&path[..], &[(rank, self.edge(groups, rank, peer)?)]].concat());
            if rank != self.own
                && let Some(cycle) = path_to(self.own)
            {
                return Some(cycle);
            }
            unreached.retain(|&peer| path_to(peer).map(|path| paths.push_back((peer, path))).is_none());
        }
        None
    }

    /// The call in which `rank` waits for `peer`.
    fn edge(&self, groups: &Groups, rank: usize, peer: usize) -> Option<Call> {
        let (Node { step, stuck_at, .. }, calls) = (&self.nodes[&rank], self.control.calls(rank));
        if !calls.has_one_thread() {
            return None;
        }
        if *step > self.nodes[&peer].step {
            return Some(Call::OnHost { step: *step });
        }
        let answers = stuck_at.map(|_| self.control.calls(peer))?;
        for (peers_slot, answers, calls) in answers.shared_groups(calls) {
            // Only the rank that is awaited can see a wait that started inside a kernel.
            let uncounted = || Some((0, groups.uncounted_call(peers_slot, calls.member.load(Relaxed))?));
            if calls.is_on_default_stream.load(Acquire)
                && answers.is_on_default_stream.load(Acquire)
                && let Some((number, word)) =
                    calls.unanswered_by(answers).or_else(|| (peer == self.own).then(uncounted)?)
            {
                return Some(Call::OnGroup { number, word });
            }
        }
        Some(Call::StreamBarrier { number: calls.stream_barriers.unanswered_by(&answers.stream_barriers)? })
    }

    /// The error for a `cycle` that has been confirmed. It starts at the lowest rank, whichever rank found it.
    pub(super) fn deadlock(&self, groups: &Groups, mut cycle: Cycle) -> WorldError {
        let lowest = cycle.iter().position_min_by_key(|(rank, _)| rank).unwrap_or(0);
        cycle.rotate_left(lowest);
        let describe = |&(rank, call): &(usize, Call)| match call {
            Call::OnHost { step } => self.control.posted_operation(rank, step),
            // This rank may not be a member of that group, so it borrows the words of its first one.
            Call::OnGroup { word, .. } => groups.describe(0, word).unwrap_or_else(|| "a group's call".into()),
            Call::StreamBarrier { .. } => "stream.barrier()".into(),
        };
        let calls = cycle.iter().take(MAX_NAMED_CALLS).map(describe).collect();
        WorldError::Deadlock { ranks: cycle.iter().map(|(rank, _)| *rank).collect(), calls }
    }
}
