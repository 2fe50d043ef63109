//! Memory accesses, the programs that made them, and which pairs of them conflict.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iris_ir::ir::Scope;

use super::clock::{Clock, Epoch};
use super::event::{AccessKind, SourceLine, Work};

/// One program of a launch. All its accesses share this.
pub(super) struct Program {
    pub rank: usize,
    pub work: Arc<Work>,
    /// The tick at which the program finished, or zero while it runs.
    pub last_tick: AtomicU64,
}

/// The access that one source line of a program made between two releases. All the elements it touched share this.
pub(super) struct Access {
    pub program: Arc<Program>,
    pub epoch: Epoch,
    /// The number of the event that first made the access.
    pub serial: u64,
    pub kind: AccessKind,
    pub site: SourceLine,
}

impl Access {
    pub fn rank(&self) -> usize {
        self.program.rank
    }

    /// Whether two accesses of different programs race unless one happens before the other.
    fn conflicts_with(&self, other: &Self) -> bool {
        let is_atomic_for_both = |kind: AccessKind| match kind.scope() {
            Some(Scope::System) => true,
            Some(Scope::Device) => self.rank() == other.rank(),
            Some(Scope::Program) | None => false,
        };
        (self.kind.may_write() || other.kind.may_write())
            && !(is_atomic_for_both(self.kind) && is_atomic_for_both(other.kind))
    }

    /// Whether this access happens before what `program` does next, when its vector clock is `clock`.
    pub fn precedes(&self, program: &Arc<Program>, clock: &Clock) -> bool {
        Arc::ptr_eq(program, &self.program) || clock.covers(self.epoch)
    }
}

/// The access that is being checked, and its vector clock.
#[derive(Clone, Copy)]
pub(super) struct CurrentAccess<'a> {
    pub access: &'a Arc<Access>,
    pub clock: &'a Clock,
}

impl CurrentAccess<'_> {
    pub fn follows(self, earlier: &Access) -> bool {
        earlier.precedes(&self.access.program, self.clock)
    }
}

/// The reads and atomic operations on some elements since their last plain write.
///
/// An access is dropped once another subsumes it: whatever would race with the first also races with the second.
#[derive(Clone, Default)]
pub(super) struct AccessSet(Vec<Group>);

/// Accesses of one launch that have the same conflicts, sorted by program. A group is never empty.
type Group = Vec<Arc<Access>>;

impl AccessSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An access that races with `current`.
    pub fn racing(&self, current: CurrentAccess<'_>) -> Option<&Arc<Access>> {
        let may_race = |group: &&Group| {
            let Epoch { stream, launch, .. } = group[0].epoch;
            group[0].conflicts_with(current.access) && current.clock.finished(stream) <= launch
        };
        self.0.iter().filter(may_race).flatten().find(|earlier| !current.follows(earlier))
    }

    pub fn add(&mut self, current: CurrentAccess<'_>) {
        let access = current.access;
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
        } else if last.program.last_tick.load(Relaxed) == last.epoch.tick {
            // Its program finished without releasing `last`. Only the launch's end orders it, so it subsumes the rest.
            group.drain(..group.len() - 1);
            return;
        } else if current.follows(last) {
            group.pop();
        }
        match group.binary_search_by_key(&access.epoch.program, |earlier| earlier.epoch.program) {
            Ok(index) => group[index] = access.clone(),
            Err(index) => group.insert(index, access.clone()),
        }
    }
}
