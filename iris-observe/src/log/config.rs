//! The process's log settings, and the gate: the one word that tells every hook whether anyone listens.
//!
//! The gate is `tracing`'s own global: the most verbose level of all subscribers that exist, installed or not. Iris
//! raises it by creating subscribers that it never installs. So one load covers Iris's own output, the timeline, and
//! any subscriber that the application installs, globally or for a scope, before or after Iris starts.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use itertools::Itertools;
use parking_lot::RwLock;
use tracing::level_filters::STATIC_MAX_LEVEL;
use tracing::{Dispatch, Event, Metadata, Subscriber, span};

use super::{Artifact, Level, LevelFilter, Logs, Module, Origin};

/// Whether anyone might listen at `level`.
#[inline(always)]
pub fn enabled(level: Level) -> bool {
    level <= STATIC_MAX_LEVEL && level <= LevelFilter::current()
}

/// The [`Variant`] that the current settings select.
#[inline(always)]
pub fn variant() -> u32 {
    VARIANT.load(Relaxed)
}

/// Sets the logged artifacts and the levels of modules for the whole process. It takes effect immediately, and replaces
/// any earlier call. `IRIS_LOGS` overrides it.
///
/// ```
/// use iris_runtime::log::{Artifact, Logs};
///
/// iris_runtime::set_logs(Logs::new().artifact(Artifact::IrPostFusion));
/// ```
pub fn set_logs(logs: Logs) {
    update(|config| config.from_code = logs);
}

/// Whose lines reach stderr.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RankFilter {
    /// Every rank's.
    #[default]
    All,
    /// Only these ranks'.
    Only(BTreeSet<usize>),
}

impl fmt::Display for RankFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Only(ranks) => write!(f, "{}", ranks.iter().format(",")),
        }
    }
}

pub(super) struct Config {
    level: LevelFilter,
    from_settings: Logs,
    from_code: Logs,
    pub ranks: RankFilter,
    pub folder: Option<PathBuf>,
    /// Set while the timeline is on.
    pub timeline: Option<TimelineLink>,
}

/// What the log needs from the timeline, which is built on top of it.
#[derive(Clone, Copy)]
pub(crate) struct TimelineLink {
    pub has_probes: bool,
    pub mark_error: fn(Origin, fmt::Arguments<'_>),
}

pub(super) static CONFIG: RwLock<Config> = RwLock::new(Config {
    level: LevelFilter::INFO,
    from_settings: Logs::new(),
    from_code: Logs::new(),
    ranks: RankFilter::All,
    folder: None,
    timeline: None,
});

/// Each module's verbosity. It is copied out of [`CONFIG`], so that a hook which only the timeline wants takes no lock.
static VERBOSITY: [AtomicU8; Module::ALL.len()] = [const { AtomicU8::new(0) }; Module::ALL.len()];
/// The verbosity that the [`LevelHint`] announces.
static GATE: AtomicU8 = AtomicU8::new(0);
static VARIANT: AtomicU32 = AtomicU32::new(Variant::DEFAULT.0);

/// A verbosity is an index of this list.
const FILTERS: [LevelFilter; 6] = [
    LevelFilter::OFF,
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];

fn verbosity(level: impl Into<LevelFilter>) -> u8 {
    let level = level.into();
    FILTERS.iter().filter(|&&filter| filter < level).count() as u8
}

/// The settings that change a kernel's IR: the verbosity of its log lines, and a bit for the timeline's probes. A
/// kernel is staged once for each variant that it is launched with.
#[derive(Clone, Copy)]
pub struct Variant(pub u32);

impl Variant {
    /// Lines up to INFO, and no probes.
    pub const DEFAULT: Self = Self(3);
    /// Every line, and probes.
    pub const LOUDEST: Self = Self(5 | Self::PROBES);
    const PROBES: u32 = 8;

    /// The most verbose level of the lines that the kernel keeps.
    pub fn level(self) -> LevelFilter {
        FILTERS[(self.0 % Self::PROBES) as usize].min(STATIC_MAX_LEVEL)
    }

    pub(crate) fn has_probes(self) -> bool {
        self.0 & Self::PROBES != 0
    }

    /// This variant, and then each one that records only a subset of its lines and probes.
    pub fn and_quieter(self) -> impl Iterator<Item = Self> {
        (0..=self.0).rev().filter(move |other| other % Self::PROBES <= self.0 % Self::PROBES).map(Self)
    }
}

impl Config {
    fn logs(&self) -> &Logs {
        if self.from_settings == Logs::new() { &self.from_code } else { &self.from_settings }
    }
}

/// Whether Iris's own output takes lines of `module` at `level`.
pub(super) fn prints(module: Module, level: Level) -> bool {
    verbosity(level) <= VERBOSITY[module as usize].load(Relaxed)
}

pub(crate) fn prints_artifact(artifact: Artifact) -> bool {
    CONFIG.read().logs().artifacts[artifact as usize]
}

pub(crate) fn configure(level: LevelFilter, logs: Logs, ranks: RankFilter, folder: Option<PathBuf>) {
    update(|config| {
        (config.level, config.from_settings, config.ranks, config.folder) = (level, logs, ranks, folder)
    });
}

pub(crate) fn set_timeline(timeline: Option<TimelineLink>) {
    update(|config| config.timeline = timeline);
}

/// Changes the configuration, and then all the words that are derived from it.
fn update(change: impl FnOnce(&mut Config)) {
    let mut config = CONFIG.write();
    change(&mut config);
    let mut gate = config.timeline.map_or(0, |_| verbosity(Level::TRACE));
    for module in Module::ALL {
        let level = verbosity(config.logs().levels[*module as usize].unwrap_or(config.level));
        VERBOSITY[*module as usize].store(level, Relaxed);
        gate = gate.max(level);
    }
    let probes =
        if config.timeline.is_some_and(|timeline| timeline.has_probes) { Variant::PROBES } else { 0 };
    VARIANT.store(u32::from(VERBOSITY[Module::Kernel as usize].load(Relaxed)) | probes, Relaxed);
    let has_changed = GATE.swap(gate, Relaxed) != gate;
    drop(config);
    if has_changed {
        // There are two, because when only one subscriber exists `tracing` asks the thread's default one instead.
        static HINTS: LazyLock<[Dispatch; 2]> = LazyLock::new(|| [LevelHint; 2].map(Dispatch::new));
        LazyLock::force(&HINTS);
        tracing::callsite::rebuild_interest_cache();
    }
}

/// A subscriber that takes no events, and only tells `tracing` the most verbose level that Iris wants.
#[derive(Clone, Copy)]
struct LevelHint;

impl Subscriber for LevelHint {
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(FILTERS[usize::from(GATE.load(Relaxed))])
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
