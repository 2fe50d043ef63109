//! How members meet inside a kernel: in rounds, through slots in each other's workspaces.
//!
//! Program `p` of each member has channel `p`, and waits for no other program of its own grid. In a channel each
//! pair of members counts its own rounds. In a round both write a slot of the other's workspace, with their call and
//! any data, and then wait for the other's. Rounds use two slots in turn: whoever has seen the peer's post for one
//! round knows that the peer has finished with the round before, whose slot is therefore free.
//!
//! Every call starts with a round on channel 0, whatever its algorithm and grid, so members that disagree find out.

use std::sync::atomic::{AtomicU64, Ordering};

use iris::lang::fault_if;
use iris::prelude::*;

use super::Members;
use super::call::{Call, DISAGREEMENT, IS_DIRECT, side};
use super::members::TABLE_WORDS;

/// What two ranks write is kept this far apart: processors fetch cache lines in pairs.
const LINE: usize = 128;

/// Data of up to this many bytes comes first in a slot, and so arrives in one cache line with the round's number.
/// Were it last, a masked vector access would reach into a second line.
const INLINE: usize = 48;

/// The words of a slot that hold the number of its round, and the call.
const ROUND: usize = INLINE / 8;
const CALL: usize = ROUND + 1;

/// The words of a link before its slots: the count of rounds, a note, a bell, and what the member told in the latest
/// agreement. Peers write only the bell, and only that of a member's link with itself.
const OWN_WORDS: usize = LINE / 8;

/// The bytes of a workspace: the table, and then for each channel a link with each member.
pub(super) const fn workspace_bytes(size: usize, channels: usize, capacity: usize) -> usize {
    (size * TABLE_WORDS * 8).next_multiple_of(LINE) + channels * size * (LINE + 2 * (LINE + capacity))
}

/// The kernel barrier in which program 0 of `member` waits for a round that this rank has not started.
///
/// # Safety
/// `workspace` is this rank's, for a group of this `size` and `capacity`, in memory that the host can read.
pub(super) unsafe fn awaited_barrier(
    workspace: *mut u64,
    size: usize,
    capacity: usize,
    member: usize,
) -> Option<u64> {
    let slot_words = (LINE + capacity) / 8;
    let link = (size * TABLE_WORDS).next_multiple_of(LINE / 8) + member * (OWN_WORDS + 2 * slot_words);
    // SAFETY: each index is within the first channel. Kernels write whole words.
    let word = |index| unsafe { AtomicU64::from_ptr(workspace.add(index)) }.load(Ordering::Acquire);
    let round = word(link) + 1;
    let slot = link + OWN_WORDS + (round & 1) as usize * slot_words;
    (word(slot + ROUND) == round).then(|| word(slot + CALL)).filter(|&call| Call(call).is_kernel_barrier())
}

/// One program's way to the same program of the other members.
#[derive(Clone, Copy)]
pub(super) struct Channel {
    pub members: Members,
    /// Where its links start, in words.
    start: usize,
    slot_words: usize,
}

#[iris_fn]
impl Channel {
    #[track_caller]
    pub fn open(members: Members) -> Self {
        Self::of_program(members, program_id())
    }

    /// Program 0's, for any program to read.
    #[track_caller]
    pub fn first(members: Members) -> Self {
        Self::of_program(members, 0)
    }

    #[track_caller]
    fn of_program(members: Members, program: usize) -> Self {
        let slot_words = (LINE + members.capacity) / 8;
        let table_words = (members.size * TABLE_WORDS).next_multiple_of(LINE / 8);
        let start = table_words + program * members.size * (OWN_WORDS + 2 * slot_words);
        Self { members, start, slot_words }
    }

    /// How many elements one round carries to one peer.
    pub fn capacity<T: Element>(self) -> usize {
        self.members.capacity / size_of::<T>()
    }

    /// The start and the length of this program's part of `len` elements. They do not depend on the grid.
    pub fn share<T: Element>(self, len: usize) -> (usize, usize) {
        if program_count() == 1 {
            (0, len)
        } else {
            part::<T>(len, self.programs_for::<T>(len), program_id())
        }
    }

    /// How many programs share `len` elements. The host computes the same for the grid.
    pub fn programs_for<T: Element>(self, len: usize) -> usize {
        ((len * size_of::<T>()) >> self.members.grain).clamp(1, self.members.max_programs)
    }

    /// One round with every other member.
    #[track_caller]
    pub fn meet(self, call: u64) {
        for step in 1..self.members.size {
            self.post(self.members.after(step), call);
        }
        self.expect_all(call);
    }

    /// Ends a round with every other member.
    #[track_caller]
    pub fn expect_all(self, call: u64) {
        for step in 1..self.members.size {
            self.expect(self.members.after(self.members.size - step), call);
        }
    }

    /// [`expect_all`](Self::expect_all), where members may differ in [`IS_DIRECT`]. Gives whether none does, and so
    /// the same on all of them.
    #[track_caller]
    pub fn all_go_alike(self, call: u64) -> bool {
        let mut differences = 0_u64;
        for step in 1..self.members.size {
            let member = self.members.after(self.members.size - step);
            let theirs = self.receive(member);
            self.require((theirs ^ call) & !IS_DIRECT == 0, call & !IS_DIRECT, member, theirs & !IS_DIRECT);
            differences |= theirs ^ call;
        }
        differences == 0
    }

    /// Follows a [`post`](Self::post) for which `member` may wait in [`first_to_post`](Self::first_to_post).
    #[track_caller]
    pub fn ring(self, member: usize) {
        let bell = self.members.table().on(self.members.rank(member)).at(self.link(member) + 2);
        atomic(bell).ordering(Release).fetch_add(1);
    }

    /// Waits until one of two members has posted in its present round, and gives that member.
    #[track_caller]
    pub fn first_to_post(self, preferred: usize, other: usize) -> usize {
        let bell = self.members.table().at(self.link(self.members.index) + 2);
        loop {
            let rung = atomic(bell).load();
            if self.has_posted(preferred) {
                break preferred;
            }
            if self.has_posted(other) {
                break other;
            }
            watch(bell, Comparison::Ge, rung + 1);
        }
    }

    #[track_caller]
    fn has_posted(self, member: usize) -> bool {
        let round = self.rounds(member);
        atomic(self.members.table().at(self.slot(member, round) + ROUND)).load() >= round
    }

    /// Room in `member`'s workspace for `len` elements, which the next [`post`](Self::post) delivers.
    #[track_caller]
    pub fn outbox<T: Element>(self, member: usize, len: usize) -> View<T> {
        let slot = self.slot(self.members.index, self.rounds(member) + 1);
        self.data::<T>(slot, len).on(self.members.rank(member))
    }

    /// Starts a round with `member`, who then sees all that this program has written.
    #[track_caller]
    pub fn post(self, member: usize, call: u64) {
        let (words, round) = (self.members.table(), self.rounds(member) + 1);
        let (theirs, slot) = (words.on(self.members.rank(member)), self.slot(self.members.index, round));
        words[self.link(member)] = round;
        theirs[slot + CALL] = call;
        atomic(theirs.at(slot + ROUND)).store(round);
    }

    /// Ends the round with `member`, and faults unless it is in the same call.
    #[track_caller]
    pub fn expect(self, member: usize, call: u64) {
        let theirs = self.receive(member);
        self.require(theirs == call, call, member, theirs);
    }

    /// Ends the round with `member`, and gives its call.
    #[track_caller]
    pub fn receive(self, member: usize) -> u64 {
        let (words, round) = (self.members.table(), self.rounds(member));
        let slot = self.slot(member, round);
        watch(words.at(slot + ROUND), Comparison::Ge, round);
        words[slot + CALL]
    }

    /// Faults with both sides unless they agree.
    #[track_caller]
    pub fn require(self, agree: bool, own: u64, member: usize, theirs: u64) {
        if !agree {
            fault_if(
                true,
                side(own, theirs, rank()),
                side(theirs, own, self.members.rank(member)),
                DISAGREEMENT,
            );
        }
    }

    /// The `len` elements that `member` delivered in the round that has just ended.
    #[track_caller]
    pub fn inbox<T: Element>(self, member: usize, len: usize) -> View<T> {
        self.data::<T>(self.slot(member, self.rounds(member)), len).local()
    }

    /// Room for `len` elements in the slot that `owner` has for itself, which no round uses.
    #[track_caller]
    pub fn scratch<T: Element>(self, owner: usize, len: usize) -> View<T> {
        self.data::<T>(self.slot(owner, 0), len).on(self.members.rank(owner))
    }

    /// One word that this program can keep about `member`.
    #[track_caller]
    pub fn note(self, member: usize) -> View<u64> {
        let at = self.link(member) + 1;
        self.members.table().local().slice(at..at + 1)
    }

    /// The two words that `member` told in the latest agreement.
    #[track_caller]
    pub fn told(self, member: usize) -> View<u64> {
        let at = self.link(member) + 3;
        self.members.table().local().slice(at..at + 2)
    }

    fn link(self, member: usize) -> usize {
        self.start + member * (OWN_WORDS + 2 * self.slot_words)
    }

    /// How many rounds with `member` have started. It lives on the device, so that a captured graph replays.
    #[track_caller]
    fn rounds(self, member: usize) -> u64 {
        self.members.table()[self.link(member)]
    }

    /// Where `sender` posts in any workspace, in words.
    fn slot(self, sender: usize, round: u64) -> usize {
        self.link(sender) + OWN_WORDS + (round & 1) as usize * self.slot_words
    }

    #[track_caller]
    fn data<T: Element>(self, slot: usize, len: usize) -> Symmetric<T> {
        let skipped = if len * size_of::<T>() <= INLINE { 0 } else { LINE };
        let start = (slot * 8 + skipped) / size_of::<T>();
        self.members.workspace.reinterpret::<T>().slice(start..start + len)
    }
}

/// The start and the length of one of `parts` parts of `len` elements. Parts start at multiples of a cache line, so
/// the last may be short or empty.
#[iris_fn]
pub(super) fn part<T: Element>(len: usize, parts: usize, index: usize) -> (usize, usize) {
    let even = if parts == 2 { len.div_ceil(2) } else { len.div_ceil(parts) };
    let each = even.next_multiple_of(64 / size_of::<T>());
    let start = (index * each).min(len);
    (start, each.min(len - start))
}
