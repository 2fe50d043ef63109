//! The traits that each kind of device implements for its streams and events.

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use iris_lang::kernel::{Kernel, Launch};
use iris_race::AccessKind;

use crate::error::{DeviceError, Result};

/// Does one stream's work in order. It does not report kernels' faults: the [`Monitor`](crate::Monitor) does.
pub trait Executor: Send + Sync {
    /// Queues a kernel.
    ///
    /// # Safety
    /// The grid must be neither empty nor past the limit. The arguments must fit the kernel's parameters, and the
    /// memory that they name must stay mapped until the kernel has run.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// Called instead of [`launch`](Self::launch) for a grid with no programs.
    fn skip(&self, _kernel: &'static Kernel) {}

    /// Waits for all that is queued, and then copies out of the device.
    ///
    /// # Safety
    /// The range must be the device's memory.
    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()>;

    /// Waits for all that is queued, and then copies into the device.
    ///
    /// # Safety
    /// The range must be the device's memory.
    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()>;

    /// Queues the zeroing of a range.
    ///
    /// # Safety
    /// The range must be the device's memory until the stream has finished with it.
    #[track_caller]
    unsafe fn zero(&self, address: u64, length: usize) -> Result<()>;

    /// Tells the race checker of the [`read`](Self::read) or [`write`](Self::write) that comes next.
    fn check_copy(
        &self,
        _: AccessKind,
        _address: u64,
        _bytes: usize,
        _: &'static Location<'static>,
    ) -> Result<()> {
        Ok(())
    }

    /// An event that is reached when all that is queued so far has finished.
    fn record(&self) -> Result<Arc<dyn StreamEvent>>;

    /// As [`record`](Self::record), but the event is not timed, and may be reached later than that work ends.
    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn StreamEvent>> {
        self.record()
    }

    /// Makes later work wait for `event`.
    fn wait(&self, event: &Arc<dyn StreamEvent>) -> Result<()>;

    /// Whether the stream is being captured: work that is queued now goes into a graph, and does not run.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    /// Whether all that was queued is known to have finished.
    fn is_idle(&self) -> bool;

    /// Waits for all that is queued.
    fn synchronize(&self) -> Result<()>;

    /// The driver's handle, for the application to use.
    fn raw(&self) -> Option<*mut std::ffi::c_void> {
        None
    }
}

/// A point in a stream's work, which the host and other streams can wait for.
pub trait StreamEvent: Any + Send + Sync {
    /// Whether the stream has reached the event. It does not wait.
    fn is_reached(&self) -> Result<bool>;

    /// Waits until the stream reaches the event.
    fn wait(&self) -> Result<()>;

    /// The time between two events that have been reached.
    fn since(&self, earlier: &dyn StreamEvent) -> Result<Duration>;
}

/// The number of programs in a grid that is within the limit.
#[inline]
pub fn programs(grid: [u32; 3]) -> u64 {
    grid.into_iter().map(u64::from).product()
}

/// Refuses a cooperative launch that has more than `limit` programs.
pub(crate) fn check_cooperative(launch: &Launch<'_>, limit: u64) -> Result<()> {
    let programs = programs(launch.grid);
    if programs > limit {
        let kernel = launch.kernel.ir().name.clone();
        return Err(DeviceError::CooperativeTooLarge { kernel, programs, limit });
    }
    Ok(())
}
