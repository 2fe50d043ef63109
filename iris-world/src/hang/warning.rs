//! Says who is late, for the warning of a long wait. Unlike the report of a [hang](super::hang) it asks nothing of the
//! peers and stops no kernel, since the wait may yet succeed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::deadline::{self, Stopwatch};
use super::hang::{Position, host_wait};
use super::health::Health;
use super::process::Condition;
use super::statement::CALLS;
use crate::Device;
use crate::timeline::now;
use iris_base::name_ranks;

/// A waiting kernel tells its host again and again. After this long with no word, its wait has ended.
const WAIT_IS_OVER_AFTER: Duration = Duration::from_secs(1);

/// Warns once of each long wait in this rank's kernels.
#[derive(Default)]
pub(super) struct KernelWarning {
    /// Started when a kernel last said that its wait was overdue.
    since_overdue: Option<Stopwatch>,
}

impl KernelWarning {
    pub(super) fn look(&mut self, health: &Health, device: &dyn Device, timeout: Duration) {
        self.since_overdue.take_if(|since| since.elapsed() >= WAIT_IS_OVER_AFTER);
        if device.take_overdue_wait() && self.since_overdue.replace(Stopwatch::start()).is_none() {
            // The calls that only wait for a kernel say nothing about which one it is.
            let calls = device.history().latest(CALLS);
            let call = calls
                .filter(|(_, name, _)| !matches!(*name, "synchronize" | "barrier" | "copy_to_slice"))
                .last();
            let call = call
                .map(|(_, name, at)| format!("; the last launch was {name} at {}:{}", at.file(), at.line()));
            let awaited = format!("{}{}", health.awaited_by_kernel(), call.unwrap_or_default());
            deadline::warn(health.origin, timeout, awaited);
        }
    }
}

impl Health {
    /// `ranks` of this host, with what is known of each: `rank 1 (stopped by a signal or a debugger) and rank 2`.
    pub(super) fn name_late(&self, ranks: &[usize]) -> String {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        ranks.iter().for_each(|&rank| alike.entry(self.hindrance(rank)).or_default().push(rank));
        let names = alike.iter().map(|(hindrance, ranks)| match hindrance {
            Some(hindrance) => format!("{} ({hindrance})", name_ranks(ranks)),
            None => name_ranks(ranks),
        });
        names.collect::<Vec<_>>().join(" and ")
    }

    /// What holds `rank` up, unless it is simply at work.
    fn hindrance(&self, rank: usize) -> Option<String> {
        if self.is_stopped(rank) {
            return Some(Position::Stopped.to_string());
        }
        if self.control.has_finished(rank) {
            return Some(Position::Left.to_string());
        }
        let in_kernel = || self.waits_in_kernel(rank).then(|| "waiting in a kernel".into());
        host_wait(&self.control, rank).map(|position| position.to_string()).or_else(in_kernel)
    }

    fn is_stopped(&self, rank: usize) -> bool {
        self.control.condition(rank, self.rank) == Condition::Stopped
    }

    fn waits_in_kernel(&self, rank: usize) -> bool {
        let is_recent = |time| Duration::from_nanos(now().saturating_sub(time)) < WAIT_IS_OVER_AFTER;
        self.control.long_wait_at(rank).is_some_and(is_recent)
    }

    /// A group's call is counted, so its late members are known. Any other kernel may wait for any rank, and the
    /// likeliest are those that wait for nobody, and then those that wait on the host.
    fn awaited_by_kernel(&self) -> String {
        let peers = || self.control.ranks().filter(|&peer| peer != self.rank);
        let unanswered: Vec<_> =
            peers().filter_map(|peer| Some((peer, self.unanswered_call(peer)?))).collect();
        if let Some((_, call)) = unanswered.first() {
            let late: Vec<_> = unanswered.iter().map(|(peer, _)| *peer).collect();
            return format!("{} to reach {call}", self.name_late(&late));
        }
        let at_work: Vec<_> =
            peers().filter(|&peer| self.is_stopped(peer) || self.hindrance(peer).is_none()).collect();
        let elsewhere: Vec<_> = peers().filter(|&peer| !self.waits_in_kernel(peer)).collect();
        match [at_work, elsewhere].iter().find(|ranks| !ranks.is_empty()) {
            Some(ranks) => format!("a kernel's signal or barrier, probably from {}", self.name_late(ranks)),
            None => "a kernel's signal or barrier, while every rank of this host waits in a kernel".into(),
        }
    }
}
