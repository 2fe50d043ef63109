//! What runs kernels and holds heaps: the host's cores, or a GPU.
//!
//! Each rank opens one `Device`. What differs between kinds is behind three traits: `Backend` for the device,
//! `Mapping` for its memory and `Executor` for its streams.

mod code;
mod error;

mod gpu;
mod host;
mod host_clock;
mod interop;
mod kind;
mod monitor;
mod opaque;
mod probe;
mod region;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::ThreadId;

use iris_ir::abi::Peer;

/// The version of cudarc that Iris uses.
pub use cudarc;
pub use error::{DeviceError, DriverError, Fault};
pub use iris_ir::ir::{Cause, Location};

pub use crate::race::Race;
pub(crate) use code::Shelf;
pub use kind::{Allocator, DeviceKind};
pub(crate) use monitor::SharedBlock;
pub use probe::{Probe, Report, probe};
pub(crate) use region::{Handle, Region, Sharing};

use crate::Settings;
use crate::bundle::{self, Rehearsal};
use crate::heap::Heap;
use crate::kernel::Kernel;
use crate::log::{History, Origin, Source};
use crate::race::Observer;
use crate::stream::{Executor, Mark, Stream};
use error::{Reason, Result};
use monitor::{Alarm, Monitor};
use region::Mapping;

/// What a rank opens its device with.
#[derive(Clone)]
pub(crate) struct DeviceOptions {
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
    pub settings: Settings,
    /// Set on the reference device.
    pub observer: Option<Arc<Observer>>,
}

/// One rank's device. Clones are the same device.
#[derive(Clone)]
pub(crate) struct Device(Arc<Shared>);

struct Shared {
    /// The default stream first. One that its owner dropped stays until it has finished its work.
    executors: Mutex<Vec<Arc<dyn Executor>>>,
    backend: Arc<dyn Backend>,
    /// Into the monitor of `backend`.
    alarm: Alarm,
    owner: u64,
    kind: DeviceKind,
    observer: Option<Arc<Observer>>,
    history: History,
    holds_up_host: AtomicBool,
    /// Whether a call has given the application the failure of this device, or of its world.
    is_failure_heard: Arc<AtomicBool>,
    on_failure: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// For `Stream::barrier`. It is weak because the heap holds the device.
    heap: OnceLock<Weak<Heap>>,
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
    pub(crate) fn open(options: DeviceOptions) -> Result<Self> {
        options.settings.bundle.as_deref().map(bundle::open).transpose()?;
        let observer = options.observer.clone();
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
            kind: Rehearsal::current().map_or(backend.monitor().kind(), Rehearsal::device),
            backend,
            owner: OPENED.fetch_add(1, Relaxed),
            observer,
            history: History::default(),
            holds_up_host: AtomicBool::new(false),
            is_failure_heard: Arc::default(),
            on_failure: OnceLock::new(),
            heap: OnceLock::new(),
        })))
    }

    /// Tells this rank's device from every other of the process.
    #[inline]
    pub(crate) fn owner(&self) -> u64 {
        self.0.owner
    }

    /// The rank's end of the race checker, on the reference device.
    #[inline]
    pub(crate) fn observer(&self) -> Option<&Observer> {
        self.0.observer.as_deref()
    }

    pub(crate) fn set_heap(&self, heap: &Arc<Heap>) {
        self.0.heap.get_or_init(|| Arc::downgrade(heap));
    }

    pub(crate) fn heap(&self) -> Option<Arc<Heap>> {
        self.0.heap.get()?.upgrade()
    }

    /// The kind that programs choose their kernels by.
    pub(crate) fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// The hardware, for people: `cpu, 8 threads`.
    pub(crate) fn name(&self) -> String {
        self.0.backend.name()
    }

    pub(crate) fn threads(&self) -> usize {
        self.0.backend.threads()
    }

    fn monitor(&self) -> &Monitor {
        self.0.backend.monitor()
    }

    /// Another handle to the one default stream.
    pub(crate) fn default_stream(&self) -> Stream {
        Stream::new(self.clone(), lock(&self.0.executors)[0].clone())
    }

    /// Whether any stream but the default one is in use.
    pub(crate) fn has_other_streams(&self) -> bool {
        lock(&self.0.executors)[1..].iter().any(|executor| Arc::strong_count(executor) > 1)
    }

    pub(crate) fn new_stream(&self) -> Result<Stream> {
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
        Ok(Stream::new(self.clone(), executor))
    }

    /// Compiles and loads `kernel`, and returns the most programs of a cooperative launch.
    pub(crate) fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        self.0.backend.prepare(kernel)
    }

    /// Waits for every stream, even after a failure, and then does as [`check`](Self::check).
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.conclude(self.drain_streams())
    }

    /// As [`synchronize`](Self::synchronize), where the application will not get the outcome.
    pub(crate) fn finish(&self) -> Result<()> {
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
    pub(crate) fn wait_for(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.conclude(self.holding_up_host(wait))
    }

    /// Runs `work`, which may last as long as a kernel does.
    #[inline(always)]
    pub(crate) fn holding_up_host<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.holds_up_host.store(true, Relaxed);
        let outcome = work();
        self.0.holds_up_host.store(false, Relaxed);
        outcome
    }

    /// Whether the last thread to launch or to synchronise is still doing so.
    pub(crate) fn holds_up_host(&self) -> bool {
        self.0.holds_up_host.load(Relaxed)
    }

    /// Whether a kernel is being compiled for this rank.
    pub(crate) fn is_compiling(&self) -> bool {
        self.monitor().compiling.load(Relaxed) > 0
    }

    /// Whether a program has been in a long wait since the last call. Its log lines then come out, since the next
    /// synchronising call may never end.
    pub(crate) fn take_long_wait(&self) -> bool {
        let found = self.monitor().take_long_wait();
        if found {
            self.0.backend.note_long_wait();
        }
        found
    }

    /// Whether a program has been in a wait that deserves a warning, since the last call.
    pub(crate) fn take_overdue_wait(&self) -> bool {
        self.monitor().take_overdue_wait()
    }

    /// The first wait that timed out or was aborted, unless a fault came before it.
    pub(crate) fn abandoned_wait(&self) -> Option<Arc<Fault>> {
        self.monitor().abandoned_wait()
    }

    #[inline]
    pub(crate) fn history(&self) -> &History {
        &self.0.history
    }

    /// Whether a kernel has faulted or been told to stop. Until then [`check`](Self::check) succeeds.
    #[inline]
    pub(crate) fn is_troubled(&self) -> bool {
        self.0.alarm.is_raised()
    }

    /// The end of every synchronising call.
    pub(crate) fn conclude(&self, outcome: Result<()>) -> Result<()> {
        self.monitor().conclude(outcome).inspect_err(|_| {
            self.note_failure_heard();
            self.0.on_failure.get().into_iter().for_each(|tell| tell());
        })
    }

    /// A call is about to return a failure that is sticky.
    pub(crate) fn note_failure_heard(&self) {
        self.0.is_failure_heard.store(true, Relaxed);
    }

    /// Becomes true when a call returns the failure.
    pub(crate) fn is_failure_heard(&self) -> Arc<AtomicBool> {
        self.0.is_failure_heard.clone()
    }

    /// What made work of this rank's fail, if no call has returned it. A peer's failure counts if it cut a wait short.
    pub(crate) fn unheard_failure(&self) -> Option<DeviceError> {
        let failure = self.check().err().filter(|_| !self.0.is_failure_heard.load(Relaxed))?;
        (!matches!(failure, DeviceError::Aborted(_)) || self.abandoned_wait().is_some()).then_some(failure)
    }

    /// Has `tell` called before the application gets a failure, since it may then end the process.
    pub(crate) fn on_failure(&self, tell: impl Fn() + Send + Sync + 'static) {
        self.0.on_failure.get_or_init(|| Box::new(tell));
    }

    /// The first fault or abort so far. It does not wait, and any thread may poll it.
    pub(crate) fn check(&self) -> Result<()> {
        self.monitor().check()
    }

    /// Makes every waiting program leave, and every synchronising call fail with `cause` unless something failed
    /// before.
    pub(crate) fn abort(&self, cause: Reason) {
        self.monitor().fail(DeviceError::Aborted(cause));
    }

    /// Makes every waiting program leave. Nothing fails unless there was one, or there comes one.
    pub(crate) fn interrupt_waits(&self, reason: Reason) {
        self.monitor().interrupt(reason);
    }

    /// Marks the work queued so far on all streams. It never waits, and allocates nothing if they are idle.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        let executors = lock(&self.0.executors);
        let busy = executors.iter().filter(|executor| !executor.is_idle());
        Ok(Checkpoint(busy.map(|executor| executor.clone().checkpoint()).collect::<Result<_>>()?))
    }

    /// This rank's heap. With [`Allocator::Fixed`] all of it is committed, and otherwise a first chunk.
    pub(crate) fn create_region(&self, allocator: Allocator, capacity: u64) -> Result<Region> {
        Region::create(&self.0.backend, allocator, capacity)
    }

    /// A peer's heap, from the handle of its first chunk.
    pub(crate) fn import_region(&self, peer: usize, handle: Handle) -> Result<Region> {
        Region::import(&self.0.backend, peer, handle)
    }

    /// Host memory that this device copies to and from at full speed: on a GPU, pinned.
    pub(crate) fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>> {
        self.0.backend.allocate_host(bytes)
    }

    /// Tells kernels the [`Region::address`] of each rank's heap. A rank of another host has none.
    ///
    /// # Safety
    /// No kernel may be queued or running, and the regions must outlive every later one.
    pub(crate) unsafe fn set_heap_bases(&self, bases: &[Option<u64>]) -> Result<()> {
        self.monitor().ring().set_heap_bases(bases);
        let own = bases[self.monitor().rank()].unwrap_or_default();
        let peer = |base: u64| Peer::at(base.wrapping_sub(own));
        let peers: Vec<_> = bases.iter().map(|base| base.map(peer).unwrap_or_default()).collect();
        // SAFETY: the caller's promise is the same, and no world is larger than the table.
        unsafe { self.0.backend.set_peers(&peers) }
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
pub(crate) struct Checkpoint(Vec<Arc<dyn Mark>>);

impl Checkpoint {
    /// Whether it has all finished. A device that has failed never gets there.
    pub(crate) fn is_reached(&self) -> bool {
        self.0.iter().all(|mark| mark.is_reached().unwrap_or(false))
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|mark| mark.wait())
    }
}

/// No lock of this module guards a state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
