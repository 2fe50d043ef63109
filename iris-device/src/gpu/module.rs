//! Loads kernels onto a GPU, without blocking behind a kernel that is waiting.
//!
//! A kernel's two variants are loaded together, so that one launch or `prepare` leaves nothing to load for other arguments.
//! Only the general variant is needed. If waiting kernels block the fast one's load, launches do without it until it is done.

use std::ffi::CString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use iris_compiler::Compiled;
use iris_lang::kernel::Kernel;

use super::GpuBackend;
use super::driver::{Call, Driver, RawFunction};
use super::retry::{LONG_DELAY, Retry};
use super::scheduler::TrackedStream;
use super::session::Session;
use crate::code::Code;
use crate::error::{DeviceError, Result};

/// Why a kernel is being loaded.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Launch(&'a TrackedStream),
    Prepare,
    /// This rank's grid is empty, but a peer may need the kernel. The load waits briefly, and takes no spare context.
    EmptyLaunch,
}

/// What one rank needs to launch a kernel.
pub(super) struct PreparedKernel {
    pub general: PreparedVariant,
    pub fast: Option<PreparedVariant>,
}

/// What one rank needs to launch one variant of a kernel.
pub(super) struct PreparedVariant {
    pub code: &'static Code,
    pub module: &'static Module,
    pub threads: u32,
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
    /// The largest grid along axis 0.
    pub max_programs: u32,
    /// Whether the kernel has a wait or a loop that polls.
    pub can_wait: bool,
    /// Whether a launch has been made in spite of a conflict. Later launches are then retried only briefly.
    pub was_forced: AtomicBool,
    /// Whether the variant has been logged, and its artifacts written.
    is_noted: AtomicBool,
}

/// A kernel's code on one GPU. All ranks on the GPU share it, and it lives as long as the process.
pub(super) struct Module {
    compiled: &'static Compiled,
    entry: CString,
    /// How many blocks one multiprocessor holds at once. The first load into any context sets it.
    occupancy: OnceLock<u32>,
    /// The kernel in the primary context. Waiting kernels can delay that load.
    primary: OnceLock<RawFunction>,
}

impl GpuBackend {
    /// Compiles and loads `kernel`, unless this rank has done so.
    #[inline]
    pub(super) fn prepared(&self, kernel: &'static Kernel, purpose: Purpose<'_>) -> Result<&PreparedKernel> {
        self.kernels.get(kernel.id()).map_or_else(|| self.prepare_new(kernel, purpose), Ok)
    }

    #[cold]
    fn prepare_new(&self, kernel: &'static Kernel, purpose: Purpose<'_>) -> Result<&PreparedKernel> {
        let gpu = self.session.gpu;
        let announced = gpu.driver.loads_synchronize.then(|| gpu.scheduler.announce_load());
        let (code, fast_code) = self.code.find_both(kernel, self.target)?;
        let module =
            code.load_once(gpu.ordinal, || self.load_module(&kernel.ir().name, &code.compiled, purpose))?;
        let load_fast =
            |code: &'static Code| code.load_once(gpu.ordinal, || self.load_or_defer(&code.compiled));
        let fast_module = fast_code.map(load_fast).transpose()?;
        drop(announced);

        let prepare = |code: &'static Code, module| PreparedVariant {
            code,
            module,
            threads: code.compiled.threads,
            shared_bytes: code.compiled.dynamic_shared_bytes() as u32,
            max_programs: gpu.driver.max_programs(code.compiled.threads),
            can_wait: kernel.ir().contains(|op| op.effects().waits),
            was_forced: false.into(),
            is_noted: false.into(),
        };
        let fast = fast_code.zip(fast_module).map(|(code, module)| prepare(code, module));
        Ok(self.kernels.insert(kernel.id(), PreparedKernel { general: prepare(code, module), fast }))
    }

    /// Logs a variant and writes its artifacts, once. A variant that no launch picks and no `prepare` asks for has none.
    #[inline]
    pub(super) fn note_use(
        &self,
        kernel: &Kernel,
        variant: &PreparedVariant,
        grid: Option<[u32; 3]>,
    ) -> Result<()> {
        if !variant.is_noted.load(Relaxed) {
            std::hint::cold_path();
            self.code.note_prepared(kernel, grid, Some(variant.code))?;
            variant.is_noted.store(true, Relaxed);
        }
        Ok(())
    }

    /// Loads `compiled` into the primary context: now if no waiting kernel blocks that, and otherwise once none does.
    fn load_or_defer(&self, compiled: &'static Compiled) -> Result<&'static Module> {
        let (session, module) = (self.session, Module::new(compiled)?);
        let is_loaded = module.try_load_primary(&session)?.is_some();
        let module = &*Box::leak(Box::new(module));
        if !is_loaded {
            // A failure is logged here, and leaves the launches to the general variant.
            session.scheduler.defer_load(move || drop(session.call(|driver| module.load_primary(driver))));
        }
        Ok(module)
    }

    /// Loads `compiled` into the primary context. If waiting kernels keep blocking that load, a spare context loads the
    /// kernel now, and the primary context loads it once no kernel waits.
    fn load_module(
        &self,
        name: &str,
        compiled: &'static Compiled,
        purpose: Purpose<'_>,
    ) -> Result<&'static Module> {
        let module = Module::new(compiled)?;
        let (session, mut retry) = (self.session, Retry::new(&self.monitor));
        while module.try_load_primary(&session)?.is_none() {
            let action = format!("load kernel `{name}`");
            let stream = match purpose {
                Purpose::Launch(stream) => Some(stream),
                Purpose::Prepare => None,
                Purpose::EmptyLaunch if retry.has_lasted(LONG_DELAY) => {
                    return Err(DeviceError::BehindWait { action });
                }
                Purpose::EmptyLaunch => {
                    retry.pause()?;
                    continue;
                }
            };
            let Some(mut spare) = self.find_spare_context(&module, &mut retry, stream) else {
                retry.pause_or_give_up(action)?;
                continue;
            };
            session.checked(spare.load(session.driver, &module))?;
            drop(spare);
            let module = &*Box::leak(Box::new(module));
            session.scheduler.defer_load(move || {
                // A failure is logged here, and returned by the kernel's next launch.
                let _ = session.call(|driver| module.load_primary(driver));
                let _ = session.call(|driver| session.spare_contexts.trim(driver, 1));
            });
            return Ok(module);
        }
        Ok(Box::leak(Box::new(module)))
    }
}

impl Module {
    fn new(compiled: &'static Compiled) -> Result<Self> {
        let entry =
            CString::new(&*compiled.entry).map_err(|error| iris_compiler::Error::Load(error.to_string()))?;
        Ok(Self { compiled, entry, occupancy: OnceLock::new(), primary: OnceLock::new() })
    }

    /// How many blocks one multiprocessor holds at once. A kernel that fits nowhere is left for the driver to refuse.
    #[inline]
    pub(super) fn occupancy(&self) -> u32 {
        self.occupancy.get().map_or(1, |&blocks| blocks.max(1))
    }

    /// A number that no other module of this GPU has.
    pub(super) fn key(&self) -> usize {
        std::ptr::from_ref(self.compiled).addr()
    }

    /// The kernel in the primary context, if it has been loaded there.
    #[inline]
    pub(super) fn primary(&self) -> Option<RawFunction> {
        self.primary.get().copied()
    }

    /// As [`primary`](Self::primary), after loading the kernel if that cannot block behind a waiting one.
    #[inline]
    pub(super) fn try_load_primary(&self, session: &Session) -> Result<Option<RawFunction>> {
        match self.primary() {
            None => session.try_load(|driver| self.load_primary(driver)),
            loaded => Ok(loaded),
        }
    }

    fn load_primary(&self, driver: &Driver) -> Call<RawFunction> {
        let function = self.primary().map_or_else(|| self.load(driver), Ok)?;
        Ok(*self.primary.get_or_init(|| function))
    }

    /// Loads the kernel into the bound context, which must have no waiting kernel.
    pub(super) fn load(&self, driver: &Driver) -> Call<RawFunction> {
        let shared_bytes = self.compiled.dynamic_shared_bytes() as u32;
        let function = driver.load(&self.compiled.code, &self.entry, shared_bytes)?;
        if self.occupancy.get().is_none() {
            let _ = self.occupancy.set(driver.occupancy(function, self.compiled.threads, shared_bytes)?);
        }
        Ok(function)
    }
}
