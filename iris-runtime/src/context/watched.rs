//! Joins a world to a device, which know nothing of each other.

use iris_base::Failure;
use iris_device::{Device, DeviceError, Fault};
use iris_observe::log::History;
use iris_race::ClockOwner;
use iris_world::KernelWait;

/// A device, as its world sees it.
pub(super) struct WatchedDevice(pub Device);

impl iris_world::Device for WatchedDevice {
    fn poll(&self) {
        // The world reads the outcome from the rank's first failure.
        let _ = self.0.monitor().check();
    }

    fn abort(&self, cause: Failure) {
        self.0.monitor().fail(cause);
    }

    fn interrupt_waits(&self, reason: String) {
        self.0.monitor().interrupt_waits(reason.into());
    }

    fn finish(&self) {
        let _ = self.0.finish();
    }

    fn unreturned_failure(&self) -> Option<Failure> {
        self.0.monitor().unreturned_failure()
    }

    fn has_timed_out(&self) -> bool {
        matches!(self.0.monitor().check(), Err(DeviceError::Fault(fault)) if fault.cause.is_timeout())
    }

    fn is_interruption(&self, failure: &Failure) -> bool {
        matches!(failure.downcast_ref(), Some(DeviceError::Interrupted { .. }))
    }

    fn abandoned_wait(&self) -> Option<KernelWait> {
        let Fault { kernel, location, cause, details, .. } =
            Fault::clone(&*self.0.monitor().abandoned_wait()?);
        Some(KernelWait { kernel, location, cause, details })
    }

    fn take_long_wait(&self) -> bool {
        self.0.take_long_wait()
    }

    fn take_overdue_wait(&self) -> bool {
        self.0.monitor().take_overdue_wait()
    }

    fn holds_up_host(&self) -> bool {
        self.0.is_blocking_host()
    }

    fn is_compiling(&self) -> bool {
        self.0.is_compiling()
    }

    fn has_other_streams(&self) -> bool {
        self.0.streams().has_others()
    }

    fn checkpoint(&self) -> Box<dyn Fn() -> bool> {
        let checkpoint = self.0.streams().checkpoint().unwrap_or_default();
        Box::new(move || checkpoint.is_reached())
    }

    fn history(&self) -> &History {
        self.0.history()
    }

    fn enter_step(&self, step: u64) {
        self.0.observer().inspect(|observer| observer.order(observer.host(), step_clock(step)));
    }

    fn leave_step(&self, step: u64) {
        self.0.observer().inspect(|observer| observer.order(step_clock(step), observer.host()));
    }
}

/// The race checker's clock for `step`. Steps alternate between two clocks, because a fast rank can enter the next
/// step before a slow rank has left this one.
fn step_clock(step: u64) -> ClockOwner {
    ClockOwner::Collective { is_odd: step % 2 == 1 }
}
