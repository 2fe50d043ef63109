//! The thread that advances [`Status::host_clock_ns`], by which a GPU's waits know that the job is not stopped.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iris_base::running_ns;
use iris_ir::abi::{HOST_CLOCK_PERIOD_NS, Status};

use super::DeviceError;
use super::error::Result;

/// Stops the thread when dropped. The world's watcher cannot do this job, since a stream can outlive its world.
pub(super) struct HostClock(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl HostClock {
    /// # Safety
    /// `status` must live until the result is dropped.
    pub(super) unsafe fn start(status: &Status) -> Result<Self> {
        // SAFETY: the caller's promise, and dropping joins the thread.
        let status: &'static Status = unsafe { &*std::ptr::from_ref(status) };
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("iris-clock".into()).spawn(move || {
            let (start, period) = (running_ns(), Duration::from_nanos(HOST_CLOCK_PERIOD_NS));
            while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
                status.host_clock_ns.store(running_ns() - start, Relaxed);
            }
        });
        Ok(Self(Some((stop, thread.map_err(DeviceError::system("start a thread"))?))))
    }
}

impl Drop for HostClock {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            // A panic in it has been printed already.
            let _ = thread.join();
        }
    }
}
