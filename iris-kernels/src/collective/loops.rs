//! The loops that the collectives' kernels share: copy a view, and reduce one view of each member.

use iris::prelude::*;

use super::channel::Channel;
use super::total::{Accumulation, finish, merge, total_of};
use super::{ReduceOp, Reducible};

/// The lanes of a tile. With this many, a running total fits a processor's L1 cache, and a few dozen programs on a GPU
/// keep enough bytes in flight to fill its links.
pub(super) const BLOCK: usize = 4096;

/// What a reduction's kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReduceConfig {
    pub op: ReduceOp,
    /// The group has two members, so the kernel needs no loop over the members.
    pub is_pair: bool,
    pub store: StoreCache,
}

impl ReduceConfig {
    pub fn with_default_store(self) -> Self {
        Self { store: StoreCache::Default, ..self }
    }
}

/// The `len` elements of `view` from `start` on.
#[iris_fn]
#[track_caller]
pub(super) fn window<T: Element>(view: View<T>, (start, len): (usize, usize)) -> View<T> {
    view.slice(start..start + len)
}

#[iris_fn]
#[track_caller]
pub(super) fn copy_all<T: Element>(src: View<T>, dst: View<T>, #[comptime] cache: StoreCache) {
    for at in (0..src.len()).step_by(BLOCK) {
        store(dst.tile::<BLOCK>(at).cache(cache), load(src.tile::<BLOCK>(at)));
    }
}

/// Two copies of one length, in one pass.
#[iris_fn]
#[track_caller]
pub(super) fn copy_both<T: Element>(
    (first_src, first_dst): (View<T>, View<T>),
    (second_src, second_dst): (View<T>, View<T>),
    #[comptime] cache: StoreCache,
) {
    for at in (0..first_src.len()).step_by(BLOCK) {
        let (first, second) = (load(first_src.tile::<BLOCK>(at)), load(second_src.tile::<BLOCK>(at)));
        store(first_dst.tile::<BLOCK>(at).cache(cache), first);
        store(second_dst.tile::<BLOCK>(at).cache(cache), second);
    }
}

/// One view for each member, all of one length.
#[iris_fn]
pub(super) trait Views<T: Element>: Copy {
    fn of(self, member: usize) -> View<T>;
}

/// A single view serves as every member's.
#[iris_fn]
impl<T: Element> Views<T> for View<T> {
    fn of(self, _member: usize) -> View<T> {
        self
    }
}

/// Gives `own` for this member, and for each peer its [inbox](Channel::inbox) or its [outbox](Channel::outbox).
#[derive(Clone, Copy)]
pub(super) struct Mailboxes<T, const IS_OUTGOING: bool> {
    pub channel: Channel,
    pub own: View<T>,
}

pub(super) type Inboxes<T> = Mailboxes<T, false>;
pub(super) type Outboxes<T> = Mailboxes<T, true>;

#[iris_fn]
impl<T: Element, const IS_OUTGOING: bool> Views<T> for Mailboxes<T, IS_OUTGOING> {
    fn of(self, member: usize) -> View<T> {
        if member == self.channel.members.index {
            self.own
        } else if comptime!(IS_OUTGOING) {
            self.channel.outbox::<T>(member, self.own.len())
        } else {
            self.channel.inbox::<T>(member, self.own.len())
        }
    }
}

/// The same range of each member's `src` or `dst`, where it lies in that member's heap. Each peer has just delivered
/// the offsets of both buffers, and `which` selects one.
#[derive(Clone, Copy)]
pub(super) struct PeerBuffers<T> {
    pub channel: Channel,
    pub heap: Symmetric<T>,
    pub which: usize,
    pub own_offset: usize,
    pub start: usize,
    pub len: usize,
}

#[iris_fn]
impl<T: Element> Views<T> for PeerBuffers<T> {
    fn of(self, member: usize) -> View<T> {
        let members = self.channel.members;
        let offset = if member == members.index {
            self.own_offset
        } else {
            self.channel.inbox::<usize>(member, 2)[self.which]
        };
        window(self.heap.on(members.rank(member)), (offset + self.start, self.len))
    }
}

/// Reduces the `parts` of two or more members, in the members' order. Writes the result to this member's view of
/// `results`, or if `is_for_all` to every member's.
#[iris_fn]
pub(super) fn reduce_all<T: Reducible>(
    channel: Channel,
    parts: impl Views<T>,
    results: impl Views<T>,
    #[comptime] is_for_all: bool,
    #[comptime] config: ReduceConfig,
) {
    let (members, first, second) = (channel.members, parts.of(0), parts.of(1));
    let (own, next) = (results.of(members.index), results.of(members.after(1)));
    let method = comptime!(Accumulation::new(config.op, T::DTYPE));
    for at in (0..first.len()).step_by(BLOCK) {
        let (a, b) = (load(first.tile::<BLOCK>(at)), load(second.tile::<BLOCK>(at)));
        let mut total = merge(total_of(a, method), total_of(b, method), method);
        if !config.is_pair {
            for member in 2..members.size {
                let part = load(parts.of(member).tile::<BLOCK>(at));
                total = merge(total, total_of(part, method), method);
            }
        }
        let result = finish(total, if config.is_pair { 2 } else { members.size }, method).cast::<T>();
        store(own.tile::<BLOCK>(at).cache(config.store), result);
        if is_for_all {
            store(next.tile::<BLOCK>(at).cache(config.store), result);
            if !config.is_pair {
                for step in 2..members.size {
                    store(results.of(members.after(step)).tile::<BLOCK>(at).cache(config.store), result);
                }
            }
        }
    }
}
