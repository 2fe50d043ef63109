//! Log lines, and the hooks that launches and other entry points carry.
//!
//! Iris writes its lines itself, and also sends them to the application's `tracing` subscriber, if there is one,
//! under the targets `iris::MODULE`. It never installs a subscriber.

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
pub use iris_observe::log::{
    Artifact, Error, History, Level, LevelFilter, Logs, Module, Origin, ParseLogsError, RankFilter, Source,
    line, set_logs,
};

use crate::settings::Settings;

/// Applies the settings of logs, artifacts and the timeline to this process, and opens their files.
///
/// Every world does this as it starts. A program that launches ranks can call it first, so that a bad path is reported
/// once, and so that worlds which follow one another share one timeline.
pub fn start(settings: &Settings) -> Result<(), Error> {
    settings.observe().start()
}
