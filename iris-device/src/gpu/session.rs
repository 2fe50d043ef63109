//! A GPU as all the ranks of this process share it, and one rank's handle to it.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use iris_compiler::Target;
use iris_observe::log::{self, Origin, Source};
use parking_lot::Mutex;

use super::driver::{self, Call, Driver, Identity, Ordinal, Properties, RawContext};
use super::retry::Retry;
use super::scheduler::{DeferredCall, Scheduler, TrackedStream};
use super::spare::SpareContexts;
use crate::code::OnceMap;
use crate::error::{DeviceError, DriverError, Result};
use crate::kind::DeviceKind;
use crate::monitor::Monitor;

/// One GPU. It lives as long as the process, with its context, streams and kernels, since a context is slow to create.
pub(super) struct PhysicalGpu {
    pub driver: &'static Driver,
    pub ordinal: Ordinal,
    /// The GPU's name in messages: `cuda:0`, then its model in parentheses.
    pub name: String,
    pub identity: Identity,
    pub properties: Properties,
    pub primary_context: RawContext,
    pub scheduler: Scheduler,
    pub spare_contexts: SpareContexts,
    /// How many ranks have the GPU open, of any world.
    pub ranks: AtomicU64,
    /// When a rank last found one of its kernels in a long wait.
    pub last_long_wait: Mutex<Option<Instant>>,
}

impl PhysicalGpu {
    fn open(driver: &'static Driver, ordinal: Ordinal) -> Call<&'static Self> {
        let properties = driver.properties(ordinal)?;
        Ok(Box::leak(Box::new(Self {
            driver,
            ordinal,
            name: format!("{}:{ordinal} ({})", driver.kind, properties.name),
            identity: driver.identity(ordinal)?,
            primary_context: driver.retain_primary_context(ordinal)?,
            scheduler: Scheduler::new(properties.multiprocessors, driver.queue_variable.queues()),
            properties,
            spare_contexts: SpareContexts::default(),
            ranks: AtomicU64::new(0),
            last_long_wait: Mutex::default(),
        })))
    }

    pub(super) fn target(&self) -> Result<Target> {
        self.properties.target.clone().map_err(|architecture| {
            let remedy = match self.driver.kind {
                DeviceKind::Cuda => "Use a GPU of sm_80 or later, or set IRIS_DEVICE=cpu",
                _ => "Use gfx90a, gfx942, gfx950, gfx1100 or gfx1201, or set IRIS_DEVICE=cpu",
            };
            self.unavailable(
                format!("{} is {architecture}, which Iris does not compile for", self.name),
                remedy,
            )
        })
    }

    pub(super) fn unavailable(&self, cause: String, remedy: &'static str) -> DeviceError {
        DeviceError::Unavailable { device: self.driver.kind, cause, remedy }
    }
}

/// One rank's handle to a GPU. A failed driver call is logged as that rank's.
#[derive(Clone, Copy)]
pub(super) struct Session {
    pub gpu: &'static PhysicalGpu,
    origin: Origin,
}

impl Deref for Session {
    type Target = PhysicalGpu;

    fn deref(&self) -> &PhysicalGpu {
        self.gpu
    }
}

impl Source for Session {
    fn origin(&self) -> Origin {
        self.origin
    }
}

impl Session {
    pub(super) fn open(driver: &'static Driver, ordinal: Ordinal, origin: Origin) -> Result<Self> {
        static GPUS: OnceMap<(DeviceKind, Ordinal), &PhysicalGpu> = OnceMap::new();
        let open = || PhysicalGpu::open(driver, ordinal).map_err(|error| report(origin, error));
        Ok(Self { gpu: GPUS.get_or_try_make((driver.kind, ordinal), open)?, origin })
    }

    /// Binds the primary context to this thread, where it stays.
    #[inline]
    pub(super) fn bind(&self) -> Result<()> {
        self.call(|_| Ok(()))
    }

    /// Makes driver calls in the primary context, and logs a failure.
    #[inline]
    pub(super) fn call<T>(&self, calls: impl FnOnce(&Driver) -> Call<T>) -> Result<T> {
        self.checked(self.call_quietly(calls))
    }

    /// As [`call`](Self::call), but logs nothing: for a caller that expects and handles a failure.
    #[inline]
    pub(super) fn call_quietly<T>(&self, calls: impl FnOnce(&Driver) -> Call<T>) -> Call<T> {
        self.driver.bind(self.primary_context)?;
        calls(self.driver)
    }

    /// Logs the failure of a driver call that was made with a context already bound.
    #[inline]
    pub(super) fn checked<T>(&self, outcome: Call<T>) -> Result<T> {
        outcome.map_err(|error| report(self.origin, error))
    }

    /// As [`call`](Self::call), for calls that take `bytes` of memory or of address space.
    pub(super) fn allocate<T>(&self, bytes: u64, calls: impl FnOnce(&Driver) -> Call<T>) -> Result<T> {
        self.call(calls).map_err(|error| match error {
            DeviceError::Driver(error) if error.code == driver::OUT_OF_MEMORY => {
                DeviceError::OutOfMemory { device: self.driver.kind, bytes, cause: error.to_string() }
            }
            error => error,
        })
    }

    /// Runs `load`, which loads a kernel or creates a stream. Gives `None` instead if the driver could block it behind
    /// a waiting kernel.
    pub(super) fn try_load<T>(&self, load: impl FnOnce(&Driver) -> Call<T>) -> Result<Option<T>> {
        self.call(|driver| match driver.loads_synchronize {
            true => self.scheduler.if_none_waiting(|| load(driver)).transpose(),
            false => load(driver).map(Some),
        })
    }

    /// Takes a stream that no rank is using, and creates one if needed. Dropping the result gives the stream back.
    pub(super) fn take_stream(&self, monitor: &Monitor) -> Result<Arc<TrackedStream>> {
        loop {
            match self.scheduler.take_stream() {
                Some(stream) => return Ok(stream),
                None => self.add_stream(monitor)?,
            }
        }
    }

    /// Gives the scheduler one more stream, once that cannot block behind a waiting kernel.
    pub(super) fn add_stream(&self, monitor: &Monitor) -> Result<()> {
        let mut retry = Retry::new(monitor);
        loop {
            if let Some(raw) = self.try_load(Driver::create_stream)? {
                self.scheduler.add_stream(self.driver, raw);
                return Ok(());
            }
            retry.pause_or_give_up("create a stream")?;
        }
    }

    /// Returns a guard that makes `calls` when it is dropped. The calls free one of the driver's resources.
    pub(super) fn free_on_drop(self, calls: impl FnOnce(&Driver) -> Call + Send + Sync + 'static) -> Release {
        self.free_on_drop_if(|| true, calls)
    }

    /// As [`free_on_drop`](Self::free_on_drop), but no sooner than `is_due` gives true.
    pub(super) fn free_on_drop_if(
        self,
        is_due: impl Fn() -> bool + Send + Sync + 'static,
        calls: impl FnOnce(&Driver) -> Call + Send + Sync + 'static,
    ) -> Release {
        let free = DeferredCall { is_due: Box::new(is_due), run: Box::new(move || drop(self.call(calls))) };
        Release { session: self, free: Some(free) }
    }
}

/// Frees one of the driver's resources when it is dropped, or later if a kernel is waiting then. Frees run in the order
/// of the drops, and a failure is only logged.
pub(super) struct Release {
    session: Session,
    free: Option<DeferredCall>,
}

impl Drop for Release {
    fn drop(&mut self) {
        if let (Some(free), Ok(())) = (self.free.take(), self.session.bind()) {
            self.session.scheduler.free(free);
        }
    }
}

#[cold]
fn report(origin: Origin, error: DriverError) -> DeviceError {
    log::error!(origin, Device, "{error}");
    DeviceError::Driver(error)
}
