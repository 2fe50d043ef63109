//! The devices that run on the host's cores: `reference`, `cpu` and `simt`.

mod backlog;
mod executor;
mod memory;
mod pool;
mod reference;
mod scratch;

use std::cell::UnsafeCell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Instant;

use iris_compiler::Target;
use iris_compiler::host::Module;
use iris_ir::abi::{Environment, Peer};
use rustix::mm::ProtFlags;

use super::code::KernelTable;
use super::error::Result;
use super::monitor::{Monitor, SharedBlock};
use super::region::{Chunk, Mapping};
use super::{Allocator, Backend, DeviceError, DeviceKind, DeviceOptions, Probe, Report};
use crate::executor::{Executor, programs};
use crate::race::Observer;
use executor::{OnCaller, OnThread};
use iris_lang::kernel::{Kernel, Launch};
use memory::{HUGE_PAGE, Pages, SharedMemory};
use pool::Pool;
use reference::Checked;
use scratch::with_scratch;

/// The most programs of a cooperative launch. Each is a thread.
const MAX_COOPERATIVE: u64 = 1024;

/// A launch that takes less than this on one thread stays there: sharing it costs a few cache misses a worker if
/// they are spinning, and a system call each if not.
const WORTH_SHARING_NS: u64 = 10_000;

/// Compiled code keeps its tiles in a `Scratch`.
const COMPILED_STACK: usize = 2 << 20;

pub(super) struct Host {
    monitor: Monitor,
    environment: UnsafeCell<Box<Environment>>,
    entries: KernelTable<Entry>,
    pool: Pool,
    /// Set on the reference device.
    observer: Option<Arc<Observer>>,
}

// SAFETY: the environment is written only while no kernel runs, as `set_peers` demands.
unsafe impl Sync for Host {}

/// A kernel that this rank has prepared.
struct Entry {
    /// None on the reference device.
    module: Option<&'static Module>,
    /// What a program took at the last launch that could have been shared.
    program_ns: AtomicU64,
}

impl Host {
    pub(super) fn open(options: DeviceOptions) -> Result<Self> {
        let threads = match options.kind {
            DeviceKind::Reference => 1,
            _ => options.threads.map_or(options.cores, NonZeroUsize::get),
        };
        let observer = options.observer.clone();
        let block = Pages::new(Monitor::BYTES, ProtFlags::READ | ProtFlags::WRITE);
        let monitor = Monitor::new(
            options,
            Box::new(block.map_err(DeviceError::system("map the status block"))?),
            1_000_000,
        )?;
        let environment = UnsafeCell::new(monitor.environment());
        Ok(Self { monitor, environment, entries: KernelTable::default(), pool: Pool::new(threads), observer })
    }

    /// Everything that can refuse a launch.
    #[inline]
    fn admit(&self, launch: &Launch<'_>) -> Result<&Entry> {
        if launch.cooperative && programs(launch.grid) > MAX_COOPERATIVE {
            return Err(DeviceError::cooperative_too_large(launch, MAX_COOPERATIVE));
        }
        match self.entries.get(launch.kernel.id()) {
            Some(entry) => Ok(entry),
            None => self.load(launch.kernel, Some(launch.grid)),
        }
    }

    #[cold]
    fn load(&self, kernel: &'static Kernel, grid: Option<[u32; 3]>) -> Result<&Entry> {
        let code =
            target(self.monitor.kind()).map(|target| self.monitor.code.find(kernel, target)).transpose()?;
        let module = code
            .map(|code| code.load_on_host(self.monitor.options().observe.kernel_artifacts_dir.as_deref()))
            .transpose()?;
        let entry = Entry { module, program_ns: AtomicU64::new(WORTH_SHARING_NS) };
        self.monitor.code.note_prepared(kernel, grid, code)?;
        Ok(self.entries.insert(kernel.id(), entry))
    }

    /// # Safety
    /// As for [`Executor::launch`].
    #[inline]
    unsafe fn run(&self, entry: &Entry, launch: &Launch<'_>) -> Result<()> {
        let module = entry.module.expect("the reference device's streams run its kernels themselves");
        // SAFETY: the caller's promise is the same.
        unsafe {
            match launch.grid {
                [1, 1, 1] => self.run_compiled(module, launch, 0..1),
                _ => return self.spread(entry, module, launch),
            }
        }
        Ok(())
    }

    /// Picks the threads for a launch. It is out of line to keep a launch of one program short.
    ///
    /// # Safety
    /// As for [`Executor::launch`].
    #[inline(never)]
    unsafe fn spread(&self, entry: &Entry, module: &Module, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the arguments, and every range below lies in the grid.
        let work = |programs| unsafe { self.run_compiled(module, launch, programs) };
        let programs = programs(launch.grid);
        if launch.cooperative {
            return run_together(programs, COMPILED_STACK, &|i| work(i..i + 1));
        }
        match self.pool.threads() {
            1 => work(0..programs),
            _ => self.share(entry, programs, &work),
        }
        Ok(())
    }

    /// Uses the pool if the kernel's last launch says that it pays.
    fn share(&self, entry: &Entry, programs: u64, work: &pool::Work<'_>) {
        let timed = |range: Range<u64>| {
            let (start, count) = (Instant::now(), range.end - range.start);
            work(range);
            entry.program_ns.store((start.elapsed().as_nanos() as u64).div_ceil(count), Relaxed);
        };
        if entry.program_ns.load(Relaxed).saturating_mul(programs) < WORTH_SHARING_NS {
            timed(0..programs);
        } else {
            self.pool.run(programs, &|range| if range.start == 0 { timed(range) } else { work(range) });
        }
    }

    /// # Safety
    /// As for [`Executor::launch`], and `programs` must lie in the grid.
    #[inline(always)]
    unsafe fn run_compiled(&self, module: &Module, launch: &Launch<'_>, programs: Range<u64>) {
        // SAFETY: compiled code launches nothing. Nothing writes the environment while a kernel runs, and the caller
        // vouches for the rest.
        unsafe {
            with_scratch(move |scratch| {
                module.run(&*self.environment.get(), launch.args, launch.grid, programs, scratch)
            })
        };
    }
}

/// Gives each of `count` pieces of work a thread of its own. None starts unless all can.
fn run_together(count: u64, stack: usize, work: &(dyn Fn(u64) + Sync)) -> Result<()> {
    let all_started = OnceLock::from(true);
    let gate = if count == 1 { all_started } else { OnceLock::new() };
    thread::scope(|scope| {
        let gate = &gate;
        let started = (0..count).try_for_each(|index| {
            let builder = thread::Builder::new().name("iris-kernel".into()).stack_size(stack);
            builder.spawn_scoped(scope, move || gate.wait().then(|| work(index))).map(drop)
        });
        gate.get_or_init(|| started.is_ok());
        started.map_err(DeviceError::system("start a kernel's threads"))
    })
}

impl Backend for Host {
    fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    fn name(&self) -> String {
        describe(self.monitor.kind(), self.pool.threads())
    }

    fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn default_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        Ok(match self.observer.clone() {
            Some(observer) => Arc::new(Checked::new(self, observer, None)),
            None => Arc::new(OnCaller(self)),
        })
    }

    fn new_executor(self: Arc<Self>) -> Result<Arc<dyn Executor>> {
        let thread = OnThread::start(self.clone())?;
        Ok(match self.observer.clone() {
            Some(observer) => Arc::new(Checked::new(self, observer, Some(thread))),
            None => Arc::new(thread),
        })
    }

    fn prepare(&self, kernel: &'static Kernel) -> Result<u64> {
        if self.entries.get(kernel.id()).is_none() {
            self.load(kernel, None)?;
        }
        Ok(MAX_COOPERATIVE)
    }

    fn granularity(&self, _: Allocator) -> Result<u64> {
        Ok(HUGE_PAGE)
    }

    fn reserve(self: Arc<Self>, _: Allocator, capacity: u64) -> Result<Box<dyn Mapping>> {
        Ok(Box::new(SharedMemory::reserve(self.monitor.kind(), capacity)?))
    }

    fn allocate_host(&self, bytes: usize) -> Result<Box<dyn SharedBlock>> {
        let pages = Pages::new(bytes, ProtFlags::READ | ProtFlags::WRITE);
        Ok(Box::new(pages.map_err(DeviceError::system("map memory for a message"))?))
    }

    unsafe fn set_peers(&self, peers: &[Peer]) -> Result<()> {
        // SAFETY: only kernels read the environment, and the caller promises that there are none.
        let environment = unsafe { &mut *self.environment.get() };
        environment.peers[..peers.len()].copy_from_slice(peers);
        Ok(())
    }
}

impl SharedBlock for Pages {
    fn host_address(&self) -> NonNull<u8> {
        self.start()
    }

    fn device_address(&self) -> u64 {
        self.start().as_ptr().expose_provenance() as u64
    }
}

fn target(kind: DeviceKind) -> Option<Target> {
    match kind {
        DeviceKind::Cpu => Some(Target::HOST),
        DeviceKind::Simt(warp) => Some(Target::Simt(warp)),
        _ => None,
    }
}

fn describe(kind: DeviceKind, threads: usize) -> String {
    format!("{kind}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

pub(super) fn report(kind: DeviceKind) -> Report {
    let chunk = Chunk { offset: 0, length: HUGE_PAGE };
    let shared = SharedMemory::reserve(kind, HUGE_PAGE).and_then(|memory| memory.commit(chunk));
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = if kind == DeviceKind::Reference { 1 } else { cores };
    Report {
        name: describe(kind, threads),
        target: target(kind),
        probes: vec![Probe::new("shared memory", shared)],
    }
}
