//! Streams, on which launches are ordered, and the events that order one stream after another.

mod argument;
mod barrier;
mod grid;
mod queue;
mod sequence;

use std::ffi::c_void;
use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::Duration;

use iris_device::{Device, DeviceError, Executor, StreamEvent, programs};
use iris_lang::kernel::Launch;
use iris_observe::log::{History, Origin, Source};
use iris_race::AccessKind;

pub use argument::{Argument, Binding, Words};
pub(crate) use barrier::StreamBarrier;
pub use grid::{Extents, Grid};
pub use queue::Queue;
pub(crate) use queue::Sealed;
pub(crate) use sequence::Sequence;

use crate::error::{Error, Result};
use crate::instances::Kernel;

/// A queue of launches that run one after another. Different streams run side by side.
///
/// A launch may return before its kernel has run. A kernel's fault comes back from the next call that waits, on
/// any stream of the rank, and from every such call after it. Once the host has seen it, launches are refused with
/// it too. Dropping a stream does not wait, and does not cancel its work.
///
/// On the host devices a rank's default stream runs on the caller. There a kernel that waits for a later launch
/// of its own rank needs a stream of its own.
#[derive(Clone)]
pub struct Stream {
    executor: Arc<dyn Executor>,
    pub(crate) device: Device,
    /// It lives as long as the rank's heap, in which it counts.
    barrier: Weak<StreamBarrier>,
    pub(crate) is_default: bool,
}

/// A place in a stream, from [`Stream::record`]. It is reached when all that was queued before it has finished.
#[derive(Clone)]
pub struct Event {
    mark: Arc<dyn StreamEvent>,
    device: Device,
}

/// A stream equals its clones.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.executor, &other.executor)
    }
}

impl Eq for Stream {}

impl Stream {
    /// Another stream of the same rank.
    pub(crate) fn sibling(&self) -> Result<Self> {
        Ok(Self { executor: self.device.new_executor()?, is_default: false, ..self.clone() })
    }

    /// Tells the ranks of this process from each other, so that none is handed another's buffer.
    #[inline]
    pub(crate) fn owner(&self) -> u64 {
        self.device.owner()
    }

    /// Whether the application is capturing this stream into a graph.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        Ok(self.executor.is_capturing()?)
    }

    /// Waits for all that is queued on this stream.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.device.wait_for(|| self.executor.synchronize())?)
    }

    /// Marks the end of what is queued so far.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { mark: self.executor.record()?, device: self.device.clone() })
    }

    /// Makes later work on this stream wait for `event`.
    pub fn wait(&self, event: &Event) -> Result<()> {
        Ok(self.device.blocking_host(|| self.executor.wait(&event.mark))?)
    }

    /// Compiles and loads `kernel` for this rank, so that its first launch does neither.
    pub fn prepare(&self, kernel: &'static Kernel) -> Result<()> {
        self.cooperative_limit(kernel).map(drop)
    }

    /// The most programs that a cooperative launch of `kernel` can have. It prepares the kernel.
    pub fn cooperative_limit(&self, kernel: &'static Kernel) -> Result<usize> {
        Ok(self.device.prepare(&kernel.0)? as usize)
    }

    /// The `CUstream` or `hipStream_t`, or `None` on the host devices. It is valid while this stream lives.
    ///
    /// Launches can be captured from it into a graph. Prepare their kernels and synchronise first, and capture in
    /// thread-local or relaxed mode: a launch of a prepared kernel makes no call but the launch itself.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.executor.raw()
    }

    /// Copies out of the device's memory after all that is queued, and waits.
    ///
    /// # Safety
    /// The range must be the device's memory. Other ranks may write it meanwhile.
    #[track_caller]
    pub(crate) unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        if to.is_empty() {
            return self.synchronize();
        }
        let caller = Location::caller();
        Ok(self.device.wait_for(|| {
            self.executor.check_copy(AccessKind::Read, address, to.len(), caller)?;
            // SAFETY: the caller's promise is the same.
            unsafe { self.executor.read(address, to) }
        })?)
    }

    /// Copies into the device's memory after all that is queued, and waits.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    #[track_caller]
    pub(crate) unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return self.synchronize();
        }
        let caller = Location::caller();
        Ok(self.device.wait_for(|| {
            self.executor.check_copy(AccessKind::Write, address, from.len(), caller)?;
            // SAFETY: the caller's promise is the same.
            unsafe { self.executor.write(address, from) }
        })?)
    }

    /// Queues the zeroing of a range.
    ///
    /// # Safety
    /// The range must be the device's memory until the stream has finished with it.
    #[track_caller]
    pub(crate) unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        if length > 0 {
            // SAFETY: the caller's promise is the same.
            unsafe { self.executor.zero(address, length) }?;
        }
        Ok(())
    }

    #[inline]
    fn submit(&self, launch: Launch<'_>) -> Result<()> {
        if self.device.has_fault_or_abort() {
            std::hint::cold_path();
            self.device.monitor().conclude(Ok(()))?;
        }
        if programs(launch.grid) == 0 {
            self.executor.skip(launch.kernel);
            // An empty grid runs nothing, but a bundle still needs the kernel.
            return Ok(self.device.include(launch.kernel)?);
        }
        // SAFETY: a `Launch` is made only with a grid in range, and from arguments that were bound to this queue.
        let outcome = self.device.blocking_host(|| unsafe { self.executor.launch(&launch) });
        outcome.map_err(|error| self.cause_of_failed_launch(error))
    }

    /// The rank's first failure if it has one, since the launch may have run into it, or else the launch's own `error`.
    #[cold]
    fn cause_of_failed_launch(&self, error: DeviceError) -> Error {
        self.device.monitor().conclude(Ok(())).err().unwrap_or(error).into()
    }
}

impl Source for Stream {
    fn origin(&self) -> Origin {
        self.device.origin()
    }

    /// It ends at a failure, so that its last calls are those that led there.
    #[inline]
    fn history(&self) -> Option<&History> {
        (!self.device.has_fault_or_abort()).then(|| self.device.history())
    }
}

impl Event {
    /// Whether the stream has got there. It does not wait.
    pub fn is_reached(&self) -> Result<bool> {
        let reached = self.mark.is_reached();
        self.device.monitor().conclude(reached.clone().map(drop))?;
        Ok(reached?)
    }

    /// Waits until the stream gets there.
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.device.wait_for(|| self.mark.wait())?)
    }

    /// The time on the device from `earlier` to this event, or zero if it was not earlier. It waits for both.
    pub fn duration_since(&self, earlier: &Self) -> Result<Duration> {
        earlier.synchronize()?;
        self.synchronize()?;
        Ok(self.mark.since(&*earlier.mark)?)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device.kind()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device.kind()).finish_non_exhaustive()
    }
}
