//! The one lookup of a kernel's code: in memory, then in the bundle, then in the disk cache, and last by compiling.
//!
//! While `iris bundle` runs the program, the lookup also records each kernel that it is asked for.

mod bundle;
mod recorder;
mod tables;

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use iris_compiler::host::Module;
use iris_compiler::{Bundle, Compiled, Compiler, Target};
use iris_ir::ir;
use iris_lang::kernel::Kernel;
use iris_observe::artifacts;
use iris_observe::log::{Origin, Source};

pub use recorder::BundleRequest;
pub(crate) use tables::{KernelTable, OnceMap};

use crate::error::Result;
use tables::TryOnce;

/// A kernel's machine code. Like the kernel, it lives as long as the process.
pub(crate) struct Code {
    pub compiled: Compiled,
    /// The IR that it was compiled from. Code from a bundle may log less than the kernel asks for.
    pub ir: Cow<'static, ir::Kernel>,
    /// The code loaded into this process, if it is for the host.
    module: TryOnce<Module>,
}

/// The code that this process has found with one compiler and one bundle. Ranks that are threads share it.
struct Store {
    compiler: Compiler,
    bundle: Option<(PathBuf, Bundle)>,
    code: OnceMap<(usize, Target), &'static Code>,
}

/// One rank's lookup.
pub(crate) struct CodeLookup {
    store: &'static Store,
    origin: Origin,
    observe: iris_observe::Options,
    recorder: Option<&'static BundleRequest>,
    /// How many of the rank's threads are compiling a kernel, or waiting for another rank to compile one.
    compiling: AtomicUsize,
}

impl CodeLookup {
    /// Fails if the bundle cannot be read.
    pub fn new(
        origin: Origin,
        observe: iris_observe::Options,
        bundle: Option<PathBuf>,
        recorder: Option<&'static BundleRequest>,
    ) -> Result<Self> {
        static STORES: LazyLock<OnceMap<(Compiler, Option<PathBuf>), &Store>> =
            LazyLock::new(OnceMap::default);
        let compiler = observe.compiler.clone();
        let store = STORES.get_or_try_make((compiler.clone(), bundle.clone()), || {
            let bundle = bundle.map(|path| Bundle::read(&path).map(|bundle| (path, bundle))).transpose()?;
            Ok(Box::leak(Box::new(Store { compiler, bundle, code: OnceMap::default() })))
        })?;
        Ok(Self { store, origin, observe, recorder, compiling: AtomicUsize::new(0) })
    }

    /// The code of `kernel` for `target`.
    pub fn find(&self, kernel: &'static Kernel, target: Target) -> Result<&'static Code> {
        self.compiling.fetch_add(1, Relaxed);
        let make = || Ok(&*Box::leak(Box::new(self.compile(kernel, target)?)));
        let code = self.store.code.get_or_try_make((kernel.id(), target), make);
        self.compiling.fetch_sub(1, Relaxed);
        code
    }

    /// Records `kernel` and writes its artifacts, before this rank first launches it. The reference device has no `code`.
    pub fn note_prepared(&self, kernel: &Kernel, grid: Option<[u32; 3]>, code: Option<&Code>) -> Result<()> {
        self.recorder.map_or(Ok(()), |recorder| recorder.record(kernel))?;
        let compiled = code.map(|code| &code.compiled);
        Ok(artifacts::prepared(&self.observe, self.origin, kernel.ir(), grid, compiled)?)
    }

    /// Loads host code, once in a process. With a folder for artifacts it is loaded from a file there, so that
    /// profilers can find its symbols.
    pub fn load_on_host(&self, code: &'static Code) -> Result<&'static Module> {
        // SAFETY: the code is the compiler's, fresh or from a file whose checksum has been checked.
        code.module.get_or_try_make(|| unsafe {
            match &self.observe.kernel_artifacts_dir {
                Some(folder) => Ok(Module::load_through(&code.compiled, &folder.join("objects"))?),
                None => Ok(Module::load(&code.compiled)?),
            }
        })
    }

    /// The IR of the code with this fingerprint, which names the place and the cause of a fault.
    pub fn ir_of(&self, fingerprint: u64) -> Option<&'static ir::Kernel> {
        self.store.code.find(|code| code.compiled.fingerprint == fingerprint).map(|code| &*code.ir)
    }

    /// Whether a thread of this rank is waiting for the compiler.
    pub fn is_compiling(&self) -> bool {
        self.compiling.load(Relaxed) > 0
    }

    #[iris::log::entry(
        module = Compile,
        skip(kernel, target),
        fields(kernel = format_args!("{}", kernel.ir().name), target = format_args!("{target}")),
    )]
    fn compile(&self, kernel: &'static Kernel, target: Target) -> Result<Code> {
        let Store { compiler, bundle, .. } = self.store;
        let (compiled, ir) = match bundle {
            Some((path, bundle)) => bundle::code_for(kernel, target, path, bundle, compiler, self.origin)?,
            None => (compiler.compile(kernel.ir(), target)?, Cow::Borrowed(kernel.ir())),
        };
        Ok(Code { compiled, ir, module: TryOnce::default() })
    }
}

impl Source for CodeLookup {
    fn origin(&self) -> Origin {
        self.origin
    }
}
