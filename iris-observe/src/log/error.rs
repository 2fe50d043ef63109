//! The errors of this crate.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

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
    /// `IRIS_TRACE` names a file that is not a trace.
    #[error(
        "IRIS_TRACE names {}, which is not a trace that Iris wrote. Name another file, or delete that one",
        path.display()
    )]
    NotATrace {
        /// The file, which is left unchanged.
        path: PathBuf,
    },
    /// The compiler cannot produce an artifact that [`capture`](crate::artifacts::capture) was asked for.
    #[error("cannot capture the artifacts of {kernel}: {cause}")]
    NotCaptured {
        /// The kernel, with its generic arguments.
        kernel: String,
        /// What the compiler said.
        cause: String,
    },
    /// A trace was asked for, but the hooks were compiled out of the program.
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
