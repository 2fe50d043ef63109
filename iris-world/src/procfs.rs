//! Reads what /proc says of a process, which is named by its pid or by `self`.

use std::fmt::Display;
use std::fs;

use rustix::process::Signal;

/// The fields of /proc/PID/stat that Iris needs.
pub(crate) struct Stat {
    /// `Z` for a zombie, and `T` or `t` for a stopped process.
    pub state: char,
    pub parent: u32,
    /// The process group. A kernel thread's is 0.
    pub group: i32,
    pub start_time: u64,
    ignored_signals: u64,
}

impl Stat {
    /// `None` if the process has gone, or cannot be seen.
    pub fn of(process: impl Display) -> Option<Self> {
        let text = fs::read(format!("/proc/{process}/stat")).ok()?;
        let text = String::from_utf8_lossy(&text);
        // The command's name comes before these, in parentheses, and may hold any character.
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_whitespace().collect();
        Some(Self {
            state: fields.first()?.parse().ok()?,
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            start_time: fields.get(19)?.parse().ok()?,
            ignored_signals: fields.get(30)?.parse().ok()?,
        })
    }
}

/// Whether `process` ignores `signal`, which must not be a real-time signal. A process inherits that from its parent.
pub(crate) fn ignores(process: impl Display, signal: Signal) -> bool {
    Stat::of(process).is_some_and(|stat| stat.ignored_signals & (1 << (signal.as_raw() - 1)) != 0)
}
