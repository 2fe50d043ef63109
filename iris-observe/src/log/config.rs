//! The process's log settings, and the one word that tells every hook whether anyone listens.
//!
//! That word is `tracing`'s own: the most verbose level of all subscribers that exist, installed or not. Iris
//! raises it by keeping subscribers that it never installs, so one load covers its own output, the timeline, and
//! whatever the application installs, globally or for a scope, before or after Iris starts.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard};

use tracing::level_filters::STATIC_MAX_LEVEL;
use tracing::{Dispatch, Event, Metadata, Subscriber, span};

use super::{Artifact, Level, LevelFilter, Logs, Module};
use crate::{Options, timeline};

/// Whether anyone might want what happens at `level`.
#[inline(always)]
pub fn enabled(level: Level) -> bool {
    level <= STATIC_MAX_LEVEL && level <= LevelFilter::current()
}

/// Stands for the settings that change a kernel's IR. A kernel is staged once for each value.
#[inline(always)]
pub fn variant() -> u32 {
    VARIANT.load(Relaxed)
}

/// Sets artifacts and the levels of modules for the whole process, at once, in place of those set here before.
/// `IRIS_LOGS` overrides it.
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

impl RankFilter {
    pub(super) fn passes(&self, rank: usize) -> bool {
        match self {
            Self::All => true,
            Self::Only(ranks) => ranks.contains(&rank),
        }
    }
}

impl fmt::Display for RankFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Only(ranks) => {
                f.write_str(&ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
            }
        }
    }
}

pub(super) struct Config {
    level: LevelFilter,
    from_settings: Logs,
    from_code: Logs,
    pub ranks: RankFilter,
    pub folder: Option<PathBuf>,
}

static CONFIG: RwLock<Config> = RwLock::new(Config {
    level: LevelFilter::INFO,
    from_settings: Logs::new(),
    from_code: Logs::new(),
    ranks: RankFilter::All,
    folder: None,
});

/// Each module's verbosity, copied out of [`CONFIG`] so that a hook which only the timeline wants takes no lock.
static VERBOSITY: [AtomicU8; Module::ALL.len()] = [const { AtomicU8::new(0) }; Module::ALL.len()];
static GATE: AtomicU8 = AtomicU8::new(0);
static VARIANT: AtomicU32 = AtomicU32::new(Variant::DEFAULT.0);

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

/// The verbosity of kernels' own lines, and a bit for the timeline's probes.
#[derive(Clone, Copy)]
pub struct Variant(pub u32);

impl Variant {
    pub const DEFAULT: Self = Self(3);
    pub const LOUDEST: Self = Self(5 | Self::PROBES);
    const PROBES: u32 = 8;

    fn new(level: LevelFilter, probes: bool) -> Self {
        Self(u32::from(verbosity(level)) | if probes { Self::PROBES } else { 0 })
    }

    pub fn level(self) -> LevelFilter {
        FILTERS[(self.0 % Self::PROBES) as usize].min(STATIC_MAX_LEVEL)
    }

    pub fn has_probes(self) -> bool {
        self.0 & Self::PROBES != 0
    }

    /// This one, and then each that says only part of what it says.
    pub fn and_quieter(self) -> impl Iterator<Item = Self> {
        (0..=self.0).rev().filter(move |other| other % Self::PROBES <= self.0 % Self::PROBES).map(Self)
    }
}

impl Config {
    fn logs(&self) -> &Logs {
        if self.from_settings == Logs::new() { &self.from_code } else { &self.from_settings }
    }
}

pub(super) fn current() -> RwLockReadGuard<'static, Config> {
    CONFIG.read().unwrap_or_else(PoisonError::into_inner)
}

/// Whether Iris's own output takes lines of `module` at `level`.
pub(super) fn prints(module: Module, level: Level) -> bool {
    verbosity(level) <= VERBOSITY[module as usize].load(Relaxed)
}

pub fn prints_artifact(artifact: Artifact) -> bool {
    current().logs().has(artifact)
}

pub(super) fn apply(settings: &Options, folder: Option<PathBuf>) {
    update(|config| {
        config.level = settings.log_level;
        config.from_settings = settings.logs.clone();
        config.ranks = settings.log_ranks.clone();
        config.folder = folder;
    });
}

pub(super) fn follow_timeline() {
    update(|_| {});
}

fn update(change: impl FnOnce(&mut Config)) {
    let mut config = CONFIG.write().unwrap_or_else(PoisonError::into_inner);
    change(&mut config);
    let mut gate = if timeline::is_on() { verbosity(Level::TRACE) } else { 0 };
    for &module in Module::ALL {
        let level = verbosity(config.logs().level_of(module).unwrap_or(config.level));
        VERBOSITY[module as usize].store(level, Relaxed);
        gate = gate.max(level);
    }
    let in_kernels = FILTERS[usize::from(VERBOSITY[Module::Kernel as usize].load(Relaxed))];
    VARIANT.store(Variant::new(in_kernels, timeline::traces_kernels()).0, Relaxed);
    let moved = GATE.swap(gate, Relaxed) != gate;
    drop(config);
    if moved {
        // Two, since with only one `tracing` would ask the thread's default subscriber in its place.
        static GATEKEEPERS: LazyLock<[Dispatch; 2]> = LazyLock::new(|| [Gatekeeper; 2].map(Dispatch::new));
        LazyLock::force(&GATEKEEPERS);
        tracing::callsite::rebuild_interest_cache();
    }
}

/// A subscriber that only announces a level.
#[derive(Clone, Copy)]
struct Gatekeeper;

impl Subscriber for Gatekeeper {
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
