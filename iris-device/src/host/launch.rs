//! Runs the programs of one launch on the host's threads.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use iris_compiler::host::Module;
use iris_compiler::{Compiled, Target};
use iris_lang::kernel::{Kernel, Launch, STACK_BYTES};
use iris_race::LaunchObserver;

use super::HostBackend;
use super::pool::Work;
use super::scratch::with_scratch;
use crate::code::{Code, FastArguments};
use crate::error::{Result, system_error};
use crate::executor::programs;

/// The most programs that a cooperative launch may have. Each program gets a thread.
pub(super) const MAX_COOPERATIVE: u64 = 1024;

/// A launch that takes less than this on one thread stays there. Sharing it costs a few cache misses for each worker
/// that is spinning, and a system call for each that is asleep.
const WORTH_SHARING_NS: u64 = 10_000;

/// The stack of a thread that runs compiled code, which keeps its tiles elsewhere.
const COMPILED_STACK: usize = 2 << 20;

/// What one rank needs to launch a kernel.
pub(super) struct PreparedKernel {
    /// The loaded code. The reference device has none.
    pub module: Option<&'static Module>,
    /// How long one program took, in the last launch that could have been shared among threads.
    program_ns: AtomicU64,
}

impl HostBackend {
    /// Compiles and loads `kernel`, unless this rank has done so.
    #[inline]
    pub(super) fn prepared(
        &self,
        kernel: &'static Kernel,
        grid: Option<[u32; 3]>,
    ) -> Result<&PreparedKernel> {
        self.kernels.get(kernel.id()).map_or_else(|| self.prepare_new(kernel, grid), Ok)
    }

    #[cold]
    fn prepare_new(&self, kernel: &'static Kernel, grid: Option<[u32; 3]>) -> Result<&PreparedKernel> {
        let code = super::target(self.kind).map(|target| self.code.find(kernel, target)).transpose()?;
        Ok(self.kernels.insert(kernel.id(), self.prepare_code(kernel, grid, code)?))
    }

    /// As [`prepared`](Self::prepared), for the fast variant. Only `simt` has those.
    pub(super) fn prepared_fast(
        &self,
        kernel: &'static Kernel,
        grid: Option<[u32; 3]>,
    ) -> Result<Option<&PreparedKernel>> {
        let Some(target) = self.simt_target() else { return Ok(None) };
        if let Some(known) = self.fast_kernels.get(kernel.id()) {
            return Ok(known.as_ref());
        }
        let code = self.code.find_fast(kernel, target)?;
        let prepared = code.map(|code| self.prepare_code(kernel, grid, Some(code))).transpose()?;
        Ok(self.fast_kernels.insert(kernel.id(), prepared).as_ref())
    }

    #[inline]
    fn simt_target(&self) -> Option<Target> {
        self.kind.is_simt().then(|| super::target(self.kind))?
    }

    fn prepare_code(
        &self,
        kernel: &Kernel,
        grid: Option<[u32; 3]>,
        code: Option<&'static Code>,
    ) -> Result<PreparedKernel> {
        let module = code.map(|code| code.load_once(0, || self.load(&code.compiled))).transpose()?;
        self.code.note_prepared(kernel, grid, code)?;
        Ok(PreparedKernel { module, program_ns: WORTH_SHARING_NS.into() })
    }

    /// Prepares the variant that suits `launch`, and passes it to `then` with the arguments that it takes.
    #[inline]
    pub(super) fn with_variant(
        &self,
        launch: &Launch<'_>,
        then: impl FnOnce(&PreparedKernel, &Launch<'_>) -> Result<()>,
    ) -> Result<()> {
        if let Some(target) = self.simt_target()
            && let Some(ir) = self.code.fast_ir(launch.kernel, target)
            // SAFETY: the table of peers is written only before the rank's first launch.
            && let Some(launch) = FastArguments::new().fit(launch, ir, unsafe { &(&*self.environment.get()).peers })
            && let Some(fast) = self.prepared_fast(launch.kernel, Some(launch.grid))?
        {
            return then(fast, &launch);
        }
        then(self.prepared(launch.kernel, Some(launch.grid))?, launch)
    }

    fn load(&self, compiled: &Compiled) -> Result<&'static Module> {
        // SAFETY: the code is the compiler's, fresh or from a file whose checksum has been checked.
        let module = unsafe {
            match &self.artifacts {
                Some(folder) => Module::load_through(compiled, &folder.join("objects")),
                None => Module::load(compiled),
            }
        };
        Ok(Box::leak(Box::new(module?)))
    }

    /// Runs a launch of compiled code, on several threads if that is faster.
    ///
    /// # Safety
    /// As for [`Executor::launch`](crate::Executor::launch).
    #[inline]
    pub(super) unsafe fn run_compiled(&self, kernel: &PreparedKernel, launch: &Launch<'_>) -> Result<()> {
        let module = kernel.module.expect("only the reference device has no compiled code");
        // SAFETY: the caller vouches for the arguments, and every range below lies in the grid.
        let work = |programs| unsafe { self.run_programs(module, launch, programs) };
        match programs(launch.grid) {
            programs @ 2.. if launch.cooperative => return run_together(programs, 1, COMPILED_STACK, &work),
            programs @ 2.. if self.pool.threads() > 1 => self.share(&kernel.program_ns, programs, &work),
            programs => work(0..programs),
        }
        Ok(())
    }

    /// Uses the pool if the kernel's last launch took long enough, and times this launch for the next.
    fn share(&self, program_ns: &AtomicU64, programs: u64, work: &Work<'_>) {
        let timed = |range: Range<u64>| {
            let (start, count) = (Instant::now(), range.end - range.start);
            work(range);
            program_ns.store((start.elapsed().as_nanos() as u64).div_ceil(count), Relaxed);
        };
        if program_ns.load(Relaxed).saturating_mul(programs) < WORTH_SHARING_NS {
            timed(0..programs);
        } else {
            self.pool.run(programs, &|range| if range.start == 0 { timed(range) } else { work(range) });
        }
    }

    /// Runs some programs of compiled code on this thread.
    ///
    /// # Safety
    /// As for [`Executor::launch`](crate::Executor::launch), and `programs` must lie in the grid.
    #[inline(always)]
    pub(super) unsafe fn run_programs(&self, module: &Module, launch: &Launch<'_>, programs: Range<u64>) {
        // SAFETY: compiled code launches nothing. Nothing writes the environment while a kernel runs, and the caller
        // vouches for the rest.
        unsafe {
            with_scratch(move |scratch| {
                module.run(&*self.environment.get(), launch.args, launch.grid, programs, scratch)
            })
        };
    }

    /// Runs a launch as the plain Rust function. It uses new threads, because the caller's stack may be too small.
    ///
    /// # Safety
    /// As for [`Executor::launch`](crate::Executor::launch).
    pub(super) unsafe fn run_reference(
        &self,
        launch: &Launch<'_>,
        running: &LaunchObserver<'_>,
    ) -> Result<()> {
        let work = |programs| {
            // SAFETY: nothing writes the environment while a kernel runs, the thread's stack is large enough, and the
            // caller vouches for the arguments.
            if let Err(fault) = unsafe { launch.run_reference(&*self.environment.get(), running, programs) } {
                self.monitor.report(launch.kernel, fault);
            }
        };
        let programs = programs(launch.grid);
        let threads = if launch.cooperative { programs } else { 1 };
        run_together(threads, programs / threads, STACK_BYTES, &work)
    }
}

/// Runs `each` programs on each of `threads` new threads. No program runs unless all the threads can be started,
/// because the programs may wait for each other.
fn run_together(threads: u64, each: u64, stack: usize, work: &Work<'_>) -> Result<()> {
    let all_started = &if threads == 1 { OnceLock::from(true) } else { OnceLock::new() };
    thread::scope(|scope| {
        let started = (0..threads).try_for_each(|index| {
            let run = move || all_started.wait().then(|| work(index * each..(index + 1) * each));
            thread::Builder::new()
                .name("iris-kernel".into())
                .stack_size(stack)
                .spawn_scoped(scope, run)
                .map(drop)
        });
        all_started.get_or_init(|| started.is_ok());
        started.map_err(system_error("start a kernel's threads"))
    })
}
