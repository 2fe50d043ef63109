//! Records the kernels of a program that `iris bundle` runs.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::LazyLock;

use iris_compiler::{Bundle, Compiler, Sm, Target};
use iris_lang::kernel::Kernel;
use iris_observe::log::Variant;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::{Result, system_error};

const VARIABLE: &str = "IRIS_BUNDLE_REQUEST";

/// What `iris bundle` asks of a program.
#[derive(Debug, Serialize, Deserialize)]
pub struct BundleRequest {
    /// Where the ranks write each kernel, as a bundle of its own.
    pub folder: PathBuf,
    /// What to compile for.
    pub target: Target,
    /// What to compile with.
    pub compiler: Compiler,
    /// Whether to compile the variants for `debug`, `trace` and the level 1 timeline too.
    pub all_logs: bool,
}

impl BundleRequest {
    /// The name and value of the environment variable that passes this request on. A path must be UTF-8.
    pub fn variable(&self) -> serde_json::Result<(&'static str, String)> {
        Ok((VARIABLE, serde_json::to_string(self)?))
    }

    /// Merges the kernels that the program's ranks have written. There are none if they could not read this request.
    pub fn collect(&self) -> Result<Bundle, Box<dyn std::error::Error>> {
        let mut bundle = Bundle::default();
        for file in self.folder.read_dir()? {
            let path = file?.path();
            if path.extension().is_some_and(|extension| extension == "iris") {
                bundle.merge(Bundle::read(&path)?);
            }
        }
        Ok(bundle)
    }
}

/// The program's side of a [`BundleRequest`]: it compiles each kernel that it is given for the request's target.
pub struct Recorder {
    request: BundleRequest,
    /// The ids of the kernels that this process has recorded.
    recorded: Mutex<BTreeSet<usize>>,
}

impl Recorder {
    /// The recorder for the request that this process was started with, if there is one.
    #[inline]
    pub fn from_env() -> Option<&'static Self> {
        static RECORDER: LazyLock<Option<Recorder>> = LazyLock::new(|| {
            let request = serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
            Some(Recorder { request, recorded: Mutex::default() })
        });
        RECORDER.as_ref()
    }

    /// The target that the program is told it has, so that it picks the same tile sizes as it will there.
    pub(crate) fn target(&self) -> Target {
        self.request.target
    }

    /// Compiles `kernel` and its fast variant for the bundle, unless that has been done.
    pub fn record(&self, kernel: &Kernel) -> Result<()> {
        let mut recorded = self.recorded.lock();
        if !recorded.contains(&kernel.id()) {
            let loudest = if self.request.all_logs { Variant::LOUDEST } else { Variant::DEFAULT };
            // A variant that cannot be staged is skipped: a run that asked for it would fail with or without a bundle.
            for ir in loudest.and_quieter().filter_map(|variant| kernel.staged_as(variant).ok()) {
                self.compile_once(&ir)?;
                if self.request.compiler.makes_fast_variants(self.request.target) {
                    kernel.fast_variant_of(&ir).map_or(Ok(()), |fast| self.compile_once(&fast))?;
                }
            }
            recorded.insert(kernel.id());
        }
        Ok(())
    }

    /// The first process to lock the kernel's file compiles the kernel, and the others wait for the lock.
    fn compile_once(&self, ir: &iris_ir::ir::Kernel) -> Result<()> {
        let BundleRequest { folder, target, compiler, .. } = &self.request;
        let path = folder.join(Bundle::digest(ir)).with_extension("iris");
        let lock = File::create(path.with_extension("lock")).and_then(|file| file.lock().map(|()| file));
        let _lock = lock.map_err(system_error("record a kernel for the bundle"))?;
        if !path.exists() {
            let (mut bundle, compiled) = (Bundle::default(), compiler.compile(ir, *target)?);
            // A bundle also serves later cards, which cannot run Hopper's own instructions. They get Ampere's, unless the
            // kernel is too large for those.
            if compiled.is_architecture_specific()
                && let Ok(portable) = compiler.compile(ir, Target::Nvidia(Sm::Sm80))
            {
                bundle.add(ir, portable);
            }
            bundle.add(ir, compiled);
            bundle.write(&path)?;
        }
        Ok(())
    }
}
