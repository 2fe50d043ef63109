//! Finds accesses that are ordered only because the right sender's signal happened to arrive first.
//!
//! A signal is a counter, so a wait cannot tell whose increments it takes. An access *depends* on a recent wait if it
//! would race without what that wait acquired. That is a race once the increments that do not order the access add up
//! to the wait's count. They may come before the wait, or after it if nothing holds them back.

use std::sync::Arc;

use parking_lot::Mutex;

use super::access::Access;
use super::clock::{Clock, Epoch};
use super::report::Race;

// What exceeds these limits is forgotten. That can hide a race, but never reports a false one.
const MAX_INCREMENTS: usize = 64;
const MAX_DEPENDENCES: usize = 8;
const MAX_WAITS: usize = 4;

/// What happens before some point, and how much of that depends on which increments the latest waits took.
#[derive(Clone, Default)]
pub(super) struct CausalPast {
    pub clock: Clock,
    /// Oldest first.
    pub waits: Vec<AmbiguousWait>,
}

/// A wait that might have taken other senders' increments.
#[derive(Clone)]
pub(super) struct AmbiguousWait {
    /// The number of the wait's event.
    pub serial: u64,
    /// Shared with the signal's flag, which adds the later increments.
    pub take: Arc<Mutex<Take>>,
    /// [`CausalPast::clock`] without what came from the increments that the wait happened to take.
    pub certain: Clock,
}

impl CausalPast {
    /// Adds an ordering that holds whichever increments the waits took.
    pub fn update(&mut self, add: impl Fn(&mut Clock)) {
        add(&mut self.clock);
        self.waits.iter_mut().for_each(|wait| add(&mut wait.certain));
    }

    pub fn forget_old_waits(&mut self) {
        self.waits.drain(..self.waits.len().saturating_sub(MAX_WAITS));
    }

    /// Adds all that happens before `other`. If only one side lists a wait, the other side's whole clock is
    /// independent of that wait.
    pub fn join(&mut self, other: &Self) {
        for ours in &mut self.waits {
            let theirs = other.waits.iter().find(|theirs| theirs.serial == ours.serial);
            ours.certain.join(theirs.map_or(&other.clock, |theirs| &theirs.certain));
        }
        for theirs in &other.waits {
            if let Err(index) = self.waits.binary_search_by_key(&theirs.serial, |ours| ours.serial) {
                self.waits.insert_mut(index, theirs.clone()).certain.join(&self.clock);
            }
        }
        self.forget_old_waits();
        self.clock.join(&other.clock);
    }
}

/// What one wait took from a signal, and what it could have taken.
pub(super) struct Take {
    pub wait: Arc<Access>,
    pub count: u64,
    /// The rest of an increment that an earlier wait had partly taken.
    pub leftover: u64,
    pub increments: Vec<Increment>,
    pub dependences: Vec<Dependence>,
}

/// One addition to a signal.
#[derive(Clone)]
pub(super) struct Increment {
    pub amount: u64,
    pub sender: Arc<Access>,
    /// What the sender released with it.
    pub clock: Clock,
}

/// Two accesses that only one wait orders.
pub(super) struct Dependence {
    /// The start of the report. It is written early, because the buffer may be freed before the race shows.
    description: String,
    earlier: Epoch,
    /// The sum of the increments that do not order the two accesses.
    unordering: u64,
}

impl Take {
    /// Notes that only this wait orders the current access after the one at `earlier`.
    pub fn add_dependence(&mut self, earlier: Epoch, describe: impl FnOnce() -> String) -> Result<(), Race> {
        if self.dependences.len() < MAX_DEPENDENCES
            && self.dependences.iter().all(|old| old.earlier != earlier)
        {
            let new = Dependence { description: describe(), earlier, unordering: self.leftover };
            let new = self.dependences.push_mut(new);
            self.increments.iter().try_for_each(|increment| new.check(increment, &self.wait, self.count))?;
        }
        Ok(())
    }

    /// Notes an increment that ran after the wait. Unless it is ordered after the wait, it could have come first.
    pub fn add_increment(&mut self, increment: &Increment) -> Result<(), Race> {
        if increment.clock.covers(self.wait.epoch) {
            return Ok(());
        }
        if self.increments.len() < MAX_INCREMENTS {
            self.increments.push(increment.clone());
        }
        self.dependences.iter_mut().try_for_each(|known| known.check(increment, &self.wait, self.count))
    }
}

impl Dependence {
    /// Fails once the increments that do not order the accesses are enough to end a wait for `count`.
    fn check(&mut self, increment: &Increment, wait: &Access, count: u64) -> Result<(), Race> {
        if increment.amount != 0 && !increment.clock.covers(self.earlier) {
            self.unordering = self.unordering.saturating_add(increment.amount);
            if self.unordering >= count {
                return Err(Race::of_wrong_signal(&self.description, wait, &increment.sender));
            }
        }
        Ok(())
    }
}
