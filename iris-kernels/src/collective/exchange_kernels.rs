//! The kernels that move data along routes: `all_to_all_v`, and on `cpu` also `all_gather`, `all_to_all` and `broadcast`.
//!
//! Each sender chooses its protocol. With the direct one, it posts an offset in its heap, the receiver copies from there,
//! and a second round tells the sender that its buffer is free. Otherwise each round carries a chunk through the workspace.

use iris::prelude::*;

use super::Members;
use super::call::{IS_DIRECT, IS_RECEIVING};
use super::channel::Channel;
use super::loops::{copy_all, copy_both, shape_block, window};
use super::numbers::record_of_numbers;
use super::parts::part;
use super::tuning::{Hardware, Style};
use super::workspace::{ROUTE, route_start};

/// As a [`Route::member`]: the route is unused, or under [`Pattern::Regular`] it is for all members.
pub(super) const NOBODY: usize = usize::MAX;

/// What goes to one member and what comes from it. Starts and lengths count words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub member: usize,
    pub send_start: usize,
    pub send_len: usize,
    pub receive_start: usize,
    pub receive_len: usize,
    /// The call word to post.
    pub posted: u64,
    /// This rank's own description of what it expects. The member must post the same, or in a transfer and an
    /// `all_to_all_v` the same with [`IS_RECEIVING`] flipped.
    pub awaited: u64,
}

record_of_numbers!(Route { member, send_start, send_len, receive_start, receive_len, posted, awaited });

impl Route {
    pub const UNUSED: Self = Self {
        member: NOBODY,
        send_start: 0,
        send_len: 0,
        receive_start: 0,
        receive_len: 0,
        posted: 0,
        awaited: 0,
    };
}

/// Where a launch finds its routes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pattern {
    /// One route serves all members: its starts are multiplied by the member's index. If the route names a member, data
    /// is received only from that one.
    Regular,
    /// Each member has a route in the workspace's table, where [`set_routes()`] has put it.
    Table,
}

/// The most bytes of a block in [`exchange_short()`]. Such a block fits one round, and needs only one program.
pub(super) const SHORT_BYTES: usize = 2 << 10;

/// A faster [`exchange()`] for short blocks, by [`Pattern::Regular`] and through the workspace.
#[iris_kernel(level = "trace", skip(members))]
pub(super) fn exchange_short<W: Element>(
    members: Members,
    src: View<W>,
    dst: View<W>,
    route: Route,
    copies_own: bool,
) {
    let channel = Channel::open(members, false);
    for step in 1..members.size {
        let member = members.after(step);
        let block = window(src, (member * route.send_start, route.send_len));
        copy_short(block, channel.outbox::<W>(member, block.len()));
    }
    channel.post_to_all(route.posted);
    if copies_own {
        let block = window(src, (members.index * route.send_start, route.send_len));
        copy_short(block, window(dst, (members.index * route.receive_start, block.len())));
    }
    for step in 1..members.size {
        let member = members.after(members.size - step);
        let len = route_to(members, member, route, Pattern::Regular).receive_len;
        let block = window(dst, (member * route.receive_start, len));
        channel.expect(member, route.awaited);
        copy_short(channel.inbox::<W>(member, len), block);
    }
}

#[iris_fn]
fn copy_short<W: Element>(src: View<W>, dst: View<W>) {
    const LANES: usize = SHORT_BYTES / size_of::<u32>();
    for at in (0..src.len()).step_by(LANES) {
        store(dst.tile::<LANES>(at), load(src.tile::<LANES>(at)));
    }
}

/// Moves data along each route. `src_offset` is where `src` is in the heap, for routes that post [`IS_DIRECT`]. If
/// `copies_own`, it also copies the block that this member sends to itself.
#[iris_kernel(level = "trace", skip(members, heap))]
#[allow(clippy::too_many_arguments)]
pub(super) fn exchange<W: Element>(
    members: Members,
    heap: Symmetric<u128>,
    src_offset: usize,
    src: View<W>,
    dst: View<W>,
    regular: Route,
    copies_own: bool,
    #[comptime] pattern: Pattern,
    #[comptime] style: Style,
) {
    shape_block::<W>();
    let channel = Channel::open(members, comptime!(style.hardware.has_links()));
    let capacity = channel.capacity::<W>();
    let own = route_to(members, members.index, regular, pattern);
    let (own_start, own_len) = channel.share::<W>(own.send_len);
    // How much of the block that this member sends to itself has been copied.
    let mut own_done = if copies_own { 0 } else { own_len };
    // Each round starts `done` elements into every share. A member's progress word says where its rounds end.
    let mut done = 0;
    loop {
        for step in 1..members.size {
            let route = route_to(members, channel.peer(step), regular, pattern);
            if is_in_round::<W>(channel, route, done) {
                offer(channel, src, src_offset, route, done, style);
            }
        }
        channel.release();
        for step in 1..members.size {
            let route = route_to(members, members.after(step), regular, pattern);
            if is_in_round::<W>(channel, route, done) {
                channel.post(route.member, route.posted);
            }
        }
        let mut needed = 0;
        for step in 1..members.size {
            let member = channel.peer(members.size - step);
            let route = route_to(members, member, regular, pattern);
            if is_in_round::<W>(channel, route, done) {
                let side = comptime!(if pattern == Pattern::Regular { 0 } else { IS_RECEIVING });
                let (from, to, end) = accept(channel, heap, dst, route, route.awaited ^ side, done);
                // A processor copies some of the own share in the same loop: two memory streams run faster
                // together, and the chunk that was just sent is still in the cache.
                if comptime!(style.hardware != Hardware::Gpu)
                    && !from.is_empty()
                    && from.len() <= own_len - own_done
                {
                    let own = own_part(src, dst, own, own_start + own_done, from.len());
                    copy_both((from, to), own, style.store);
                    own_done += from.len();
                } else {
                    copy_all(from, to, style);
                }
                channel.progress(member)[0] = end as u64;
                needed = needed.max(end);
            } else if done == 0 {
                channel.progress(member)[0] = 0;
            }
        }
        done += capacity;
        if done >= needed {
            break;
        }
    }
    if own_done < own_len {
        let (from, to) = own_part(src, dst, own, own_start + own_done, own_len - own_done);
        copy_all(from, to, style);
    }
}

/// Writes what the next post delivers in the round of `route` that begins `done` elements into this program's share.
#[iris_fn]
pub(super) fn offer<W: Element>(
    channel: Channel,
    src: View<W>,
    src_offset: usize,
    route: Route,
    done: usize,
    #[comptime] style: Style,
) {
    let (start, len) = channel.share::<W>(route.send_len);
    if route.posted & IS_DIRECT == 0 {
        let chunk = chunk_of(window(src, (route.send_start + start, len)), done, channel.capacity::<W>());
        copy_all(chunk, channel.outbox::<W>(route.member, chunk.len()), comptime!(style.cached()));
    } else if done == 0 {
        channel.outbox::<usize>(route.member, 1)[0] = src_offset + route.send_start + start;
    }
}

/// Ends the round that [`offer`] prepared, in which the member must post `expected`. Returns the source and the
/// destination of what is to be copied now, and the value of `done` at which the route's rounds end.
#[iris_fn]
pub(super) fn accept<W: Element>(
    channel: Channel,
    heap: Symmetric<u128>,
    dst: View<W>,
    route: Route,
    expected: u64,
    done: usize,
) -> (View<W>, View<W>, usize) {
    let (member, capacity) = (route.member, channel.capacity::<W>());
    let theirs = channel.receive(member);
    channel.require(theirs & !IS_DIRECT == expected, route.awaited, member, theirs & !IS_DIRECT);

    let (start, len) = channel.share::<W>(route.receive_len);
    let to = window(dst, (route.receive_start + start, len));
    let (from, to) = if theirs & IS_DIRECT == 0 {
        let chunk = chunk_of(to, done, capacity);
        (channel.inbox::<W>(member, chunk.len()), chunk)
    } else if done == 0 {
        let offset = channel.inbox::<usize>(member, 1)[0];
        (window(heap.reinterpret::<W>().on(channel.members.rank(member)), (offset, len)), to)
    } else {
        (to.slice(0..0), to)
    };
    let sent = channel.share::<W>(route.send_len).1;
    (from, to, rounds_end(route.posted, sent, capacity).max(rounds_end(theirs, len, capacity)))
}

/// A copy within one rank.
#[iris_kernel(level = "trace")]
pub(super) fn copy_words<W: Element>(src: View<W>, dst: View<W>, #[comptime] style: Style) {
    shape_block::<W>();
    let share = part::<W>(src.len(), program_count(), program_id());
    copy_all(window(src, share), window(dst, share), style);
}

/// The source and the destination of `len` elements of the route from this member to itself.
#[iris_fn]
fn own_part<W: Element>(
    src: View<W>,
    dst: View<W>,
    own: Route,
    start: usize,
    len: usize,
) -> (View<W>, View<W>) {
    (window(src, (own.send_start + start, len)), window(dst, (own.receive_start + start, len)))
}

/// Whether this program has a round with the route's member that starts at `done`.
#[iris_fn]
fn is_in_round<W: Element>(channel: Channel, route: Route, done: usize) -> bool {
    if done == 0 {
        takes_part::<W>(channel, route)
    } else {
        (done as u64) < channel.progress(route.member)[0]
    }
}

/// Whether this program has a share of `route`. Both ends get the same answer.
#[iris_fn]
pub(super) fn takes_part<W: Element>(channel: Channel, route: Route) -> bool {
    route.member != NOBODY && program_id() < channel.programs_for::<W>(route.send_len.max(route.receive_len))
}

/// The value of `done` at which the rounds of one direction end. The direct protocol takes two rounds.
#[iris_fn]
fn rounds_end(call: u64, len: usize, capacity: usize) -> usize {
    if call & IS_DIRECT != 0 && len > 0 { 2 * capacity } else { len }
}

#[iris_fn]
fn chunk_of<W: Element>(share: View<W>, done: usize, capacity: usize) -> View<W> {
    share.slice(done.min(share.len())..(done + capacity).min(share.len()))
}

#[iris_fn]
fn route_to(members: Members, member: usize, regular: Route, #[comptime] pattern: Pattern) -> Route {
    match pattern {
        Pattern::Regular => Route {
            member,
            send_start: member * regular.send_start,
            receive_start: member * regular.receive_start,
            receive_len: if regular.member == NOBODY || regular.member == member {
                regular.receive_len
            } else {
                0
            },
            ..regular
        },
        Pattern::Table => {
            let row = row_of(members, member);
            Route {
                member,
                send_start: row[0] as usize,
                send_len: row[1] as usize,
                receive_start: row[2] as usize,
                receive_len: row[3] as usize,
                posted: row[4],
                awaited: row[5],
            }
        }
    }
}

#[iris_fn]
fn row_of(members: Members, member: usize) -> View<u64> {
    window(members.words().local(), (route_start(members.size, member), ROUTE))
}

/// Writes up to four routes to the table. They are arguments, because a copy from the host would wait for the stream.
#[iris_kernel(level = "trace", skip(members))]
pub(crate) fn set_routes(members: Members, first: Route, second: Route, third: Route, fourth: Route) {
    set_route(members, first);
    set_route(members, second);
    set_route(members, third);
    set_route(members, fourth);
}

#[iris_fn]
fn set_route(members: Members, route: Route) {
    if route.member != NOBODY {
        let row = row_of(members, route.member);
        row[0] = route.send_start as u64;
        row[1] = route.send_len as u64;
        row[2] = route.receive_start as u64;
        row[3] = route.receive_len as u64;
        row[4] = route.posted;
        row[5] = route.awaited;
    }
}
