//! The processes that ranks have started. The program that does the work may be one, behind a shell or another wrapper.

use std::fs;

use rustix::process::{Pid, Signal};

use super::signals;

/// The members of a job's process group, other than its leader.
pub(super) struct Descendants {
    group: Pid,
    excused: Vec<Pid>,
    /// While this one lives, there is no need to list the host's processes.
    last_seen: Option<Pid>,
}

impl Descendants {
    /// Those that may act on `signal`, which is about to be sent.
    pub(super) fn before(signal: Signal, group: Pid) -> Self {
        let mut all = Self { group, excused: Vec::new(), last_seen: None };
        // A shell makes its background commands ignore Ctrl-C, so they would use up the whole grace.
        if signal == Signal::INT {
            all.excused = all.list().filter(|pid| signals::is_ignored_by(pid.as_raw_pid(), signal)).collect();
        }
        all
    }

    pub(super) fn any_lives(&mut self) -> bool {
        self.last_seen = self.last_seen.filter(|&pid| self.counts(pid)).or_else(|| self.list().next());
        self.last_seen.is_some()
    }

    fn list(&self) -> impl Iterator<Item = Pid> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        pids.filter(|&pid| self.counts(pid))
    }

    fn counts(&self, pid: Pid) -> bool {
        // Not `getpgid`: the group of a kernel thread is 0, which a `Pid` cannot hold.
        let status = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let mut fields = status.rsplit_once(')').unwrap_or_default().1.split_whitespace();
        let (state, group) = (fields.next(), fields.nth(1).and_then(|group| group.parse().ok()));
        // In a container, nobody may ever reap an orphan.
        let is_live_member = group == Some(self.group.as_raw_pid()) && state != Some("Z");
        is_live_member && pid != self.group && !self.excused.contains(&pid)
    }
}
