//! The streams of the `reference` device, which tell the race checker what they do.
//!
//! The default stream runs on the caller, but is checked as if it ran later, as on a GPU: the host is ordered after
//! a launch only by a call that waits for it.

use std::any::Any;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::executor::{OnCaller, OnThread};
use super::{Host, run_together};
use crate::DeviceError;
use crate::error::Result;
use crate::executor::{Executor, Mark, programs};
use crate::race::{self, Holder, Id, Kind, Observer, Supervisor};
use iris_lang::kernel::{Launch, STACK_BYTES};

pub(super) struct Checked {
    observer: Arc<Observer>,
    id: Id,
    direct: OnCaller,
    /// None for the default stream.
    thread: Option<OnThread>,
}

impl Checked {
    pub(super) fn new(host: Arc<Host>, observer: Arc<Observer>, thread: Option<OnThread>) -> Self {
        observer.set_supervisor(Arc::<Host>::downgrade(&host));
        Self { id: observer.new_id(), observer, direct: OnCaller(host), thread }
    }

    fn unchecked(&self) -> &dyn Executor {
        self.thread.as_ref().map_or(&self.direct, |thread| thread)
    }

    /// Queues `task`, after all that the host has seen by now.
    fn queue(
        &self,
        task: impl FnOnce(&OnCaller, &Observer, Id) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Self { observer, id, .. } = self;
        let Some(thread) = &self.thread else {
            observer.order(observer.host(), Holder::Stream(*id));
            return task(&self.direct, observer, *id);
        };
        let (queued, id) = (observer.mark(), *id);
        observer.order(observer.host(), queued.holder());
        thread.queue(move |direct| {
            queued.observer.order(queued.holder(), Holder::Stream(id));
            task(direct, &queued.observer, id)
        })
    }
}

impl Executor for Checked {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        self.direct.0.admit(launch)?;
        let (launch, args) = (Launch { args: &[], ..*launch }, launch.args.to_vec());
        self.queue(move |OnCaller(host), observer, stream| {
            host.monitor.check()?;
            let launch = Launch { args: &args, ..launch };
            let running =
                observer.launch(stream, launch.kernel.ir(), launch.args, launch.grid, launch.caller);
            let work = |programs: Range<u64>| {
                // SAFETY: nothing writes the environment while a kernel runs, the thread's stack is large enough,
                // and the caller vouches for the arguments until the stream has finished with them.
                let outcome = unsafe { launch.run_reference(&*host.environment.get(), &running, programs) };
                if let Err(fault) = outcome {
                    host.monitor.report(launch.kernel, fault);
                }
            };
            match programs(launch.grid) {
                programs if launch.cooperative => run_together(programs, STACK_BYTES, &|i| work(i..i + 1)),
                programs => run_together(1, STACK_BYTES, &|_| work(0..programs)),
            }
        })
    }

    unsafe fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.unchecked().read(address, to) }
    }

    unsafe fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.unchecked().write(address, from) }
    }

    unsafe fn zero(&self, address: u64, length: usize) -> Result<()> {
        let caller = Location::caller();
        self.queue(move |direct, observer, stream| {
            observer.copy(stream, Kind::Write, address, length, caller);
            // SAFETY: the caller vouches for the address until the stream has finished with it.
            unsafe { direct.zero(address, length) }
        })
    }

    fn check_copy(
        &self,
        kind: Kind,
        address: u64,
        bytes: usize,
        caller: &'static Location<'static>,
    ) -> Result<()> {
        self.queue(move |_, observer, stream| {
            observer.copy(stream, kind, address, bytes, caller);
            Ok(())
        })?;
        self.synchronize()
    }

    fn record(&self) -> Result<Arc<dyn Mark>> {
        let seen = Arc::new(self.observer.mark());
        let reached = seen.clone();
        self.queue(move |_, observer, stream| {
            observer.order(Holder::Stream(stream), reached.holder());
            Ok(())
        })?;
        Ok(Arc::new(CheckedMark { moment: self.unchecked().record()?, seen }))
    }

    /// Whether one has been reached is a matter of timing, so it orders nothing.
    fn checkpoint(self: Arc<Self>) -> Result<Arc<dyn Mark>> {
        self.unchecked().record()
    }

    fn wait(&self, mark: &Arc<dyn Mark>) -> Result<()> {
        let Some(CheckedMark { moment, seen }) = (&**mark as &dyn Any).downcast_ref() else {
            return self.unchecked().wait(mark);
        };
        self.unchecked().wait(moment)?;
        let seen = seen.clone();
        self.queue(move |_, observer, stream| {
            if observer.shares_with(&seen.observer) {
                observer.order(seen.holder(), Holder::Stream(stream));
            }
            Ok(())
        })
    }

    fn is_idle(&self) -> bool {
        self.unchecked().is_idle()
    }

    fn synchronize(&self) -> Result<()> {
        self.unchecked().synchronize()?;
        self.observer.order(Holder::Stream(self.id), self.observer.host());
        Ok(())
    }
}

struct CheckedMark {
    moment: Arc<dyn Mark>,
    /// What the stream had seen when it got there.
    seen: Arc<race::Mark>,
}

impl Mark for CheckedMark {
    fn is_reached(&self) -> Result<bool> {
        if self.moment.is_reached()? { self.wait().map(|()| true) } else { Ok(false) }
    }

    fn wait(&self) -> Result<()> {
        self.moment.wait()?;
        self.seen.observer.order(self.seen.holder(), self.seen.observer.host());
        Ok(())
    }

    fn since(&self, earlier: &dyn Mark) -> Result<Duration> {
        let earlier: &Self = (earlier as &dyn Any).downcast_ref().ok_or(DeviceError::ForeignEvent)?;
        self.moment.since(&*earlier.moment)
    }
}

impl Supervisor for Host {
    fn fail(&self, finding: std::io::Result<race::Race>) {
        self.monitor.fail(
            finding.map_or_else(DeviceError::system("reach the ranks' race checker"), DeviceError::Race),
        );
    }

    fn has_failed(&self) -> bool {
        self.monitor.check().is_err()
    }
}
