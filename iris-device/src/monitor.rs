//! The host's side of the memory that it shares with running kernels: the abort word, the fault and the log ring.

use std::error::Error;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use iris_base::{Failure, FirstFailure, Stopwatch, Worker};
use iris_ir::abi::{Environment, HOST_CLOCK_PERIOD_NS, Status};
use iris_ir::instrument::RING_BYTES;
use iris_ir::ir::{Cause, Location};
use iris_lang::kernel::{Kernel, ReferenceFault};
use iris_observe::kernel::{DeviceClock, Ring};
use iris_observe::log::{self, Origin, Source};
use iris_race::{Race, Supervisor};

use crate::code::CodeLookup;
use crate::error::{DeviceError, Fault, Result, system_error};
use crate::kind::DeviceKind;
use crate::memory::HostMemory;
use crate::options::DeviceOptions;

/// The status has the first page of the block to itself, and the ring follows.
const RING_OFFSET: usize = 4096;

/// Watches one rank's kernels: it reports their faults as the rank's first failure, and can end their waits.
pub struct Monitor {
    /// The kind of device that really runs the kernels.
    pub(crate) kind: DeviceKind,
    origin: Origin,
    pub(crate) timeout: Duration,
    clock_khz: u64,
    /// Finds the IR of a kernel that has faulted, which has the fault's line and message.
    code: Arc<CodeLookup>,
    first_failure: Arc<FirstFailure>,
    on_failure: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Why waiting programs were told to leave, if nothing had failed by then.
    interruption: OnceLock<Arc<dyn Error + Send + Sync>>,
    /// The reference device's counterpart of the fault in the status, which only compiled code writes.
    reference_fault: OnceLock<Arc<Fault>>,
    // The ring and the clock point into the block, so they are dropped before it.
    pub(crate) ring: Ring,
    host_clock: Option<Worker>,
    block: HostMemory,
}

impl Monitor {
    /// The size of the host memory that a monitor needs.
    pub(crate) const BYTES: usize = RING_OFFSET + RING_BYTES;

    /// `clock_khz` is the rate of the clock that kernels read.
    pub(crate) fn new(
        options: &DeviceOptions,
        code: Arc<CodeLookup>,
        block: HostMemory,
        clock_khz: u64,
    ) -> Result<Self> {
        let DeviceOptions { kind, origin, timeout, .. } = *options;
        let clock = if kind.is_gpu() { DeviceClock::Ticks { khz: clock_khz } } else { DeviceClock::Host };
        let mut monitor = Self {
            kind,
            origin,
            timeout,
            clock_khz,
            code,
            first_failure: options.first_failure.clone(),
            on_failure: OnceLock::new(),
            interruption: OnceLock::new(),
            reference_fault: OnceLock::new(),
            // SAFETY: that part of the block is zeroed, aligned, large enough and used for nothing else, and is freed
            // after the ring.
            ring: unsafe { Ring::new(block.start.add(RING_OFFSET), origin, clock) },
            host_clock: None,
            block,
        };
        let HostMemory { start, device_address, .. } = monitor.block;
        monitor.log_allocation("status and ring", device_address, Self::BYTES as u64, &format!("{start:p}"));
        if !matches!(kind, DeviceKind::Reference | DeviceKind::Cpu) {
            // SAFETY: the monitor joins the thread before it frees the block.
            monitor.host_clock = Some(start_host_clock(unsafe { monitor.status_unbounded() })?);
        }
        Ok(monitor)
    }

    pub(crate) fn rank(&self) -> usize {
        self.origin.rank().unwrap_or(0)
    }

    pub(crate) fn world_size(&self) -> usize {
        self.origin.world_size().unwrap_or(1)
    }

    /// The hidden argument of this rank's kernels, as it is before any peer's heap is mapped.
    pub(crate) fn environment(&self) -> Box<Environment> {
        let mut environment = Environment::zeroed();
        environment.rank = self.rank() as u64;
        environment.world_size = self.world_size() as u64;
        // Kernels scale it to ticks and add it to a clock, which must not overflow. The limit is 36 years.
        environment.timeout_ns = self.timeout.as_nanos().min(1 << 60) as u64;
        environment.clock_khz = self.clock_khz;
        environment.status = self.block.device_address;
        environment.ring = self.block.device_address + RING_OFFSET as u64;
        environment
    }

    fn status(&self) -> &Status {
        // SAFETY: the reference borrows `self`.
        unsafe { self.status_unbounded() }
    }

    /// # Safety
    /// The result must not be used after this monitor has been dropped.
    pub(crate) unsafe fn status_unbounded(&self) -> &'static Status {
        // SAFETY: the block is aligned and large enough, zero is a valid `Status`, and all of its fields are atomic.
        unsafe { self.block.start.cast().as_ref() }
    }

    /// The rank's first failure so far, which may be a fault that is found now. It does not wait.
    pub fn check(&self) -> Result<()> {
        let first = &self.first_failure;
        let failure = first.get().or_else(|| Some(first.report(self.explain(self.compiled_fault()?).into())));
        failure.map_or(Ok(()), |failure| Err(failure.clone().into()))
    }

    /// Ends a synchronising call that had this `outcome`. It prints the kernels' log lines, and returns the rank's first
    /// failure, which the caller must pass on to the application.
    pub fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.conclude_quietly(outcome).inspect_err(|_| {
            self.first_failure.mark_returned();
            self.on_failure.get().inspect(|tell| tell());
        })
    }

    /// As [`conclude`](Self::conclude), where the application will not see the failure.
    pub(crate) fn conclude_quietly(&self, outcome: Result<()>) -> Result<()> {
        self.ring.drain();
        // A wait that failed in the driver leaves the streams in an unknown state, so the rank fails with it.
        outcome.unwrap_or_else(|error| self.fail(error));
        self.check()
    }

    /// Sets a function to call before a failure is returned to the application, which may then end the process.
    pub fn on_failure(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.on_failure.get_or_init(|| Box::new(tell));
    }

    /// The rank's failure, if no call has returned it. A peer's failure counts only if it interrupted a kernel's wait.
    pub fn unreturned_failure(&self) -> Option<Failure> {
        let failure = self.check().err().filter(|_| !self.first_failure.is_returned())?;
        (!matches!(failure, DeviceError::Aborted(_)) || self.abandoned_wait().is_some())
            .then(|| failure.into())
    }

    /// Makes every waiting program leave. The rank fails with `cause`, unless it has failed before.
    pub fn fail(&self, cause: impl Into<Failure>) {
        if self.check().is_ok() {
            self.first_failure.report(cause.into());
        }
        self.status().abort.store(1, Release);
    }

    /// Makes every waiting program leave. The rank fails only if a program is waiting, or waits later.
    pub fn interrupt_waits(&self, reason: Box<dyn Error + Send + Sync>) {
        // A wait that has already timed out by itself must not be blamed on this reason.
        if self.check().is_ok() {
            self.interruption.get_or_init(|| reason.into());
        }
        self.status().abort.store(1, Release);
    }

    pub(crate) fn take_long_wait(&self) -> bool {
        (self.status().long_wait.swap(0, Relaxed) != 0).then(|| self.ring.drain()).is_some()
    }

    /// Whether a program has waited long enough for a warning, since the last call.
    pub fn take_overdue_wait(&self) -> bool {
        self.status().overdue_wait.swap(0, Relaxed) != 0
    }

    /// The first wait that timed out or was aborted, unless another fault came before it.
    pub fn abandoned_wait(&self) -> Option<Arc<Fault>> {
        let fault = self.compiled_fault().or_else(|| self.reference_fault.get().cloned());
        fault.filter(|fault| fault.cause.is_timeout())
    }

    /// The fault that compiled code has written to the status, if any.
    fn compiled_fault(&self) -> Option<Arc<Fault>> {
        let status = self.status();
        let site = status.fault.load(Acquire).checked_sub(1)? as usize;
        let kernel = self.code.ir_of(status.kernel.load(Relaxed));
        let (cause, location) = match kernel.and_then(|ir| Some((ir, ir.faults.get(site)?))) {
            Some((ir, site)) => (site.cause.clone(), ir.locations[site.location.index()].clone()),
            None => {
                (Cause::Assertion(format!("unknown fault {site}")), Location { file: "?".into(), line: 0 })
            }
        };
        let details = status.details.each_ref().map(|detail| detail.load(Relaxed));
        Some(self.fault(kernel.map_or("?", |ir| &ir.name), ReferenceFault { cause, details, location }))
    }

    /// Fails the rank with a fault of the reference device.
    #[cold]
    pub(crate) fn report(&self, kernel: &Kernel, fault: ReferenceFault) {
        let fault = self.reference_fault.get_or_init(|| self.fault(&kernel.ir().name, fault));
        self.fail(self.explain(fault.clone()));
    }

    fn fault(&self, kernel: &str, ReferenceFault { cause, details, location }: ReferenceFault) -> Arc<Fault> {
        // A kernel only knows that it has no heap for a rank. The host can tell why.
        let world_size = self.world_size() as u64;
        let (cause, details) = match (cause, details) {
            (Cause::RankOutOfRange, [rank, _]) if rank < world_size => {
                (Cause::RankOnAnotherHost, [rank, world_size])
            }
            (Cause::RankOutOfRange, [rank, _]) => (Cause::RankOutOfRange, [rank, world_size]),
            other => other,
        };
        Arc::new(Fault { rank: self.rank(), kernel: kernel.into(), location, cause, details })
    }

    /// The error for `fault`. A kernel reports an interrupted wait as a timeout, so this adds the real reason.
    fn explain(&self, fault: Arc<Fault>) -> DeviceError {
        match self.interruption.get().filter(|_| fault.cause.is_timeout()) {
            Some(reason) => DeviceError::Interrupted { reason: reason.clone(), fault },
            None => DeviceError::Fault(fault),
        }
    }

    pub(crate) fn log_allocation(&self, name: &str, address: u64, length: u64, handle: &str) {
        let kind = self.kind;
        log::debug!(
            self,
            Device,
            "{kind} allocated {name}: address {address:#x}, length {length}, handle {handle}"
        );
    }
}

/// Starts the thread that advances [`Status::host_clock_ns`]. A GPU's own clock keeps running while the job is stopped,
/// so a kernel's wait checks both clocks before it times out. The device owns the thread, because a stream can
/// outlive its world.
fn start_host_clock(status: &'static Status) -> Result<Worker> {
    let worker = Worker::spawn("iris-clock".into(), move |stopped| {
        let (clock, period) = (Stopwatch::start(), Duration::from_nanos(HOST_CLOCK_PERIOD_NS));
        while stopped.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
            status.host_clock_ns.store(clock.elapsed().as_nanos() as u64, Relaxed);
        }
    });
    worker.map_err(system_error("start a thread"))
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.ring.drain();
    }
}

impl Source for Monitor {
    #[inline]
    fn origin(&self) -> Origin {
        self.origin
    }
}

impl Supervisor for Monitor {
    fn fail(&self, finding: std::io::Result<Race>) {
        self.fail(finding.map_or_else(system_error("reach the ranks' race checker"), DeviceError::Race));
    }

    fn has_failed(&self) -> bool {
        self.check().is_err()
    }
}
