//! Accesses, the programs that made them, and which pairs of them conflict.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iris_ir::ir::Scope;

use super::clock::{Clock, Epoch};
use super::event::{Kind, Site, Work};

pub(super) struct Launch {
    pub rank: usize,
    /// The stream's index in clocks.
    pub stream: usize,
    /// How many launches the stream had begun before it.
    pub number: u64,
    pub work: Work,
}

pub(super) struct Program {
    pub launch: Arc<Launch>,
    pub number: u64,
    /// Zero until it finishes.
    pub last_tick: AtomicU64,
}

/// What one line of a program did between two releases. Any number of elements share it.
pub(super) struct Access {
    pub program: Arc<Program>,
    pub epoch: Epoch,
    /// The number of the event that first made it.
    pub serial: u64,
    pub kind: Kind,
    pub site: Site,
}

impl Access {
    pub fn rank(&self) -> usize {
        self.program.launch.rank
    }

    /// Whether the two race unless one happens before the other, given that they are of different programs.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let reaches = |kind: Kind| match kind.scope() {
            Some(Scope::System) => true,
            Some(Scope::Device) => self.rank() == other.rank(),
            Some(Scope::Program) | None => false,
        };
        (self.kind.may_write() || other.kind.may_write()) && !(reaches(self.kind) && reaches(other.kind))
    }

    /// Whether its program finished with no release after it, so that only the launch's end can order it.
    fn is_never_released(&self) -> bool {
        self.program.last_tick.load(Relaxed) == self.epoch.tick
    }
}

/// An access that is being made, and what happens before it.
#[derive(Clone, Copy)]
pub(super) struct Now<'a> {
    pub access: &'a Arc<Access>,
    pub clock: &'a Clock,
}

impl Now<'_> {
    pub fn follows(self, earlier: &Access) -> bool {
        Arc::ptr_eq(&self.access.program, &earlier.program) || self.clock.covers(earlier.epoch)
    }
}

/// Reads and atomic operations on the same elements. It forgets those that another stands for: whatever races with
/// a forgotten one races with one that is kept.
#[derive(Clone, Default)]
pub(super) struct Accesses(Vec<Group>);

/// Accesses of one launch that conflict with the same others, in order of program. It is never empty.
type Group = Vec<Arc<Access>>;

impl Accesses {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn racing(&self, now: Now<'_>) -> Option<&Arc<Access>> {
        for group in &self.0 {
            let Epoch { stream, launch, .. } = group[0].epoch;
            if group[0].conflicts_with(now.access)
                && now.clock.finished(stream) <= launch
                && let Some(earlier) = group.iter().find(|earlier| !now.follows(earlier))
            {
                return Some(earlier);
            }
        }
        None
    }

    pub fn add(&mut self, now: Now<'_>) {
        let access = now.access;
        let class = |of: &Access| (of.epoch.stream, of.kind.may_write(), of.kind.scope());
        let Some(group) = self.0.iter_mut().find(|group| class(&group[0]) == class(access)) else {
            self.0.reserve_exact(1);
            return self.0.push(vec![access.clone()]);
        };
        let last = &group[group.len() - 1];
        if last.epoch.launch < access.epoch.launch {
            group.clear();
        } else if last.epoch.launch > access.epoch.launch {
            return;
        } else if last.is_never_released() {
            group.drain(..group.len() - 1);
            return;
        } else if now.follows(last) {
            group.pop();
        }
        match group.binary_search_by_key(&access.epoch.program, |earlier| earlier.epoch.program) {
            Ok(index) => group[index] = access.clone(),
            Err(index) => group.insert(index, access.clone()),
        }
    }
}
