//! Log lines, and the hooks that launches and other entry points carry.
//!
//! Iris writes its lines itself, and also gives them to the application's `tracing` subscriber, if there is one,
//! under the targets `iris::MODULE`. It never installs a subscriber.

#[doc(hidden)]
pub use iris_observe::log::{__private, enabled, hook};
pub use iris_observe::log::{
    Artifact, Error, History, Level, LevelFilter, Logs, Module, Origin, ParseLogsError, RankFilter, Source,
    entry, line, set_logs,
};

use crate::settings::Settings;

/// Applies the settings of logs, artifacts and the timeline to this process, and opens their files.
///
/// Every world does this as it starts. A program that launches ranks can call it first, so that a bad path is reported
/// once, and so that worlds which follow one another share one timeline.
pub fn start(settings: &Settings) -> Result<(), Error> {
    iris_observe::log::start(&settings.observe())
}
