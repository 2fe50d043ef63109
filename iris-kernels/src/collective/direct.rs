//! The direct protocol, in which members access each other's buffers where they lie in the heap.
//!
//! A first round tells the peers where this member's buffers are, and that its earlier work on them is done. A last
//! round tells them that this member has finished with theirs.

use iris::prelude::*;

use super::channel::Channel;
use super::loops::{Views, window};
use super::workspace::LINK;

/// A buffer's *location* is one word: its offset in the heap, in elements, above this many bits for its rank. A loop
/// looks up every member's for every tile, so that must take only one load.
const RANK_BITS: u32 = 14;

/// Runs the first round, with the offsets of this member's two buffers. Returns whether all members use this protocol.
#[iris_fn]
#[track_caller]
pub(super) fn share_buffers(channel: Channel, call: u64, first: usize, second: usize) -> bool {
    let (members, own) = (channel.members, rank().index());
    for step in 0..members.size {
        let locations = if step == 0 {
            channel.locations(members.index)
        } else {
            channel.outbox::<u64>(members.after(step), 2)
        };
        locations[0] = (first << RANK_BITS | own) as u64;
        locations[1] = (second << RANK_BITS | own) as u64;
    }
    channel.post_to_all(call);
    if !channel.agree_on_protocol(call) {
        return false;
    }
    for step in 1..members.size {
        let (theirs, kept) =
            (channel.inbox::<u64>(members.after(step), 2), channel.locations(members.after(step)));
        kept[0] = theirs[0];
        kept[1] = theirs[1];
    }
    true
}

/// The same range of one of the buffers that each member has [shared](share_buffers).
#[derive(Clone, Copy)]
pub(super) struct PeerBuffers<T> {
    heap: Symmetric<T>,
    /// It starts with the location of member 0's buffer, and has one more in each link.
    locations: View<u64>,
    start: usize,
    len: usize,
}

/// `which` is 0 for the members' first buffers, and 1 for their second.
#[iris_fn]
#[track_caller]
pub(super) fn peer_buffers<T: Element>(
    channel: Channel,
    heap: Symmetric<u128>,
    which: usize,
    (start, len): (usize, usize),
) -> PeerBuffers<T> {
    let locations = channel.all_locations();
    PeerBuffers {
        heap: heap.reinterpret::<T>(),
        locations: locations.slice(which..locations.len()),
        start,
        len,
    }
}

#[iris_fn]
impl<T: Element> Views<T> for PeerBuffers<T> {
    fn of(self, member: usize) -> View<T> {
        let location = self.locations[member * LINK] as usize;
        let heap = self.heap.on(Rank::new(location % (1 << RANK_BITS)));
        window(heap, ((location >> RANK_BITS) + self.start, self.len))
    }
}
