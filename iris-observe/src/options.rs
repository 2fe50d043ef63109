//! The settings that this crate acts on, and how they take effect.

use std::path::{self, PathBuf};

use iris_compiler::{Compiler, Target};

use crate::log::{self, Artifact, Error, LevelFilter, Logs, Origin, RankFilter};
use crate::timeline::{self, AnnotationLevel};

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
    /// The compiler that produces the artifacts.
    pub compiler: Compiler,
}

impl Options {
    /// Applies the options to this process, and opens their files.
    pub fn start(&self) -> Result<(), Error> {
        // The levels come first, so that the timeline can warn.
        self.start_lines()?;
        self.start_timeline()
    }

    /// Applies all but the timeline's options.
    pub fn start_lines(&self) -> Result<(), Error> {
        create_folder("IRIS_KERNEL_ARTIFACTS_DIR", &self.kernel_artifacts_dir)?;
        let folder = create_folder("IRIS_LOG_DIR", &self.log_dir)?;
        log::configure(self.log_level, self.logs.clone(), self.log_ranks.clone(), folder);
        Ok(())
    }

    /// Applies the timeline's options.
    pub fn start_timeline(&self) -> Result<(), Error> {
        timeline::start(self.trace.as_deref(), self.trace_annotation_level)
    }

    /// On rank 0, warns of options that cannot have their intended effect.
    pub fn warn_if_ineffective(&self, origin: Origin) {
        let (Some(0), Some(size)) = (origin.rank(), origin.world_size()) else { return };
        // A line with no rank passes the rank filter.
        let origin = Origin::UNKNOWN;
        if let RankFilter::Only(ranks) = &self.log_ranks
            && let Some(rank) = ranks.range(size..).next()
        {
            log::warn!(origin, World, "IRIS_LOG_RANKS names rank {rank}, but the world has {size}");
        }
        let is_logged = Artifact::ALL.iter().any(|&artifact| log::prints_artifact(artifact));
        if !self.dump_targets.is_empty() && self.kernel_artifacts_dir.is_none() && !is_logged {
            let remedy = "set IRIS_KERNEL_ARTIFACTS_DIR too, or IRIS_LOGS=asm";
            log::warn!(origin, Compile, "IRIS_DUMP_TARGETS shows nothing by itself: {remedy}");
        }
    }
}

/// Creates the folder that `variable` names, if any. Checks that files can be written in it, and returns its full path.
fn create_folder(variable: &'static str, folder: &Option<PathBuf>) -> Result<Option<PathBuf>, Error> {
    let Some(folder) = folder else { return Ok(None) };
    std::fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempfile_in(folder))
        .and_then(|_| path::absolute(folder).map(Some))
        .map_err(Error::unwritable(variable, folder))
}
