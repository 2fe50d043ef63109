//! What atomic operations pass from the programs that release to those that acquire.
//!
//! A wait that comes late finds more in its flag than it waited for, and would acquire more than it is promised.
//! So a flag keeps its last few values, and a wait gets the oldest that satisfies it and that it may still read.

use std::collections::VecDeque;
use std::sync::Arc;

use iris_ir::ir::{Ordering, Scope};

use super::access::{Access, Now};
use super::clock::Clock;
use super::event::{Atomic, Effect};
use super::report::Race;
use super::signal::{Offer, Take};

/// How many values a flag keeps. Forgetting one can hide a race, but cannot make one up.
const MAX_VERSIONS: usize = 32;

/// When more programs than this have read a value, the older values are forgotten in place of keeping them all.
const MAX_WITNESSES: usize = 16;

/// How many of a signal's waits are weighed against the signals that come after them.
const MAX_TAKES: usize = 8;

/// What has been released, by whom it reaches.
#[derive(Clone, Default)]
pub(super) struct Released {
    system: Clock,
    devices: Vec<Device>,
}

/// What one rank's programs have released.
#[derive(Clone, Default)]
struct Device {
    rank: usize,
    at_either_scope: Clock,
    /// It is kept apart so that no acquire joins two clocks that hold the same, which would walk all of both.
    at_device_scope: Clock,
}

impl Released {
    fn device(&mut self, rank: usize) -> &mut Device {
        let index = self.devices.iter().position(|device| device.rank == rank).unwrap_or_else(|| {
            self.devices.push(Device { rank, ..Device::default() });
            self.devices.len() - 1
        });
        &mut self.devices[index]
    }

    pub fn add(&mut self, rank: usize, scope: Scope, clock: &Clock) {
        match scope {
            _ if clock.is_empty() => return,
            Scope::Program => return,
            Scope::Device => self.device(rank).at_device_scope.join(clock),
            Scope::System => self.system.join(clock),
        }
        self.device(rank).at_either_scope.join(clock);
    }

    fn join(&mut self, other: &Self) {
        self.system.join(&other.system);
        for theirs in &other.devices {
            let ours = self.device(theirs.rank);
            ours.at_either_scope.join(&theirs.at_either_scope);
            ours.at_device_scope.join(&theirs.at_device_scope);
        }
    }

    /// A program of `rank` acquires it and releases it again, both at system scope.
    fn widen(&mut self, rank: usize) {
        let mut system = std::mem::take(&mut self.system);
        let own = self.device(rank);
        system.join(&own.at_device_scope);
        own.at_either_scope.join(&system);
        self.system = system;
    }

    /// Gives `clock` what reaches a program of `rank` that acquires at `scope`.
    pub fn give(&self, rank: usize, scope: Scope, clock: &mut Clock) {
        if scope == Scope::System {
            clock.join(&self.system);
        }
        match (scope, self.devices.iter().find(|device| device.rank == rank)) {
            (Scope::System, Some(own)) => clock.join(&own.at_device_scope),
            (Scope::Device, Some(own)) => clock.join(&own.at_either_scope),
            _ => {}
        }
    }
}

/// Elements that atomic operations have written since the last plain write.
#[derive(Clone)]
pub(super) struct Flag {
    /// The oldest first. It is never empty.
    versions: VecDeque<Version>,
    /// What waits have released by taking from it. It goes with every version.
    takers: Released,
    /// The latest of those waits.
    takes: VecDeque<Take>,
}

#[derive(Clone, Default)]
struct Version {
    /// It is right only for a single element.
    value: u64,
    /// By its writer, and by those before it as far back as the last store.
    released: Released,
    /// Set if it added to the version before.
    raise: Option<Offer>,
    writer: Option<Arc<Access>>,
    /// Those that read it. Whatever follows one of them, or the writer, cannot read an older version.
    witnesses: Vec<Arc<Access>>,
}

/// What a read finds.
pub(super) struct Found<'a> {
    pub released: [&'a Released; 2],
    pub writer: Option<&'a Arc<Access>>,
}

impl Default for Flag {
    fn default() -> Self {
        Self { versions: [Version::default()].into(), takers: Released::default(), takes: VecDeque::new() }
    }
}

impl Flag {
    /// The age and value of the oldest version that `satisfies` and that a program may read, which follows the
    /// accesses that `is_known`. `None` if that is the newest.
    pub fn oldest(
        &self,
        is_known: &dyn Fn(&Access) -> bool,
        satisfies: &dyn Fn(u64) -> bool,
    ) -> Option<(usize, u64)> {
        let mut oldest = None;
        for (age, version) in self.versions.iter().rev().enumerate() {
            if age > 0 && satisfies(version.value) {
                oldest = Some((age, version.value));
            }
            if version.writer.iter().chain(&version.witnesses).any(|access| is_known(access)) {
                break;
            }
        }
        oldest
    }

    pub fn read(&mut self, age: usize, now: Now<'_>) -> Found<'_> {
        let mut index = (self.versions.len() - 1).saturating_sub(age);
        let version = &mut self.versions[index];
        if index > 0 && !version.writer.iter().chain(&version.witnesses).any(|access| now.follows(access)) {
            version.witnesses.push(now.access.clone());
            if version.witnesses.len() > MAX_WITNESSES {
                self.versions.drain(..index);
                index = 0;
            }
        }
        let version = &self.versions[index];
        Found { released: [&version.released, &self.takers], writer: version.writer.as_ref() }
    }

    /// Takes `count` from a signal, as if at the first moment when there was so much, and gives that version's age.
    /// `certain` gets what the wait would have acquired whichever signals it took.
    pub fn take(&mut self, count: u64, now: Now<'_>, certain: &mut Clock) -> (usize, Take) {
        let raises = self.versions.iter().rev().take_while(|version| version.raise.is_some()).count();
        self.versions.drain(..(self.versions.len() - 1).saturating_sub(raises));
        certain.join(&self.takers.system);
        certain.join(&self.versions[0].released.system);
        let offers = self.versions.iter().skip(1).filter_map(|version| version.raise.clone()).collect();
        let take = Take::new(now.access.clone(), count, self.versions[0].value, offers);
        if self.takes.len() == MAX_TAKES {
            self.takes.pop_front();
        }
        self.takes.push_back(take.clone());

        let oldest = self.oldest(&|access| now.follows(access), &|value| value >= count);
        let age = oldest.map_or(0, |(age, _)| age);
        self.versions.drain(..self.versions.len() - 1 - age);
        self.versions.iter_mut().for_each(|version| version.value = version.value.wrapping_sub(count));
        (age, take)
    }

    pub fn release_by_taking(&mut self, released: &Released) {
        self.takers.join(released);
    }

    /// Adds a version. `values` are the old and the new one, if the write was to a single element.
    pub fn write(
        &mut self,
        writer: &Arc<Access>,
        atomic: Atomic,
        values: Option<[u64; 2]>,
        own: &Released,
    ) -> Result<(), Race> {
        let is_store = atomic.effect == Effect::Store;
        let newest = self.versions.len() - 1;
        let mut released = own.clone();
        if is_store {
            // Older versions may still be read, and keep what goes with them.
            let takers = std::mem::take(&mut self.takers);
            self.versions.iter_mut().for_each(|version| version.released.join(&takers));
        } else {
            released.join(&self.versions[newest].released);
            if (atomic.ordering, atomic.scope) == (Ordering::AcqRel, Scope::System) {
                released.widen(writer.rank());
            }
        }
        match values {
            Some([old, _]) => self.versions[newest].value = old,
            None => self.versions.clear(),
        }
        if self.versions.len() == MAX_VERSIONS {
            self.versions.pop_front();
        }
        let [old, value] = values.unwrap_or_default();
        let amount = value.checked_sub(old).filter(|_| !is_store);
        let raise = amount.map(|amount| Offer { amount, sender: writer.clone(), clock: own.system.clone() });
        if let Some(offer) = &raise {
            self.takes.iter().try_for_each(|take| take.offer(offer))?;
        }
        let writer = Some(writer.clone());
        self.versions.push_back(Version { value, released, raise, writer, witnesses: Vec::new() });
        Ok(())
    }
}
