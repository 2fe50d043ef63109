//! Iris's own output: stderr, and a file for each rank.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};

use super::{Artifact, Level, Module, Origin, config};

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
pub(crate) fn write_artifact(artifact: Artifact, origin: Origin, text: &str) {
    if config::prints_artifact(artifact) {
        write_lines(Level::DEBUG, Some(artifact.name()), origin, format_args!("{text}"));
        let (artifact, rank, world_size) = (artifact.name(), origin.rank(), origin.world_size());
        tracing::debug!(target: "iris::artifact", artifact, rank, world_size, "{text}");
    }
}

/// Unlike `to_string`, this does not panic if a value's formatting reports an error.
pub(crate) fn text_of(arguments: fmt::Arguments<'_>) -> String {
    let mut text = String::new();
    let _ = fmt::write(&mut text, arguments);
    text
}

/// Gives each line of `text` the prefix and a write of its own. A log that cannot be written is not worth a rank's
/// life, so errors are dropped.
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
    let formatted = text_of(text);
    let label = label.map(|label| format!(" [{label}]")).unwrap_or_default();
    let prefix =
        format!("{} {:5} [Iris] [{origin}]{label}", jiff::Zoned::now().strftime("%T"), level.as_str());
    let lines = || formatted.trim_end_matches('\n').split('\n').map(|line| format!("{prefix} {line}\n"));
    let send = |out: &mut dyn Write| lines().try_for_each(|line| out.write_all(line.as_bytes()));
    if to_stderr {
        let _ = send(&mut io::stderr().lock());
    }
    if let Some(path) = path {
        let _ = File::options().create(true).append(true).open(path).and_then(|mut file| send(&mut file));
    }
}
