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
mod profiler;
mod ranges;
mod recorder;

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bitfield_struct::bitfield;
use iris_base::monotonic_ns;
use tracing::level_filters::STATIC_MAX_LEVEL;

pub(crate) use annotation::{Annotation, Grid};
pub use drift::{ClockReading, correct_drift};
pub use ranges::{NO_RANGE, Range, open_range};
pub(crate) use recorder::{Event, KernelEvent, record};
pub use recorder::{append, flush, set_host};

use crate::log::{self, Level, Origin};
#[doc(inline)]
pub use crate::range;

/// The version of the trace's layout: its `metadata.iris_trace_version`.
pub const FORMAT_VERSION: u32 = 1;

/// How much detail the timeline records.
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

/// Where ranges go, and in what detail. It is zero while the timeline is off.
#[bitfield(u8)]
struct State {
    to_file: bool,
    to_profilers: bool,
    is_detailed: bool,
    #[bits(5)]
    __: u8,
}

static STATE: AtomicU8 = AtomicU8::new(0);

impl State {
    fn current() -> Self {
        Self(STATE.load(Relaxed))
    }

    /// Whether kernels record their remote operations and waits.
    fn traces_kernels(self) -> bool {
        self.to_file() && self.is_detailed()
    }
}

/// Whether a trace file or a profiler takes ranges.
#[inline(always)]
pub fn is_on() -> bool {
    Level::DEBUG <= STATIC_MAX_LEVEL && STATE.load(Relaxed) != 0
}

/// Sends later ranges to any attached profilers, and to the file at `trace`.
pub(crate) fn start(trace: Option<&Path>, level: AnnotationLevel) -> Result<(), log::Error> {
    if Level::DEBUG > STATIC_MAX_LEVEL {
        return trace.map_or(Ok(()), |_| Err(log::Error::TimelineCompiledOut));
    }
    let is_detailed = level == AnnotationLevel::Detailed;
    recorder::set_file(trace, is_detailed)?;
    let state = State::new().with_to_file(trace.is_some()).with_to_profilers(!profiler::PROFILERS.is_empty());
    let state = state.with_is_detailed(is_detailed && state.0 != 0);
    STATE.store(state.0, Relaxed);
    log::set_timeline(
        is_on().then_some(log::TimelineLink { has_probes: state.traces_kernels(), mark_error }),
    );
    Ok(())
}

/// Puts an error on a rank's timeline. It also flushes the trace, since the process may be about to end.
fn mark_error(origin: Origin, message: fmt::Arguments<'_>) {
    if State::current().to_file() {
        let (at, value) = (monotonic_ns(), log::text_of(message).into());
        record(origin, Event::Mark { at, name: "error", key: "message", value });
        flush();
    }
}

/// Marks where a rank's kernels dropped records, so that a reader of the trace knows that it is incomplete.
pub(crate) fn mark_dropped(origin: Origin, count: u64) {
    if State::current().traces_kernels() {
        record(
            origin,
            Event::Mark { at: monotonic_ns(), name: "dropped", key: "count", value: count.into() },
        );
    }
}
