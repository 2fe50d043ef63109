//! The devices `cuda` and `hip`: one layer over either vendor's driver.

mod capability;
mod detect;
mod driver;
mod executor;
mod launch;
mod memory;
mod module;
mod retry;
mod scheduler;
mod session;
mod spare;
mod world_lock;

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use iris_compiler::Target;
use iris_ir::abi::{Environment, Peer};
use iris_lang::kernel::Kernel;
use iris_observe::log;
use parking_lot::RwLock;

pub(crate) use capability::reports;
pub(crate) use detect::is_present;

use crate::backend::Backend;
use crate::code::{CodeLookup, KernelTable};
use crate::error::Result;
use crate::executor::Executor;
use crate::kind::{Allocator, DeviceKind};
use crate::memory::{HostMemory, Mapping};
use crate::monitor::Monitor;
use crate::options::DeviceOptions;
use crate::probe::Probe;
use driver::hardware_queues::MAX_QUEUES;
use executor::GpuStream;
use memory::GpuHeap;
use module::{PreparedKernel, PreparedVariant, Purpose};
use scheduler::TrackedStream;
use session::Session;
use world_lock::WorldLock;

/// Where creating a stream could block behind a waiting kernel, streams are created in advance: one for each hardware
/// queue, and at least this many for each rank.
const STREAMS_PER_RANK: usize = 4;

/// A GPU's large page. A smaller allocation may share a page with others, which its IPC handle would then expose.
const LARGE_PAGE: u64 = 2 << 20;

/// One rank's share of a GPU. Each of its streams holds it, and waits for its kernels before dropping it.
pub(crate) struct GpuBackend {
    session: Session,
    target: Target,
    default_stream: Arc<TrackedStream>,
    /// The GPU's address of the [`Environment`] that this rank's kernels take.
    environment: u64,
    _environment_owner: Box<dyn Send + Sync>,
    monitor: Arc<Monitor>,
    code: Arc<CodeLookup>,
    /// The granularity of VMM memory, or why there is none.
    vmm: Result<u64, String>,
    /// Spare contexts need CUDA, and VMM memory, which is the only kind that contexts share.
    can_use_spare_contexts: bool,
    kernels: KernelTable<PreparedKernel>,
    /// The host's copy of the environment's table, with which a launch translates addresses.
    peers: RwLock<Vec<Peer>>,
    world_lock: WorldLock,
}

impl GpuBackend {
    pub fn open(options: &DeviceOptions, code: Arc<CodeLookup>) -> Result<Self> {
        let driver = detect::driver(options.kind)?;
        let ordinal = options.local_rank % driver.count() as usize;
        let session = Session::open(driver, ordinal as _, options.origin)?;
        let target = session.target()?;
        let world_lock = WorldLock::acquire(options, session.ordinal);
        let vmm = capability::vmm(session);
        log::debug!(session, Device, "{}", Probe::new(capability::VMM, vmm.clone()));

        let block = memory::allocate_pinned(session, Monitor::BYTES)?;
        let monitor = Arc::new(Monitor::new(options, code.clone(), block, session.properties.clock_khz)?);
        let granularity = vmm.clone().ok().filter(|_| driver.kind == DeviceKind::Cuda);
        let bytes = size_of::<Environment>() as u64;
        let (environment, _environment_owner) = memory::allocate_private(session, bytes, granularity)?;
        monitor.log_allocation("environment", environment, bytes, &format!("{environment:#x}"));
        let default_stream = session.take_stream(&monitor)?;

        let ranks = session.ranks.fetch_add(1, Relaxed) as usize + 1;
        let backend = Self {
            session,
            target,
            default_stream,
            environment,
            _environment_owner,
            monitor,
            code,
            vmm,
            can_use_spare_contexts: granularity.is_some(),
            kernels: KernelTable::default(),
            peers: RwLock::default(),
            world_lock,
        };
        backend.write_environment()?;
        let streams = session.scheduler.hardware_queues.min(MAX_QUEUES).max(ranks * STREAMS_PER_RANK);
        while driver.loads_synchronize && session.scheduler.count_streams().1 < streams {
            session.add_stream(&backend.monitor)?;
        }
        Ok(backend)
    }

    fn write_environment(&self) -> Result<()> {
        let (initial, mut bytes) = (self.monitor.environment(), [0; offset_of!(Environment, peers)]);
        // The structure's padding may not be read as bytes, so the optimiser must not see this copy.
        // SAFETY: both have at least that size.
        unsafe { crate::opaque::copy(bytes.as_mut_ptr(), (&raw const *initial).cast(), bytes.len()) };
        // Zeroing also makes the driver load its own kernel for that now, and not later behind a waiting one.
        self.session.call(|driver| {
            // SAFETY: the memory has that size, and `copy` waits.
            self.default_stream.copy(|stream| unsafe {
                driver.zero(stream, self.environment, size_of::<Environment>())?;
                driver.write(stream, self.environment, &bytes)
            })
        })
    }

    /// How many blocks of `kernel` the whole GPU holds at once.
    fn resident(&self, kernel: &PreparedVariant) -> u64 {
        u64::from(kernel.module.occupancy()) * u64::from(self.session.properties.multiprocessors)
    }

    /// Ranks that share a context divide its multiprocessors, since their kernels may wait for each other.
    fn cooperative_limit(&self, kernel: &PreparedVariant) -> u64 {
        self.resident(kernel) / self.world_lock.ranks_on_gpu()
    }

    /// The alignment of a heap's chunks, if `allocator` is to use VMM.
    fn vmm_alignment(&self, allocator: Allocator) -> Result<Option<u64>> {
        match (allocator, &self.vmm) {
            (Allocator::Fixed, vmm) if vmm.is_err() || !self.session.driver.prefers_vmm => Ok(None),
            (_, Ok(granularity)) => Ok(Some(LARGE_PAGE.next_multiple_of(*granularity))),
            (_, Err(cause)) => Err(self.session.unavailable(
                format!("the vmem allocator needs {}, which is unavailable: {cause}", capability::VMM),
                "Set IRIS_ALLOCATOR=fixed",
            )),
        }
    }
}

impl Drop for GpuBackend {
    /// The GPU's last rank destroys its spare contexts.
    fn drop(&mut self) {
        let session = self.session;
        if session.ranks.fetch_sub(1, Relaxed) == 1 {
            drop(session.free_on_drop(move |_| session.spare_contexts.trim(session.driver, 0)));
        }
    }
}

impl Backend for GpuBackend {
    fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    fn name(&self) -> String {
        format!("{}, {}", self.session.name, self.target)
    }

    fn target(&self) -> Option<Target> {
        Some(self.target)
    }

    fn default_stream(self: Arc<Self>) -> Arc<dyn Executor> {
        Arc::new(GpuStream { stream: self.default_stream.clone(), backend: self })
    }

    fn new_stream(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        Ok(Arc::new(GpuStream { stream: self.session.take_stream(&self.monitor)?, backend: self }))
    }

    fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        let PreparedKernel { general, fast } = self.prepared(kernel, Purpose::Prepare)?;
        [general].into_iter().chain(fast).try_for_each(|variant| self.note_use(kernel, variant, None))?;
        Ok(self.cooperative_limit(general))
    }

    fn note_long_wait(&self) {
        *self.session.last_long_wait.lock() = Some(Instant::now());
    }

    fn granularity(&self, allocator: Allocator) -> Result<u64> {
        Ok(self.vmm_alignment(allocator)?.unwrap_or(LARGE_PAGE))
    }

    fn new_mapping(&self, allocator: Allocator, capacity: u64) -> Result<Box<dyn Mapping>> {
        Ok(Box::new(GpuHeap::new(self.session, capacity, self.vmm_alignment(allocator)?)))
    }

    fn allocate_host(&self, bytes: usize) -> Result<HostMemory> {
        memory::allocate_pinned(self.session, bytes)
    }

    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()> {
        *self.peers.write() = peers.to_vec();
        let address = self.environment + offset_of!(Environment, peers) as u64;
        // SAFETY: a `Peer` is one word.
        let bytes = unsafe { std::slice::from_raw_parts(peers.as_ptr().cast(), size_of_val(peers)) };
        // SAFETY: that is the table's address, the caller vouches for its size, and `copy` waits.
        self.session
            .call(|driver| self.default_stream.copy(|raw| unsafe { driver.write(raw, address, bytes) }))
    }
}
