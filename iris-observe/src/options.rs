//! The settings that this crate acts on.

use std::path::PathBuf;

use iris_compiler::{Compiler, Target};

use crate::log::{LevelFilter, Logs, RankFilter};
use crate::timeline::AnnotationLevel;

/// What to log, dump and trace. Each field is the one of the same name in `iris::Settings`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub log_level: LevelFilter,
    pub logs: Logs,
    pub log_ranks: RankFilter,
    pub log_dir: Option<PathBuf>,
    pub kernel_artifacts_dir: Option<PathBuf>,
    pub dump_targets: Vec<Target>,
    pub trace: Option<PathBuf>,
    pub trace_annotation_level: AnnotationLevel,
    /// What prints the artifacts.
    pub compiler: Compiler,
}
