//! Log lines, and the hooks that launches and other entry points carry.
//!
//! Iris writes its lines itself, and also gives them to the application's `tracing` subscriber, if there is one,
//! under the targets `iris::MODULE`. It never installs a subscriber.

mod config;
mod file_limit;
mod history;
mod hook;
mod kernel_line;
mod line;
mod origin;
mod registry;
mod ring;
mod sink;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use config::{RankFilter, set_logs};
#[doc(hidden)]
pub use config::{enabled, variant};
/// Makes a function an entry point: each call is logged with its arguments, and has a `tracing` span and a range on
/// the timeline. While nobody listens, that costs one load and one branch.
///
/// A call of one of Iris's own modules also enters the rank's history, which the report of a hang shows.
///
/// The first parameter is the [`Source`], and the others are logged. The options:
///
/// | Option | Meaning |
/// |---|---|
/// | `module = Heap` | the [`Module`]; by default `App` |
/// | `level = "info"` | by default `"debug"` |
/// | `name = "…"` | by default the function's |
/// | `source = expression` | the rank, if the first parameter is not a [`Source`] |
/// | `skip(a, b)` | parameters to leave out |
/// | `fields(key = expression)` | more to log, evaluated only if someone listens |
///
/// ```
/// #[iris::log::entry(skip(weights), fields(count = weights.len()))]
/// fn step(ctx: &impl iris::log::Source, epoch: u32, weights: &[f32]) {}
/// # extern crate iris_runtime as iris;
/// # fn main() {}
/// ```
pub use iris_macros::entry;
pub use origin::{Origin, Source};
pub use registry::{Artifact, Logs, Module, ParseLogsError, parse_level};
pub use tracing::Level;
pub use tracing::level_filters::LevelFilter;

pub use crate::{__iris_debug as debug, __iris_error as error, __iris_info as info, __iris_warning as warn};
#[doc(hidden)]
pub use crate::{__iris_hook as hook, __iris_line as line};
pub use config::{Variant, prints_artifact};
pub use history::History;
pub use hook::{Call, Grid};
pub use kernel_line::{Place, kernel_logs, stage_kernel_line, write_kernel_line};
pub use ring::{DeviceClock, Ring, finish_staging};
pub use sink::{text_of, write, write_artifact};

use crate::Options;

/// What the macros' expansions use.
#[doc(hidden)]
pub mod __private {
    pub use tracing;

    pub use super::history::{History, Noted, note};
    pub use super::hook::{Describe, Guard, Site, ViaDebug, ViaTypeName};
    pub use super::sink::write;
}

/// Applies the settings of logs, artifacts and the timeline to this process, and opens their files.
///
/// Every world does this as it starts. A program that launches ranks does too, so that a bad path is reported
/// once, and so that worlds which follow one another share one timeline.
#[doc(hidden)]
pub fn start(settings: &Options) -> Result<(), Error> {
    // The levels come first, so that the timeline can warn.
    start_lines(settings)?;
    start_timeline(settings)
}

/// As [`start`], but for the timeline.
pub fn start_lines(settings: &Options) -> Result<(), Error> {
    let folder = |variable, path: &Option<PathBuf>| {
        path.as_ref().map(|path| writable_folder(variable, path)).transpose()
    };
    folder("IRIS_KERNEL_ARTIFACTS_DIR", &settings.kernel_artifacts_dir)?;
    config::apply(settings, folder("IRIS_LOG_DIR", &settings.log_dir)?);
    Ok(())
}

pub fn start_timeline(settings: &Options) -> Result<(), Error> {
    crate::timeline::start(settings)?;
    config::follow_timeline();
    Ok(())
}

/// Says once for a world which settings cannot have the effect that they were given for.
pub fn warn_of_idle_settings(settings: &Options, origin: Origin) {
    let (Some(0), Some(world_size)) = (origin.rank(), origin.world_size()) else { return };
    // With no rank, the line passes the filter.
    if let RankFilter::Only(ranks) = &settings.log_ranks
        && let Some(rank) = ranks.range(world_size..).next()
    {
        crate::log::warn!(
            Origin::UNKNOWN,
            World,
            "IRIS_LOG_RANKS names rank {rank}, but the world has {world_size}"
        );
    }
    if !settings.dump_targets.is_empty()
        && settings.kernel_artifacts_dir.is_none()
        && !Artifact::ALL.iter().any(|&artifact| prints_artifact(artifact))
    {
        crate::log::warn!(
            Origin::UNKNOWN,
            Compile,
            "IRIS_DUMP_TARGETS shows nothing by itself: set IRIS_KERNEL_ARTIFACTS_DIR too, or IRIS_LOGS=asm"
        );
    }
}

/// Why logs, artifacts or the timeline cannot be written.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A path in the settings cannot be written.
    #[error("cannot write {}: {cause}. Set {variable} to a place that can be written", path.display())]
    Unwritable {
        /// The variable that names the path.
        variable: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: Arc<io::Error>,
    },
    /// `IRIS_TRACE` names a file that holds something else.
    #[error(
        "IRIS_TRACE names {}, which is not a trace that Iris wrote. Name another file, or delete that one",
        path.display()
    )]
    NotATrace {
        /// The file, which has been left as it was.
        path: PathBuf,
    },
    /// A stage of a kernel that [`capture`](crate::artifacts::capture) was asked for cannot be made.
    #[error("cannot capture the artifacts of {kernel}: {cause}")]
    NotCaptured {
        /// The kernel, with its generic arguments.
        kernel: String,
        /// What the compiler said.
        cause: String,
    },
    /// A trace was asked for, but the hooks are not in the program.
    #[error(
        "IRIS_TRACE is set, but a `max_level_*` feature of `tracing` compiled the timeline out of this program. Unset \
         it, or build with a level of `debug` or more"
    )]
    TimelineCompiledOut,
}

impl From<Error> for iris_base::Failure {
    fn from(error: Error) -> Self {
        Self::new(error)
    }
}

impl Error {
    pub(crate) fn unwritable(variable: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Unwritable { variable, path: path.into(), cause: cause.into() }
    }
}

/// Makes the folder that `variable` names, checks that it takes files, and gives its absolute path.
fn writable_folder(variable: &'static str, path: &Path) -> Result<PathBuf, Error> {
    std::fs::create_dir_all(path)
        .and_then(|()| tempfile::tempfile_in(path))
        .and_then(|_| std::path::absolute(path))
        .map_err(Error::unwritable(variable, path))
}
