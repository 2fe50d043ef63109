//! The watcher: a thread that notices failures while a rank's own threads are busy, or blocked behind a kernel.
//!
//! While all is well, each round costs the same in a world of any size, except on the first rank of a host.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use crate::counters::Groups;
use crate::deadline;
use crate::error::WorldError;
use crate::hang::{HangMonitor, watch_period};
use crate::health::Health;
use crate::link::{self, Link};

/// Watches until the world fails or `stop` closes.
pub(crate) fn watch(health: &Health, groups: &Groups, links: &[Link], timeout: Duration, stop: Receiver<()>) {
    let (mut monitor, mut calls) = (HangMonitor::default(), 0);
    while stop.recv_timeout(watch_period(&health.control)) == Err(RecvTimeoutError::Timeout) {
        health.poll_device();
        if let Some(rank) = dead_peer(health, links) {
            health.end(WorldError::Died { rank }.into());
        }
        health.poll_hosts();
        if health.first_cause().is_some() {
            return;
        }
        let Some(device) = health.device() else { continue };
        if std::mem::replace(&mut calls, iris_observe::log::call_count(device.history())) != calls {
            health.make_statement(None);
        }
        match monitor.check(&health.control, groups, health.rank, device) {
            Ok(None) => {}
            Ok(Some(awaited)) => deadline::warn(health.origin, timeout, awaited),
            Err(hang) => _ = health.end(hang.into()),
        }
    }
}

/// A rank whose process has ended before it finished.
///
/// A death closes a link. But every link leads to the host's first rank, which may finish before the others, so each
/// rank also watches the process of the next unfinished rank.
fn dead_peer(Health { control, rank: own, .. }: &Health, links: &[Link]) -> Option<usize> {
    let (before, from_own) = control.ranks().split_at(control.local_rank(*own)?);
    let mut peers = from_own[1..].iter().chain(before).copied();
    let is_unfinished = |&rank: &usize| !control.status(rank).has_finished();

    let mut events: Vec<_> = links.iter().map(|link| PollFd::new(link, PollFlags::RDHUP)).collect();
    link::wait_for_any(&mut events, Duration::ZERO).ok()?;
    let linked = if before.is_empty() { &from_own[1..] } else { &before[..1] };
    let hung_up = linked.iter().zip(&events).filter(|(_, event)| !event.revents().is_empty());
    let gone = peers.find(is_unfinished).filter(|&next| control.is_gone(next));
    // A rank may finish and exit at any time, so this is read last.
    hung_up.map(|(&rank, _)| rank).chain(gone).find(is_unfinished)
}
