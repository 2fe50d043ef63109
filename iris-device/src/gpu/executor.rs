//! Streams and events on a GPU.

use std::any::Any;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Gpu;
use super::driver::{Call, Driver, RawEvent};
use super::module::Purpose;
use super::scheduler::stream::Tracked;
use super::session::Session;
use crate::DeviceError;
use crate::error::Result;
use crate::executor::{Executor, Mark};
use crate::monitor::Monitor;
use iris_lang::kernel::{Kernel, Launch};

/// One of the card's streams, while a rank holds it.
pub(super) struct OwnedStream {
    session: Session,
    pub tracked: Arc<Tracked>,
}

impl OwnedStream {
    pub(super) fn take(session: Session, monitor: &Monitor) -> Result<Self> {
        loop {
            match session.card.gate.take_stream() {
                Some(tracked) => return Ok(Self { session, tracked }),
                None => session.add_stream(monitor)?,
            }
        }
    }

    /// Makes a copy and waits for it. It is not queued behind kernels, since a copy of pageable memory waits inside
    /// the driver, where it can hold up the launch that those kernels wait for.
    pub(super) fn copy(&self, copy: impl FnOnce(&dyn Driver) -> Call) -> Result<()> {
        self.session.call(|driver| {
            self.tracked.synchronize(driver)?;
            copy(driver)?;
            self.tracked.synchronize(driver)
        })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // Its kernels use the rank's environment, which is freed next. A failure has been reported before.
        let _ = self.session.attempt(|driver| self.tracked.synchronize(driver));
    }
}

pub(super) struct OnGpu {
    pub stream: Arc<OwnedStream>,
    pub gpu: Arc<Gpu>,
}

impl Executor for OnGpu {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.gpu.launch(&self.stream.tracked, launch) }
    }

    /// A peer on the same GPU may have programs to run, and this rank's next launch may wait for them. Loading the
    /// kernel now is cheaper than giving the peer a spare context then.
    fn skip(&self, kernel: &'static Kernel) {
        let (session, tracked) = (self.gpu.session, &self.stream.tracked);
        if self.gpu.world_lock.ranks_on_gpu() > 1
            && session.card.driver.loads_synchronize()
            && self.gpu.entries.get(kernel.id()).is_none()
            && session.attempt(|driver| tracked.is_capturing(driver)) == Ok(false)
        {
            // This launch does nothing, so only one that needs the kernel is to fail.
            let _ = self.gpu.entry(kernel, Purpose::EmptyLaunch);
        }
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        self.gpu.wait_for_hardware_queue(&self.stream.tracked)?;
        // SAFETY: the caller vouches for the address, and `copy` waits.
        self.stream.copy(|driver| unsafe { driver.read(self.stream.tracked.raw, address, to) })
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        self.gpu.wait_for_hardware_queue(&self.stream.tracked)?;
        // SAFETY: the caller vouches for the address, and `copy` waits.
        self.stream.copy(|driver| unsafe { driver.write(self.stream.tracked.raw, address, from) })
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        self.gpu.wait_for_hardware_queue(&self.stream.tracked)?;
        let _queuing = self.stream.tracked.queuing();
        // SAFETY: the caller vouches for the address.
        self.gpu.session.call(|driver| unsafe { driver.zero(self.stream.tracked.raw, address, length) })
    }

    fn record(&self) -> Result<Arc<dyn Mark>> {
        Ok(Arc::new(Recorded::on(&self.stream, true)?))
    }

    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn Mark>> {
        let mark = Deferred { executor: self, recorded: OnceLock::new() };
        mark.record()?;
        Ok(Arc::new(mark))
    }

    fn wait(&self, mark: &Arc<dyn Mark>) -> Result<()> {
        let (session, tracked) = (self.gpu.session, &*self.stream.tracked);
        let recorded = Recorded::of(&**mark, session)?;
        let is_foreign = recorded.session.card.ordinal != session.card.ordinal;
        if recorded.is_captured {
            // The stream joins the event's capture.
            tracked.expose();
        }
        let _admission = is_foreign.then(|| session.card.gate.admit_foreign_wait(tracked));
        session.call(|driver| driver.wait(tracked.raw, recorded.event))
    }

    fn is_capturing(&self) -> Result<bool> {
        self.gpu.session.call(|driver| self.stream.tracked.is_capturing(driver))
    }

    fn is_idle(&self) -> bool {
        let tracked = &self.stream.tracked;
        let is_idle = self
            .gpu
            .session
            .attempt(|driver| Ok(!tracked.is_capturing(driver)? && driver.is_idle(tracked.raw)?));
        is_idle.unwrap_or(false)
    }

    fn synchronize(&self) -> Result<()> {
        self.gpu.session.call(|driver| self.stream.tracked.synchronize(driver))
    }

    fn raw(&self) -> Option<*mut c_void> {
        Some(self.stream.tracked.expose().0 as _)
    }
}

/// An event that has been recorded once.
struct Recorded {
    session: Session,
    event: RawEvent,
    is_captured: bool,
}

impl Recorded {
    fn on(stream: &OwnedStream, timed: bool) -> Result<Self> {
        let session = stream.session;
        let is_captured = session.call(|driver| stream.tracked.is_capturing(driver))?;
        let recorded =
            Self { session, event: session.call(|driver| driver.create_event(timed))?, is_captured };
        session.call(|driver| driver.record(recorded.event, stream.tracked.raw))?;
        Ok(recorded)
    }

    /// `mark`, if the driver of `session` made it.
    fn of(mark: &dyn Mark, session: Session) -> Result<&Self> {
        let is_kin = |mark: &&Self| mark.session.card.driver.kind() == session.card.driver.kind();
        (mark as &dyn Any).downcast_ref().filter(is_kin).ok_or(DeviceError::ForeignEvent)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the handle. This never blocks: the driver keeps the event until it is reached.
        let _ = self.session.call(|driver| unsafe { driver.destroy_event(self.event) });
    }
}

impl Mark for Recorded {
    fn is_reached(&self) -> Result<bool> {
        self.session.call(|driver| driver.is_reached(self.event))
    }

    fn wait(&self) -> Result<()> {
        self.session.call(|driver| driver.synchronize_event(self.event))
    }

    fn since(&self, earlier: &dyn Mark) -> Result<Duration> {
        let earlier = Self::of(earlier, self.session)?;
        if earlier.session.card.ordinal != self.session.card.ordinal {
            return Err(DeviceError::ForeignEvent);
        }
        let milliseconds = self.session.call(|driver| driver.elapsed_ms(earlier.event, self.event))?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

/// A checkpoint. An event that is recorded during a capture becomes part of the graph and cannot be asked about, so
/// there it is recorded after the capture has ended.
struct Deferred {
    executor: Arc<OnGpu>,
    recorded: OnceLock<Recorded>,
}

impl Deferred {
    fn record(&self) -> Result<Option<&Recorded>> {
        let stream = &self.executor.stream;
        if self.recorded.get().is_none()
            && !stream.session.call(|driver| stream.tracked.is_capturing(driver))?
        {
            let recorded = Recorded::on(stream, false)?;
            self.recorded.get_or_init(|| recorded);
        }
        Ok(self.recorded.get())
    }
}

impl Mark for Deferred {
    fn is_reached(&self) -> Result<bool> {
        self.record()?.map_or(Ok(false), Mark::is_reached)
    }

    fn wait(&self) -> Result<()> {
        self.record()?.ok_or(DeviceError::Capturing)?.wait()
    }

    fn since(&self, _: &dyn Mark) -> Result<Duration> {
        Err(DeviceError::ForeignEvent)
    }
}
