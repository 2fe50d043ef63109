//! The host's side of what it shares with running kernels: the abort word, the fault and the log ring.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use iris_ir::abi::{Environment, Status};
use iris_ir::instrument::RING_BYTES;
use iris_ir::ir::{Cause, Location};

use super::code::CodeLookup;
use super::error::{Reason, Result};
use super::host_clock::HostClock;
use super::{DeviceError, DeviceKind, DeviceOptions, Fault};
use crate::log::{self, DeviceClock, Origin, Ring, Source};
use iris_lang::kernel::{Kernel, ReferenceFault};

/// The status has the first page to itself.
const RING_OFFSET: usize = 4096;

/// Zeroed host memory, aligned to a page, that the device maps. A monitor's has [`Monitor::BYTES`].
pub trait SharedBlock: Send + Sync {
    fn host_address(&self) -> NonNull<u8>;

    fn device_address(&self) -> u64;
}

/// A monitor's status, without the virtual calls that lead to it: every launch reads it.
pub(super) struct Alarm(NonNull<Status>);

// SAFETY: a status is all atomics.
unsafe impl Send for Alarm {}
// SAFETY: as for `Send`.
unsafe impl Sync for Alarm {}

impl Alarm {
    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        // SAFETY: `Monitor::alarm`'s caller promised that the status still lives.
        let status = unsafe { self.0.as_ref() };
        status.abort.load(Relaxed) | status.fault.load(Relaxed) != 0
    }
}

/// Watches one rank's kernels, and reports their faults into the rank's first failure.
pub(super) struct Monitor {
    options: DeviceOptions,
    clock_khz: u64,
    interruption: OnceLock<Reason>,
    /// The reference device's first fault, which the status does not hold.
    reported: OnceLock<Arc<Fault>>,
    pub code: CodeLookup,
    ring: Ring,
    /// Only for code that is lowered for a GPU. It comes before the block, which it writes.
    host_clock: Option<HostClock>,
    block: Box<dyn SharedBlock>,
}

impl Monitor {
    pub(super) const BYTES: usize = RING_OFFSET + RING_BYTES;

    /// `clock_khz` is the rate of the clock that kernels read.
    pub(super) fn new(options: DeviceOptions, block: Box<dyn SharedBlock>, clock_khz: u64) -> Result<Self> {
        let clock =
            if options.kind.is_gpu() { DeviceClock::Ticks { khz: clock_khz } } else { DeviceClock::Host };
        // SAFETY: that part of the block is zeroed, aligned, large enough and used for nothing else, and is freed
        // after the ring.
        let ring = unsafe { Ring::new(block.host_address().add(RING_OFFSET), options.origin, clock) };
        let mut monitor = Self {
            code: CodeLookup::new(&options)?,
            options,
            clock_khz,
            interruption: OnceLock::new(),
            reported: OnceLock::new(),
            ring,
            host_clock: None,
            block,
        };
        let handle = format!("{:p}", monitor.block.host_address());
        monitor.log_allocation(
            "status and ring",
            monitor.block.device_address(),
            Self::BYTES as u64,
            &handle,
        );
        if !matches!(monitor.kind(), DeviceKind::Reference | DeviceKind::Cpu) {
            // SAFETY: the status is in the block, which is dropped after the clock.
            monitor.host_clock = Some(unsafe { HostClock::start(monitor.status()) }?);
        }
        Ok(monitor)
    }

    pub(super) fn options(&self) -> &DeviceOptions {
        &self.options
    }

    pub(super) fn kind(&self) -> DeviceKind {
        self.options.kind
    }

    pub(super) fn rank(&self) -> usize {
        self.origin().rank().unwrap_or(0)
    }

    pub(super) fn world_size(&self) -> usize {
        self.origin().world_size().unwrap_or(1)
    }

    /// The block that this rank's kernels take, before any peer is mapped.
    pub(super) fn environment(&self) -> Box<Environment> {
        let mut environment = Environment::zeroed();
        environment.rank = self.rank() as u64;
        environment.world_size = self.world_size() as u64;
        // Kernels add it to a clock, and scale it to ticks. The limit is 36 years, which also stands for none.
        environment.timeout_ns = self.options().timeout.as_nanos().min(1 << 60) as u64;
        environment.clock_khz = self.clock_khz;
        environment.status = self.block.device_address();
        environment.ring = self.block.device_address() + RING_OFFSET as u64;
        environment
    }

    pub(super) fn ring(&self) -> &Ring {
        &self.ring
    }

    fn status(&self) -> &Status {
        // SAFETY: the block is aligned, large enough and lives as long as `self`; zero is a valid `Status`, and all
        // of its fields are atomic.
        unsafe { self.block.host_address().cast().as_ref() }
    }

    /// # Safety
    /// It must not be used after this monitor has been dropped.
    pub(super) unsafe fn alarm(&self) -> Alarm {
        Alarm(self.status().into())
    }

    pub(super) fn take_long_wait(&self) -> bool {
        let found = self.status().long_wait.swap(0, Relaxed) != 0;
        if found {
            self.ring.drain();
        }
        found
    }

    pub(super) fn take_overdue_wait(&self) -> bool {
        self.status().overdue_wait.swap(0, Relaxed) != 0
    }

    pub(super) fn abandoned_wait(&self) -> Option<Arc<Fault>> {
        self.recorded_fault()
            .or_else(|| self.reported.get().cloned())
            .filter(|fault| fault.cause.is_timeout())
    }

    /// The rank's first failure. A fault that a kernel has written to the status is reported first.
    pub(super) fn check(&self) -> Result<()> {
        let first = &self.options.first_failure;
        let failure = first.get().or_else(|| Some(first.report(self.blame(self.recorded_fault()?).into())));
        failure.map_or(Ok(()), |failure| Err(failure.clone().into()))
    }

    #[inline]
    fn recorded_fault(&self) -> Option<Arc<Fault>> {
        self.status().fault.load(Acquire).checked_sub(1).map(|site| self.describe(site as usize))
    }

    /// The end of every synchronising call. A wait that the driver failed leaves the streams in an unknown state,
    /// so that is sticky too.
    pub(super) fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.ring.drain();
        if let Err(error) = outcome {
            self.fail(error);
        }
        self.check()
    }

    /// Ends this rank's waits. An earlier fault remains the cause.
    pub(super) fn fail(&self, error: DeviceError) {
        if self.check().is_ok() {
            self.options.first_failure.report(error.into());
        }
        self.status().abort.store(1, Release);
    }

    pub(super) fn interrupt(&self, reason: Reason) {
        // A wait that has already timed out by itself must not be blamed on this.
        if self.check().is_ok() {
            self.interruption.get_or_init(|| reason);
        }
        self.status().abort.store(1, Release);
    }

    #[cold]
    fn describe(&self, site: usize) -> Arc<Fault> {
        let status = self.status();
        let kernel = self.code.ir_of(status.kernel.load(Relaxed));
        let (cause, location) = match kernel.and_then(|ir| Some((ir, ir.faults.get(site)?))) {
            Some((ir, site)) => (site.cause.clone(), ir.locations[site.location.index()].clone()),
            None => {
                (Cause::Assertion(format!("unknown fault {site}")), Location { file: "?".into(), line: 0 })
            }
        };
        let details = status.details.each_ref().map(|detail| detail.load(Relaxed));
        self.fault(kernel.map_or("?", |ir| &ir.name), ReferenceFault { cause, details, location })
    }

    /// The reference device gives its faults directly.
    #[cold]
    pub(super) fn report(&self, kernel: &Kernel, fault: ReferenceFault) {
        let fault = self.reported.get_or_init(|| self.fault(&kernel.ir().name, fault));
        self.fail(self.blame(fault.clone()));
    }

    fn fault(&self, kernel: &str, ReferenceFault { cause, details, location }: ReferenceFault) -> Arc<Fault> {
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

    fn blame(&self, fault: Arc<Fault>) -> DeviceError {
        match self.interruption.get() {
            Some(reason) if fault.cause.is_timeout() => {
                DeviceError::Interrupted { reason: reason.clone(), fault }
            }
            _ => DeviceError::Fault(fault),
        }
    }

    pub(super) fn log_allocation(&self, name: &str, address: u64, length: u64, handle: &str) {
        let device = self.kind();
        log::debug!(
            self,
            Device,
            "{device} allocated {name}: address {address:#x}, length {length}, handle {handle}"
        );
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.ring.drain();
    }
}

impl Source for Monitor {
    fn origin(&self) -> Origin {
        self.options.origin
    }
}
