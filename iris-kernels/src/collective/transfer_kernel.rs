//! The kernel of `send`, `receive` and `send_receive`.

use iris::prelude::*;

use super::Members;
use super::call::IS_RECEIVING;
use super::channel::Channel;
use super::exchange_kernels::{NOBODY, Route, accept, offer, takes_part};
use super::loops::{copy_all, shape_block};
use super::tuning::Style;

/// Moves data along one or two routes. Neither route waits for the other, because one peer may make its call only after
/// the other's has ended. A route is *long* if it may take more than one round.
#[iris_kernel(level = "trace", skip(members, heap))]
#[allow(clippy::too_many_arguments)]
pub(super) fn transfer<W: Element>(
    members: Members,
    grain: u32,
    heap: Symmetric<u128>,
    src_offset: usize,
    src: View<W>,
    dst: View<W>,
    first: Route,
    is_first_long: bool,
    second: Route,
    is_second_long: bool,
    #[comptime] style: Style,
) {
    shape_block::<W>();
    // A transfer has a grain of its own. It serves its peers one by one, so it needs no `HAS_LINKS`.
    let channel = Channel::open(Members { tuning: grain, ..members }, false);
    // The members whose routes have not ended, or `NOBODY`.
    let (mut next, mut other) = (NOBODY, NOBODY);
    for turn in 0..2 {
        let (route, is_long) = if turn == 0 { (first, is_first_long) } else { (second, is_second_long) };
        if takes_part::<W>(channel, route) {
            start_round(channel, src, src_offset, route, 0, style);
            // A short route's member needs nothing more from this rank, so that route is served last.
            if is_long || next == NOBODY {
                (next, other) = (route.member, next);
            } else {
                other = route.member;
            }
        }
    }
    while next != NOBODY {
        if other != NOBODY && is_first_long && is_second_long && channel.first_to_post(other, next) == other {
            (next, other) = (other, next);
        }
        let route = if next == first.member { first } else { second };
        let done = channel.progress(next)[0] as usize;
        let (from, to, end) = accept(channel, heap, dst, route, route.awaited ^ IS_RECEIVING, done);
        copy_all(from, to, style);
        if done + channel.capacity::<W>() < end {
            start_round(channel, src, src_offset, route, done + channel.capacity::<W>(), style);
        } else {
            (next, other) = (other, NOBODY);
        }
    }
}

#[iris_fn]
fn start_round<W: Element>(
    channel: Channel,
    src: View<W>,
    src_offset: usize,
    route: Route,
    done: usize,
    #[comptime] style: Style,
) {
    channel.progress(route.member)[0] = done as u64;
    offer(channel, src, src_offset, route, done, style);
    channel.release();
    channel.post(route.member, route.posted);
}
