//! Finds the process that set a launcher's variables, to tell which of several launchers is the innermost.

use std::fs;

/// A process from which this one descends.
pub(super) struct Ancestor {
    /// As /proc numbers it. Zero if it is outside the PID namespace that /proc shows.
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
        let parent = parent_of("self").unwrap_or_else(std::os::unix::process::parent_id);
        let mut ancestor = Self { pid: parent, generations: 1 };
        while inherited(ancestor.pid)
            && let Some(pid) = parent_of(&ancestor.pid.to_string())
        {
            ancestor = Self { pid, generations: ancestor.generations + 1 };
        }
        ancestor
    }

    /// Tells it from every other process, if it can be seen. Launchers in two containers can have the same pid.
    pub(super) fn identity(&self) -> Option<String> {
        const START_TIME: usize = 19;
        let start_time = || status_field(&self.pid.to_string(), START_TIME).unwrap_or_default();
        (self.pid != 0).then(|| format!("process {} started at {}", self.pid, start_time()))
    }
}

fn parent_of(process: &str) -> Option<u32> {
    const PARENT: usize = 1;
    status_field(process, PARENT)?.parse().ok()
}

/// A field of /proc/PROCESS/stat, counted from the one after the command's name.
fn status_field(process: &str, index: usize) -> Option<String> {
    let status = fs::read(format!("/proc/{process}/stat")).ok()?;
    Some(String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(index)?.into())
}
