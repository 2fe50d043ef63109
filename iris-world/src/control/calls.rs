//! Counts of the collective calls that wait in a kernel: the calls of groups, and stream barriers.
//!
//! The host cannot see whom a kernel waits for. But a rank that has made more calls than a peer must wait for that peer.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use iris_ir::abi::MAX_RANKS;

/// The most groups that a rank can have at once.
pub(crate) const MAX_GROUPS: usize = 256;

/// A value of [`CallCounts::thread`].
const SEVERAL_THREADS: usize = usize::MAX;

/// Who must answer a call with one of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    /// Every member of the group.
    All,
    /// The member with this index in the group.
    One(usize),
}

/// One rank's counts. Pages that no group uses take no memory.
#[repr(C, align(128))]
pub(crate) struct CallCounts {
    /// The thread that has made all of the rank's collective calls so far, of every kind.
    thread: AtomicUsize,
    pub stream_barriers: BarrierCounts,
    /// How many of `groups` have ever been used.
    used: AtomicUsize,
    pub groups: [GroupCounts; MAX_GROUPS],
}

#[repr(C)]
pub(crate) struct BarrierCounts {
    queued: AtomicU64,
    /// The number of the latest barrier on the default stream.
    latest_on_default_stream: AtomicU64,
    /// Set once the barriers that run may differ from those that were counted.
    is_unreliable: AtomicBool,
    has_other_streams: AtomicBool,
}

/// One member's counts for one group.
#[repr(C)]
pub(crate) struct GroupCounts {
    /// Identifies the group among those of the host. Zero while the counts are being reset.
    id: AtomicU64,
    /// This member's index in the group.
    pub member: AtomicUsize,
    pub is_on_default_stream: AtomicBool,
    with_all: Tally,
    with_one: [Tally; MAX_RANKS],
}

#[repr(C)]
struct Tally {
    count: AtomicU64,
    latest_call: AtomicU64,
}

impl CallCounts {
    /// Records that this thread makes a collective call.
    #[inline]
    pub fn note_thread(&self) {
        // An address tells running threads apart more cheaply than their ids do.
        thread_local!(static MARK: u8 = const { 0 });
        let (own, known) = (MARK.with(|mark| ptr::from_ref(mark).addr()), self.thread.load(Relaxed));
        if known != own
            && known != SEVERAL_THREADS
            && self.thread.compare_exchange(0, own, Relaxed, Relaxed).is_err()
        {
            self.thread.store(SEVERAL_THREADS, Relaxed);
        }
    }

    pub fn has_one_thread(&self) -> bool {
        self.thread.load(Relaxed) != SEVERAL_THREADS
    }

    /// Gives `groups[slot]` to a new group, in which this rank has the index `member`.
    pub fn start_group(&self, slot: usize, id: u64, member: usize) {
        let group = &self.groups[slot];
        group.id.store(0, Relaxed);
        group.with_one.iter().chain([&group.with_all]).for_each(|tally| tally.count.store(0, Relaxed));
        group.member.store(member, Relaxed);
        group.is_on_default_stream.store(true, Relaxed);
        group.id.store(id, Release);
        self.used.fetch_max(slot + 1, Release);
    }

    /// For each group that both ranks are in: its slot on this rank, this rank's counts and the peer's.
    pub fn shared_groups<'a>(
        &'a self,
        peer: &'a Self,
    ) -> impl Iterator<Item = (usize, &'a GroupCounts, &'a GroupCounts)> {
        let used = |counts: &'a Self| counts.groups[..counts.used.load(Acquire)].iter();
        used(self).enumerate().filter_map(move |(slot, own)| {
            let id = Some(own.id.load(Acquire)).filter(|&id| id != 0)?;
            Some((slot, own, used(peer).find(|theirs| theirs.id.load(Acquire) == id)?))
        })
    }
}

impl GroupCounts {
    /// Only one thread at a time may count.
    #[inline]
    pub fn count(&self, peers: Peers, call: u64) {
        let tally = self.tally(peers);
        tally.latest_call.store(call, Relaxed);
        tally.count.store(tally.count.load(Relaxed) + 1, Release);
    }

    #[inline]
    fn tally(&self, peers: Peers) -> &Tally {
        match peers {
            Peers::All => &self.with_all,
            Peers::One(member) => &self.with_one[member],
        }
    }

    /// The number and the word of this member's latest call, if `peer` has not made as many calls with it.
    pub fn unanswered_by(&self, peer: &Self) -> Option<(u64, u64)> {
        let pair = [peer, self].map(|counts| Peers::One(counts.member.load(Relaxed)));
        [[Peers::All; 2], pair].into_iter().find_map(|[calls, answers]| {
            let (calls, answers) = (self.tally(calls), peer.tally(answers));
            let count = calls.count.load(Acquire);
            (count > answers.count.load(Acquire)).then(|| (count, calls.latest_call.load(Relaxed)))
        })
    }
}

impl BarrierCounts {
    pub fn count(&self, is_on_default_stream: bool) {
        let number = self.queued.fetch_add(1, SeqCst) + 1;
        if is_on_default_stream {
            self.latest_on_default_stream.store(number, SeqCst);
        }
    }

    pub fn mark_unreliable(&self) {
        self.is_unreliable.store(true, SeqCst);
    }

    pub fn set_has_other_streams(&self, value: bool) {
        self.has_other_streams.store(value, SeqCst);
    }

    /// The number of a barrier on this rank's default stream that `peer` has not queued. A peer that has a second
    /// stream gets the benefit of the doubt: another of its threads may be about to queue the barrier there.
    pub fn unanswered_by(&self, peer: &Self) -> Option<u64> {
        let number = self.latest_on_default_stream.load(SeqCst);
        let is_unanswered = number > peer.queued.load(SeqCst);
        let doubts = [&self.is_unreliable, &peer.is_unreliable, &peer.has_other_streams];
        (is_unanswered && !doubts.iter().any(|doubt| doubt.load(SeqCst))).then_some(number)
    }
}
