//! Packets: words that carry their own flag.
//!
//! Packets are atomic, so they never race with each other. Their protocol can still be wrong: a sender may overwrite a
//! packet that a receiver has yet to read. That is found if the receiver happens to read it first. Otherwise the
//! receiver's wait times out.

use std::sync::Arc;

use super::access::{Access, CurrentAccess};
use super::clock::Clock;

/// What the latest atomic store to some words tells its readers, and who has read those words as packets since.
#[derive(Clone, Default)]
pub(super) struct Slot {
    /// As [`Clock::twins`] gives it.
    pub carried: Clock,
    receivers: Vec<Arc<Access>>,
}

impl Slot {
    /// Notes a store. Returns a wait that could have missed the old packets.
    pub fn overwrite(&mut self, carried: &Clock, current: CurrentAccess<'_>) -> Option<Arc<Access>> {
        self.carried = carried.clone();
        self.receivers.drain(..).find(|wait| !has_ended(wait, current))
    }

    /// Notes a wait that reads the packets.
    pub fn receive(&mut self, current: CurrentAccess<'_>) {
        self.receivers.retain(|wait| !has_ended(wait, current));
        self.receivers.push(current.access.clone());
    }
}

fn has_ended(wait: &Access, current: CurrentAccess<'_>) -> bool {
    current.follows(wait) || current.clock.covers(wait.epoch.twin())
}
