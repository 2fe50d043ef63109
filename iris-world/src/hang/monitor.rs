//! Publishes the long waits of a rank's kernels, describes them for a warning, and ends those that can never succeed.

use std::time::{Duration, Instant};

use iris_base::{Stopwatch, monotonic_ns};
use iris_observe::log::latest_calls;

use super::graph::{Cycle, KERNEL_WAIT_ENDS_AFTER, WaitGraph};
use super::statement::MAX_CALLS;
use crate::control::Control;
use crate::counters::Groups;
use crate::device::Device;
use crate::error::WorldError;

/// The time between two rounds of a rank's watcher. It grows with the number of ranks, so that a host's watchers
/// together make at most a thousand rounds a second.
pub(crate) fn watch_period(control: &Control) -> Duration {
    Duration::from_millis(control.ranks().len().max(50) as u64)
}

/// The ranks' counts are not read at one moment. A cycle that is still the same after this long is real.
const CONFIRM_AFTER: Duration = Duration::from_millis(350);

/// The part of a rank's watcher that diagnoses long waits.
#[derive(Default)]
pub(crate) struct HangMonitor {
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

impl HangMonitor {
    /// Fails if `rank` is in a wait that can never end. If a kernel's wait has just come to deserve a warning, returns
    /// what it waits for. While no wait is long, this reads nothing of the peers.
    pub fn check(
        &mut self,
        control: &Control,
        groups: &Groups,
        rank: usize,
        device: &dyn Device,
    ) -> Result<Option<String>, WorldError> {
        let (is_waiting, is_overdue) = (publish_waits(control, rank, device), self.is_newly_overdue(device));
        let all_stuck_since = self.all_stuck_since.take();
        // Waits on the host cannot form a cycle by themselves, and each finds a departed rank without help.
        if !is_waiting && !is_overdue && !control.has_stuck_rank() {
            return Ok(None);
        }

        let graph = WaitGraph::read(control, rank);
        if let Some(departed) = control.first_to_leave() {
            if is_waiting && let Some((member, call)) = graph.abandoned_call(groups) {
                return Err(WorldError::left(member, rank, call));
            }
            // Nothing tells whose signal any other kernel waits for. It is hopeless only once all ranks are stuck.
            if let Some(all_stuck_at) = graph.all_stuck_at() {
                let since = *self.all_stuck_since.insert(all_stuck_since.unwrap_or_else(monotonic_ns));
                // A wait may have ended just before its watcher last looked, so each must have looked again.
                if all_stuck_at >= since + watch_period(control).as_nanos() as u64 {
                    device.interrupt_waits(format!("rank {departed} left with no final barrier"));
                }
            }
        }
        if let Some(cycle) = graph.find_cycle(groups) {
            self.candidate.take_if(|candidate| candidate.cycle != cycle);
            let candidate =
                self.candidate.get_or_insert(DeadlockCandidate { cycle, first_seen: Instant::now() });
            if candidate.first_seen.elapsed() >= CONFIRM_AFTER {
                return Err(graph.deadlock(groups, candidate.cycle.clone()));
            }
        }
        Ok(is_overdue.then(|| graph.awaited_by_kernel(groups) + &last_launch(device).unwrap_or_default()))
    }

    /// Is true once for each wait that deserves a warning.
    fn is_newly_overdue(&mut self, device: &dyn Device) -> bool {
        self.since_overdue.take_if(|since| since.elapsed() >= KERNEL_WAIT_ENDS_AFTER);
        device.take_overdue_wait() && self.since_overdue.replace(Stopwatch::start()).is_none()
    }
}

/// Tells the peers whether a kernel of `rank` is in a long wait, and returns that.
fn publish_waits(control: &Control, rank: usize, device: &dyn Device) -> bool {
    let is_waiting = device.take_long_wait();
    if is_waiting {
        control.status(rank).long_wait_at.replace(Some(monotonic_ns()));
    }
    // The kernel that is being compiled may be the one that ends the wait.
    let is_stuck = is_waiting && device.holds_up_host() && !device.is_compiling();
    control.set_stuck_at(rank, is_stuck.then(monotonic_ns));
    control.calls(rank).stream_barriers.set_has_other_streams(device.has_other_streams());
    is_waiting
}

/// The end of a warning. It skips the calls that only wait for a kernel, which do not say which kernel that is.
fn last_launch(device: &dyn Device) -> Option<String> {
    let is_launch = |name| !matches!(name, "synchronize" | "barrier" | "copy_to_slice");
    let (_, name, at) = latest_calls(device.history(), MAX_CALLS).filter(|call| is_launch(call.1)).last()?;
    Some(format!("; the last launch was {name} at {}:{}", at.file(), at.line()))
}
