//! Log lines: their levels, their origins and their outputs.
//!
//! Iris writes its lines itself, and also sends them to the application's `tracing` subscriber, if there is one.

mod config;
mod error;
mod file_limit;
mod history;
mod line;
mod origin;
mod registry;
mod sink;
mod site;

pub use config::{RankFilter, Variant, enabled, set_logs, variant};
pub(crate) use config::{TimelineLink, configure, prints_artifact, set_timeline};
pub use error::Error;
pub use history::{CallGuard, History, call_count, latest_calls, note_call};
pub use origin::{Origin, Source, origin_of, world_id};
pub use registry::{Artifact, Logs, Module, ParseLogsError, parse_level};
pub(crate) use sink::{text_of, write, write_artifact};
pub use site::{Callsite, SiteNames};
pub use tracing::Level;
pub use tracing::level_filters::LevelFilter;

#[doc(inline)]
pub use crate::{debug, error, info, log_line as line, warn};
