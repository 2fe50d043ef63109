//! The devices `cuda` and `hip`: one layer, over either vendor's driver.

mod capability;
mod contexts;
mod cuda;
mod detect;
mod driver;
mod executor;
mod hardware_queues;
#[cfg(feature = "hip")]
mod hip;
mod launch;
mod memory;
mod module;
mod private;
mod retry;
mod scheduler;
mod session;
mod spare;
mod world_lock;

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use iris_compiler::Target;
use iris_ir::abi::{Environment, Peer};
use iris_ir::ir::{self, Op};

pub(super) use capability::reports;
pub(super) use detect::is_present;

use super::code::KernelTable;
use super::error::Result;
use super::monitor::{Monitor, SharedBlock};
use super::region::Mapping;
use super::{Allocator, Backend, DeviceError, DeviceOptions, Probe};
use crate::executor::Executor;
use crate::log;
use capability::Finding;
use executor::{OnGpu, OwnedStream};
use iris_lang::kernel::Kernel;
use memory::{Reserved, Whole};
use module::{Module, Purpose};
use private::PrivateMemory;
use session::Session;
use world_lock::WorldLock;

/// Where a new stream could wait for kernels, a card makes one for each hardware queue at the start, and at least this
/// many for each rank.
const STREAMS_PER_RANK: u64 = 4;

/// A GPU's large page. A smaller allocation may share one with others, which an IPC handle would then expose.
const LARGE_PAGE: u64 = 2 << 20;

/// One rank's share of a GPU. The stream comes first, so that it finishes before what its kernels use is freed.
pub(super) struct Gpu {
    default_stream: Arc<OwnedStream>,

    environment: PrivateMemory,
    monitor: Monitor,
    session: Session,
    target: Target,
    /// The granularity of VMM memory.
    vmm: Finding<u64>,
    entries: KernelTable<Entry>,
    world_lock: WorldLock,
}

/// A kernel that this rank has prepared.
struct Entry {
    module: &'static Module,
    threads: u32,
    /// The shared memory that each launch asks for.
    shared_bytes: u32,
    /// The programs that one multiprocessor holds at once, and that the whole card does.
    occupancy: u32,
    resident: u64,
    max_programs: u32,
    can_wait: bool,
    /// Whether a launch of it has gone ahead with no room in sight. Later ones are then hardly held.
    was_forced: AtomicBool,
}

impl Gpu {
    pub(super) fn open(options: DeviceOptions) -> Result<Self> {
        let session = detect::open(&options)?;
        let target = session.target()?;
        let world_lock = WorldLock::acquire(&options, session.card.ordinal);

        let vmm = capability::vmm(session);
        log::debug!(session, Device, "{}", Probe::new(capability::VMM, vmm.clone()));

        let monitor = Monitor::new(
            options,
            Box::new(HostMemory::new(session, Monitor::BYTES)?),
            session.card.properties.clock_khz,
        )?;
        let granularity = vmm.clone().ok().filter(|_| session.card.driver.contexts().is_some());
        let environment = PrivateMemory::new(session, size_of::<Environment>(), granularity)?;
        let address = environment.address;
        monitor.log_allocation(
            "environment",
            address,
            size_of::<Environment>() as u64,
            &format!("{address:#x}"),
        );
        let default_stream = Arc::new(OwnedStream::take(session, &monitor)?);

        let (initial, stream) = (monitor.environment(), default_stream.tracked.raw);
        let mut bytes = vec![0; offset_of!(Environment, peers)];
        // Its padding may not be read as bytes, so the optimiser must not see this copy.
        // SAFETY: both have at least that size.
        unsafe { super::opaque::copy(bytes.as_mut_ptr(), (&raw const *initial).cast(), bytes.len()) };
        // The zeroing makes the driver load its own kernel for that now, and not behind a waiting one.
        // SAFETY: the memory has that size, and `copy` waits.
        default_stream.copy(|driver| unsafe {
            driver.zero(stream, address, size_of::<Environment>())?;
            driver.write(stream, address, &bytes)
        })?;

        let ranks = session.card.ranks.fetch_add(1, Relaxed) + 1;
        let gpu = Self {
            default_stream,
            environment,
            monitor,
            session,
            target,
            vmm,
            entries: KernelTable::default(),
            world_lock,
        };
        if session.card.driver.loads_synchronize() {
            let gate = &session.card.gate;
            let streams = gate
                .hardware_queues()
                .min(hardware_queues::MAX_QUEUES)
                .max((ranks * STREAMS_PER_RANK) as usize);
            while gate.count_streams().1 < streams {
                session.add_stream(&gpu.monitor)?;
            }
        }
        Ok(gpu)
    }

    #[inline]
    fn entry(&self, kernel: &'static Kernel, purpose: Purpose<'_>) -> Result<&Entry> {
        self.entries.get(kernel.id()).map_or_else(|| self.load(kernel, purpose), Ok)
    }

    #[cold]
    fn load(&self, kernel: &'static Kernel, purpose: Purpose<'_>) -> Result<&Entry> {
        let card = self.session.card;
        let load = || {
            let code = self.monitor.code.find(kernel, self.target)?;
            Module::get(self, &kernel.ir().name, &code.compiled, purpose).map(|module| (code, module))
        };
        let (code, module) = if card.driver.loads_synchronize() { card.gate.foresee(load) } else { load() }?;
        let grid = if let Purpose::Launch { grid, .. } = purpose { Some(grid) } else { None };
        self.monitor.code.note_prepared(kernel, grid, Some(code))?;
        let (threads, occupancy) = (code.compiled.threads, module.occupancy());
        let entry = Entry {
            module,
            threads,
            shared_bytes: code.compiled.dynamic_shared_bytes() as u32,
            occupancy,
            resident: u64::from(occupancy) * u64::from(card.properties.multiprocessors),
            max_programs: card.driver.max_programs(threads),
            can_wait: can_wait(kernel),
            was_forced: false.into(),
        };
        Ok(self.entries.insert(kernel.id(), entry))
    }

    /// Ranks that share a context share its multiprocessors, and their kernels may wait for each other.
    fn cooperative_limit(&self, entry: &Entry) -> u64 {
        entry.resident / self.world_lock.ranks_on_gpu()
    }

    /// The granularity of VMM memory, if the allocator is to use that.
    fn vmm_for(&self, allocator: Allocator) -> Result<Option<u64>> {
        match (allocator, &self.vmm) {
            (Allocator::Fixed, vmm) => {
                Ok(vmm.clone().ok().filter(|_| self.session.card.driver.prefers_vmm()))
            }
            (Allocator::Vmem, Ok(granularity)) => Ok(Some(*granularity)),
            (Allocator::Vmem, Err(cause)) => Err(DeviceError::Unavailable {
                device: self.monitor.kind(),
                cause: format!("the vmem allocator needs {}, which is unavailable: {cause}", capability::VMM),
                remedy: "Set IRIS_ALLOCATOR=fixed",
            }),
        }
    }
}

fn can_wait(kernel: &Kernel) -> bool {
    let mut found = kernel.spins();
    ir::walk(&kernel.ir().body, &mut |inst| found |= matches!(inst.op, Op::Wait { .. }));
    found
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let session = self.session;
        if session.card.ranks.fetch_sub(1, Relaxed) == 1 {
            session.free(move |_| {
                session.card.spares.trim(session, 0);
                Ok(())
            });
        }
    }
}

impl Backend for Gpu {
    fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    fn name(&self) -> String {
        format!("{}, {}", self.session.card.name(), self.target)
    }

    fn default_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        Ok(Arc::new(OnGpu { stream: self.default_stream.clone(), gpu: self }))
    }

    fn new_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        let stream = OwnedStream::take(self.session, &self.monitor)?;
        Ok(Arc::new(OnGpu { stream: Arc::new(stream), gpu: self }))
    }

    fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        self.entry(kernel, Purpose::Prepare).map(|entry| self.cooperative_limit(entry))
    }

    fn note_long_wait(&self) {
        self.session.card.note_long_wait();
    }

    fn granularity(&self, allocator: Allocator) -> Result<u64> {
        Ok(self.vmm_for(allocator)?.map_or(LARGE_PAGE, |least| LARGE_PAGE.next_multiple_of(least)))
    }

    fn reserve(self: Arc<Self>, allocator: Allocator, capacity: u64) -> Result<Box<dyn Mapping>> {
        let alignment = self.granularity(allocator)?;
        Ok(match self.vmm_for(allocator)? {
            Some(_) => Box::new(Reserved::new(self, capacity, alignment)?),
            None => Box::new(Whole::new(self)),
        })
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>> {
        Ok(Box::new(HostMemory::new(self.session, bytes)?))
    }

    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()> {
        let address = self.environment.address + offset_of!(Environment, peers) as u64;
        // SAFETY: a `Peer` is one word.
        let bytes = unsafe { std::slice::from_raw_parts(peers.as_ptr().cast(), size_of_val(peers)) };
        // SAFETY: that is the field's place, the caller vouches for the size, and `copy` waits.
        self.default_stream
            .copy(|driver| unsafe { driver.write(self.default_stream.tracked.raw, address, bytes) })
    }
}

/// Pinned memory.
struct HostMemory {
    session: Session,
    host: HostPointer,
    device: u64,
}

#[derive(Clone, Copy)]
struct HostPointer(NonNull<u8>);

// SAFETY: the memory belongs to no thread, and this type makes no access to it once it is zeroed.
unsafe impl Send for HostPointer {}
// SAFETY: as above.
unsafe impl Sync for HostPointer {}

impl HostMemory {
    fn new(session: Session, bytes: usize) -> Result<Self> {
        let host = session.call(|driver| driver.allocate_host(bytes))?;
        let mut memory = Self { session, host: HostPointer(host), device: 0 };
        // SAFETY: it has that size, and nothing else knows of it yet.
        unsafe { host.write_bytes(0, bytes) };
        memory.device = session.call(|driver| driver.device_address(host))?;
        Ok(memory)
    }
}

impl SharedBlock for HostMemory {
    fn host_address(&self) -> NonNull<u8> {
        self.host.0
    }

    fn device_address(&self) -> u64 {
        self.device
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let host = self.host;
        // SAFETY: its owner has waited for the kernels or copies that used it.
        self.session.free(move |driver| unsafe { driver.free_host({ host }.0) });
    }
}
