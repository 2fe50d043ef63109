//! The one lookup of a kernel's code. It tries these places in order:
//!
//! 1. The rank's [`KernelTable`]. A warm launch gets no further.
//! 2. The code that any rank of this process has found.
//! 3. The bundle, if `IRIS_BUNDLE` names one.
//! 4. The [`Compiler`], which tries its disk cache before it compiles.
//!
//! On a GPU and on simt a kernel may also have a [fast variant](fast), which is looked up in the same way.
//!
//! A lookup that was given a [`Recorder`] also adds each kernel to the bundle that `iris bundle` is making.

mod bundle;
mod fast;
mod recorder;
mod tables;

use std::any::Any;
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use iris_compiler::{Compiled, Compiler, Target};
use iris_ir::ir;
use iris_lang::kernel::Kernel;
use iris_observe::artifacts;
use iris_observe::log::{Origin, Source};

pub(crate) use fast::FastArguments;
pub use recorder::{BundleRequest, Recorder};
pub(crate) use tables::{KernelTable, OnceMap};

use crate::error::Result;
use bundle::BundleFile;

/// A kernel's machine code. Like the kernel, it lives as long as the process.
pub(crate) struct Code {
    pub compiled: Compiled,
    /// The IR that it was compiled from. Code from a bundle may log less than the kernel asks for.
    pub ir: Cow<'static, ir::Kernel>,
    /// The module that each device has made of this code, by the device's ordinal.
    modules: OnceMap<i32, &'static (dyn Any + Send + Sync)>,
}

impl Code {
    /// The code as loaded onto one device, which is a GPU's ordinal or 0 for the host. Only the first rank to ask
    /// calls `load`.
    pub fn load_once<M: Any + Send + Sync>(
        &self,
        device: i32,
        load: impl FnOnce() -> Result<&'static M>,
    ) -> Result<&'static M> {
        let module = self.modules.get_or_try_make(device, || Ok(load()?))?;
        Ok(module.downcast_ref().expect("only one backend loads the code of a target"))
    }
}

/// The code that this process has found with one compiler and one bundle. Ranks that are threads share it.
struct Store {
    compiler: Compiler,
    bundle: Option<BundleFile>,
    /// By the kernel's id and the target.
    code: OnceMap<(usize, Target), &'static Code>,
    /// The same for fast variants. `None` if the kernel has none, or the bundle lacks it.
    fast_code: OnceMap<(usize, Target), Option<&'static Code>>,
}

/// One rank's lookup.
pub(crate) struct CodeLookup {
    store: &'static Store,
    origin: Origin,
    observe: iris_observe::Options,
    recorder: Option<&'static Recorder>,
    /// How many of the rank's threads are compiling a kernel, or waiting for another rank to compile one.
    compiling: AtomicUsize,
}

impl CodeLookup {
    /// Fails if the bundle cannot be read.
    pub fn new(
        origin: Origin,
        observe: iris_observe::Options,
        bundle: Option<PathBuf>,
        recorder: Option<&'static Recorder>,
    ) -> Result<Self> {
        static STORES: OnceMap<(Compiler, Option<PathBuf>), &Store> = OnceMap::new();
        let compiler = observe.compiler.clone();
        let store = STORES.get_or_try_make((compiler.clone(), bundle.clone()), || {
            let bundle = bundle.map(BundleFile::read).transpose()?;
            Ok(Box::leak(Box::new(Store {
                compiler,
                bundle,
                code: OnceMap::new(),
                fast_code: OnceMap::new(),
            })))
        })?;
        Ok(Self { store, origin, observe, recorder, compiling: AtomicUsize::new(0) })
    }

    /// The code of `kernel`'s general variant for `target`.
    pub fn find(&self, kernel: &'static Kernel, target: Target) -> Result<&'static Code> {
        let make = || Ok(&*Box::leak(Box::new(self.compile(kernel, target)?)));
        self.while_compiling(|| self.store.code.get_or_try_make((kernel.id(), target), make))
    }

    /// The IR of `kernel`'s fast variant, if it has one for `target`.
    pub fn fast_ir(&self, kernel: &'static Kernel, target: Target) -> Option<&'static ir::Kernel> {
        self.store.compiler.makes_fast_variants(target).then(|| kernel.fast_ir())?
    }

    /// The code of that variant. If there is a bundle, the code comes from there or not at all.
    pub fn find_fast(&self, kernel: &'static Kernel, target: Target) -> Result<Option<&'static Code>> {
        let Some(ir) = self.fast_ir(kernel, target) else { return Ok(None) };
        let make = || Ok(self.compile_fast(ir, target)?.map(|code| &*Box::leak(Box::new(code))));
        self.while_compiling(|| self.store.fast_code.get_or_try_make((kernel.id(), target), make))
    }

    /// The code of the general variant and of the fast one, which are compiled side by side.
    pub fn find_both(
        &self,
        kernel: &'static Kernel,
        target: Target,
    ) -> Result<(&'static Code, Option<&'static Code>)> {
        let find_fast = || self.find_fast(kernel, target);
        let general = thread::scope(|scope| {
            // The result is looked up below, which also covers a thread that could not start.
            if self.fast_ir(kernel, target).is_some() {
                drop(thread::Builder::new().name("iris-variant".into()).spawn_scoped(scope, find_fast));
            }
            self.find(kernel, target)
        })?;
        Ok((general, find_fast()?))
    }

    fn while_compiling<T>(&self, work: impl FnOnce() -> T) -> T {
        self.compiling.fetch_add(1, Relaxed);
        let outcome = work();
        self.compiling.fetch_sub(1, Relaxed);
        outcome
    }

    /// The target that the application should choose its kernels for, on a device whose own target is `device`. With a
    /// bundle that is the bundle's target, so that the application launches the kernels that the bundle has.
    pub fn target_to_tune_for(&self, device: Option<Target>) -> Option<Target> {
        let bundled = || self.store.bundle.as_ref()?.best_target(device?);
        self.recorder.map(Recorder::target).or_else(bundled).or(device)
    }

    /// Adds `kernel` to the bundle that is being recorded, if one is.
    #[inline]
    pub fn record(&self, kernel: &Kernel) -> Result<()> {
        self.recorder.map_or(Ok(()), |recorder| recorder.record(kernel))
    }

    /// Records `kernel` and writes the artifacts of one variant, before this rank first launches that. The reference
    /// device has no `code`.
    pub fn note_prepared(&self, kernel: &Kernel, grid: Option<[u32; 3]>, code: Option<&Code>) -> Result<()> {
        self.record(kernel)?;
        let ir = code.map(|code| &*code.ir).filter(|ir| !ir.facts.is_empty()).unwrap_or(kernel.ir());
        Ok(artifacts::prepared(&self.observe, self.origin, ir, grid, code.map(|code| &code.compiled))?)
    }

    /// The IR of the code with this fingerprint. A fault carries only numbers, and the IR has its line and its cause.
    pub fn ir_of(&self, fingerprint: u64) -> Option<&'static ir::Kernel> {
        let is_wanted = |code: &&Code| code.compiled.fingerprint == fingerprint;
        let fast = || self.store.fast_code.find(|code| code.as_ref().is_some_and(is_wanted))?;
        self.store.code.find(is_wanted).or_else(fast).map(|code| &*code.ir)
    }

    /// Whether a thread of this rank is waiting for the compiler.
    pub fn is_compiling(&self) -> bool {
        self.compiling.load(Relaxed) > 0
    }

    #[track_caller]
    fn compile(&self, kernel: &'static Kernel, target: Target) -> Result<Code> {
        let _hook = iris_observe::hook!(
            entry Compile, DEBUG, self, "compile",
            "kernel" => format_args!("{}", kernel.ir().name), "target" => format_args!("{target}"),
        );
        let Store { compiler, bundle, .. } = self.store;
        let (compiled, ir) = match bundle {
            Some(bundle) => bundle.find_or_compile(kernel, target, compiler, self.origin)?,
            None => (compiler.compile(kernel.ir(), target)?, Cow::Borrowed(kernel.ir())),
        };
        Ok(Code { compiled, ir, modules: OnceMap::new() })
    }

    #[track_caller]
    fn compile_fast(&self, ir: &'static ir::Kernel, target: Target) -> Result<Option<Code>> {
        let _hook = iris_observe::hook!(
            entry Compile, DEBUG, self, "compile",
            "kernel" => format_args!("{} (fast)", ir.name), "target" => format_args!("{target}"),
        );
        let compiled = match &self.store.bundle {
            Some(bundle) => bundle.find(ir, target),
            None => Some(self.store.compiler.compile(ir, target)?),
        };
        Ok(compiled.map(|compiled| Code { compiled, ir: Cow::Borrowed(ir), modules: OnceMap::new() }))
    }
}

impl Source for CodeLookup {
    fn origin(&self) -> Origin {
        self.origin
    }
}
