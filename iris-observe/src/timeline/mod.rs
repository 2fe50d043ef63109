//! One timeline of all ranks, for Perfetto and for the vendors' profilers.
//!
//! Launches and other entry points appear on it by themselves. [`range!`] adds the application's own ranges.

mod annotation;
mod arrows;
mod drift;
mod export;
mod file;
mod lock;
mod nvtx;
mod range;
mod recorder;
mod roctx;

use std::fmt;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use tracing::level_filters::STATIC_MAX_LEVEL;

#[doc(inline)]
pub use crate::__iris_range as range;
pub use drift::{ClockReading, correct_drift};
pub use range::Range;
pub use recorder::flush;
pub use recorder::{DeviceEvent, Event, append, now, record, set_host};

use crate::Options;
use crate::log::{self, Level, Origin};

/// The version of the trace's layout: its `metadata.iris_trace_version`.
pub const FORMAT_VERSION: u32 = 1;

/// How much the timeline says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnnotationLevel {
    /// `0`: compact names and a basic payload.
    #[default]
    Basic,
    /// `1`: also arguments, source lines and attributes, and each remote operation and wait inside kernels.
    Detailed,
}

impl fmt::Display for AnnotationLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self as u8).fmt(f)
    }
}

/// Who takes ranges, and in what detail. Zero when nobody does.
static STATE: AtomicU8 = AtomicU8::new(0);
const TO_FILE: u8 = 1;
const TO_PROFILER: u8 = 2;
const DETAILED: u8 = 4;

/// Whether a trace file or a profiler takes ranges.
#[inline(always)]
pub fn is_on() -> bool {
    Level::DEBUG <= STATIC_MAX_LEVEL && STATE.load(Relaxed) != 0
}

/// Whether kernels should record their remote operations and waits.
pub(crate) fn traces_kernels() -> bool {
    is_on() && STATE.load(Relaxed) & (TO_FILE | DETAILED) == TO_FILE | DETAILED
}

pub fn start(settings: &Options) -> Result<(), log::Error> {
    if Level::DEBUG > STATIC_MAX_LEVEL {
        return settings.trace.as_ref().map_or(Ok(()), |_| Err(log::Error::TimelineCompiledOut));
    }
    recorder::direct_to(settings.trace.as_deref(), settings.trace_annotation_level)?;
    let flag = |set: bool, flag: u8| if set { flag } else { 0 };
    let profiler = nvtx::attached().is_some() | roctx::attached().is_some();
    let takers = flag(settings.trace.is_some(), TO_FILE) | flag(profiler, TO_PROFILER);
    let detailed = takers != 0 && settings.trace_annotation_level == AnnotationLevel::Detailed;
    STATE.store(takers | flag(detailed, DETAILED), Relaxed);
    Ok(())
}

/// Puts an error on a rank's timeline, and writes the trace out, since the process may not live long.
pub(crate) fn mark_error(origin: Origin, message: fmt::Arguments<'_>) {
    if STATE.load(Relaxed) & TO_FILE != 0 {
        record(origin, Event::Error { at: now(), message: log::text_of(message) });
        flush();
    }
}

/// Notes that a rank's kernels dropped records, so that whoever reads the trace knows it to be incomplete.
pub(crate) fn mark_dropped(origin: Origin, count: u64) {
    if traces_kernels() {
        record(origin, Event::Dropped { at: now(), count });
    }
}
