//! The devices that run on the host's cores: `reference`, `cpu` and `simt`.

mod backlog;
mod executor;
mod launch;
mod memory;
mod pool;
mod scratch;

use std::cell::UnsafeCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use iris_compiler::Target;
use iris_ir::abi::{Environment, Peer};
use iris_lang::kernel::Kernel;
use iris_race::Observer;

use crate::backend::Backend;
use crate::code::{CodeLookup, KernelTable};
use crate::error::{Result, system_error};
use crate::executor::Executor;
use crate::kind::{Allocator, DeviceKind};
use crate::memory::{Chunk, HostMemory, Mapping};
use crate::monitor::Monitor;
use crate::options::DeviceOptions;
use crate::probe::{Probe, Report};
use executor::HostStream;
use launch::{MAX_COOPERATIVE, PreparedKernel};
use memory::{HUGE_PAGE, HostHeap};
use pool::Pool;

/// Kernels on the host read a clock in nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;

/// One rank's share of the host's cores.
pub(crate) struct HostBackend {
    kind: DeviceKind,
    monitor: Arc<Monitor>,
    code: Arc<CodeLookup>,
    environment: UnsafeCell<Box<Environment>>,
    /// The general variants. `simt` also has fast ones, and prepares each variant when a launch first needs it.
    kernels: KernelTable<PreparedKernel>,
    fast_kernels: KernelTable<Option<PreparedKernel>>,
    /// The folder for artifacts. Code is loaded from files there, so that profilers can find its symbols.
    artifacts: Option<PathBuf>,
    pool: Pool,
    /// The race checker, on the reference device.
    observer: Option<Arc<Observer>>,
}

// SAFETY: the environment is written only while no kernel runs, as `set_peers` demands.
unsafe impl Sync for HostBackend {}

impl HostBackend {
    pub fn open(options: &DeviceOptions, code: Arc<CodeLookup>) -> Result<Self> {
        let block = memory::allocate(Monitor::BYTES).map_err(system_error("map the status block"))?;
        let monitor = Arc::new(Monitor::new(options, code.clone(), block, CLOCK_KHZ)?);
        if let Some(observer) = &options.observer {
            observer.set_supervisor(Arc::<Monitor>::downgrade(&monitor));
        }
        Ok(Self {
            kind: options.kind,
            environment: UnsafeCell::new(monitor.environment()),
            monitor,
            code,
            kernels: KernelTable::default(),
            fast_kernels: KernelTable::default(),
            artifacts: options.observe.kernel_artifacts_dir.clone(),
            pool: Pool::new(threads(options.kind, options.threads.map_or(options.cores, NonZeroUsize::get))),
            observer: options.observer.clone(),
        })
    }
}

impl Backend for HostBackend {
    fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    fn name(&self) -> String {
        describe(self.kind, self.pool.threads())
    }

    fn target(&self) -> Option<Target> {
        target(self.kind)
    }

    fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn default_stream(self: Arc<Self>) -> Arc<dyn Executor> {
        Arc::new(HostStream::on_caller(self))
    }

    fn new_stream(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        Ok(Arc::new(HostStream::on_thread(self)?))
    }

    fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        self.prepared(kernel, None)?;
        self.prepared_fast(kernel, None).map(|_| MAX_COOPERATIVE)
    }

    fn granularity(&self, _: Allocator) -> Result<u64> {
        Ok(HUGE_PAGE)
    }

    fn new_mapping(&self, _: Allocator, capacity: u64) -> Result<Box<dyn Mapping>> {
        Ok(Box::new(HostHeap::new(self.kind, capacity)))
    }

    fn allocate_host(&self, bytes: usize) -> Result<HostMemory> {
        memory::allocate(bytes).map_err(system_error("map memory for a message"))
    }

    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()> {
        // SAFETY: only kernels read the environment, and the caller promises that there are none.
        let environment = unsafe { &mut *self.environment.get() };
        environment.peers[..peers.len()].copy_from_slice(peers);
        Ok(())
    }
}

/// What kernels are compiled for. The reference device compiles nothing.
fn target(kind: DeviceKind) -> Option<Target> {
    match kind {
        DeviceKind::Cpu => Some(Target::HOST),
        DeviceKind::Simt(warp) => Some(Target::Simt(warp)),
        DeviceKind::SimtAs(gpu) => Some(Target::SimtAs(gpu)),
        _ => None,
    }
}

fn threads(kind: DeviceKind, cores: usize) -> usize {
    if kind == DeviceKind::Reference { 1 } else { cores }
}

fn describe(kind: DeviceKind, threads: usize) -> String {
    format!("{kind}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

pub(crate) fn report(kind: DeviceKind) -> Report {
    let shared = HostHeap::new(kind, HUGE_PAGE).commit(Chunk { offset: 0, length: HUGE_PAGE });
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let name = describe(kind, threads(kind, cores));
    Report { name, target: target(kind), probes: vec![Probe::new("shared memory", shared)] }
}
