//! A signal is a count, so a wait cannot tell whose it takes. This finds the accesses that are ordered only because
//! the right sender's came first.
//!
//! An access *relies* on one of the latest waits before it if it would race without it. That is a race as soon as the
//! signals that do not order it add up to the wait's count, whether they come before the wait or, with nothing to
//! hold them back, after it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::access::Access;
use super::clock::{Clock, Epoch};
use super::report::Race;

/// Forgetting any of these can hide a race, but cannot make one up.
const MAX_OFFERS: usize = 64;
const MAX_RELIANCES: usize = 8;
const MAX_DOUBTS: usize = 4;

/// What happens before some point, and how much of that depends on which signals the latest waits took.
#[derive(Clone, Default)]
pub(super) struct Past {
    pub clock: Clock,
    /// The oldest first.
    pub doubts: Vec<Doubt>,
}

#[derive(Clone)]
pub(super) struct Doubt {
    /// The number of the event that made the wait.
    serial: u64,
    pub take: Take,
    /// The clock, but for the signals that the wait happened to take.
    pub certain: Clock,
}

impl Past {
    /// Adds to the clock what no choice of signals can take from it.
    pub fn learn(&mut self, add: impl Fn(&mut Clock)) {
        add(&mut self.clock);
        self.doubts.iter_mut().for_each(|doubt| add(&mut doubt.certain));
    }

    pub fn doubt(&mut self, serial: u64, take: Take, certain: Clock) {
        self.doubts.push(Doubt { serial, take, certain });
        self.forget_old_doubts();
    }

    /// A side that has no doubt of a wait is certain of all that it covers.
    pub fn join(&mut self, other: &Self) {
        for ours in &mut self.doubts {
            let theirs = other.doubts.iter().find(|theirs| theirs.serial == ours.serial);
            ours.certain.join(theirs.map_or(&other.clock, |theirs| &theirs.certain));
        }
        for theirs in &other.doubts {
            if let Err(index) = self.doubts.binary_search_by_key(&theirs.serial, |ours| ours.serial) {
                self.doubts.insert(index, theirs.clone());
                self.doubts[index].certain.join(&self.clock);
            }
        }
        self.forget_old_doubts();
        self.clock.join(&other.clock);
    }

    fn forget_old_doubts(&mut self) {
        self.doubts.drain(..self.doubts.len().saturating_sub(MAX_DOUBTS));
    }
}

/// What one wait took from a signal. Its program and the signal's flag share it.
#[derive(Clone)]
pub(super) struct Take(Arc<Mutex<State>>);

struct State {
    wait: Arc<Access>,
    count: u64,
    /// What was left of a signal that an earlier wait had begun to take.
    leftover: u64,
    offers: Vec<Offer>,
    reliances: Vec<Reliance>,
}

/// A signal that a wait could have taken.
#[derive(Clone)]
pub(super) struct Offer {
    pub amount: u64,
    pub sender: Arc<Access>,
    /// What it orders.
    pub clock: Clock,
}

struct Reliance {
    /// The two accesses, in words. The buffer may be gone by the time that they are needed.
    accesses: String,
    earlier: Epoch,
    /// The sum of the offers that do not order them.
    others: u64,
}

impl Take {
    pub fn new(wait: Arc<Access>, count: u64, leftover: u64, offers: Vec<Offer>) -> Self {
        Self(Arc::new(Mutex::new(State { wait, count, leftover, offers, reliances: Vec::new() })))
    }

    /// Only the checker's thread takes it, and nothing under it panics.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing but this wait orders an access after `earlier`.
    pub fn rely(&self, earlier: Epoch, describe: impl FnOnce() -> String) -> Result<(), Race> {
        let state = &mut *self.lock();
        if state.reliances.len() == MAX_RELIANCES
            || state.reliances.iter().any(|other| other.earlier == earlier)
        {
            return Ok(());
        }
        let mut reliance = Reliance { accesses: describe(), earlier, others: state.leftover };
        state.offers.iter().try_for_each(|offer| reliance.weigh(offer, &state.wait, state.count))?;
        state.reliances.push(reliance);
        Ok(())
    }

    /// A signal has come after the wait.
    pub fn offer(&self, offer: &Offer) -> Result<(), Race> {
        let state = &mut *self.lock();
        if offer.clock.covers(state.wait.epoch) {
            return Ok(());
        }
        if state.offers.len() < MAX_OFFERS {
            state.offers.push(offer.clone());
        }
        state.reliances.iter_mut().try_for_each(|reliance| reliance.weigh(offer, &state.wait, state.count))
    }
}

impl Reliance {
    fn weigh(&mut self, offer: &Offer, wait: &Access, count: u64) -> Result<(), Race> {
        if offer.amount == 0 || offer.clock.covers(self.earlier) {
            return Ok(());
        }
        self.others = self.others.saturating_add(offer.amount);
        if self.others < count {
            Ok(())
        } else {
            Err(Race::of_wrong_signal(&self.accesses, wait, &offer.sender))
        }
    }
}
