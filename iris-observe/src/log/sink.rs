//! Iris's own output: stderr, and a file for each rank.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::config::{self, CONFIG};
use super::{Artifact, Level, Module, Origin, RankFilter, file_limit};

/// Writes `message` if the module's level allows it. An error also marks the timeline.
#[cold]
pub(crate) fn write(level: Level, module: Module, origin: Origin, message: fmt::Arguments<'_>) {
    if config::prints(module, level) {
        write_lines(level, (module != Module::App).then(|| module.name()), origin, message);
    }
    if let Some(timeline) = (level == Level::ERROR).then(|| CONFIG.read().timeline).flatten() {
        (timeline.mark_error)(origin, message);
    }
}

/// Writes an artifact, if it is on.
pub(crate) fn write_artifact(artifact: Artifact, origin: Origin, text: &str) {
    if config::prints_artifact(artifact) {
        write_lines(Level::DEBUG, Some(artifact.name()), origin, format_args!("{text}"));
        let (artifact, rank, world_size) = (artifact.name(), origin.rank(), origin.world_size());
        tracing::debug!(target: "iris::artifact", artifact, rank, world_size, "{text}");
    }
}

/// Unlike `to_string`, this does not panic if a value's formatting returns an error.
pub(crate) fn text_of(arguments: fmt::Arguments<'_>) -> String {
    let mut text = String::new();
    let _ = fmt::write(&mut text, arguments);
    text
}

/// Writes `text` to stderr and to the rank's file. If one of them fails, the rank carries on, and the other gets one
/// warning.
fn write_lines(level: Level, label: Option<&str>, origin: Origin, text: fmt::Arguments<'_>) {
    /// The outputs whose failure has been reported. `None` is stderr.
    static FAILED: Mutex<BTreeSet<Option<PathBuf>>> = Mutex::new(BTreeSet::new());

    let (config, rank) = (CONFIG.read(), origin.rank());
    let path = config.folder.as_ref().zip(rank).map(|(folder, rank)| folder.join(format!("rank-{rank}.log")));
    let to_stderr = match (&config.ranks, rank) {
        (RankFilter::Only(ranks), Some(rank)) => level == Level::ERROR || ranks.contains(&rank),
        _ => true,
    };
    // No lock may be held while the text is formatted, because an argument's `Debug` may log or panic.
    drop(config);
    if !to_stderr && path.is_none() {
        return;
    }
    let lines = with_prefixes(level, label, origin, &text_of(text));
    let warning = |text: String| with_prefixes(Level::WARN, None, origin, &text);
    if to_stderr
        && let Err(error) = send(&lines, io::stderr().lock())
        && let Some(path) = &path
        && FAILED.lock().insert(None)
    {
        let _ =
            append(&warning(format!("cannot write to stderr, so lines are missing there: {error}")), path);
    }
    if let Some(path) = &path
        && let Err(error) = append(&lines, path)
        && FAILED.lock().insert(Some(path.clone()))
    {
        let text = format!("cannot write {}, so lines are missing there: {error}", path.display());
        let _ = send(&warning(text), io::stderr().lock());
    }
}

fn with_prefixes(level: Level, label: Option<&str>, origin: Origin, text: &str) -> Vec<String> {
    let label = label.map(|label| format!(" [{label}]")).unwrap_or_default();
    let prefix =
        format!("{} {:5} [Iris] [{origin}]{label}", jiff::Zoned::now().strftime("%T"), level.as_str());
    text.trim_end_matches('\n').split('\n').map(|line| format!("{prefix} {line}\n")).collect()
}

/// Each line is one write, so that the lines of different ranks do not mix.
fn send(lines: &[String], mut out: impl Write) -> io::Result<()> {
    file_limit::survive(|| lines.iter().try_for_each(|line| out.write_all(line.as_bytes())))
}

fn append(lines: &[String], path: &Path) -> io::Result<()> {
    send(lines, File::options().create(true).append(true).open(path)?)
}
