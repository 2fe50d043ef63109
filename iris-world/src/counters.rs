//! The handles through which a rank counts its stream barriers and its groups' calls, for the diagnosis of a hang.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use parking_lot::Mutex;

use crate::control::{Control, MAX_GROUPS, Peers};
use crate::error::WorldError;

/// For waits that start inside a kernel, where no host counts them: given the index of a group's member, returns the
/// call in which that member waits for this rank.
pub type UncountedCall = Box<dyn Fn(usize) -> Option<u64> + Send + Sync>;

/// The callbacks of a rank's groups, by their slots in the control block. Pointers cannot go in the block itself.
#[derive(Default)]
pub(crate) struct Groups(Mutex<Vec<Callbacks>>);

struct Callbacks {
    describe: fn(u64) -> String,
    /// `None` once the group has been dropped, which frees its slot.
    uncounted: Option<UncountedCall>,
}

impl Groups {
    /// Stores a new group's callbacks, and returns its slot.
    pub fn insert(&self, describe: fn(u64) -> String, uncounted: UncountedCall) -> Result<usize, WorldError> {
        let (mut groups, callbacks) = (self.0.lock(), Callbacks { describe, uncounted: Some(uncounted) });
        let slot = groups.iter().position(|group| group.uncounted.is_none()).unwrap_or(groups.len());
        match groups.get_mut(slot) {
            Some(free) => *free = callbacks,
            None if slot < MAX_GROUPS => groups.push(callbacks),
            None => {
                let problem = format!("a rank can have {MAX_GROUPS} at once; drop one, or use it again");
                return Err(WorldError::Group { problem });
            }
        }
        Ok(slot)
    }

    pub fn describe(&self, slot: usize, call: u64) -> Option<String> {
        Some((self.0.lock().get(slot)?.describe)(call))
    }

    pub fn uncounted_call(&self, slot: usize, member: usize) -> Option<u64> {
        self.0.lock().get(slot)?.uncounted.as_ref()?(member)
    }
}

/// Counts one group's calls, which turns a hang among them into a [`WorldError::Deadlock`].
pub struct GroupCounter {
    pub(crate) control: Arc<Control>,
    pub(crate) groups: Arc<Groups>,
    pub(crate) rank: usize,
    pub(crate) slot: usize,
    pub(crate) members: usize,
}

impl GroupCounter {
    /// Counts a call that this rank is about to queue. One thread at a time may count.
    ///
    /// # Panics
    /// If `peers` names no member of the group.
    #[inline]
    #[track_caller]
    pub fn count(&self, peers: Peers, call: u64) {
        if let Peers::One(member) = peers {
            assert!(member < self.members, "there is no member {member} in a group of {}", self.members);
        }
        let calls = self.control.calls(self.rank);
        calls.note_thread();
        calls.groups[self.slot].count(peers, call);
    }

    /// Says whether later calls are queued on the default stream.
    pub fn set_on_default_stream(&self, is_default: bool) {
        self.control.calls(self.rank).groups[self.slot].is_on_default_stream.store(is_default, Release);
    }
}

impl Drop for GroupCounter {
    fn drop(&mut self) {
        // The callback may own a buffer, which is better dropped with no lock held.
        let uncounted = self.groups.0.lock()[self.slot].uncounted.take();
        drop(uncounted);
    }
}

/// Counts a rank's stream barriers.
pub struct BarrierCounter {
    pub(crate) control: Arc<Control>,
    pub(crate) rank: usize,
}

impl BarrierCounter {
    /// Counts a barrier that this thread is about to queue.
    pub fn count(&self, is_on_default_stream: bool) {
        let calls = self.control.calls(self.rank);
        calls.note_thread();
        calls.stream_barriers.count(is_on_default_stream);
    }

    /// Says that a barrier will not run exactly once, because it is in a graph or could not be queued.
    pub fn mark_unreliable(&self) {
        self.control.calls(self.rank).stream_barriers.mark_unreliable();
    }
}
