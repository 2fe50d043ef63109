//! The processes that ranks have started. The program that does the work may be one of them, behind a wrapper.

use std::fs;

use rustix::process::{Pid, Signal};

use crate::procfs::{self, Stat};

/// The members of a job's process group, other than its leader.
pub(super) struct Descendants {
    group: Pid,
    /// Members that ignore the signal, so the job does not wait for them.
    ignoring: Vec<Pid>,
    /// While this member lives, there is no need to list the host's processes.
    last_seen: Option<Pid>,
}

impl Descendants {
    /// The members that may act on `signal`, which is about to be sent.
    pub(super) fn before(signal: Signal, group: Pid) -> Self {
        let mut all = Self { group, ignoring: Vec::new(), last_seen: None };
        // A shell makes its background commands ignore Ctrl-C, so they would use up the whole grace.
        if signal == Signal::INT {
            all.ignoring = all.list().filter(|pid| procfs::ignores(pid.as_raw_pid(), signal)).collect();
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
        // `getpgid` cannot return the group 0 of a kernel thread. And in a container, a zombie may never be reaped.
        let is_live_member = Stat::of(pid.as_raw_pid())
            .is_some_and(|stat| stat.group == self.group.as_raw_pid() && stat.state != 'Z');
        is_live_member && pid != self.group && !self.ignoring.contains(&pid)
    }
}
