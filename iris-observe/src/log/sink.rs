//! Iris's own output: stderr, and a file for each rank.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::{Artifact, Level, Module, Origin, config, file_limit};

/// Writes `message`, if the module's level lets it through.
#[cold]
pub fn write(level: Level, module: Module, origin: Origin, message: fmt::Arguments<'_>) {
    if config::prints(module, level) {
        let label = (module != Module::App).then(|| module.name());
        write_lines(level, label, origin, message);
    }
    if level == Level::ERROR {
        crate::timeline::mark_error(origin, message);
    }
}

/// Writes an artifact, if it is on.
pub fn write_artifact(artifact: Artifact, origin: Origin, text: &str) {
    if config::prints_artifact(artifact) {
        write_lines(Level::DEBUG, Some(artifact.name()), origin, format_args!("{text}"));
        let (artifact, rank, world_size) = (artifact.name(), origin.rank(), origin.world_size());
        tracing::debug!(target: "iris::artifact", artifact, rank, world_size, "{text}");
    }
}

/// Unlike `to_string`, this does not panic if a value's formatting reports an error.
pub fn text_of(arguments: fmt::Arguments<'_>) -> String {
    let mut text = String::new();
    let _ = fmt::write(&mut text, arguments);
    text
}

/// Gives each line of `text` the prefix and a write of its own. A log that cannot be written is not worth a rank's
/// life, so the other log says so, once, and the rank carries on.
fn write_lines(level: Level, label: Option<&str>, origin: Origin, text: fmt::Arguments<'_>) {
    let (to_stderr, path) = {
        let config = config::current();
        let rank = origin.rank();
        let path =
            config.folder.as_ref().zip(rank).map(|(folder, rank)| folder.join(format!("rank-{rank}.log")));
        (level == Level::ERROR || rank.is_none_or(|rank| config.ranks.passes(rank)), path)
    };
    if !to_stderr && path.is_none() {
        return;
    }
    // Formatted before any lock is taken: an argument's `Debug` may log or panic.
    let lines = with_prefixes(level, label, origin, &text_of(text));
    let complaint = |text: String| with_prefixes(Level::WARN, None, origin, &text);
    if to_stderr
        && let Err(error) = send(&lines, io::stderr().lock())
        && let Some(path) = &path
        && is_first_failure(Destination::Stderr)
    {
        let _ =
            append(&complaint(format!("cannot write to stderr, so lines are missing there: {error}")), path);
    }
    if let Some(path) = &path
        && let Err(error) = append(&lines, path)
        && is_first_failure(Destination::File(path.clone()))
    {
        let text = format!("cannot write {}, so lines are missing there: {error}", path.display());
        let _ = send(&complaint(text), io::stderr().lock());
    }
}

fn with_prefixes(level: Level, label: Option<&str>, origin: Origin, text: &str) -> Vec<String> {
    let label = label.map(|label| format!(" [{label}]")).unwrap_or_default();
    let prefix =
        format!("{} {:5} [Iris] [{origin}]{label}", jiff::Zoned::now().strftime("%T"), level.as_str());
    text.trim_end_matches('\n').split('\n').map(|line| format!("{prefix} {line}\n")).collect()
}

fn send(lines: &[String], mut out: impl Write) -> io::Result<()> {
    file_limit::survive(|| lines.iter().try_for_each(|line| out.write_all(line.as_bytes())))
}

fn append(lines: &[String], path: &Path) -> io::Result<()> {
    send(lines, File::options().create(true).append(true).open(path)?)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Destination {
    Stderr,
    File(PathBuf),
}

fn is_first_failure(destination: Destination) -> bool {
    static FAILED: Mutex<BTreeSet<Destination>> = Mutex::new(BTreeSet::new());
    FAILED.lock().unwrap_or_else(PoisonError::into_inner).insert(destination)
}
