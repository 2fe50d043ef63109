//! Streams on the host. The default stream runs each task on the caller, and every other stream owns a thread.
//!
//! On the reference device a stream also tells the race checker what it does. The default stream is checked as if it
//! ran later, as it would on a GPU: the host is ordered after a launch only by a call that waits for it.

use std::any::Any;
use std::panic::Location;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use iris_base::Worker;
use iris_lang::kernel::Launch;
use iris_race::{self as race, AccessKind, ClockOwner, Id, Observer};

use super::HostBackend;
use super::backlog::Backlog;
use super::launch::{MAX_COOPERATIVE, PreparedKernel};
use crate::error::{DeviceError, Result, system_error};
use crate::executor::{Executor, StreamEvent, check_cooperative};
use crate::kind::DeviceKind;
use crate::opaque;

pub(super) struct HostStream {
    runner: Runner,
    thread: Option<Worker<Task>>,
    backlog: Arc<Backlog>,
}

/// What a task needs in order to run.
#[derive(Clone)]
struct Runner {
    backend: Arc<HostBackend>,
    /// The race checker and this stream's id in it, on the reference device.
    checker: Option<(Arc<Observer>, Id)>,
}

type Task = Box<dyn FnOnce(&Runner) -> Result<()> + Send>;

impl HostStream {
    pub(super) fn on_caller(backend: Arc<HostBackend>) -> Self {
        let checker = backend.observer.as_ref().map(|observer| (observer.clone(), observer.new_id()));
        Self { runner: Runner { backend, checker }, thread: None, backlog: Arc::default() }
    }

    pub(super) fn on_thread(backend: Arc<HostBackend>) -> Result<Self> {
        let stream = Self::on_caller(backend);
        let (runner, backlog) = (stream.runner.clone(), stream.backlog.clone());
        let thread = Worker::<Task>::spawn("iris-stream".into(), move |tasks| {
            for task in tasks {
                task(&runner).unwrap_or_else(|error| runner.backend.monitor.fail(error));
                backlog.count_finished();
            }
        });
        Ok(Self { thread: Some(thread.map_err(system_error("start a stream's thread"))?), ..stream })
    }

    /// Queues `task`, and tells the race checker that the host's work so far happens before it. A full queue blocks
    /// the caller, unless the rank has failed.
    fn queue(&self, task: impl FnOnce(&Runner) -> Result<()> + Send + 'static) -> Result<()> {
        self.backlog.wait_for_room(|| self.runner.backend.monitor.check().is_err());
        let Some((observer, id)) = &self.runner.checker else { return self.queue_unchecked(task) };
        let stream = ClockOwner::Stream(*id);
        if self.thread.is_none() {
            observer.order(observer.host(), stream);
            return task(&self.runner);
        }
        let seen = observer.snapshot();
        observer.order(observer.host(), seen.owner());
        self.queue_unchecked(move |runner| {
            seen.observer.order(seen.owner(), stream);
            task(runner)
        })
    }

    /// As [`queue`](Self::queue), but it never waits for room, and the race checker learns of no order.
    fn queue_unchecked(&self, task: impl FnOnce(&Runner) -> Result<()> + Send + 'static) -> Result<()> {
        let Some(thread) = &self.thread else { return task(&self.runner) };
        self.backlog.count_queued();
        let gone = || system_error("reach a stream's thread")(std::io::ErrorKind::BrokenPipe);
        thread.send(Box::new(task)).then_some(()).ok_or_else(gone)
    }

    /// Queues an event without telling the race checker. A wait for the event orders the waiter only after `seen`.
    fn record_unchecked(&self, seen: Option<Arc<race::Snapshot>>) -> Result<Arc<dyn StreamEvent>> {
        let event = Arc::new(HostEvent { time: OnceLock::new(), seen });
        let reached = event.clone();
        self.queue_unchecked(move |_| Ok(_ = reached.time.set(Instant::now())))?;
        Ok(event)
    }

    fn synchronize_unchecked(&self) -> Result<()> {
        if self.is_idle() { Ok(()) } else { self.record_unchecked(None)?.wait() }
    }

    /// # Safety
    /// As for [`Executor::launch`].
    #[inline(never)]
    unsafe fn launch_slow(&self, launch: &Launch<'_>) -> Result<()> {
        // A grid that does not fit, or a kernel that does not compile, is an error of this call on every stream.
        if launch.cooperative {
            check_cooperative(launch, MAX_COOPERATIVE)?;
        }
        let backend = &*self.runner.backend;
        if self.thread.is_none() && backend.kind != DeviceKind::Reference {
            // SAFETY: the caller's promise is the same.
            return backend
                .with_variant(launch, |kernel, launch| unsafe { backend.run_compiled(kernel, launch) });
        }
        backend.with_variant(launch, |_, _| Ok(()))?;
        let (launch, args) = (Launch { args: &[], ..*launch }, launch.args.to_vec());
        self.queue(move |Runner { backend, checker }| {
            // A kernel does not run after a fault: its signals would let the peers go on with wrong data.
            backend.monitor.check()?;
            let launch = Launch { args: &args, ..launch };
            let Some((observer, id)) = checker else {
                // SAFETY: the caller vouches for the arguments until the stream has finished with them.
                return backend
                    .with_variant(&launch, |kernel, launch| unsafe { backend.run_compiled(kernel, launch) });
            };
            let running = observer.launch(*id, launch.kernel.ir(), launch.args, launch.grid, launch.caller);
            // SAFETY: as above.
            unsafe { backend.run_reference(&launch, &running) }
        })
    }
}

impl Executor for HostStream {
    /// Has a fast path for a launch of one program of a prepared kernel on the `cpu` device's default stream.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let backend = &*self.runner.backend;
        if let (None, [1, 1, 1], DeviceKind::Cpu) = (&self.thread, launch.grid, backend.kind)
            && let Some(PreparedKernel { module: Some(module), .. }) = backend.kernels.get(launch.kernel.id())
        {
            // SAFETY: the caller's promise is the same.
            unsafe { backend.run_programs(module, launch, 0..1) };
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { self.launch_slow(launch) }
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        self.synchronize_unchecked()?;
        // SAFETY: the caller vouches for the address.
        unsafe { opaque::copy(to.as_mut_ptr(), pointer(address as usize), to.len()) };
        Ok(())
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        self.synchronize_unchecked()?;
        // SAFETY: the caller vouches for the address.
        unsafe { opaque::copy(pointer(address as usize), from.as_ptr(), from.len()) };
        Ok(())
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        let caller = Location::caller();
        self.queue(move |runner| {
            runner.check_copy(AccessKind::Write, address, length, caller);
            // SAFETY: the caller vouches for the address until the stream has finished with it.
            unsafe { opaque::zero(pointer(address as usize), length) };
            Ok(())
        })
    }

    fn check_copy(
        &self,
        kind: AccessKind,
        address: u64,
        bytes: usize,
        caller: &'static Location<'_>,
    ) -> Result<()> {
        if self.runner.checker.is_none() {
            return Ok(());
        }
        self.queue(move |runner| {
            runner.check_copy(kind, address, bytes, caller);
            Ok(())
        })?;
        self.synchronize()
    }

    fn record(&self) -> Result<Arc<dyn StreamEvent>> {
        let Some((observer, id)) = &self.runner.checker else { return self.record_unchecked(None) };
        let (seen, stream) = (Arc::new(observer.snapshot()), ClockOwner::Stream(*id));
        let reached = seen.clone();
        self.queue(move |_| {
            reached.observer.order(stream, reached.owner());
            Ok(())
        })?;
        self.record_unchecked(Some(seen))
    }

    /// The race checker is not told. A checkpoint is reached early or late by chance, so it must not hide a race.
    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn StreamEvent>> {
        self.record_unchecked(None)
    }

    fn wait(&self, event: &Arc<dyn StreamEvent>) -> Result<()> {
        let event = event.clone();
        self.queue(move |runner| match (&runner.checker, (&*event as &dyn Any).downcast_ref()) {
            // This orders the stream after the event, where `StreamEvent::wait` would order the host.
            (Some((observer, id)), Some(HostEvent { time, seen: Some(seen) })) => {
                time.wait();
                if observer.shares_with(&seen.observer) {
                    observer.order(seen.owner(), ClockOwner::Stream(*id));
                }
                Ok(())
            }
            _ => event.wait(),
        })
    }

    fn is_idle(&self) -> bool {
        self.backlog.is_empty()
    }

    fn synchronize(&self) -> Result<()> {
        self.synchronize_unchecked()?;
        if let Some((observer, id)) = &self.runner.checker {
            observer.order(ClockOwner::Stream(*id), observer.host());
        }
        Ok(())
    }
}

impl Runner {
    fn check_copy(&self, kind: AccessKind, address: u64, bytes: usize, caller: &'static Location<'_>) {
        if let Some((observer, id)) = &self.checker {
            observer.copy(*id, kind, address, bytes, caller);
        }
    }
}

struct HostEvent {
    /// When the stream reached the event.
    time: OnceLock<Instant>,
    /// For the race checker: the stream's vector clock at that time.
    seen: Option<Arc<race::Snapshot>>,
}

impl StreamEvent for HostEvent {
    fn is_reached(&self) -> Result<bool> {
        if self.time.get().is_some() { self.wait().map(|()| true) } else { Ok(false) }
    }

    fn wait(&self) -> Result<()> {
        self.time.wait();
        if let Some(seen) = &self.seen {
            seen.observer.order(seen.owner(), seen.observer.host());
        }
        Ok(())
    }

    fn since(&self, earlier: &dyn StreamEvent) -> Result<Duration> {
        let is_comparable = |earlier: &&Self| earlier.seen.is_some() == self.seen.is_some();
        let earlier =
            (earlier as &dyn Any).downcast_ref().filter(is_comparable).ok_or(DeviceError::ForeignEvent)?;
        Ok(self.time.wait().saturating_duration_since(*earlier.time.wait()))
    }
}
