//! How the members' kernels synchronize and exchange data: in rounds, through slots in each other's workspaces.
//!
//! Program `p` of each member uses *channel* `p`, and never waits for another program of its own grid. A channel has one
//! *link* for each member, and each link counts its own rounds. In a *round* the two ends each *post*: they write their
//! call word to a slot in the other's workspace. Then each waits for the other's post. Every word has one writer, so a
//! link between two GPUs need not carry atomics.
//!
//! Rounds alternate between two slots. A member that has seen its peer's post for one round knows that the peer has
//! finished with the round before, so that round's slot is free. A slot thus holds either the awaited post or the one
//! from two rounds ago, and one bit, the *phase*, tells them apart.
//!
//! A round is usually *fenced*: its post releases all that the program has written, such as data in the peer's slot. A
//! round of [packets](super::packets) has no fence. Its post looks the same, and every call starts with a round on
//! channel 0, so members that disagree find out whatever their protocols and grids.

use std::sync::atomic::{AtomicU64, Ordering};

use iris::lang::fault_if;
use iris::prelude::*;

use super::Members;
use super::call::{CallWord, DISAGREEMENT, IS_DIRECT, PHASE, fault_detail};
use super::loops::window;
use super::parts::part;
use super::workspace::{LINE, LINK, channel_start, counter_words, data_slot_words, slot_number};

/// Data of up to this many bytes is stored at the start of a slot, so it arrives in the same cache line as the post. If
/// it came after the post, a masked vector access to it would touch a second line.
const INLINE: usize = 56;
/// The word of a slot that holds the post.
const POST: usize = INLINE / 8;

/// The words of a link's notes.
const PROGRESS: usize = 0;
const PAYLOAD: usize = 1;
const LOCATIONS: usize = 3;

const HAS_PHASE: Until = Until::Bits(PHASE);

/// How many members' posts one wait covers.
const POSTS_AT_ONCE: usize = 32;

const PIPELINE_STEPS: usize = 8;
/// Below this, a round's fence takes longer than its data.
const MIN_PIPELINE_STEP_BYTES: usize = 32 << 10;

// A link's counter has three bits. The upper two count its rounds. The lowest counts only the fenced rounds, and picks
// the slot for their data: only a fenced post tells the peer that this member has read the data before.
const ROUND: u64 = 2;
const FENCED_ROUND: u64 = 1;
const COUNTER_MASK: u64 = 7;

#[iris_fn]
fn after_fenced_round(counter: u64) -> u64 {
    ((counter + ROUND) ^ FENCED_ROUND) & COUNTER_MASK
}

/// The word of a link that holds the post of the round that `counter` has reached.
#[iris_fn]
fn post_word(counter: u64) -> usize {
    LINE + (counter / ROUND % 2) as usize * LINE + POST
}

/// That post's phase. A new workspace is zeroed, so the first two rounds set the bit.
#[iris_fn]
fn phase(counter: u64) -> u64 {
    ((counter + ROUND) / (2 * ROUND) % 2) * PHASE
}

/// If program 0 of `member` waits for this rank in [`Members::barrier`], returns that barrier's call word.
///
/// # Safety
/// `workspace` is this rank's, for a group of this `size`, in memory that the host can read.
pub(super) unsafe fn awaited_barrier(workspace: *mut u64, size: usize, member: usize) -> Option<u64> {
    // SAFETY: each index is within the first channel. Kernels write whole words.
    let word = |index| unsafe { AtomicU64::from_ptr(workspace.add(index)) }.load(Ordering::Acquire);
    let start = channel_start(size, 0);
    let next = after_fenced_round(word(start + member));
    let post = word(start + counter_words(size) + member * LINK + post_word(next));
    (post & PHASE == phase(next)).then_some(post & !PHASE).filter(|&call| CallWord(call).is_kernel_barrier())
}

/// One program's links with the same program of the other members.
#[derive(Clone, Copy)]
pub(super) struct Channel {
    pub members: Members,
    pub number: usize,
    /// The words of the workspace at which the counters and the links start.
    counters: usize,
    links: usize,
    /// See [`Hardware::has_links`](super::tuning::Hardware::has_links). Where it is comptime, a kernel gets only the
    /// code for its device.
    has_links: bool,
}

#[iris_fn]
impl Channel {
    #[track_caller]
    pub fn open(members: Members, has_links: bool) -> Self {
        Self::of_program(members, program_id(), has_links)
    }

    #[track_caller]
    pub fn of_program(members: Members, number: usize, has_links: bool) -> Self {
        let counters = channel_start(members.size, number);
        Self { members, number, counters, links: counters + counter_words(members.size), has_links }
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
        ((len * size_of::<T>()) >> self.members.grain()).clamp(1, self.members.max_programs)
    }

    /// How many elements of its `share` a program handles in each round, if they cross two links in turn and all members
    /// but a root take a [part](super::parts::part_beside_root). The first and the last round use only some links, so there are
    /// several.
    pub fn pipeline_step<T: Element>(self, share: usize) -> usize {
        let step = share.div_ceil(PIPELINE_STEPS).max(MIN_PIPELINE_STEP_BYTES / size_of::<T>());
        step.min((self.members.size - 1) * self.capacity::<T>())
    }

    /// The peer that this program serves at `step`, which counts from 1 to below the group's size. Each program starts
    /// with another peer, so that all links are busy at once.
    pub fn peer(self, step: usize) -> usize {
        if !self.has_links {
            return self.members.after(step);
        }
        let peers = (self.members.size - 1).max(1);
        let shifted = step + (self.number as u32 % peers as u32) as usize;
        self.members.after(if shifted > peers { shifted - peers } else { shifted })
    }

    /// Runs one round with every other member.
    #[track_caller]
    pub fn barrier(self, call: u64) {
        self.post_to_all(call);
        self.expect_all(call);
    }

    /// Starts a round with every other member, behind a single fence.
    #[track_caller]
    pub fn post_to_all(self, call: u64) {
        self.release();
        for step in 1..self.members.size {
            self.post(self.members.after(step), call);
        }
    }

    /// Makes all that this program has written visible to the members that receive its next posts.
    #[track_caller]
    pub fn release(self) {
        fence(Release, Scope::System);
    }

    /// Starts a fenced round with `member`. A [`release`](Self::release) must come first.
    #[track_caller]
    pub fn post(self, member: usize, call: u64) {
        self.start_round(member, after_fenced_round(self.counter(member)), call);
    }

    /// Starts a round with `member` that orders no memory.
    #[track_caller]
    pub fn post_unfenced(self, member: usize, call: u64) {
        self.start_round(member, (self.counter(member) + ROUND) & COUNTER_MASK, call);
    }

    #[track_caller]
    fn start_round(self, member: usize, counter: u64, call: u64) {
        let (words, rank) = (self.members.words(), self.members.rank(member));
        let post = words.on(rank).at(self.link(self.members.index) + post_word(counter));
        words[self.counters + member] = counter;
        atomic(post).ordering(Relaxed).store(call | phase(counter));
    }

    /// Ends a round with every other member, and faults unless they are all in `call`.
    #[track_caller]
    pub fn expect_all(self, call: u64) {
        self.differences(call, 0);
    }

    /// As [`expect_all`](Self::expect_all), but members may differ in [`IS_DIRECT`]. Returns whether that flag is the
    /// same on all, so every member gets the same answer.
    #[track_caller]
    pub fn agree_on_protocol(self, call: u64) -> bool {
        self.differences(call, IS_DIRECT) == 0
    }

    /// Ends a round with every other member. Returns the bits in which any post differs from `call`, and faults unless
    /// they are `allowed`.
    #[track_caller]
    fn differences(self, call: u64, allowed: u64) -> u64 {
        let members = self.members;
        if self.has_links && members.size > 2 && self.all_post(call) {
            return 0;
        }
        let mut differences = 0_u64;
        for step in 1..members.size {
            let member = members.after(members.size - step);
            let theirs = self.receive(member);
            self.require((theirs ^ call) & !allowed == 0, call & !allowed, member, theirs & !allowed);
            differences |= theirs ^ call;
        }
        differences
    }

    /// Waits for all the peers' posts together, since each poll is a trip to a GPU's L2 cache. Returns whether they
    /// are all `call`.
    #[track_caller]
    fn all_post(self, call: u64) -> bool {
        let (members, words, mut all_agree) = (self.members, self.members.words().local(), true);
        for first in (0..members.size).step_by(POSTS_AT_ONCE) {
            let counters = load(window(words, (self.counters, members.size)).tile::<POSTS_AT_ONCE>(first));
            let senders = iota::<usize, POSTS_AT_ONCE>() + first;
            // These two lines are `post_word` and `phase`, for a tile.
            let slots = senders * LINK + (counters / ROUND % 2).cast::<usize>() * LINE + (LINE + POST);
            let phases = (counters + ROUND) / (2 * ROUND) % 2 * PHASE;
            let posts = words.indexed(slots + self.links).mask(senders.ne(members.index));
            all_agree &= !any((watch_all(posts, HAS_PHASE, phases, Acquire) ^ phases).ne(call));
        }
        all_agree
    }

    /// Waits until one of two members has posted in its current round, and returns that member.
    #[track_caller]
    pub fn first_to_post(self, preferred: usize, other: usize) -> usize {
        let (is_preferred, a, b) = (iota::<u32, 2>().eq(0), self.counter(preferred), self.counter(other));
        let posts =
            select(is_preferred, self.link(preferred) + post_word(a), self.link(other) + post_word(b));
        let phases = select(is_preferred, phase(a), phase(b));
        let seen = watch_any(self.members.words().local().indexed(posts), HAS_PHASE, phases, Relaxed);
        if any(is_preferred & (seen & PHASE).eq(phases)) { preferred } else { other }
    }

    /// Room in `member`'s workspace for `len` elements, which the next [`post`](Self::post) delivers.
    #[track_caller]
    pub fn outbox<T: Element>(self, member: usize, len: usize) -> View<T> {
        self.data::<T>(self.members.index, self.counter(member) ^ FENCED_ROUND, len)
            .on(self.members.rank(member))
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
        let counter = self.counter(member);
        watch_all(
            self.members.words().at(self.link(member) + post_word(counter)),
            HAS_PHASE,
            phase(counter),
            Acquire,
        ) & !PHASE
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
        self.data::<T>(member, self.counter(member), len).local()
    }

    /// Room for `len` elements in a slot of `owner`'s link with itself, which no round uses.
    #[track_caller]
    pub fn scratch<T: Element>(self, owner: usize, len: usize) -> View<T> {
        self.data::<T>(owner, 0, len).on(self.members.rank(owner))
    }

    /// One word in which this program keeps how far its transfer with `member` has come, or must go.
    #[track_caller]
    pub fn progress(self, member: usize) -> View<u64> {
        window(self.members.words().local(), (self.link(member) + PROGRESS, 1))
    }

    /// The two words that `member` sent with the latest `agree`.
    #[track_caller]
    pub fn payload(self, member: usize) -> View<u64> {
        window(self.members.words().local(), (self.link(member) + PAYLOAD, 2))
    }

    /// Two words in which this program keeps where `member`'s buffers are, for the [direct](super::direct) protocol.
    #[track_caller]
    pub fn locations(self, member: usize) -> View<u64> {
        window(self.members.words().local(), (self.link(member) + LOCATIONS, 2))
    }

    /// The words from member 0's [`locations`](Self::locations) to the end of the links.
    #[track_caller]
    pub fn all_locations(self) -> View<u64> {
        window(self.members.words().local(), (self.links + LOCATIONS, self.members.size * LINK - LOCATIONS))
    }

    /// The word that holds the flag of this channel's latest round of packets.
    #[track_caller]
    pub fn packet_flag(self) -> View<u64> {
        window(self.members.words().local(), (self.counters + self.members.size, 1))
    }

    fn link(self, member: usize) -> usize {
        self.links + member * LINK
    }

    /// The counter of the link with `member`. It is kept on the device, so that a captured graph can replay.
    #[track_caller]
    fn counter(self, member: usize) -> u64 {
        self.members.words()[self.counters + member]
    }

    /// Room for `len` elements from `sender`, in the round that `counter` has reached.
    #[track_caller]
    fn data<T: Element>(self, sender: usize, counter: u64, len: usize) -> Symmetric<T> {
        let (members, parity) = (self.members, (counter & FENCED_ROUND) as usize);
        let word = if len * size_of::<T>() <= INLINE {
            self.link(sender) + LINE + parity * LINE
        } else {
            let slot = slot_number(members.size, self.number, sender, parity);
            members.data_start + slot * data_slot_words(members.capacity)
        };
        let start = word * 8 / size_of::<T>();
        window(members.workspace.reinterpret::<T>(), (start, len))
    }
}
