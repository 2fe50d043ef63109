//! What each kind of device supplies for a stream.

use std::any::Any;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use crate::DeviceError;
use crate::race::Kind;
use iris_lang::kernel::{Kernel, Launch};

type Result<T> = std::result::Result<T, DeviceError>;

/// Does one stream's work in order. Faults are not its concern.
pub trait Executor: Send + Sync {
    /// # Safety
    /// The grid must be neither empty nor past the limit. The arguments must fit the kernel's parameters, and the
    /// memory that they name must stay mapped until the kernel has run.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// Stands for a launch of `kernel` on a grid with no programs.
    fn skip(&self, _kernel: &'static Kernel) {}

    /// Copies after all that is queued, and waits.
    ///
    /// # Safety
    /// The range must be the device's memory.
    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()>;

    /// Copies after all that is queued, and waits.
    ///
    /// # Safety
    /// The range must be the device's memory.
    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()>;

    /// # Safety
    /// The range must be the device's memory until the stream has finished with it.
    #[track_caller]
    unsafe fn zero(&self, address: u64, length: usize) -> Result<()>;

    /// Comes before each [`read`](Self::read) and [`write`](Self::write), for a device that checks for races.
    fn check_copy(&self, _: Kind, _address: u64, _bytes: usize, _: &'static Location<'static>) -> Result<()> {
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Mark>>;

    /// As [`record`](Self::record), but it need not be timed, and may be reached late.
    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn Mark>> {
        self.record()
    }

    /// Makes later work wait for `mark`.
    fn wait(&self, mark: &Arc<dyn Mark>) -> Result<()>;

    /// Whether what is queued now goes into a graph, and does not run.
    fn is_capturing(&self) -> Result<bool> {
        Ok(false)
    }

    /// Whether all that was queued is known to have finished.
    fn is_idle(&self) -> bool;

    fn synchronize(&self) -> Result<()>;

    /// The driver's handle, for the application to use.
    fn raw(&self) -> Option<*mut std::ffi::c_void> {
        None
    }
}

/// A place in a stream.
pub trait Mark: Any + Send + Sync {
    fn is_reached(&self) -> Result<bool>;

    fn wait(&self) -> Result<()>;

    /// The time between two marks that have been reached.
    fn since(&self, earlier: &dyn Mark) -> Result<Duration>;
}

/// The number of programs in a grid that is within the limit.
#[inline]
pub fn programs(grid: [u32; 3]) -> u64 {
    grid.into_iter().map(u64::from).product()
}
