//! The order in which calls use a workspace, whichever groups, streams and threads they come from.
//!
//! Every member must use its workspace for the same calls in the same order, or each would wait for a call that its peer
//! has put last. Threads can break that, so members compare [`Turn::calls_of_others`].

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use iris::Result;
use iris::prelude::*;

use crate::collective::Group;

#[derive(Default)]
pub(super) struct Turns {
    state: Mutex<State>,
    has_moved_on: Condvar,
}

#[derive(Default)]
struct State {
    /// How many turns have been taken, and how many of them have ended.
    taken: u64,
    ended: u64,
    /// The stream of the latest call.
    stream: Option<Stream>,
    users: Vec<User>,
}

/// A group that has used the workspace.
struct User {
    id: u64,
    ranks: Vec<Rank>,
    members: BTreeSet<usize>,
    calls: usize,
    /// The [`Turn::calls_of_others`] of its latest call.
    calls_of_others: usize,
}

/// One call's place in the order. The next call can queue its work once this is dropped.
pub(super) struct Turn<'a> {
    turns: &'a Turns,
    number: u64,
    /// The earlier calls of other groups in which all members of this group took part, so that all count alike.
    pub calls_of_others: usize,
    /// Whether one of them has come since this group's last call.
    pub follows_another_group: bool,
}

impl Turns {
    /// Takes the next place. It does not wait.
    pub fn take(&self, group: &Group) -> Turn<'_> {
        let mut state = self.lock();
        let State { taken, users, .. } = &mut *state;
        let (id, ranks) = (group.id(), group.ranks());
        let index = users.iter().position(|user| user.id == id && user.ranks == ranks).unwrap_or_else(|| {
            let members = ranks.iter().map(|rank| rank.index()).collect();
            users.push(User { id, ranks: ranks.into(), members, calls: 0, calls_of_others: 0 });
            users.len() - 1
        });
        let others = users[..index].iter().chain(&users[index + 1..]);
        let shared = others.filter(|other| other.members.is_superset(&users[index].members));
        let (calls_of_others, user) = (shared.map(|other| other.calls).sum(), &mut users[index]);
        let follows_another_group = calls_of_others != user.calls_of_others;
        (user.calls, user.calls_of_others) = (user.calls + 1, calls_of_others);
        *taken += 1;
        Turn { turns: self, number: *taken - 1, calls_of_others, follows_another_group }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Turn<'_> {
    /// Holds later work on `stream` back until the earlier calls have finished.
    pub fn begin(&self, stream: &Stream) -> Result<()> {
        let earlier = self.wait_for_earlier_turns().stream.clone();
        if earlier.as_ref() != Some(stream) {
            if let Some(earlier) = earlier {
                stream.wait(&earlier.record()?)?;
            }
            self.turns.lock().stream = Some(stream.clone());
        }
        Ok(())
    }

    /// Waits until other threads have queued all the work of the earlier calls.
    fn wait_for_earlier_turns(&self) -> MutexGuard<'_, State> {
        let state = self.turns.has_moved_on.wait_while(self.turns.lock(), |state| state.ended < self.number);
        state.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.wait_for_earlier_turns();
        state.ended += 1;
        // Waking costs a system call, even if nobody waits.
        if state.ended < state.taken {
            self.turns.has_moved_on.notify_all();
        }
    }
}
