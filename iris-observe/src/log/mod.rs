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

#[doc(hidden)]
pub use self::former_names::*;
/// The names that the upper crates still use.
#[allow(missing_docs)]
#[rustfmt::skip]
mod former_names {
    pub use iris_macros::entry;
    pub use crate::__private;
    pub use crate::__private::hook;
    pub use crate::kernel::{DeviceClock, ProgramLocation as Place, Ring, finish_staging, stage_kernel_line, write_kernel_line};
    pub fn kernel_logs(variant: u32, level: super::Level) -> bool { level <= super::Variant(variant).level() }
    pub fn start(options: &crate::Options) -> Result<(), super::Error> { options.start() }
    pub fn start_lines(options: &crate::Options) -> Result<(), super::Error> { options.start_lines() }
    pub fn start_timeline(options: &crate::Options) -> Result<(), super::Error> { options.start_timeline() }
    pub fn warn_of_idle_settings(options: &crate::Options, origin: super::Origin) { options.warn_if_ineffective(origin) }
    impl super::Origin {
        pub const fn new(world: u64, rank: usize, size: usize) -> Self { super::origin_of(world, rank, size) }
    }
    impl super::History {
        pub fn count(&self) -> u64 { super::call_count(self) }
        pub fn latest(&self, most: u64) -> impl Iterator<Item = (u64, &'static str, &'static std::panic::Location<'static>)> { super::latest_calls(self, most) }
    }
}
