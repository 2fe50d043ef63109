//! Publishes the long waits of a rank's kernels, warns of them, and ends those that can never succeed.

use std::time::{Duration, Instant};

use iris_base::{Stopwatch, monotonic_ns};
use iris_observe::log::Origin;

use super::graph::{Cycle, KERNEL_WAIT_ENDS_AFTER, WaitGraph};
use super::statement::MAX_CALLS;
use crate::control::Control;
use crate::counters::Groups;
use crate::deadline;
use crate::device::Device;
use crate::error::WorldError;

/// How often a rank's watcher wakes, and calls [`HangMonitor::check`].
pub(crate) const WATCH_PERIOD: Duration = Duration::from_millis(50);

/// The ranks' counts are not read at one moment. A cycle that is still the same after this long is real.
const CONFIRM_AFTER: Duration = Duration::from_millis(350);

/// A search for a cycle reads every rank, so a larger world searches less often, by this much for each rank.
const SEARCH_PAUSE_PER_RANK: Duration = Duration::from_millis(2);

/// The part of a rank's watcher that diagnoses long waits.
pub(crate) struct HangMonitor<'a> {
    control: &'a Control,
    groups: &'a Groups,
    rank: usize,
    origin: Origin,
    timeout: Duration,
    next_search: Instant,
    candidate: Option<DeadlockCandidate>,
    /// When this rank first saw every unfinished rank stuck, after some rank had left.
    all_stuck_since: Option<u64>,
    /// Started when a kernel last said that its wait deserves a warning.
    since_overdue: Option<Stopwatch>,
}

/// The latest cycle through this rank.
struct DeadlockCandidate {
    cycle: Cycle,
    first_seen: Instant,
}

impl<'a> HangMonitor<'a> {
    pub fn new(
        control: &'a Control,
        groups: &'a Groups,
        rank: usize,
        origin: Origin,
        timeout: Duration,
    ) -> Self {
        let (next_search, (candidate, all_stuck_since, since_overdue)) = (Instant::now(), Default::default());
        Self {
            control,
            groups,
            rank,
            origin,
            timeout,
            next_search,
            candidate,
            all_stuck_since,
            since_overdue,
        }
    }

    /// Fails if this rank is in a wait that can never end. While no wait is long, it reads nothing of the peers.
    pub fn check(&mut self, device: &dyn Device) -> Result<(), WorldError> {
        let (control, is_waiting) = (self.control, self.publish(device));
        let departed = control.first_to_leave().filter(|_| is_waiting || control.has_stuck_rank());
        // Waits on the host cannot form a cycle by themselves, so some rank must be stuck behind a kernel.
        let should_search = control.has_stuck_rank() && Instant::now() >= self.next_search;
        let should_warn = self.is_newly_overdue(device);
        let all_stuck_since = self.all_stuck_since.take();
        if departed.is_none() && !should_search && !should_warn {
            return Ok(());
        }

        let graph = WaitGraph::read(control, self.rank);
        if should_warn {
            self.warn(&graph, device);
        }
        if let Some(departed) = departed {
            if is_waiting && let Some((rank, operation)) = graph.abandoned_call(self.groups) {
                return Err(WorldError::Left { rank, waiter: self.rank, operation });
            }
            // Nothing tells whose signal any other kernel waits for. It is hopeless only once all ranks are stuck.
            if let Some(all_stuck_at) = graph.all_stuck_at() {
                let since = *self.all_stuck_since.insert(all_stuck_since.unwrap_or_else(monotonic_ns));
                // A wait may have ended just before its watcher last looked, so each must have looked again.
                if all_stuck_at >= since + WATCH_PERIOD.as_nanos() as u64 {
                    device.interrupt_waits(format!("rank {departed} left with no final barrier"));
                }
            }
        }
        if should_search { self.check_for_deadlock(&graph) } else { Ok(()) }
    }

    /// Tells the peers whether a kernel of this rank is in a long wait, and returns that.
    fn publish(&self, device: &dyn Device) -> bool {
        let is_waiting = device.take_long_wait();
        if is_waiting {
            self.control.status(self.rank).long_wait_at.replace(Some(monotonic_ns()));
        }
        // The kernel that is being compiled may be the one that ends the wait.
        let is_stuck = is_waiting && device.holds_up_host() && !device.is_compiling();
        self.control.set_stuck_at(self.rank, is_stuck.then(monotonic_ns));
        self.control.calls(self.rank).stream_barriers.set_has_other_streams(device.has_other_streams());
        is_waiting
    }

    /// Is true once for each wait that deserves a warning.
    fn is_newly_overdue(&mut self, device: &dyn Device) -> bool {
        self.since_overdue.take_if(|since| since.elapsed() >= KERNEL_WAIT_ENDS_AFTER);
        device.take_overdue_wait() && self.since_overdue.replace(Stopwatch::start()).is_none()
    }

    fn warn(&self, graph: &WaitGraph, device: &dyn Device) {
        let mut awaited = graph.awaited_by_kernel(self.groups);
        // The calls that only wait for a kernel say nothing about which kernel it is.
        let is_launch = |name| !matches!(name, "synchronize" | "barrier" | "copy_to_slice");
        if let Some((_, name, at)) = iris_observe::log::latest_calls(device.history(), MAX_CALLS)
            .filter(|call| is_launch(call.1))
            .last()
        {
            awaited += &format!("; the last launch was {name} at {}:{}", at.file(), at.line());
        }
        deadline::warn(self.origin, self.timeout, awaited);
    }

    fn check_for_deadlock(&mut self, graph: &WaitGraph) -> Result<(), WorldError> {
        let now = Instant::now();
        self.next_search = now + SEARCH_PAUSE_PER_RANK * self.control.ranks().len() as u32;
        let Some(cycle) = graph.find_cycle(self.groups) else { return Ok(()) };
        match self.candidate.as_ref().filter(|candidate| candidate.cycle == cycle) {
            Some(candidate) if now - candidate.first_seen >= CONFIRM_AFTER => {
                return Err(graph.deadlock(self.groups, cycle));
            }
            Some(_) => {}
            None => self.candidate = Some(DeadlockCandidate { cycle, first_seen: now }),
        }
        Ok(())
    }
}
