//! What the [gate](super::scheduler) knows of one stream without asking the driver.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::gpu::driver::{Call, Driver, RawStream};

/// The occupancy that is assumed for the driver's own kernels, such as the one that zeroes memory.
const DRIVER_OCCUPANCY: u32 = 8;

/// Counts a launch as submitted when it is dropped. Hold it across the driver's call.
#[must_use]
pub struct Admission<'a>(&'a Tracked);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.submitted.fetch_add(1, Release);
    }
}

/// A stream, and the launches that the gate has admitted to it.
pub struct Tracked {
    pub raw: RawStream,
    /// Its place among the card's streams, in the order of their creation.
    pub index: usize,
    /// The application has the handle, so the stream may be capturing, or replaying a graph of waiting kernels.
    exposed: AtomicBool,
    /// The lowest occupancy of the kernels that its holder has launched without waits.
    occupancy: AtomicU32,
    queuing: RwLock<()>,
    admitted: AtomicU64,
    submitted: AtomicU64,
    finished: AtomicU64,
}

impl Tracked {
    pub fn new(raw: RawStream, index: usize) -> Self {
        let [admitted, submitted, finished] = [0; 3].map(AtomicU64::new);
        let (exposed, occupancy) = (false.into(), DRIVER_OCCUPANCY.into());
        Self { raw, index, exposed, occupancy, queuing: RwLock::default(), admitted, submitted, finished }
    }

    /// Makes it ready for another rank.
    pub fn forget_holder(&self) {
        self.exposed.store(false, Release);
        self.occupancy.store(DRIVER_OCCUPANCY, Relaxed);
    }

    /// Only the gate calls this, under its lock.
    pub fn count_admission(&self) -> Admission<'_> {
        self.admitted.fetch_add(1, Relaxed);
        Admission(self)
    }

    pub fn expose(&self) -> RawStream {
        self.exposed.store(true, Release);
        self.raw
    }

    /// Held across a driver call that queues work.
    #[inline]
    pub fn queuing(&self) -> RwLockReadGuard<'_, ()> {
        self.queuing.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Held across several calls, so that no other thread queues work between them.
    pub fn queuing_alone(&self) -> RwLockWriteGuard<'_, ()> {
        self.queuing.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a thread is queuing work, which a query may not see yet.
    pub fn is_being_queued_on(&self) -> bool {
        self.queuing.try_write().is_err()
    }

    pub fn occupancy(&self) -> u32 {
        self.occupancy.load(Relaxed)
    }

    /// Notes the size of a kernel that never waits, so that later waiting kernels leave room for one block of it.
    #[inline]
    pub fn note_occupancy(&self, occupancy: u32) {
        if occupancy < self.occupancy.load(Relaxed) {
            self.occupancy.fetch_min(occupancy, Relaxed);
        }
    }

    pub fn is_capturing(&self, driver: &dyn Driver) -> Call<bool> {
        Ok(self.exposed.load(Acquire) && driver.is_capturing(self.raw)?)
    }

    pub fn synchronize(&self, driver: &dyn Driver) -> Call {
        let submitted = self.submitted.load(Acquire);
        driver.synchronize(self.raw)?;
        self.finished.fetch_max(submitted, Release);
        Ok(())
    }

    /// Whether every admitted launch is known to have finished.
    pub fn has_finished(&self) -> bool {
        self.finished.load(Acquire) == self.admitted.load(Relaxed)
    }

    pub fn may_be_waiting(&self, driver: &dyn Driver) -> bool {
        (!self.has_finished() || self.exposed.load(Acquire)) && self.is_busy(driver)
    }

    /// Whether it has work of any kind. A stream that answers with an error runs nothing any more.
    pub fn is_busy(&self, driver: &dyn Driver) -> bool {
        let admitted = self.admitted.load(Relaxed);
        if self.submitted.load(Acquire) != admitted {
            return true;
        }
        // A query would end the capture.
        if self.is_capturing(driver).unwrap_or(false) {
            return false;
        }
        let is_idle = driver.is_idle(self.raw).unwrap_or(true);
        if is_idle {
            self.finished.fetch_max(admitted, Release);
        }
        !is_idle
    }
}
