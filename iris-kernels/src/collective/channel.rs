//! How the members' kernels synchronize and exchange data: in rounds, through slots in each other's workspaces.
//!
//! Program `p` of each member uses *channel* `p`, and never waits for another program of its own grid. A channel has one
//! *link* for each member, and each link counts its own rounds. In a *round* the two ends each *post*: they write their
//! call word, any data and the round's number to a slot in the other's workspace. Then each waits for the other's post.
//!
//! Rounds alternate between two slots. A member that has seen its peer's post for one round knows that the peer has
//! finished with the round before, so that round's slot is free.
//!
//! Every call starts with a round on channel 0, whatever its algorithm and grid, so members that disagree find out.

use std::sync::atomic::{AtomicU64, Ordering};

use iris::lang::fault_if;
use iris::prelude::*;

use super::Members;
use super::call::{CallWord, DISAGREEMENT, IS_DIRECT, fault_detail};
use super::members::TABLE_WORDS;
use super::tuning::Tuning;

/// Words that different ranks write are kept this many bytes apart, because processors fetch cache lines in pairs.
const LINE: usize = 128;

/// Data of up to this many bytes is stored at the start of a slot, so it arrives in the same cache line as the round's
/// number. If it came after the number, a masked vector access to it would touch a second line.
const INLINE: usize = 48;

/// The words of a slot that hold the round's number and the call word.
const ROUND: usize = INLINE / 8;
const CALL: usize = ROUND + 1;

/// A link is a header and two slots. The header's first word counts the rounds that have started.
const LINK_HEADER_WORDS: usize = LINE / 8;
const PROGRESS: usize = 1;
/// The only word of a header that peers write. It is used only in a member's link with itself.
const DOORBELL: usize = 2;
const PAYLOAD: usize = 3;

#[iris_fn]
fn slot_words(capacity: usize) -> usize {
    (LINE + capacity) / 8
}

/// The word at which link `number` starts. A workspace has the members' table, and then each channel's `size` links.
#[iris_fn]
fn link_start(size: usize, capacity: usize, number: usize) -> usize {
    (size * TABLE_WORDS).next_multiple_of(LINE / 8) + number * (LINK_HEADER_WORDS + 2 * slot_words(capacity))
}

pub(super) fn workspace_bytes(size: usize, Tuning { channels, capacity, .. }: Tuning) -> usize {
    8 * link_start(size, capacity, channels * size)
}

/// If program 0 of `member` waits for this rank in [`Members::barrier`], returns that barrier's call word.
///
/// # Safety
/// `workspace` is this rank's, for a group of this `size` and `capacity`, in memory that the host can read.
pub(super) unsafe fn awaited_barrier(
    workspace: *mut u64,
    size: usize,
    capacity: usize,
    member: usize,
) -> Option<u64> {
    let link = link_start(size, capacity, member);
    // SAFETY: each index is within the first channel. Kernels write whole words.
    let word = |index| unsafe { AtomicU64::from_ptr(workspace.add(index)) }.load(Ordering::Acquire);
    let round = word(link) + 1;
    let slot = link + LINK_HEADER_WORDS + (round & 1) as usize * slot_words(capacity);
    (word(slot + ROUND) == round)
        .then(|| word(slot + CALL))
        .filter(|&call| CallWord(call).is_kernel_barrier())
}

/// One program's links with the same program of the other members.
#[derive(Clone, Copy)]
pub(super) struct Channel {
    pub members: Members,
    /// The word of the workspace at which the links start.
    start: usize,
    slot_words: usize,
}

#[iris_fn]
impl Channel {
    #[track_caller]
    pub fn open(members: Members) -> Self {
        Self::of_program(members, program_id())
    }

    #[track_caller]
    pub fn of_program(members: Members, program: usize) -> Self {
        let start = link_start(members.size, members.capacity, program * members.size);
        Self { members, start, slot_words: slot_words(members.capacity) }
    }

    /// How many elements one round carries to one peer.
    pub fn capacity<T: Element>(self) -> usize {
        self.members.capacity / size_of::<T>()
    }

    /// The start and the length of this program's part of `len` elements. Programs past
    /// [`programs_for`](Self::programs_for) get an empty part.
    pub fn share<T: Element>(self, len: usize) -> (usize, usize) {
        if program_count() == 1 {
            (0, len)
        } else {
            part::<T>(len, self.programs_for::<T>(len), program_id())
        }
    }

    /// How many programs share `len` elements. It must match `Tuning::programs`, which sizes the grid.
    pub fn programs_for<T: Element>(self, len: usize) -> usize {
        ((len * size_of::<T>()) >> self.members.grain).clamp(1, self.members.max_programs)
    }

    /// Runs one round, with no data, with every other member.
    #[track_caller]
    pub fn barrier(self, call: u64) {
        for step in 1..self.members.size {
            self.post(self.members.after(step), call);
        }
        for step in 1..self.members.size {
            self.expect(self.members.after(self.members.size - step), call);
        }
    }

    /// Ends a round with every other member. It faults unless they are all in `call`, but lets them differ in
    /// [`IS_DIRECT`]. Returns whether that flag is the same on all, so every member gets the same answer.
    #[track_caller]
    pub fn agree_on_protocol(self, call: u64) -> bool {
        let mut differences = 0_u64;
        for step in 1..self.members.size {
            let member = self.members.after(self.members.size - step);
            let theirs = self.receive(member);
            self.require((theirs ^ call) & !IS_DIRECT == 0, call & !IS_DIRECT, member, theirs & !IS_DIRECT);
            differences |= theirs ^ call;
        }
        differences == 0
    }

    /// Wakes `member`, which may be waiting in [`first_to_post`](Self::first_to_post) for the post just made.
    #[track_caller]
    pub fn ring_doorbell(self, member: usize) {
        let doorbell = self.members.table().on(self.members.rank(member)).at(self.link(member) + DOORBELL);
        atomic(doorbell).ordering(Release).fetch_add(1);
    }

    /// Waits until one of two members has posted in its current round, and returns that member.
    #[track_caller]
    pub fn first_to_post(self, preferred: usize, other: usize) -> usize {
        let doorbell = self.members.table().at(self.link(self.members.index) + DOORBELL);
        loop {
            let rung = atomic(doorbell).load();
            if self.has_posted(preferred) {
                break preferred;
            }
            if self.has_posted(other) {
                break other;
            }
            watch(doorbell, Comparison::Ge, rung + 1);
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

    /// Starts a round with `member`. Once it has received the post, it sees all that this program wrote before.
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

    /// Ends the round with `member`: waits for its post, and returns its call word.
    #[track_caller]
    pub fn receive(self, member: usize) -> u64 {
        let (words, round) = (self.members.table(), self.rounds(member));
        let slot = self.slot(member, round);
        watch(words.at(slot + ROUND), Comparison::Ge, round);
        words[slot + CALL]
    }

    /// Unless `agree` holds, faults with this member's call and that of `member`.
    #[track_caller]
    pub fn require(self, agree: bool, own: u64, member: usize, theirs: u64) {
        if !agree {
            let own_detail = fault_detail(own, theirs, rank());
            fault_if(true, own_detail, fault_detail(theirs, own, self.members.rank(member)), DISAGREEMENT);
        }
    }

    /// The `len` elements that `member` delivered in the round that has just ended.
    #[track_caller]
    pub fn inbox<T: Element>(self, member: usize, len: usize) -> View<T> {
        self.data::<T>(self.slot(member, self.rounds(member)), len).local()
    }

    /// Room for `len` elements in a slot of `owner`'s link with itself, which no round uses.
    #[track_caller]
    pub fn scratch<T: Element>(self, owner: usize, len: usize) -> View<T> {
        self.data::<T>(self.slot(owner, 0), len).on(self.members.rank(owner))
    }

    /// One word in which this program keeps how far its transfer with `member` has come, or must go.
    #[track_caller]
    pub fn progress(self, member: usize) -> View<u64> {
        let at = self.link(member) + PROGRESS;
        self.members.table().local().slice(at..at + 1)
    }

    /// The two words that `member` sent with the latest `agree`.
    #[track_caller]
    pub fn payload(self, member: usize) -> View<u64> {
        let at = self.link(member) + PAYLOAD;
        self.members.table().local().slice(at..at + 2)
    }

    fn link(self, member: usize) -> usize {
        self.start + member * (LINK_HEADER_WORDS + 2 * self.slot_words)
    }

    /// How many rounds with `member` have started. The count is kept on the device, so that a captured graph can
    /// replay.
    #[track_caller]
    fn rounds(self, member: usize) -> u64 {
        self.members.table()[self.link(member)]
    }

    /// The word at which the slot for `sender`'s post starts. It is the same in every workspace.
    fn slot(self, sender: usize, round: u64) -> usize {
        self.link(sender) + LINK_HEADER_WORDS + (round & 1) as usize * self.slot_words
    }

    #[track_caller]
    fn data<T: Element>(self, slot: usize, len: usize) -> Symmetric<T> {
        let skipped = if len * size_of::<T>() <= INLINE { 0 } else { LINE };
        let start = (slot * 8 + skipped) / size_of::<T>();
        self.members.workspace.reinterpret::<T>().slice(start..start + len)
    }
}

/// The start and the length of part `index`, when `len` elements are cut into `parts`. Parts start at multiples of a
/// cache line, so the last ones may be short or empty.
#[iris_fn]
pub(super) fn part<T: Element>(len: usize, parts: usize, index: usize) -> (usize, usize) {
    let even = if parts == 2 { len.div_ceil(2) } else { len.div_ceil(parts) };
    let each = even.next_multiple_of(64 / size_of::<T>());
    let start = (index * each).min(len);
    (start, each.min(len - start))
}
