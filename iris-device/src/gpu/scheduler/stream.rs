//! What the scheduler knows of one stream without asking the driver.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use parking_lot::RwLock;

use crate::gpu::driver::{Call, Driver, RawStream};

/// The occupancy that is assumed for the driver's own kernels, such as the one that zeroes memory.
const DRIVER_OCCUPANCY: u32 = 8;

/// The scheduler's permission for one launch. Keep it across the driver's call: dropping it counts the launch as
/// submitted.
#[must_use]
pub struct Admission<'a>(&'a TrackedStream);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.submitted.fetch_add(1, Release);
    }
}

/// A stream, and the launches that the scheduler has admitted to it.
pub struct TrackedStream {
    driver: &'static Driver,
    pub raw: RawStream,
    /// The stream's place among those of its GPU, in the order of their creation.
    pub index: usize,
    /// Locked for reading across a driver call that queues work. Locked for writing across several calls that no
    /// other thread's work may come between.
    pub queuing: RwLock<()>,
    /// Whether the application has the handle. The stream may then be capturing, or replaying waiting kernels.
    is_exposed: AtomicBool,
    /// The lowest occupancy among the kernels without waits that the stream's user has launched.
    occupancy: AtomicU32,
    /// How many launches have been admitted, have been given to the driver, and are known to have finished.
    admitted: AtomicU64,
    submitted: AtomicU64,
    finished: AtomicU64,
}

impl TrackedStream {
    pub(super) fn new(driver: &'static Driver, raw: RawStream, index: usize) -> Self {
        let [admitted, submitted, finished] = [0; 3].map(AtomicU64::new);
        let (queuing, is_exposed, occupancy) = (RwLock::new(()), false.into(), DRIVER_OCCUPANCY.into());
        Self { driver, raw, index, queuing, is_exposed, occupancy, admitted, submitted, finished }
    }

    pub(super) fn reset_for_new_user(&self) {
        self.is_exposed.store(false, Release);
        self.occupancy.store(DRIVER_OCCUPANCY, Relaxed);
    }

    /// Counts one more admitted launch. The scheduler's lock must be held.
    pub(super) fn count_admission(&self) -> Admission<'_> {
        self.admitted.fetch_add(1, Relaxed);
        Admission(self)
    }

    /// Gives the handle to the application.
    pub fn expose(&self) -> RawStream {
        self.is_exposed.store(true, Release);
        self.raw
    }

    /// Whether a thread is queuing work, which a query may not see yet.
    pub(super) fn is_being_queued_on(&self) -> bool {
        self.queuing.try_write().is_none()
    }

    pub(super) fn occupancy(&self) -> u32 {
        self.occupancy.load(Relaxed)
    }

    /// Notes the size of a kernel that never waits, so that later waiting kernels leave room for one block of it.
    #[inline]
    pub fn note_occupancy(&self, occupancy: u32) {
        if occupancy < self.occupancy.load(Relaxed) {
            self.occupancy.fetch_min(occupancy, Relaxed);
        }
    }

    pub fn is_capturing(&self) -> Call<bool> {
        Ok(self.is_exposed.load(Acquire) && self.driver.is_capturing(self.raw)?)
    }

    pub fn synchronize(&self) -> Call {
        let submitted = self.submitted.load(Acquire);
        self.driver.synchronize(self.raw)?;
        self.finished.fetch_max(submitted, Release);
        Ok(())
    }

    /// Makes a copy on this stream and waits for it, even if it fails halfway.
    ///
    /// The stream is drained first. A copy of pageable memory that is queued behind kernels waits inside the driver,
    /// where it can block the launch that those kernels wait for.
    pub fn copy(&self, copy: impl FnOnce(RawStream) -> Call) -> Call {
        self.synchronize()?;
        copy(self.raw).and(self.synchronize())
    }

    /// Whether every admitted launch is known to have finished.
    pub(super) fn has_finished(&self) -> bool {
        self.finished.load(Acquire) == self.admitted.load(Relaxed)
    }

    /// Whether a waiting kernel may be queued or running.
    pub fn may_be_waiting(&self) -> bool {
        (!self.has_finished() || self.is_exposed.load(Acquire)) && self.is_busy()
    }

    /// Whether the stream has work of any kind. A stream whose query fails runs nothing more, and counts as idle.
    pub(super) fn is_busy(&self) -> bool {
        let admitted = self.admitted.load(Relaxed);
        if self.submitted.load(Acquire) != admitted {
            return true;
        }
        // A query would end the capture.
        if self.is_capturing().unwrap_or(false) {
            return false;
        }
        let is_idle = self.driver.is_idle(self.raw).unwrap_or(true);
        if is_idle {
            self.finished.fetch_max(admitted, Release);
        }
        !is_idle
    }
}
