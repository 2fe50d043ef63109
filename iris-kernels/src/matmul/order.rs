//! The order in which calls use a workspace, whichever groups, streams and threads they come from: a queue lock.
//!
//! All members must use their workspaces for the same calls in the same order. Otherwise each would wait for a call that
//! its peer has queued later. Racing threads can break that rule, so members compare [`Ticket::calls_of_others`].

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use iris::Result;
use iris::prelude::*;

use crate::collective::Group;

/// Set when a call has queued all its work. It gives the stream that was the last to use the workspace, if any has.
type Release = Arc<OnceLock<Option<Stream>>>;

pub(super) struct CallOrder {
    latest: Release,
    groups: Vec<GroupUsage>,
}

/// A group that has used the workspace.
struct GroupUsage {
    /// The heap offset of the group's own workspace, which tells it from other groups of the same ranks.
    id: u64,
    ranks: Vec<Rank>,
    members: BTreeSet<usize>,
    calls: usize,
    /// The [`Ticket::calls_of_others`] of its latest call.
    calls_of_others: usize,
}

/// One call's place in the order. The next call can queue its work once this is dropped.
pub(super) struct Ticket {
    previous: Release,
    own: Release,
    /// This call's stream, once it has begun.
    stream: Option<Stream>,
    /// How many calls other groups have made on the workspace. Only groups that contain all of this group's members
    /// count, so that every member gets the same number.
    pub calls_of_others: usize,
    /// Whether that number has grown since this group's last call.
    pub follows_another_group: bool,
}

impl CallOrder {
    pub fn new() -> Self {
        Self { latest: Arc::new(None.into()), groups: Vec::new() }
    }

    /// Takes the next ticket, without waiting.
    pub fn take_ticket(&mut self, group: &Group) -> Ticket {
        let Self { latest, groups } = self;
        let (id, ranks) = (group.local.workspace.heap_offset(), group.ranks());
        let index =
            groups.iter().position(|known| known.id == id && known.ranks == ranks).unwrap_or_else(|| {
                let members = ranks.iter().map(|rank| rank.index()).collect();
                groups.push(GroupUsage { id, ranks: ranks.into(), members, calls: 0, calls_of_others: 0 });
                groups.len() - 1
            });
        let others = groups[..index].iter().chain(&groups[index + 1..]);
        let supersets = others.filter(|other| other.members.is_superset(&groups[index].members));
        let (calls_of_others, usage) = (supersets.map(|other| other.calls).sum(), &mut groups[index]);
        let follows_another_group = calls_of_others != usage.calls_of_others;
        (usage.calls, usage.calls_of_others) = (usage.calls + 1, calls_of_others);
        let previous = std::mem::take(latest);
        Ticket { previous, own: latest.clone(), stream: None, calls_of_others, follows_another_group }
    }
}

impl Ticket {
    /// Makes later work on `stream` wait until the earlier calls have finished. It first blocks until other threads
    /// have queued all the work of those calls.
    pub fn begin(&mut self, stream: &Stream) -> Result<()> {
        if let Some(earlier) = self.previous.wait().as_ref().filter(|earlier| *earlier != stream) {
            stream.wait(&earlier.record()?)?;
        }
        self.stream = Some(stream.clone());
        Ok(())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // A call that failed before it began passes on the stream of the call before it.
        self.own.get_or_init(|| self.stream.take().or_else(|| self.previous.wait().clone()));
    }
}
