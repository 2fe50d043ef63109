//! Flags: the elements through which atomic operations pass clocks from releases to acquires.
//!
//! A wait that runs late finds a newer value than it waited for, and would acquire more than it is guaranteed. So a
//! flag keeps its last few values, and a wait reads the oldest one that satisfies it and that coherence allows.

use std::collections::VecDeque;
use std::sync::Arc;

use iris_ir::ir::{Ordering, Scope};
use itertools::Itertools;
use parking_lot::Mutex;

use super::access::{Access, CurrentAccess};
use super::clock::Clock;
use super::event::{Atomic, AtomicValue, Effect};
use super::packet::Slot;
use super::report::Race;
use super::signal::{Increment, Take};

/// How many values a flag keeps. Forgetting one can hide a race, but never reports a false one.
const MAX_VERSIONS: usize = 32;

/// Once more programs than this have read a value, the flag forgets the older values instead of listing more readers.
const MAX_READERS: usize = 16;

/// How many of a signal's latest waits are checked against later increments.
const MAX_TAKES: usize = 8;

/// The clocks that have been released into a flag, by scope.
#[derive(Clone, Default)]
pub(super) struct Released {
    system: Clock,
    by_rank: Vec<ReleasedByRank>,
}

#[derive(Clone, Default)]
struct ReleasedByRank {
    rank: usize,
    at_either_scope: Clock,
    /// Lets an acquire at system scope skip what `system` holds too. Joining that twice would walk both clocks.
    at_device_scope: Clock,
}

impl Released {
    fn of_rank(&mut self, rank: usize) -> &mut ReleasedByRank {
        match self.by_rank.iter().position(|released| released.rank == rank) {
            Some(index) => &mut self.by_rank[index],
            None => self.by_rank.push_mut(ReleasedByRank { rank, ..Default::default() }),
        }
    }

    /// Adds the clock that a program of `rank` releases at `scope`.
    pub fn add(&mut self, rank: usize, scope: Scope, clock: &Clock) {
        match scope {
            _ if clock.is_empty() => return,
            Scope::Program => return,
            Scope::Device => self.of_rank(rank).at_device_scope.join(clock),
            Scope::System => self.system.join(clock),
        }
        self.of_rank(rank).at_either_scope.join(clock);
    }

    fn join(&mut self, other: &Self) {
        self.system.join(&other.system);
        for theirs in &other.by_rank {
            let ours = self.of_rank(theirs.rank);
            ours.at_either_scope.join(&theirs.at_either_scope);
            ours.at_device_scope.join(&theirs.at_device_scope);
        }
    }

    /// Models a program of `rank` that acquires these clocks and releases them again, both at system scope.
    fn widen(&mut self, rank: usize) {
        let mut system = std::mem::take(&mut self.system);
        let own = self.of_rank(rank);
        system.join(&own.at_device_scope);
        own.at_either_scope.join(&system);
        self.system = system;
    }

    /// Adds to `clock` what a program of `rank` acquires at `scope`.
    pub fn acquire(&self, rank: usize, scope: Scope, clock: &mut Clock) {
        if scope == Scope::System {
            clock.join(&self.system);
        }
        match (scope, self.by_rank.iter().find(|released| released.rank == rank)) {
            (Scope::System, Some(own)) => clock.join(&own.at_device_scope),
            (Scope::Device, Some(own)) => clock.join(&own.at_either_scope),
            _ => {}
        }
    }
}

/// Elements that atomic operations have written since their last plain write.
#[derive(Clone)]
pub(super) struct Flag {
    /// Oldest first, and never empty.
    versions: VecDeque<Version>,
    /// What waits released as they took from the signal. A read of any version acquires it.
    released_by_takes: Released,
    /// The latest of those waits.
    takes: VecDeque<Arc<Mutex<Take>>>,
    pub packets: Slot,
}

#[derive(Clone, Default)]
struct Version {
    /// Meaningful only if the flag is a single element.
    value: u64,
    /// What the release sequence carries: the writer's release, and those before it back to the last store.
    released: Released,
    /// Set if the write added to the previous value.
    increment: Option<Increment>,
    writer: Option<Arc<Access>>,
    readers: Vec<Arc<Access>>,
}

impl Version {
    /// Whether a program follows this version's writer or a reader. Coherence then forbids it to read an older one.
    fn is_known(&self, follows: impl Fn(&Access) -> bool) -> bool {
        self.writer.iter().chain(&self.readers).any(|access| follows(access))
    }
}

impl Default for Flag {
    fn default() -> Self {
        let versions = [Version::default()].into();
        Self {
            versions,
            released_by_takes: Released::default(),
            takes: VecDeque::new(),
            packets: Slot::default(),
        }
    }
}

impl Flag {
    /// The age and value of the oldest version that `satisfies` and that a program may read, or `None` if that is the
    /// newest. `follows` says whether the program is ordered after an access.
    pub fn oldest(
        &self,
        follows: &dyn Fn(&Access) -> bool,
        satisfies: &dyn Fn(u64) -> bool,
    ) -> Option<(usize, u64)> {
        let readable = self.versions.iter().rev().take_while_inclusive(|version| !version.is_known(follows));
        readable
            .map(|version| version.value)
            .enumerate()
            .skip(1)
            .filter(|&(_, value)| satisfies(value))
            .last()
    }

    /// Reads the version that is `age` writes old. Returns what the read can acquire, and the version's writer.
    pub fn read(&mut self, age: usize, current: CurrentAccess<'_>) -> ([&Released; 2], Option<&Arc<Access>>) {
        let mut index = (self.versions.len() - 1).saturating_sub(age);
        let version = &mut self.versions[index];
        if index > 0 && !version.is_known(|access| current.follows(access)) {
            version.readers.push(current.access.clone());
            if version.readers.len() > MAX_READERS {
                self.versions.drain(..index);
                index = 0;
            }
        }
        let version = &self.versions[index];
        ([&version.released, &self.released_by_takes], version.writer.as_ref())
    }

    /// Takes `count` from a signal, as if at the first moment when it held that much, and returns that version's age.
    /// `certain` gains what the wait acquires whichever increments it takes.
    pub fn take(
        &mut self,
        count: u64,
        current: CurrentAccess<'_>,
        certain: &mut Clock,
    ) -> (usize, Arc<Mutex<Take>>) {
        let increments = self.versions.iter().rev().take_while(|version| version.increment.is_some()).count();
        self.versions.drain(..(self.versions.len() - 1).saturating_sub(increments));
        certain.join(&self.released_by_takes.system);
        certain.join(&self.versions[0].released.system);
        let increments =
            self.versions.iter().skip(1).filter_map(|version| version.increment.clone()).collect();
        let (wait, leftover) = (current.access.clone(), self.versions[0].value);
        let take = Arc::new(Mutex::new(Take { wait, count, leftover, increments, dependences: Vec::new() }));
        if self.takes.len() == MAX_TAKES {
            self.takes.pop_front();
        }
        self.takes.push_back(take.clone());

        let oldest = self.oldest(&|access| current.follows(access), &|value| value >= count);
        let age = oldest.map_or(0, |(age, _)| age);
        self.versions.drain(..self.versions.len() - 1 - age);
        self.versions.iter_mut().for_each(|version| version.value = version.value.wrapping_sub(count));
        (age, take)
    }

    /// Records an atomic write that releases `own`. Unless the write is a take, it adds a version.
    pub fn write(
        &mut self,
        writer: &Arc<Access>,
        atomic: Atomic,
        value: AtomicValue,
        own: &Released,
    ) -> Result<(), Race> {
        if let AtomicValue::Took { .. } = value {
            self.released_by_takes.join(own);
            return Ok(());
        }
        let is_store = matches!(atomic.effect, Effect::Store | Effect::Send);
        let newest = self.versions.len() - 1;
        let mut released = own.clone();
        if is_store {
            // A store starts a new release sequence, but a read of an older version still acquires from the takes.
            let by_takes = std::mem::take(&mut self.released_by_takes);
            self.versions.iter_mut().for_each(|version| version.released.join(&by_takes));
        } else {
            released.join(&self.versions[newest].released);
            if (atomic.ordering, atomic.scope) == (Ordering::AcqRel, Scope::System) {
                released.widen(writer.rank());
            }
        }
        let (old, value) = if let AtomicValue::Changed { old, new } = value {
            self.versions[newest].value = old;
            (old, new)
        } else {
            self.versions.clear();
            (0, 0)
        };
        if self.versions.len() == MAX_VERSIONS {
            self.versions.pop_front();
        }
        let amount = value.checked_sub(old).filter(|_| !is_store);
        let increment =
            amount.map(|amount| Increment { amount, sender: writer.clone(), clock: own.system.clone() });
        if let Some(increment) = &increment {
            self.takes.iter().try_for_each(|take| take.lock().add_increment(increment))?;
        }
        let writer = Some(writer.clone());
        self.versions.push_back(Version { value, released, increment, writer, readers: Vec::new() });
        Ok(())
    }
}
