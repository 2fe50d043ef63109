//! Everything that can be set from the environment or in code.

mod parse;
mod table;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use iris_compiler::{Compiler, Target};
use iris_device::{Allocator, DeviceKind};
use iris_ir::passes::Optimize;
use iris_observe::log::{LevelFilter, Logs, RankFilter, parse_level};
use iris_observe::timeline::AnnotationLevel;

pub(crate) use parse::timeout as parse_timeout;
use parse::*;
#[doc(hidden)]
pub use parse::{size as parse_size, time as parse_time};

table::settings! {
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
        device: Option<DeviceKind> = None;
        "IRIS_DEVICE", optional, show_optional; with_device(impl Into<Option<DeviceKind>>);
        /// `IRIS_THREADS`: each rank's threads on `cpu`. `None` divides the host's cores among its ranks.
        threads: Option<NonZeroUsize> = None;
        "IRIS_THREADS", threads, show_optional; with_threads(impl Into<Option<NonZeroUsize>>);
        /// `IRIS_HEAP_SIZE`: the bytes of each rank's symmetric heap.
        heap_size: usize = 1 << 30;
        "IRIS_HEAP_SIZE", heap_size, show_size; with_heap_size(usize);
        /// `IRIS_ALLOCATOR`: how the heap gets its memory.
        allocator: Allocator = Allocator::Fixed;
        "IRIS_ALLOCATOR", named, ToString::to_string; with_allocator(Allocator);
        /// `IRIS_TIMEOUT`: how long any one wait may last. [`Duration::MAX`] (`off`) sets no limit.
        timeout: Duration = Duration::from_secs(30 * 60);
        "IRIS_TIMEOUT", timeout, show_timeout; with_timeout(Duration);
        /// `IRIS_CACHE_DIR`: where compiled kernels are kept. `None` keeps none.
        cache_dir: Option<PathBuf> = Compiler::default_cache_dir();
        "IRIS_CACHE_DIR", path_or_off, show_path_or_off; with_cache_dir(impl Into<PathBuf>) => Some;
        /// `IRIS_CACHE_SIZE`: the most bytes of kernels in the cache. [`usize::MAX`] (`off`) sets no limit.
        cache_size: usize = Compiler::default().cache_size;
        "IRIS_CACHE_SIZE", cache_size, show_cache_size; with_cache_size(usize);
        /// `IRIS_LLVM`: a libLLVM to use in place of the Rust toolchain's.
        llvm: Option<PathBuf> = None;
        "IRIS_LLVM", path, show_path; with_llvm(impl Into<PathBuf>) => Some;
        /// `IRIS_LLD`: a linker to use in place of the Rust toolchain's.
        lld: Option<PathBuf> = None;
        "IRIS_LLD", path, show_path; with_lld(impl Into<PathBuf>) => Some;
        /// `IRIS_BUNDLE`: a file of kernels that were [compiled ahead of time](crate::bundle).
        bundle: Option<PathBuf> = None;
        "IRIS_BUNDLE", path_or_off, show_path; with_bundle(impl Into<PathBuf>) => Some;
        /// `IRIS_OPTIMIZE`: whether the optional passes run.
        optimize: bool = true;
        "IRIS_OPTIMIZE", switch, show_switch; with_optimize(bool);
        /// `IRIS_LOG_LEVEL`: the level of every module that `logs` does not name.
        log_level: LevelFilter = LevelFilter::INFO;
        "IRIS_LOG_LEVEL", parse_level, ToString::to_string; with_log_level(LevelFilter);
        /// `IRIS_LOGS`: artifacts and levels of modules. Unless empty, it overrides [`set_logs`](crate::set_logs).
        logs: Logs = Logs::new();
        "IRIS_LOGS", named, ToString::to_string; with_logs(Logs);
        /// `IRIS_LOG_RANKS`: whose lines reach stderr. Errors always do.
        log_ranks: RankFilter = RankFilter::All;
        "IRIS_LOG_RANKS", ranks, ToString::to_string; with_log_ranks(RankFilter);
        /// `IRIS_LOG_DIR`: a folder in which each rank also appends its lines to `rank-N.log`.
        log_dir: Option<PathBuf> = None;
        "IRIS_LOG_DIR", path_or_off, show_path; with_log_dir(impl Into<PathBuf>) => Some;
        /// `IRIS_KERNEL_ARTIFACTS_DIR`: a folder for every stage of every launched kernel.
        kernel_artifacts_dir: Option<PathBuf> = None;
        "IRIS_KERNEL_ARTIFACTS_DIR", path_or_off, show_path; with_kernel_artifacts_dir(impl Into<PathBuf>) => Some;
        /// `IRIS_DUMP_TARGETS`: targets whose artifacts are wanted besides those of the device's own.
        dump_targets: Vec<Target> = Vec::new();
        "IRIS_DUMP_TARGETS", targets, show_targets; with_dump_targets(impl Into<Vec<Target>>);
        /// `IRIS_TRACE`: the file for a timeline of all ranks.
        trace: Option<PathBuf> = None;
        "IRIS_TRACE", path_or_off, show_path; with_trace(impl Into<PathBuf>) => Some;
        /// `IRIS_TRACE_ANNOTATION_LEVEL`: how much detail the timeline records.
        trace_annotation_level: AnnotationLevel = AnnotationLevel::Basic;
        "IRIS_TRACE_ANNOTATION_LEVEL", annotation_level, ToString::to_string;
        with_trace_annotation_level(AnnotationLevel);
    }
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
    /// What is wrong, and what a valid value looks like.
    pub problem: String,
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

    /// The settings of logs, artifacts and the timeline.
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
}

#[cfg(test)]
mod tests;
