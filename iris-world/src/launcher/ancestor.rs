//! Finds the process that set a launcher's variables, to tell which of several launchers is the innermost.

use std::fs;

use crate::procfs::Stat;

/// A process from which this one descends.
pub(super) struct Ancestor {
    /// The pid in /proc, or zero if the process is outside the PID namespace that /proc shows.
    pid: u32,
    pub(super) generations: usize,
}

impl Ancestor {
    /// The nearest ancestor that is not known to have inherited this process's values of `variables`.
    pub(super) fn that_set(variables: impl Iterator<Item = &'static str>) -> Self {
        let entries: Vec<_> =
            variables.filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?))).collect();
        let inherited = |pid: u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            let has =
                |entry: &String| environment.split(|&byte| byte == 0).any(|other| other == entry.as_bytes());
            entries.iter().all(has)
        };
        let parent = Stat::of("self").map_or_else(std::os::unix::process::parent_id, |stat| stat.parent);
        let mut ancestor = Self { pid: parent, generations: 1 };
        while inherited(ancestor.pid)
            && let Some(stat) = Stat::of(ancestor.pid)
        {
            ancestor = Self { pid: stat.parent, generations: ancestor.generations + 1 };
        }
        ancestor
    }

    /// A text that is unique to this process, if it can be seen. A pid is not: two containers can have the same one.
    pub(super) fn identity(&self) -> Option<String> {
        let start_time = || Stat::of(self.pid).map_or(0, |stat| stat.start_time);
        (self.pid != 0).then(|| format!("process {} started at {}", self.pid, start_time()))
    }
}
