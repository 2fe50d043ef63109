//! The thread that notices failures while a rank's own threads are busy, or blocked on a kernel.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::WorldError;
use super::deadlock::Suspicion;
use super::health::Health;
use super::late::KernelWarning;
use super::link::{self, Link};
use super::process::Condition;
use crate::Device;
use crate::timeline::now;

/// A failure crosses at most two watchers on its way to a kernel.
const PERIOD: Duration = Duration::from_millis(50);

/// Stops the thread when dropped.
pub(super) struct Watcher(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub(super) fn start(
        health: Arc<Health>,
        links: Arc<[Link]>,
        timeout: Duration,
    ) -> Result<Self, WorldError> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name(format!("iris watch {}", health.rank)).spawn(move || {
            let (mut calls, mut standstill) = (0, None);
            let (mut suspicion, mut warning) = (Suspicion::default(), KernelWarning::default());
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                health.check_device();
                look_for_deaths(&health, &links);
                health.listen();
                if health.first_cause().is_some() {
                    return;
                }
                let Some(device) = health.device() else { continue };
                if std::mem::replace(&mut calls, device.history().count()) != calls {
                    health.make_statement(None);
                }
                end_hopeless_waits(&health, device, &mut standstill);
                health.control.stream_barriers(health.rank).set_has_other_streams(device.has_other_streams());
                suspicion.look(&health);
                warning.look(&health, device, timeout);
            }
        });
        Ok(Self(Some((stop, thread.map_err(WorldError::system("start a thread"))?))))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A panic in it has been printed already.
            let _ = thread.join();
        }
    }
}

/// A host's first rank has a link to all its others, and they to it. It may finish first, so each also watches its neighbour.
fn look_for_deaths(health: &Health, links: &[Link]) {
    let Health { control, rank: own, .. } = health;
    let mut events: Vec<_> = links.iter().map(|link| PollFd::new(link, PollFlags::RDHUP)).collect();
    if link::wait_for_any(&mut events, Duration::ZERO).is_err() {
        return;
    }
    let linked = control.ranks().skip(usize::from(control.place(*own) == Some(0)));
    let hung_up = linked.zip(&events).filter(|(_, event)| !event.revents().is_empty());
    let neighbour = control
        .ranks()
        .filter(|rank| rank > own)
        .chain(control.ranks().filter(|rank| rank < own))
        .find(|&rank| !control.has_finished(rank));
    let gone = neighbour.filter(|&rank| control.condition(rank, *own) == Condition::Gone);
    if let Some(rank) = hung_up.map(|(rank, _)| rank).chain(gone).find(|&rank| !control.has_finished(rank)) {
        health.end(WorldError::Died { rank }.into());
    }
}

/// A collective is hopeless if a member has left without making it. But nothing tells whose signal another kernel
/// waits for, so that is hopeless only once every rank that remains is stuck in a wait too. `standstill` is when this
/// thread first found that so.
fn end_hopeless_waits(health: &Health, device: &dyn Device, standstill: &mut Option<u64>) {
    let Health { control, rank: own, .. } = health;
    let is_waiting = device.take_long_wait();
    if is_waiting {
        control.set_long_wait_at(*own, now());
    }
    // The kernel that is being compiled may be the one that ends the wait.
    let is_stuck = is_waiting && device.holds_up_host() && !device.is_compiling();
    control.set_stuck_at(*own, is_stuck.then(now));

    let Some(left) = control.first_to_leave() else { return };
    if is_waiting && let Some((rank, operation)) = health.deserted_call() {
        health.end(WorldError::Left { rank, waiter: *own, operation }.into());
        return;
    }
    let remaining = control.ranks().filter(|&rank| !control.has_finished(rank));
    // `None` is the least.
    let Some(oldest_news) = remaining.map(|rank| control.stuck_at(rank)).min().unwrap_or(Some(u64::MAX))
    else {
        *standstill = None;
        return;
    };
    // A wait may have ended just before its rank last looked, so each must have looked again.
    if oldest_news >= *standstill.get_or_insert_with(now) + PERIOD.as_nanos() as u64 {
        let reason = format!("rank {left} left with no final barrier");
        device.interrupt_waits(reason);
    }
}
