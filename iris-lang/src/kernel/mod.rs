//! A kernel as the devices see it: its IR, its plain function and its launches.

mod arguments;
mod comptime;

use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{panic, ptr, thread};

pub use arguments::{ArgumentSource, ByValue, ParameterFns};
use iris_ir::abi::Environment;
use iris_ir::ir::{self, Builder, Location, ViewParams};
use iris_ir::passes::fast_variant;
use iris_observe::kernel::finish_staging;
use iris_observe::log::Variant;
use iris_race::LaunchObserver;

#[doc(inline)]
pub use crate::__iris_record as record;
use crate::reference::Program;
pub use crate::reference::ReferenceFault;
use crate::reference::spin::SpinLines;
use crate::stage::{Recorder, record_kernel};

/// How the runtime makes the values that it passes to kernels. These are not methods, so that users do not see them.
pub mod raw {
    pub use crate::lang::barrier::{BARRIER_WORDS, barrier, barrier_initial_words};
    pub use crate::lang::matrix::matrix;
    pub use crate::lang::signal::{WORDS_PER_SIGNAL, signals};
    pub use crate::lang::view::view;
}

/// What the expansion of `#[iris_kernel]` uses.
pub(crate) mod expansion {
    pub use super::arguments::parameter_fns;
    pub use super::comptime::{Comptime, WithoutEq};
}

/// The stack of a thread that runs a twin or a plain function. Tiles are arrays, and a debug build makes many copies
/// of them. Pages that are never touched cost nothing.
pub const STACK_BYTES: usize = 1 << 30;

/// A kernel's function, with its type erased.
pub type Function = Box<dyn CallKernel>;

/// A closure that calls a kernel's function. The vtable of a `dyn Fn` would hold a second copy of its code.
pub trait CallKernel: Send + Sync {
    /// Calls the function with arguments from `source`.
    fn call(&self, source: &mut ArgumentSource<'_>);
}

impl<F: Fn(&mut ArgumentSource<'_>) + Send + Sync> CallKernel for F {
    fn call(&self, source: &mut ArgumentSource<'_>) {
        self(source);
    }
}

/// A kernel's function with its generic and comptime arguments fixed.
#[allow(missing_docs)]
pub struct Definition {
    pub name: &'static str,
    pub location: Location,
    /// The name and the printed value of each of those arguments.
    pub specialization: Vec<(String, String)>,
    pub function: Function,
}

/// The function is valid Rust, but not a valid kernel with these generic arguments and comptime values.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct StagingError {
    pub kernel: &'static str,
    pub location: Location,
    pub cause: String,
}

impl Definition {
    /// Runs the twin, on a thread with enough stack.
    fn record(&self, Variant(variant): Variant) -> Result<Recorder, StagingError> {
        let mut builder = Builder::new(self.name, self.location.clone());
        builder.kernel.specialization = self.specialization.clone();
        let recorded = thread::scope(|scope| {
            let record = || record_kernel(builder, variant, || self.function.call(&mut ArgumentSource(None)));
            let thread = thread::Builder::new().name("iris-stage".into()).stack_size(STACK_BYTES);
            match thread.spawn_scoped(scope, record) {
                Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
                Err(error) => Err((self.location.clone(), format!("no thread to stage it on: {error}"))),
            }
        });
        recorded.map_err(|(location, cause)| StagingError { kernel: self.name, location, cause })
    }
}

/// One instantiation of an `#[iris_kernel]` function, with its IR.
pub struct Kernel {
    id: usize,
    ir: ir::Kernel,
    views: Vec<ViewParams>,
    /// Made when it is first asked for, which on the `cpu` device is never.
    fast_ir: OnceLock<Option<ir::Kernel>>,
    variant: Variant,
    needs_cooperation: bool,
    spins: Vec<SpinLines>,
    definition: Definition,
}

impl Kernel {
    /// Stages `definition` with the log lines and probes of `variant`. Call [`Self::numbered`] before launching it.
    pub fn stage(definition: Definition, variant: Variant) -> Result<Self, StagingError> {
        let Recorder { builder, views, needs_cooperation, spins, .. } = definition.record(variant)?;
        let ir = finish_staging(builder.finish(), variant.0);
        Ok(Self {
            id: usize::MAX,
            ir,
            views,
            fast_ir: OnceLock::new(),
            variant,
            needs_cooperation,
            spins,
            definition,
        })
    }

    /// Gives the kernel the next [`id`](Self::id).
    pub fn numbered(self) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        Self { id: COUNT.fetch_add(1, Relaxed), ..self }
    }

    /// The kernel's number in this process, counted from zero with no gaps.
    #[inline]
    pub fn id(&self) -> usize {
        self.id
    }

    /// Whether the kernel's programs wait for each other, and so must all run at once.
    #[inline]
    pub fn needs_cooperation(&self) -> bool {
        self.needs_cooperation
    }

    /// The IR, before any pass has run.
    pub fn ir(&self) -> &ir::Kernel {
        &self.ir
    }

    /// The IR of the kernel's [fast variant](fast_variant), if it has one.
    pub fn fast_ir(&self) -> Option<&ir::Kernel> {
        self.fast_ir.get_or_init(|| self.fast_variant_of(&self.ir)).as_ref()
    }

    /// The fast variant of `ir`, which [`staged_as`](Self::staged_as) has returned.
    pub fn fast_variant_of(&self, ir: &ir::Kernel) -> Option<ir::Kernel> {
        fast_variant(ir, &self.views)
    }

    /// Whether the kernel has a hand-written loop that only another program can end.
    pub fn spins(&self) -> bool {
        !self.spins.is_empty()
    }

    /// The log lines and probes that the kernel was staged with.
    pub fn variant(&self) -> Variant {
        self.variant
    }

    /// The IR that the kernel would have with other log settings.
    pub fn staged_as(&self, variant: Variant) -> Result<ir::Kernel, StagingError> {
        Ok(finish_staging(self.definition.record(variant)?.builder.finish(), variant.0))
    }
}

impl Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.ir.name).field(&self.ir.specialization).finish()
    }
}

/// A kernel with its grid and arguments, ready to be queued.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Launch<'a> {
    pub kernel: &'static Kernel,
    /// Within [`MAX_GRID`](iris_ir::abi::MAX_GRID). It may be empty.
    pub grid: [u32; 3],
    pub cooperative: bool,
    /// One word for each of the IR's parameters.
    pub args: &'a [u64],
    /// The line that launched the kernel.
    pub caller: &'static panic::Location<'static>,
}

impl Launch<'_> {
    /// Runs the plain function for `programs` of the grid, up to the first that faults.
    ///
    /// # Safety
    /// The arguments' memory must be mapped in this process, and `environment` must describe it. The thread needs
    /// [`STACK_BYTES`] of stack.
    pub unsafe fn run_reference(
        &self,
        environment: &Environment,
        running: &LaunchObserver<'_>,
        mut programs: Range<u64>,
    ) -> Result<(), ReferenceFault> {
        static RUNS: AtomicU64 = AtomicU64::new(1);
        let (Self { kernel: Kernel { ir, spins, definition, .. }, grid, args, .. }, run) =
            (*self, RUNS.fetch_add(1, Relaxed));
        let [width, height, _] = grid.map(u64::from);
        programs.try_for_each(|number| {
            let id = [number % width, number / width % height, number / width / height].map(|it| it as u32);
            let observer = running.program(number);
            let program = Program {
                environment,
                observer: ptr::from_ref(&observer).cast(),
                run,
                kernel: ir,
                spins,
                id,
                grid,
            };
            // SAFETY: the environment and the observer are borrowed for the whole call.
            unsafe { program.run(|| definition.function.call(&mut ArgumentSource::words(args))) }
        })
    }
}
