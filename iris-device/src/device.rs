//! One rank's device: a backend, and the parts that are the same for every kind.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use iris_base::Handle;
use iris_compiler::{Gpu, Target};
use iris_ir::abi::{Peer, Status};
use iris_lang::kernel::Kernel;
use iris_observe::log::{History, Origin, Source};
use iris_race::Observer;

use crate::backend::Backend;
use crate::code::CodeLookup;
use crate::error::{DeviceError, Result};
use crate::executor::Executor;
use crate::gpu::{self, GpuBackend};
use crate::host::{self, HostBackend};
use crate::kind::{Allocator, DeviceKind};
use crate::memory::HostMemory;
use crate::monitor::Monitor;
use crate::options::DeviceOptions;
use crate::probe::Report;
use crate::region::Region;
use crate::streams::Streams;

/// One rank's device. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Parts>);

struct Parts {
    /// The streams are dropped first, because their unfinished work uses the other fields.
    streams: Streams,
    monitor: Arc<Monitor>,
    /// Points into the monitor. Every launch reads the status, and this saves it a load.
    status: &'static Status,
    code: Arc<CodeLookup>,
    backend: Arc<dyn Backend>,
    id: u64,
    kind: DeviceKind,
    gpu: Option<Gpu>,
    observer: Option<Arc<Observer>>,
    is_recording: bool,
    history: History,
    is_blocking_host: AtomicBool,
}

impl Device {
    /// Opens exactly the kind of device that is asked for, or says why it cannot.
    pub fn open(options: DeviceOptions) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let DeviceOptions { origin, observe, bundle, recorder, observer, .. } = options.clone();
        let code = Arc::new(CodeLookup::new(origin, observe, bundle, recorder)?);
        let backend: Arc<dyn Backend> = match options.kind.is_gpu() {
            true => Arc::new(GpuBackend::open(&options, code.clone())?),
            false => Arc::new(HostBackend::open(&options, code.clone())?),
        };
        Ok(Self(Arc::new(Parts {
            streams: Streams::new(backend.clone().default_stream()),
            monitor: backend.monitor().clone(),
            // SAFETY: the monitor is in the same structure, and the reference never leaves it.
            status: unsafe { backend.monitor().status_unbounded() },
            gpu: code.target_to_tune_for(backend.target()).and_then(Target::gpu),
            code,
            backend,
            id: OPENED.fetch_add(1, Relaxed),
            kind: recorder.map_or(options.kind, |recorder| DeviceKind::of(recorder.target())),
            observer,
            is_recording: recorder.is_some(),
            history: History::default(),
            is_blocking_host: false.into(),
        })))
    }

    /// A number that no other device of this process has. Buffers carry it, so that no other rank can use them.
    #[inline]
    pub fn owner(&self) -> u64 {
        self.0.id
    }

    /// The kind of device that the application should choose its kernels for. While a bundle is being recorded, that is
    /// the kind of the bundle's target, and not the kind that runs the kernels.
    #[inline]
    pub fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// The GPU that the application should choose its kernels for.
    #[inline]
    pub fn gpu(&self) -> Option<Gpu> {
        self.0.gpu
    }

    /// Describes the hardware, such as `cpu, 8 threads`.
    pub fn name(&self) -> String {
        self.0.backend.name()
    }

    /// The number of host threads that run programs. A GPU has none.
    pub fn threads(&self) -> usize {
        self.0.backend.threads()
    }

    /// The part that reports the kernels' faults, and can end their waits.
    #[inline]
    pub fn monitor(&self) -> &Monitor {
        &self.0.monitor
    }

    /// Whether a kernel has faulted, or the kernels have been told to stop. It is cheap enough for every launch.
    #[inline]
    pub fn has_fault_or_abort(&self) -> bool {
        self.0.status.abort.load(Relaxed) | self.0.status.fault.load(Relaxed) != 0
    }

    /// The rank's streams.
    pub fn streams(&self) -> &Streams {
        &self.0.streams
    }

    /// Whether a thread of this rank is waiting for the compiler.
    pub fn is_compiling(&self) -> bool {
        self.0.code.is_compiling()
    }

    /// Whether `iris bundle` is recording the kernels that this rank uses.
    #[inline]
    pub fn is_recording(&self) -> bool {
        self.0.is_recording
    }

    /// Puts `kernel` in the bundle that is being recorded, if one is.
    #[inline]
    pub fn include(&self, kernel: &Kernel) -> Result<()> {
        self.0.code.record(kernel)
    }

    /// The rank's connection to the race checker. Only the reference device has one.
    #[inline]
    pub fn observer(&self) -> Option<&Observer> {
        self.0.observer.as_deref()
    }

    /// The rank's latest calls, for the report of a hang.
    #[inline]
    pub fn history(&self) -> &History {
        &self.0.history
    }

    /// A stream that nobody else is using.
    pub fn new_executor(&self) -> Result<Arc<dyn Executor>> {
        self.0.streams.reuse_or(|| self.0.backend.clone().new_stream())
    }

    /// Compiles and loads `kernel`, and returns how many programs a cooperative launch of it may have.
    pub fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        self.0.backend.prepare(kernel)
    }

    /// Waits for every stream, even after a failure, and then returns the rank's first failure.
    pub fn synchronize(&self) -> Result<()> {
        self.wait_for(|| self.0.streams.synchronize())
    }

    /// As [`synchronize`](Self::synchronize), for a caller that will not pass the failure on to the application.
    pub fn finish(&self) -> Result<()> {
        self.0.monitor.conclude_quietly(self.blocking_host(|| self.0.streams.synchronize()))
    }

    /// Runs `wait`, and then prints the kernels' log lines and returns the rank's first failure, if there is one.
    pub fn wait_for(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        self.0.monitor.conclude(self.blocking_host(wait))
    }

    /// Runs `work`, which may block for as long as a kernel runs. The diagnosis of a hang sees the host as blocked.
    #[inline(always)]
    pub fn blocking_host<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.is_blocking_host.store(true, Relaxed);
        let outcome = work();
        self.0.is_blocking_host.store(false, Relaxed);
        outcome
    }

    /// Whether the last thread to launch or to synchronise is still inside that call.
    pub fn is_blocking_host(&self) -> bool {
        self.0.is_blocking_host.load(Relaxed)
    }

    /// Whether a program has been in a long wait since the last call. If so, it prints the kernels' log lines now,
    /// because the synchronising call that would print them may never return.
    pub fn take_long_wait(&self) -> bool {
        self.0.monitor.take_long_wait().then(|| self.0.backend.note_long_wait()).is_some()
    }

    /// Creates this rank's heap. [`Allocator::Fixed`] commits all of its memory, and the other allocator one chunk.
    pub fn create_region(&self, allocator: Allocator, capacity: u64) -> Result<Region> {
        Region::create(&*self.0.backend, allocator, capacity)
    }

    /// Maps a peer's heap, given the handle of its first chunk.
    pub fn import_region(&self, peer: usize, handle: Handle) -> Result<Region> {
        Region::import(&*self.0.backend, peer, handle)
    }

    /// Allocates host memory that this device can copy to and from at full speed.
    pub fn host_memory(&self, bytes: usize) -> Result<HostMemory> {
        self.0.backend.allocate_host(bytes)
    }
}

impl Source for Device {
    #[inline]
    fn origin(&self) -> Origin {
        self.0.monitor.origin()
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        // The streams are about to wait for their kernels, and nobody is left to end a kernel's wait.
        self.monitor.interrupt_waits("the rank closed its device".into());
    }
}

/// The heaps of a host's ranks, as one rank's kernels address them. Dropping this waits for those kernels.
pub struct Heaps {
    /// Indexed by rank. A rank of another host has none.
    regions: Vec<Option<Region>>,
    device: Device,
}

impl Heaps {
    /// Tells kernels where each rank's heap is, and which heaps take no atomic updates from this rank.
    ///
    /// # Safety
    /// No kernel may be queued or running, and none that uses a region may be launched once this has been dropped.
    pub unsafe fn install(device: &Device, regions: Vec<Option<Region>>) -> Result<Self> {
        let bases: Vec<_> = regions.iter().map(|region| region.as_ref().map(Region::address)).collect();
        device.monitor().ring.set_heap_bases(&bases);
        let own = bases[device.monitor().rank()].unwrap_or_default();
        let peer = |region: &Region| {
            let peer = Peer::at(region.address().wrapping_sub(own));
            if region.lacks_atomics() { peer.without_atomics() } else { peer }
        };
        let peers: Vec<_> = regions.iter().map(|it| it.as_ref().map(peer).unwrap_or_default()).collect();
        // SAFETY: the caller's promise is the same, and no world is larger than the table.
        unsafe { device.0.backend.set_peers(&peers) }?;
        Ok(Self { regions, device: device.clone() })
    }

    /// The heap of `rank`, which must be on this host.
    pub fn of(&self, rank: usize) -> &Region {
        self.regions[rank].as_ref().expect("the rank is on this host")
    }
}

impl Drop for Heaps {
    fn drop(&mut self) {
        // No kernel may outlive the regions, and nobody is left to end a kernel's wait.
        self.device.monitor().interrupt_waits("the rank dropped its heap".into());
        let _ = self.device.finish();
    }
}

impl DeviceKind {
    /// The GPU if this machine has one, else [`Cpu`](Self::Cpu): what an unset `IRIS_DEVICE` means.
    ///
    /// A GPU counts even if it cannot be used, so that `init` fails with the cause. One that is hidden from this process,
    /// as by an empty `CUDA_VISIBLE_DEVICES`, does not count.
    pub fn detect() -> Self {
        [Self::Cuda, Self::Hip].into_iter().find(|&kind| gpu::is_present(kind)).unwrap_or(Self::Cpu)
    }
}

/// Each device of a kind that this process can see, or why there is none.
pub fn probe(kind: DeviceKind) -> Result<Vec<Report>, DeviceError> {
    if kind.is_gpu() { gpu::reports(kind) } else { Ok(vec![host::report(kind)]) }
}
