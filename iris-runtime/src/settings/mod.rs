//! Everything that can be set from the environment or in code.

mod parse;
mod with;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use iris_compiler::{Compiler, Target};
use iris_ir::passes::Optimize;

pub(crate) use parse::timeout as parse_timeout;
#[doc(hidden)]
pub use parse::{size as parse_size, time as parse_time};

use iris_device::{Allocator, DeviceKind};
use iris_observe::log::{LevelFilter, Logs, RankFilter};
use iris_observe::timeline::AnnotationLevel;

/// How Iris runs. Each field names the variable that [`Settings::from_env`] reads it from.
///
/// Logs and the timeline belong to the process: the world that started last sets them for all.
///
/// ```
/// use iris_runtime::Settings;
///
/// let settings = Settings::from_env()?.with_heap_size(64 << 20);
/// # Ok::<(), iris_runtime::settings::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// `IRIS_DEVICE`. `None` picks the GPU if there is one, else `cpu`.
    pub device: Option<DeviceKind>,
    /// `IRIS_THREADS`: each rank's threads on `cpu`. `None` divides the host's cores among its ranks.
    pub threads: Option<NonZeroUsize>,
    /// `IRIS_HEAP_SIZE`: the bytes of each rank's symmetric heap.
    pub heap_size: usize,
    /// `IRIS_ALLOCATOR`.
    pub allocator: Allocator,
    /// `IRIS_TIMEOUT`: how long any one wait may last. [`Duration::MAX`], which `off` stands for, sets no limit.
    pub timeout: Duration,
    /// `IRIS_CACHE_DIR`: where compiled kernels are kept. `None` keeps none.
    pub cache_dir: Option<PathBuf>,
    /// `IRIS_CACHE_SIZE`: the most bytes of kernels in the cache. [`usize::MAX`], which `off` stands for, sets no limit.
    pub cache_size: usize,
    /// `IRIS_LLVM`: a libLLVM to use in place of the Rust toolchain's.
    pub llvm: Option<PathBuf>,
    /// `IRIS_LLD`: a linker to use in place of the Rust toolchain's.
    pub lld: Option<PathBuf>,
    /// `IRIS_BUNDLE`: a file of kernels that were [compiled ahead of time](crate::bundle).
    pub bundle: Option<PathBuf>,
    /// `IRIS_OPTIMIZE`: whether the optional passes run.
    pub optimize: bool,
    /// `IRIS_LOG_LEVEL`: the level of every module that `logs` does not name.
    pub log_level: LevelFilter,
    /// `IRIS_LOGS`: artifacts and levels of modules. Unless empty, it overrides [`set_logs`](crate::set_logs).
    pub logs: Logs,
    /// `IRIS_LOG_RANKS`: whose lines reach stderr. Errors always do.
    pub log_ranks: RankFilter,
    /// `IRIS_LOG_DIR`: a folder in which each rank also appends its lines to `rank-N.log`.
    pub log_dir: Option<PathBuf>,
    /// `IRIS_KERNEL_ARTIFACTS_DIR`: a folder for every stage of every launched kernel.
    pub kernel_artifacts_dir: Option<PathBuf>,
    /// `IRIS_DUMP_TARGETS`: targets whose artifacts are wanted besides those of the device's own.
    pub dump_targets: Vec<Target>,
    /// `IRIS_TRACE`: the file for a timeline of all ranks.
    pub trace: Option<PathBuf>,
    /// `IRIS_TRACE_ANNOTATION_LEVEL`.
    pub trace_annotation_level: AnnotationLevel,
}

/// A variable whose value Iris cannot use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{variable}={value:?}: {problem}")]
#[non_exhaustive]
pub struct Error {
    /// The variable's name.
    pub variable: &'static str,
    /// Its value, shortened if long.
    pub value: String,
    /// What is wrong, and what would do.
    pub problem: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            threads: None,
            heap_size: 1 << 30,
            allocator: Allocator::Fixed,
            timeout: Duration::from_secs(30 * 60),
            cache_dir: Compiler::default_cache_dir(),
            cache_size: Compiler::default().cache_size,
            llvm: None,
            lld: None,
            bundle: None,
            optimize: true,
            log_level: LevelFilter::INFO,
            logs: Logs::new(),
            log_ranks: RankFilter::All,
            log_dir: None,
            kernel_artifacts_dir: None,
            dump_targets: Vec::new(),
            trace: None,
            trace_annotation_level: AnnotationLevel::Basic,
        }
    }
}

impl Settings {
    /// The defaults, overridden by the environment.
    pub fn from_env() -> Result<Self, Error> {
        Self::default().with_env()
    }

    /// These settings, overridden by the environment. An empty variable counts as unset.
    pub fn with_env(self) -> Result<Self, Error> {
        self.with_variables(&|name| std::env::var_os(name))
    }

    fn with_variables(self, lookup: &dyn Fn(&str) -> Option<OsString>) -> Result<Self, Error> {
        let env = Variables(lookup);
        Ok(Self {
            device: env.parse("IRIS_DEVICE", parse::named)?.or(self.device),
            threads: env.parse("IRIS_THREADS", parse::threads)?.or(self.threads),
            heap_size: env.parse("IRIS_HEAP_SIZE", parse::heap_size)?.unwrap_or(self.heap_size),
            allocator: env.parse("IRIS_ALLOCATOR", parse::named)?.unwrap_or(self.allocator),
            timeout: env.parse("IRIS_TIMEOUT", parse::timeout)?.unwrap_or(self.timeout),
            cache_dir: env.path_or_off("IRIS_CACHE_DIR", self.cache_dir)?,
            cache_size: env.parse("IRIS_CACHE_SIZE", parse::cache_size)?.unwrap_or(self.cache_size),
            llvm: env.path("IRIS_LLVM").or(self.llvm),
            lld: env.path("IRIS_LLD").or(self.lld),
            bundle: env.path_or_off("IRIS_BUNDLE", self.bundle)?,
            optimize: env.parse("IRIS_OPTIMIZE", parse::switch)?.unwrap_or(self.optimize),
            log_level: env.parse("IRIS_LOG_LEVEL", iris_observe::log::parse_level)?.unwrap_or(self.log_level),
            logs: env.parse("IRIS_LOGS", parse::named)?.unwrap_or(self.logs),
            log_ranks: env.parse("IRIS_LOG_RANKS", parse::ranks)?.unwrap_or(self.log_ranks),
            log_dir: env.path_or_off("IRIS_LOG_DIR", self.log_dir)?,
            kernel_artifacts_dir: env.path_or_off("IRIS_KERNEL_ARTIFACTS_DIR", self.kernel_artifacts_dir)?,
            dump_targets: env.parse("IRIS_DUMP_TARGETS", parse::targets)?.unwrap_or(self.dump_targets),
            trace: env.path_or_off("IRIS_TRACE", self.trace)?,
            trace_annotation_level: env
                .parse("IRIS_TRACE_ANNOTATION_LEVEL", parse::annotation_level)?
                .unwrap_or(self.trace_annotation_level),
        })
    }

    /// A compiler with these settings.
    #[doc(hidden)]
    pub fn compiler(&self) -> Compiler {
        Compiler {
            llvm: self.llvm.clone(),
            lld: self.lld.clone(),
            cache_dir: self.cache_dir.clone(),
            cache_size: self.cache_size,
            optimize: if self.optimize { Optimize::On } else { Optimize::Off },
        }
    }

    /// The part that logs, artifacts and the timeline act on.
    pub(crate) fn observe(&self) -> iris_observe::Options {
        iris_observe::Options {
            log_level: self.log_level,
            logs: self.logs.clone(),
            log_ranks: self.log_ranks.clone(),
            log_dir: self.log_dir.clone(),
            kernel_artifacts_dir: self.kernel_artifacts_dir.clone(),
            dump_targets: self.dump_targets.clone(),
            trace: self.trace.clone(),
            trace_annotation_level: self.trace_annotation_level,
            compiler: self.compiler(),
        }
    }

    /// Each variable with its value here, as one would type it. An unset one is empty.
    #[doc(hidden)]
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        fn optional(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).unwrap_or_default()
        }
        let path = |path: &Option<PathBuf>| optional(path.as_ref().map(|path| path.display()));
        let targets: Vec<_> = self.dump_targets.iter().map(Target::to_string).collect();
        vec![
            ("IRIS_DEVICE", optional(self.device)),
            ("IRIS_THREADS", optional(self.threads)),
            ("IRIS_HEAP_SIZE", parse::exact_size(self.heap_size)),
            ("IRIS_ALLOCATOR", self.allocator.to_string()),
            ("IRIS_TIMEOUT", parse::exact_timeout(self.timeout)),
            ("IRIS_CACHE_DIR", if self.cache_dir.is_some() { path(&self.cache_dir) } else { "off".into() }),
            ("IRIS_CACHE_SIZE", parse::exact_cache_size(self.cache_size)),
            ("IRIS_LLVM", path(&self.llvm)),
            ("IRIS_LLD", path(&self.lld)),
            ("IRIS_BUNDLE", path(&self.bundle)),
            ("IRIS_OPTIMIZE", if self.optimize { "on" } else { "off" }.into()),
            ("IRIS_LOG_LEVEL", self.log_level.to_string()),
            ("IRIS_LOGS", self.logs.to_string()),
            ("IRIS_LOG_RANKS", self.log_ranks.to_string()),
            ("IRIS_LOG_DIR", path(&self.log_dir)),
            ("IRIS_KERNEL_ARTIFACTS_DIR", path(&self.kernel_artifacts_dir)),
            ("IRIS_DUMP_TARGETS", targets.join(",")),
            ("IRIS_TRACE", path(&self.trace)),
            ("IRIS_TRACE_ANNOTATION_LEVEL", self.trace_annotation_level.to_string()),
        ]
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<OsString>);

impl Variables<'_> {
    fn get(&self, variable: &str) -> Option<OsString> {
        self.0(variable).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty())
    }

    fn path(&self, variable: &str) -> Option<PathBuf> {
        self.get(variable).map(PathBuf::from)
    }

    /// A path that switches something on. `off` is then no file's name, and gives `None`.
    fn path_or_off(&self, variable: &'static str, unset: Option<PathBuf>) -> Result<Option<PathBuf>, Error> {
        Ok(match self.parse(variable, parse::is_path)? {
            Some(true) => self.path(variable),
            Some(false) => None,
            None => unset,
        })
    }

    fn parse<T>(
        &self,
        variable: &'static str,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.get(variable) else { return Ok(None) };
        let value = value.to_string_lossy();
        let refuse = |problem| Error { variable, value: value.chars().take(200).collect(), problem };
        parse(value.trim()).map(Some).map_err(refuse)
    }
}

#[cfg(test)]
mod tests;
