//! What runs kernels and holds heaps: the host's cores, or a GPU.
//!
//! Each rank opens one `Device`. What differs between kinds is behind three traits: `Backend` for the device,
//! `Mapping` for its memory and `Executor` for its streams.

// The macros' paths start with `::iris`.
extern crate iris_observe as iris;

mod code;
mod error;
mod executor;
mod gpu;
mod host;
mod host_clock;
mod kind;
mod monitor;
mod opaque;
mod probe;
mod region;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

use iris_base::{Failure, FirstFailure, Handle, Sharing};
use iris_ir::abi::Peer;
use iris_lang::kernel::Kernel;
use iris_observe::log::{self, History, Origin, Source};
use iris_race::{self as race, Observer, Race};

pub use code::BundleRequest;
pub use error::{DeviceError, DriverError, Fault, cudarc_error};
pub use executor::{Executor, Mark, programs};
pub use kind::{Allocator, DeviceKind};
pub use monitor::SharedBlock;
pub use probe::{Probe, Report, probe};
pub use region::{Heaps, Region};

use error::Result;
use monitor::{Alarm, Monitor};
use region::Mapping;

/// What a rank opens its device with.
#[derive(Clone)]
pub struct DeviceOptions {
    pub kind: DeviceKind,
    pub origin: Origin,
    /// The rank's place among those of its host. It picks the GPU.
    pub local_rank: usize,
    /// The rank's share of the host's cores.
    pub cores: usize,
    /// How many of the world's ranks are in this process.
    pub process_ranks: usize,
    /// The thread that started them.
    pub starter: ThreadId,
    /// The threads of the `cpu` device, if not `cores`.
    pub threads: Option<NonZeroUsize>,
    /// How long a kernel may wait.
    pub timeout: Duration,
    /// The compiler, and the artifacts that are wanted.
    pub observe: iris_observe::Options,
    /// A file of kernels that were compiled ahead of time.
    pub bundle: Option<PathBuf>,
    /// Set while `iris bundle` collects the program's kernels.
    pub recorder: Option<&'static BundleRequest>,
    /// Where the device reports a fault, and learns that the rank has failed for another cause.
    pub first_failure: Arc<FirstFailure>,
    /// Set on the reference device.
    pub observer: Option<Arc<Observer>>,
}

/// One rank's device. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    /// The default stream first. One that its owner dropped stays until it has finished its work.
    executors: Mutex<Vec<Arc<dyn Executor>>>,
    backend: Arc<dyn Backend>,
    /// Into the monitor of `backend`.
    alarm: Alarm,
    owner: u64,
    kind: DeviceKind,
    observer: Option<Arc<Observer>>,
    recorder: Option<&'static BundleRequest>,
    history: History,
    holds_up_host: AtomicBool,
    on_failure: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// One kind of device, opened for one rank.
trait Backend: Send + Sync {
    fn monitor(&self) -> &Monitor;

    /// The hardware, for people.
    fn name(&self) -> String;

    /// The host's threads that run programs.
    fn threads(&self) -> usize {
        0
    }

    fn default_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>>;

    fn new_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>>;

    /// Compiles and loads `kernel`, and returns the most programs of a cooperative launch.
    fn prepare(&self, kernel: &'static Kernel) -> Result<u64>;

    /// One of the rank's programs is in a long wait.
    fn note_long_wait(&self) {}

    /// What the length and the offset of every chunk are multiples of.
    fn granularity(&self, allocator: Allocator) -> Result<u64>;

    /// An empty mapping that can grow to `capacity` bytes.
    fn reserve(self: Arc<Self>, allocator: Allocator, capacity: u64) -> Result<Box<dyn Mapping>>;

    /// Host memory that the device copies to and from at full speed: on a GPU, pinned.
    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>>;

    /// # Safety
    /// No kernel may be queued or running, and `peers` must fit the environment's table.
    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()>;
}

impl Device {
    /// Opens exactly the kind asked for, or says why it cannot.
    pub fn open(options: DeviceOptions) -> Result<Self> {
        let (observer, recorder) = (options.observer.clone(), options.recorder);
        let backend: Arc<dyn Backend> = match options.kind {
            DeviceKind::Reference | DeviceKind::Cpu | DeviceKind::Simt(_) => {
                Arc::new(host::Host::open(options)?)
            }
            DeviceKind::Cuda | DeviceKind::Hip => Arc::new(gpu::Gpu::open(options)?),
        };
        let executors = Mutex::new(vec![backend.clone().default_executor()?]);
        static OPENED: AtomicU64 = AtomicU64::new(0);
        Ok(Self(Arc::new(Shared {
            executors,
            // SAFETY: it is kept beside the backend, and so does not outlive the monitor.
            alarm: unsafe { backend.monitor().alarm() },
            kind: recorder.map_or(backend.monitor().kind(), BundleRequest::device),
            backend,
            owner: OPENED.fetch_add(1, Relaxed),
            observer,
            recorder,
            history: History::default(),
            holds_up_host: AtomicBool::new(false),
            on_failure: OnceLock::new(),
        })))
    }

    /// Tells this rank's device from every other of the process.
    #[inline]
    pub fn owner(&self) -> u64 {
        self.0.owner
    }

    /// The rank's end of the race checker, on the reference device.
    #[inline]
    pub fn observer(&self) -> Option<&Observer> {
        self.0.observer.as_deref()
    }

    /// The kind that programs choose their kernels by.
    pub fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// The hardware, for people: `cpu, 8 threads`.
    pub fn name(&self) -> String {
        self.0.backend.name()
    }

    pub fn threads(&self) -> usize {
        self.0.backend.threads()
    }

    fn monitor(&self) -> &Monitor {
        self.0.backend.monitor()
    }

    /// The default stream.
    pub fn default_executor(&self) -> Arc<dyn Executor> {
        lock(&self.0.executors)[0].clone()
    }

    /// Whether any stream but the default one is in use.
    pub fn has_other_streams(&self) -> bool {
        lock(&self.0.executors)[1..].iter().any(|executor| Arc::strong_count(executor) > 1)
    }

    /// Another stream.
    pub fn new_executor(&self) -> Result<Arc<dyn Executor>> {
        // A stream that was dropped is used again, so a loop that makes one each round holds few.
        let is_spare = |executor: &&Arc<dyn Executor>| Arc::strong_count(executor) == 1 && executor.is_idle();
        let spare = lock(&self.0.executors)[1..].iter().find(is_spare).cloned();
        let executor = match spare {
            Some(executor) => executor,
            None => {
                let executor = self.0.backend.clone().new_executor()?;
                lock(&self.0.executors).push(executor.clone());
                executor
            }
        };
        Ok(executor)
    }

    /// Compiles and loads `kernel`, and returns the most programs of a cooperative launch.
    pub fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        self.0.backend.prepare(kernel)
    }

    /// Whether the lookup of kernels' code records them for `iris bundle`.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.0.recorder.is_some()
    }

    /// Puts `kernel` in the bundle that is being recorded, if one is.
    pub fn include(&self, kernel: &Kernel) -> Result<()> {
        self.0.recorder.map_or(Ok(()), |recorder| recorder.record(kernel))
    }

    /// Waits for every stream, even after a failure, and then does as [`check`](Self::check).
    pub fn synchronize(&self) -> Result<()> {
        self.conclude(self.drain_streams())
    }

    /// As [`synchronize`](Self::synchronize), where the application will not get the outcome.
    pub fn finish(&self) -> Result<()> {
        self.monitor().conclude(self.drain_streams())
    }

    fn drain_streams(&self) -> Result<()> {
        self.holding_up_host(|| {
            let mut outcome = Ok(());
            // The lock is not held while waiting: another thread may need a stream to end the wait.
            for executor in (0..).map_while(|index| lock(&self.0.executors).get(index).cloned()) {
                outcome = outcome.and(executor.synchronize());
            }
            outcome
        })
    }

    /// Makes a synchronising call of `wait`.
    pub fn wait_for(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.conclude(self.holding_up_host(wait))
    }

    /// Runs `work`, which may last as long as a kernel does.
    #[inline(always)]
    pub fn holding_up_host<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.holds_up_host.store(true, Relaxed);
        let outcome = work();
        self.0.holds_up_host.store(false, Relaxed);
        outcome
    }

    /// Whether the last thread to launch or to synchronise is still doing so.
    pub fn holds_up_host(&self) -> bool {
        self.0.holds_up_host.load(Relaxed)
    }

    /// Whether a kernel is being compiled for this rank.
    pub fn is_compiling(&self) -> bool {
        self.monitor().code.is_compiling()
    }

    /// Whether a program has been in a long wait since the last call. Its log lines then come out, since the next
    /// synchronising call may never end.
    pub fn take_long_wait(&self) -> bool {
        let found = self.monitor().take_long_wait();
        if found {
            self.0.backend.note_long_wait();
        }
        found
    }

    /// Whether a program has been in a wait that deserves a warning, since the last call.
    pub fn take_overdue_wait(&self) -> bool {
        self.monitor().take_overdue_wait()
    }

    /// The first wait that timed out or was aborted, unless a fault came before it.
    pub fn abandoned_wait(&self) -> Option<Arc<Fault>> {
        self.monitor().abandoned_wait()
    }

    #[inline]
    pub fn history(&self) -> &History {
        &self.0.history
    }

    /// Whether a kernel has faulted or been told to stop. Until then [`check`](Self::check) succeeds.
    #[inline]
    pub fn is_troubled(&self) -> bool {
        self.0.alarm.is_raised()
    }

    /// The end of every synchronising call.
    pub fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.monitor().conclude(outcome).inspect_err(|_| {
            self.monitor().options().first_failure.mark_returned();
            self.0.on_failure.get().into_iter().for_each(|tell| tell());
        })
    }

    /// What made this rank's work fail, if no call has returned it. A peer's failure counts if it cut a wait short.
    pub fn unreturned_failure(&self) -> Option<Failure> {
        let failure = self.check().err().filter(|_| !self.monitor().options().first_failure.is_returned())?;
        (!matches!(failure, DeviceError::Aborted(_)) || self.abandoned_wait().is_some())
            .then(|| failure.into())
    }

    /// Has `tell` called before the application gets a failure, since it may then end the process.
    pub fn on_failure(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.0.on_failure.get_or_init(|| Box::new(tell));
    }

    /// The first fault or abort so far. It does not wait, and any thread may poll it.
    pub fn check(&self) -> Result<()> {
        self.monitor().check()
    }

    /// Makes every waiting program leave. The rank has failed with `cause`, unless it failed before.
    pub fn abort(&self, cause: Failure) {
        self.monitor().fail(cause.into());
    }

    /// Makes every waiting program leave. The rank fails only if a program is waiting, or waits later.
    pub fn interrupt_waits(&self, reason: Box<dyn std::error::Error + Send + Sync>) {
        self.monitor().interrupt(reason.into());
    }

    /// Marks the work queued so far on all streams. It never waits, and allocates nothing if they are idle.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let executors = lock(&self.0.executors);
        let busy = executors.iter().filter(|executor| !executor.is_idle());
        Ok(Checkpoint(busy.map(|executor| executor.clone().checkpoint()).collect::<Result<_>>()?))
    }

    /// This rank's heap. With [`Allocator::Fixed`] all of it is committed, and otherwise a first chunk.
    pub fn create_region(&self, allocator: Allocator, capacity: u64) -> Result<Region> {
        Region::create(&self.0.backend, allocator, capacity)
    }

    /// A peer's heap, from the handle of its first chunk.
    pub fn import_region(&self, peer: usize, handle: Handle) -> Result<Region> {
        Region::import(&self.0.backend, peer, handle)
    }

    /// Host memory that this device copies to and from at full speed: on a GPU, pinned.
    pub fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>> {
        self.0.backend.allocate_host(bytes)
    }
}

impl Source for Device {
    fn origin(&self) -> Origin {
        self.monitor().origin()
    }
}

impl Drop for Shared {
    /// Nobody is left to end a wait, and the streams are about to wait for their work.
    fn drop(&mut self) {
        let reason = Box::<dyn std::error::Error + Send + Sync>::from("the rank closed its device");
        self.backend.monitor().interrupt(reason.into());
    }
}

/// The work that all of a rank's streams had queued at one moment.
#[derive(Default)]
pub struct Checkpoint(Vec<Arc<dyn Mark>>);

impl Checkpoint {
    /// Whether it has all finished. A device that has failed never gets there.
    pub fn is_reached(&self) -> bool {
        self.0.iter().all(|mark| mark.is_reached().unwrap_or(false))
    }

    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.wait())
    }
}

/// No lock of this module guards a state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
