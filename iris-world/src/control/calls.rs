//! Counts the calls that wait for peers in a kernel, where the hosts cannot see them. [`deadlock`](super::deadlock)
//! reads the counts.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use iris_ir::abi::MAX_RANKS;

use super::WorldError;
use super::health::Health;
use crate::{Result, World};

/// The most groups that a rank can have at once.
const MAX_GROUPS: usize = 256;

/// For [`Table::thread`].
const SEVERAL_THREADS: usize = usize::MAX;

/// The tally of the calls that all members make.
const ALL_MEMBERS: usize = MAX_RANKS;

/// One rank's counts, in the control block. Pages that no group uses cost nothing.
#[repr(C, align(128))]
pub(super) struct Table {
    /// The thread that has made every collective call so far, on the host and on groups.
    thread: AtomicUsize,
    /// No row from this one on has been used.
    used: AtomicUsize,
    rows: [Row; MAX_GROUPS],
}

#[repr(C)]
pub(super) struct Row {
    /// The same on all members and on no other rank, or zero.
    group: AtomicU64,
    /// This rank's place among the members.
    place: AtomicUsize,
    is_on_default_stream: AtomicBool,
    /// The calls with one member, for each place, and then those with all.
    tallies: [Tally; MAX_RANKS + 1],
}

#[repr(C)]
struct Tally {
    count: AtomicU64,
    latest: AtomicU64,
}

/// Gives the call in which the member at a place waits for this rank, if that call is one that no host counts.
pub type Uncounted = Box<dyn Fn(usize) -> Option<u64> + Send + Sync>;

/// What only this process knows about each row of its rank's table.
#[derive(Default)]
pub(super) struct Registry(Mutex<Vec<Entry>>);

pub(super) struct Entry {
    pub(super) describe: fn(u64) -> String,
    /// `None` once the group has been dropped.
    pub(super) uncounted: Option<Uncounted>,
}

/// Who must answer a call with one of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    /// Every member of the group.
    All,
    /// The member at this place.
    One(usize),
}

/// The count of a group's calls, from [`World::group_calls`]. It turns a hang into [`WorldError::Deadlock`].
pub struct GroupCalls {
    health: Arc<Health>,
    index: usize,
}

impl World {
    /// Starts to count the calls of a group that has just been made, on the default stream: all `members` are on this
    /// host, and call this between the same two collective calls, for one group. `describe` puts a call into words.
    pub fn group_calls(
        &self,
        members: &[usize],
        describe: fn(u64) -> String,
        uncounted: Uncounted,
    ) -> Result<GroupCalls> {
        let world = self;
        let refusal = |problem: String| world.fail(WorldError::Group { problem });
        let place = members.iter().position(|member| *member == self.rank());
        let place = place.ok_or_else(|| refusal("this rank is not a member".into()))?;
        let call = world.progress.lock().unwrap_or_else(PoisonError::into_inner).calls;
        let mut entries = world.health.groups.lock();
        let index = entries.iter().position(|entry| entry.uncounted.is_none()).unwrap_or(entries.len());
        if index == MAX_GROUPS {
            return Err(refusal(format!("a rank can have {MAX_GROUPS} at once; drop one, or use it again")));
        }
        let table = world.health.control.group_calls(world.rank);
        let row = &table.rows[index];
        row.group.store(0, Relaxed);
        row.tallies.iter().for_each(|tally| tally.count.store(0, Relaxed));
        row.place.store(place, Relaxed);
        row.is_on_default_stream.store(true, Relaxed);
        // One call can make several groups, but they share no member.
        row.group.store(call << 16 | members[0] as u64, Release);
        table.used.fetch_max(index + 1, Release);
        let entry = Entry { describe, uncounted: Some(uncounted) };
        match entries.get_mut(index) {
            Some(free) => *free = entry,
            None => entries.push(entry),
        }
        Ok(GroupCalls { health: world.health.clone(), index })
    }
}

impl GroupCalls {
    /// Counts a call that this rank is about to queue. One thread at a time may do so.
    #[inline]
    pub fn count(&self, audience: Peers, call: u64) {
        let column = match audience {
            Peers::All => ALL_MEMBERS,
            Peers::One(place) => place,
        };
        let table = self.table();
        table.note_thread();
        let tally = &table.rows[self.index].tallies[column];
        tally.latest.store(call, Relaxed);
        tally.count.store(tally.count.load(Relaxed) + 1, Release);
    }

    /// Says where later calls are queued.
    pub fn set_on_default_stream(&self, is_default: bool) {
        self.table().rows[self.index].is_on_default_stream.store(is_default, Release);
    }

    #[inline]
    fn table(&self) -> &Table {
        self.health.control.group_calls(self.health.rank)
    }
}

impl Drop for GroupCalls {
    fn drop(&mut self) {
        // It owns a buffer, which is better dropped with no lock held.
        let uncounted = self.health.groups.lock()[self.index].uncounted.take();
        drop(uncounted);
    }
}

impl Registry {
    pub(super) fn lock(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Table {
    /// Says that this thread makes a collective call.
    #[inline]
    pub(super) fn note_thread(&self) {
        // An address tells running threads apart more cheaply than their ids do.
        thread_local!(static MARK: u8 = const { 0 });
        let (own, known) = (MARK.with(|mark| std::ptr::from_ref(mark).addr()), self.thread.load(Relaxed));
        if known != own && known != SEVERAL_THREADS {
            let is_first = self.thread.compare_exchange(0, own, Relaxed, Relaxed).is_ok();
            if !is_first {
                self.thread.store(SEVERAL_THREADS, Relaxed);
            }
        }
    }

    pub(super) fn has_one_thread(&self) -> bool {
        self.thread.load(Relaxed) != SEVERAL_THREADS
    }

    /// The groups that both ranks have: the index of this rank's row, and both rows.
    pub(super) fn shared_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (usize, [&'a Row; 2])> {
        let rows = |table: &'a Self| {
            let used = table.rows[..table.used.load(Acquire)].iter().enumerate();
            used.map(|(index, row)| (index, row, row.group.load(Acquire))).filter(|(_, _, group)| *group != 0)
        };
        rows(self).filter_map(move |(index, own, group)| {
            rows(other).find(|theirs| theirs.2 == group).map(|(_, theirs, _)| (index, [own, theirs]))
        })
    }
}

impl Health {
    /// A member that has gone without answering one of this rank's calls on a group, and the latest such call.
    pub(super) fn deserted_call(&self) -> Option<(usize, String)> {
        let mut gone = self.control.ranks().filter(|&peer| self.control.has_finished(peer));
        gone.find_map(|peer| Some((peer, self.unanswered_call(peer)?)))
    }

    /// This rank's latest call on a group, if the member `peer` has made fewer.
    pub(super) fn unanswered_call(&self, peer: usize) -> Option<String> {
        let Self { control, rank, groups, .. } = self;
        control.group_calls(*rank).shared_with(control.group_calls(peer)).find_map(
            |(index, [own, theirs])| {
                let (_, call) = own.unanswered_by(theirs)?;
                Some((groups.lock().get(index)?.describe)(call))
            },
        )
    }
}

impl Row {
    pub(super) fn is_on_default_stream(&self) -> bool {
        self.is_on_default_stream.load(Acquire)
    }

    pub(super) fn place(&self) -> usize {
        self.place.load(Relaxed)
    }

    /// The count and the latest of this member's calls, if `peer` has not made as many with it.
    pub(super) fn unanswered_by(&self, peer: &Self) -> Option<(u64, u64)> {
        [[ALL_MEMBERS; 2], [peer.place(), self.place()]].into_iter().find_map(|[calls, answers]| {
            let (calls, answers) = (&self.tallies[calls], &peer.tallies[answers]);
            let count = calls.count.load(Acquire);
            (count > answers.count.load(Acquire)).then(|| (count, calls.latest.load(Relaxed)))
        })
    }
}
