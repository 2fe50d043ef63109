//! What the collectives' kernels share: the shape of their blocks, the loops that copy, and one view for each member.

use iris::prelude::*;

use super::channel::Channel;
use super::tuning::{Hardware, Style};

/// The lanes of a tile. With this many, a running total fits a processor's L1 cache, or a few registers of each thread
/// on a GPU.
pub(super) const BLOCK: usize = 4096;

/// With this many registers for each thread, a block of 512 threads leaves half of a multiprocessor to other kernels.
pub(super) const MAX_REGISTERS: usize = 64;

/// In place of a member's index: all members.
pub(super) const EVERYONE: usize = usize::MAX;

/// Sets the size of a GPU's block, for a kernel whose elements are `T`.
#[iris_fn]
pub(super) fn shape_block<T: Element>() {
    set_threads(comptime!(if size_of::<T>() < 8 { 512 } else { 1024 }));
    limit_registers(MAX_REGISTERS);
}

/// The `len` elements of `view` from `start` on.
#[iris_fn]
#[track_caller]
pub(super) fn window<T: Element, Home: Copy>(
    view: View<T, Home>,
    (start, len): (usize, usize),
) -> View<T, Home> {
    // In two steps, the compiler sees that the length is `len`, and so that windows of one length share their masks.
    view.slice(start..view.len()).slice(0..len)
}

/// On a GPU each thread has 64 bytes in flight, whatever the element, which a load across a link needs.
#[iris_fn]
#[track_caller]
pub(super) fn copy_all<T: Element>(src: View<T>, dst: View<T>, #[comptime] style: Style) {
    match comptime!((style.hardware, size_of::<T>())) {
        (Hardware::Gpu, 1) => copy_tiles::<T, 32_768>(src, dst, style.store),
        (Hardware::Gpu, 2) => copy_tiles::<T, 16_384>(src, dst, style.store),
        (Hardware::Gpu, 4 | 8) => copy_tiles::<T, 8192>(src, dst, style.store),
        _ => copy_tiles::<T, BLOCK>(src, dst, style.store),
    }
}

#[iris_fn]
#[track_caller]
fn copy_tiles<T: Element, const N: usize>(src: View<T>, dst: View<T>, #[comptime] cache: StoreCache) {
    for at in (0..src.len()).step_by(N) {
        store(dst.tile::<N>(at).cache(cache), load(src.tile::<N>(at)));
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
