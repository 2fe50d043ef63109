//! From a kernel's IR to machine code, by way of the cache.

use std::env;
use std::path::PathBuf;

use inkwell::targets::FileType;
use serde::{Deserialize, Serialize};

use crate::cache::{self, CacheEntry};
use crate::features::Features;
use crate::ir::Kernel;
use crate::llvm::{self, Backend, LibraryFile, Linker, LlvmVersion};
use crate::lower::{Lowered, lower, schedule};
use crate::passes::{self, Model, Optimize, Pass};
use crate::{Compiled, Result, Target};

/// Compiles kernels. It holds only settings, and any number of threads can use it at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Compiler {
    /// The libLLVM to use in place of the Rust toolchain's. A process can open only one.
    pub llvm: Option<PathBuf>,
    /// The linker to use in place of the Rust toolchain's `rust-lld`.
    pub lld: Option<PathBuf>,
    /// Where compiled kernels are kept. With `None`, every call compiles.
    pub cache_dir: Option<PathBuf>,
    /// The limit on the size of the cache, in bytes. Past it, the least recently used kernels are deleted.
    pub cache_size: usize,
    /// Whether to run the optional passes on tile IR, besides those that lowering requires.
    pub optimize: Optimize,
}

impl Default for Compiler {
    fn default() -> Self {
        Self { llvm: None, lld: None, cache_dir: None, cache_size: 1 << 30, optimize: Optimize::default() }
    }
}

impl Compiler {
    /// The usual place for the cache: `iris` in `$XDG_CACHE_HOME`, or in `~/.cache`.
    pub fn default_cache_dir() -> Option<PathBuf> {
        let absolute = |path: &PathBuf| path.is_absolute();
        let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(absolute);
        Some(chosen.or_else(|| Some(env::home_dir().filter(absolute)?.join(".cache")))?.join("iris"))
    }

    /// Compiles `kernel`, unless the cache has it. Only a miss opens LLVM.
    pub fn compile(&self, kernel: &Kernel, target: Target) -> Result<Compiled> {
        let Some(folder) = &self.cache_dir else { return self.build(kernel, target) };
        let library = LibraryFile::find(self.llvm.as_deref())?;
        let inputs = (kernel, self.optimize, library.path.file_name(), library.stamp);
        let entry = CacheEntry::new(folder, target, inputs)?;
        if let Some(compiled) = entry.load() {
            return Ok(compiled);
        }
        let compiled = self.build(kernel, target)?;
        // Failing to store, on a full disk or in a read-only folder, only means compiling again next time.
        let _ = entry.store(&compiled, self.cache_size as u64);
        Ok(compiled)
    }

    /// Whether kernels get [fast variants](crate::passes::fast_variant) for `target`. On a CPU, one thread makes the
    /// tests for a whole tile, and they cost no more than the launch's would.
    pub fn makes_fast_variants(&self, target: Target) -> bool {
        target.model() == Model::Threads && self.optimize == Optimize::On
    }

    /// Opens LLVM now, and returns its path and version.
    pub fn open_llvm(&self) -> Result<(PathBuf, LlvmVersion)> {
        let file = LibraryFile::find(self.llvm.as_deref())?;
        llvm::open(&file).map(|version| (file.path, version))
    }

    /// Runs the linker, which CPU and AMD code needs, and returns its path and version.
    pub fn check_linker(&self) -> Result<(PathBuf, String)> {
        let linker = Linker::find(self.lld.as_deref())?;
        linker.version().map(|version| (linker.path, version))
    }

    /// Fails if [`Compiler::compile`] would refuse the cache's folder.
    pub fn check_cache(&self) -> Result<()> {
        self.cache_dir.as_deref().map_or(Ok(()), cache::check_private)
    }

    fn build(&self, kernel: &Kernel, target: Target) -> Result<Compiled> {
        let fused = self.run_passes(kernel, target, &mut |_, _| {})?;
        let is_ptx = matches!(target, Target::Nvidia(_));
        let format = if is_ptx { FileType::Assembly } else { FileType::Object };
        let mut compiled = self.with_module(kernel, fused, target, move |backend, lowered| {
            Ok(Compiled { code: backend.emit(lowered.module, format)?, ..lowered.compiled })
        })?;
        if !is_ptx {
            compiled.code = Linker::find(self.lld.as_deref())?.link(&compiled.code)?;
        }
        Ok(compiled)
    }

    /// Runs the passes on tile IR, with the pipelines that suit `target`.
    pub(crate) fn run_passes(
        &self,
        kernel: &Kernel,
        target: Target,
        observe: &mut dyn FnMut(Pass, &Kernel),
    ) -> Result<Kernel> {
        Ok(match Features::of(target) {
            Some(features) => {
                passes::run_pipelined(kernel, self.optimize, &|it| schedule(&features, kernel, it), observe)
            }
            None => passes::run(kernel, Model::Loops, self.optimize, observe),
        }?)
    }

    /// Lowers and optimises `fused`, which is `kernel` after the passes, and hands the module to `finish`.
    pub(crate) fn with_module<T: Send + 'static>(
        &self,
        kernel: &Kernel,
        fused: Kernel,
        target: Target,
        finish: impl FnOnce(&Backend, Lowered<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.open_llvm()?;
        let fingerprint = kernel.fingerprint();
        llvm::run_isolated(move |context| {
            let backend = Backend::new(target)?;
            let lowered = lower(context, &fused, fingerprint, target)?;
            backend.optimize(&lowered.module)?;
            finish(&backend, lowered)
        })
    }
}
