//! Streams on the host: the default one runs on the caller, and each other one owns a thread.

use std::any::Any;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Host;
use super::backlog::Backlog;
use crate::error::Result;
use crate::executor::{Executor, Mark};
use crate::{DeviceError, opaque};
use iris_lang::kernel::Launch;

/// Does each thing before it returns.
pub(super) struct OnCaller(pub Arc<Host>);

impl Executor for OnCaller {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let entry = self.0.admit(launch)?;
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.0.run(entry, launch) }
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { opaque::copy(to.as_mut_ptr(), pointer(address as usize), to.len()) };
        Ok(())
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { opaque::copy(pointer(address as usize), from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        unsafe { opaque::zero(pointer(address as usize), length) };
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Mark>> {
        Ok(Arc::new(Moment(Instant::now().into())))
    }

    fn wait(&self, mark: &Arc<dyn Mark>) -> Result<()> {
        mark.wait()
    }

    fn is_idle(&self) -> bool {
        true
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

type Task = Box<dyn FnOnce(&OnCaller) -> Result<()> + Send>;

/// Hands each thing to its thread.
pub(super) struct OnThread {
    direct: OnCaller,
    backlog: Arc<Backlog>,
    /// Taken when it is dropped.
    thread: Option<(mpsc::Sender<Task>, JoinHandle<()>)>,
}

impl OnThread {
    pub(super) fn start(host: Arc<Host>) -> Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let backlog = Arc::new(Backlog::default());
        let (direct, progress) = (OnCaller(host.clone()), backlog.clone());
        let serve = move || {
            for task in tasks {
                if let Err(error) = task(&direct) {
                    direct.0.monitor.fail(error);
                }
                progress.count_finished();
            }
        };
        let thread = thread::Builder::new().name("iris-stream".into()).spawn(serve);
        let thread = thread.map_err(DeviceError::system("start a stream's thread"))?;
        Ok(Self { direct: OnCaller(host), backlog, thread: Some((sender, thread)) })
    }

    /// Waits while the queue is full, unless the rank has failed.
    pub(super) fn queue(&self, task: impl FnOnce(&OnCaller) -> Result<()> + Send + 'static) -> Result<()> {
        self.backlog.wait_for_room(|| self.direct.0.monitor.check().is_err());
        self.queue_now(task)
    }

    fn queue_now(&self, task: impl FnOnce(&OnCaller) -> Result<()> + Send + 'static) -> Result<()> {
        self.backlog.count_queued();
        let sent = self.thread.as_ref().and_then(|(sender, _)| sender.send(Box::new(task)).ok());
        sent.ok_or_else(|| DeviceError::system("reach a stream's thread")(std::io::ErrorKind::BrokenPipe))
    }
}

impl Drop for OnThread {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Executor for OnThread {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // A kernel that does not compile, or a grid that does not fit, is this call's error.
        self.direct.0.admit(launch)?;
        let (launch, args) = (Launch { args: &[], ..*launch }, launch.args.to_vec());
        self.queue(move |direct| {
            // After a fault it does not run: its signals would let the peers go on with wrong data.
            direct.0.monitor.check()?;
            // SAFETY: the caller vouches for the arguments until the stream has finished with them.
            unsafe { direct.launch(&Launch { args: &args, ..launch }) }
        })
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.direct.read(address, to) }
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.direct.write(address, from) }
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        // SAFETY: the caller vouches for the address until the stream has finished with it.
        self.queue(move |direct| unsafe { direct.zero(address, length) })
    }

    fn record(&self) -> Result<Arc<dyn Mark>> {
        let moment = Arc::new(Moment(OnceLock::new()));
        let reached = moment.clone();
        // A checkpoint must never wait.
        self.queue_now(move |_| {
            reached.0.get_or_init(Instant::now);
            Ok(())
        })?;
        Ok(moment)
    }

    fn wait(&self, mark: &Arc<dyn Mark>) -> Result<()> {
        let mark = mark.clone();
        self.queue(move |_| mark.wait())
    }

    fn is_idle(&self) -> bool {
        self.backlog.is_empty()
    }

    fn synchronize(&self) -> Result<()> {
        if self.is_idle() { Ok(()) } else { self.record()?.wait() }
    }
}

/// When a stream got to a mark.
struct Moment(OnceLock<Instant>);

impl Mark for Moment {
    fn is_reached(&self) -> Result<bool> {
        Ok(self.0.get().is_some())
    }

    fn wait(&self) -> Result<()> {
        self.0.wait();
        Ok(())
    }

    fn since(&self, earlier: &dyn Mark) -> Result<Duration> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().ok_or(DeviceError::ForeignEvent)?;
        Ok(self.0.wait().saturating_duration_since(*earlier.0.wait()))
    }
}
