//! Streams and events on a GPU.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use iris_lang::kernel::{Kernel, Launch};

use super::GpuBackend;
use super::driver::RawEvent;
use super::module::Purpose;
use super::scheduler::TrackedStream;
use super::session::Session;
use crate::error::{DeviceError, Result};
use crate::executor::{Executor, StreamEvent};

/// One of the GPU's streams, while a rank uses it.
pub(super) struct GpuStream {
    pub stream: Arc<TrackedStream>,
    pub backend: Arc<GpuBackend>,
}

impl GpuStream {
    fn record_event(&self, timed: bool) -> Result<GpuEvent> {
        let session = self.backend.session;
        session.call(|driver| {
            let is_captured = self.stream.is_capturing()?;
            let event = GpuEvent { session, raw: driver.create_event(timed)?, is_captured };
            driver.record(event.raw, self.stream.raw).map(|()| event)
        })
    }
}

impl Drop for GpuStream {
    fn drop(&mut self) {
        // The stream's kernels use the rank's environment, which may be freed next. A failure has been reported before.
        let _ = self.backend.session.call_quietly(|_| self.stream.synchronize());
    }
}

impl Executor for GpuStream {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.backend.launch(&self.stream, launch) }
    }

    /// Loads the kernel if ranks share the GPU, because a peer's grid may not be empty. If this rank went on to wait for
    /// the peer, the peer could load the kernel only into a spare context, which costs more.
    fn skip(&self, kernel: &'static Kernel) {
        let Self { stream, backend } = self;
        if backend.world_lock.ranks_on_gpu() > 1
            && backend.session.driver.loads_synchronize
            && backend.kernels.get(kernel.id()).is_none()
            && backend.session.call_quietly(|_| stream.is_capturing()) == Ok(false)
        {
            // An empty launch must not fail. A later launch that needs the kernel reports the error.
            let _ = backend.prepared(kernel, Purpose::EmptyLaunch);
        }
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        self.backend.wait_for_hardware_queue(&self.stream)?;
        // SAFETY: the caller vouches for the address, and `copy` waits.
        self.backend.session.call(|driver| self.stream.copy(|raw| unsafe { driver.read(raw, address, to) }))
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        self.backend.wait_for_hardware_queue(&self.stream)?;
        // SAFETY: the caller vouches for the address, and `copy` waits.
        self.backend
            .session
            .call(|driver| self.stream.copy(|raw| unsafe { driver.write(raw, address, from) }))
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        self.backend.wait_for_hardware_queue(&self.stream)?;
        let _queuing = self.stream.queuing.read();
        // SAFETY: the caller vouches for the address.
        self.backend.session.call(|driver| unsafe { driver.zero(self.stream.raw, address, length) })
    }

    fn record(&self) -> Result<Arc<dyn StreamEvent>> {
        Ok(Arc::new(self.record_event(true)?))
    }

    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn StreamEvent>> {
        let checkpoint = LazyEvent { stream: self, event: OnceLock::new() };
        checkpoint.try_record()?;
        Ok(Arc::new(checkpoint))
    }

    fn wait(&self, event: &Arc<dyn StreamEvent>) -> Result<()> {
        let (session, stream) = (self.backend.session, &*self.stream);
        let event = GpuEvent::downcast(&**event, session)?;
        if event.is_captured {
            // The stream joins the event's capture.
            stream.expose();
        }
        let is_foreign = event.session.ordinal != session.ordinal;
        let _admission = is_foreign.then(|| session.scheduler.admit_foreign_wait(stream));
        session.call(|driver| driver.wait(stream.raw, event.raw))
    }

    fn is_capturing(&self) -> Result<bool> {
        self.backend.session.call(|_| self.stream.is_capturing())
    }

    fn is_idle(&self) -> bool {
        let Self { stream, backend } = self;
        backend.session.call_quietly(|driver| Ok(!stream.is_capturing()? && driver.is_idle(stream.raw)?))
            == Ok(true)
    }

    fn synchronize(&self) -> Result<()> {
        self.backend.session.call(|_| self.stream.synchronize())
    }

    fn raw(&self) -> Option<*mut c_void> {
        Some(self.stream.expose().0 as _)
    }
}

/// An event that has been recorded once.
struct GpuEvent {
    session: Session,
    raw: RawEvent,
    is_captured: bool,
}

impl GpuEvent {
    /// `event`, if it is an event of the driver of `session`.
    fn downcast(event: &dyn StreamEvent, session: Session) -> Result<&Self> {
        let has_same_driver = |event: &&Self| event.session.driver.kind == session.driver.kind;
        (event as &dyn Any).downcast_ref().filter(has_same_driver).ok_or(DeviceError::ForeignEvent)
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        let _ = self.session.call(|driver| unsafe { driver.destroy_event(self.raw) });
    }
}

impl StreamEvent for GpuEvent {
    fn is_reached(&self) -> Result<bool> {
        self.session.call(|driver| driver.is_reached(self.raw))
    }

    fn wait(&self) -> Result<()> {
        self.session.call(|driver| driver.synchronize_event(self.raw))
    }

    fn since(&self, earlier: &dyn StreamEvent) -> Result<Duration> {
        let earlier = Self::downcast(earlier, self.session)?;
        if earlier.session.ordinal != self.session.ordinal {
            return Err(DeviceError::ForeignEvent);
        }
        let milliseconds = self.session.call(|driver| driver.elapsed_ms(earlier.raw, self.raw))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

/// An event that is not recorded until its stream's capture has ended. One that is recorded during a capture becomes
/// part of the graph, and cannot be queried.
struct LazyEvent {
    stream: Arc<GpuStream>,
    event: OnceLock<GpuEvent>,
}

impl LazyEvent {
    fn try_record(&self) -> Result<Option<&GpuEvent>> {
        if self.event.get().is_none() && !self.stream.is_capturing()? {
            let _ = self.event.set(self.stream.record_event(false)?);
        }
        Ok(self.event.get())
    }
}

impl StreamEvent for LazyEvent {
    fn is_reached(&self) -> Result<bool> {
        self.try_record()?.map_or(Ok(false), StreamEvent::is_reached)
    }

    fn wait(&self) -> Result<()> {
        self.try_record()?.ok_or(DeviceError::Capturing)?.wait()
    }

    fn since(&self, _: &dyn StreamEvent) -> Result<Duration> {
        Err(DeviceError::ForeignEvent)
    }
}
