//! The kernels of `all_reduce`, `reduce_scatter` and `reduce`, for two members or more.

use iris::Result;
use iris::kernel::{Argument, Binding, Queue, record};
use iris::prelude::*;

use super::call::IS_DIRECT;
use super::channel::{Channel, part};
use super::loops::{Inboxes, Outboxes, Posted, Recipe, Views, copy_all, reduce_all, window};
use super::{Members, Reducible};

/// For a [`Shares::root`]: every member gets a result.
const EVERYONE: usize = usize::MAX;

/// Who gets what of a reduction.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    /// The elements of a result.
    pub count: usize,
    /// A member's result is that of the block which starts at this times its index.
    pub stride: usize,
    pub root: usize,
}

record!([] Shares { count, stride, root });

impl Shares {
    #[inline]
    pub fn whole(count: usize) -> Self {
        Self { count, stride: 0, root: EVERYONE }
    }
}

// SAFETY: it holds no view.
unsafe impl Argument<Shares> for Shares {
    #[inline]
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Shares> {
        Ok(*self)
    }
}

/// Where [`reduce_direct`] leaves what a member has reduced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Delivery {
    /// Each takes a shard of the count, and writes it to all: the two-shot all-reduce.
    ToAll,
    /// Each takes a shard of the count, and writes it to the root.
    ToRoot,
    /// Each takes its own block of `count`, and keeps it.
    Scattered,
}

/// Reduces buffers where they are in the heaps. One round tells the peers the offsets, and a second that this member
/// has finished with their buffers. If some member has no offsets to give, all go through the workspace after all.
#[iris_kernel(level = "trace", skip(members, call, heap))]
#[allow(clippy::too_many_arguments)]
pub(super) fn reduce_direct<T: Reducible>(
    members: Members,
    call: u64,
    heap: Symmetric<u128>,
    src_offset: usize,
    dst_offset: usize,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] delivery: Delivery,
    #[comptime] recipe: Recipe,
) {
    let channel = Channel::open(members);
    for step in 1..members.size {
        let offsets = channel.outbox::<usize>(members.after(step), 2);
        offsets[0] = src_offset;
        offsets[1] = dst_offset;
        channel.post(members.after(step), call);
    }
    let (heap, (first, share)) = (heap.reinterpret::<T>(), channel.share::<T>(shares.count));
    let (skipped, len) = match delivery {
        Delivery::Scattered => (members.index * shares.stride, share),
        _ => part::<T>(share, members.size, members.index),
    };
    if !channel.all_go_alike(call) {
        if comptime!(delivery == Delivery::ToAll && !recipe.is_pair) {
            in_two_shots(channel, call & !IS_DIRECT, src, dst, recipe);
        } else {
            in_one_shot(channel, call & !IS_DIRECT, src, dst, shares, recipe);
        }
        return;
    }

    let parts = Posted { channel, heap, which: 0, own_offset: src_offset, start: first + skipped, len };
    let results = Posted { which: 1, own_offset: dst_offset, ..parts };
    match delivery {
        Delivery::ToAll => reduce_all(channel, parts, results, true, recipe),
        Delivery::ToRoot => reduce_all(channel, parts, results.of(shares.root), false, recipe),
        Delivery::Scattered => reduce_all(channel, parts, window(dst, (first, len)), false, recipe),
    }
    channel.meet(call);
}

/// Each member sends a block to each that needs a result, which reduces them all.
#[iris_kernel(level = "trace", skip(members, call))]
pub(super) fn reduce_one_shot<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] recipe: Recipe,
) {
    in_one_shot(Channel::open(members), call, src, dst, shares, recipe);
}

/// The two-shot all-reduce by way of the workspace: each member collects and reduces one shard, then sends it to all.
#[iris_kernel(level = "trace", skip(members, call))]
pub(super) fn all_reduce_two_shot<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    #[comptime] recipe: Recipe,
) {
    in_two_shots(Channel::open(members), call, src, dst, recipe);
}

#[iris_fn]
fn in_one_shot<T: Reducible>(
    channel: Channel,
    call: u64,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] recipe: Recipe,
) {
    let (members, Shares { count, stride, root }) = (channel.members, shares);
    let (mut start, mut left) = channel.share::<T>(count);
    loop {
        let len = left.min(channel.capacity::<T>());
        for step in 1..members.size {
            let member = members.after(step);
            let sent = if root == EVERYONE || root == member { len } else { 0 };
            deliver(channel, member, window(src, (member * stride + start, sent)), call);
        }
        // A member that had hoped to go directly has sent no data, so the round is made again.
        if !channel.all_go_alike(call) {
            continue;
        }
        if root == EVERYONE || root == members.index {
            let own = window(src, (members.index * stride + start, len));
            reduce_all(channel, Inboxes { channel, own }, window(dst, (start, len)), false, recipe);
        }
        (start, left) = (start + len, left - len);
        if left == 0 {
            break;
        }
    }
}

#[iris_fn]
fn in_two_shots<T: Reducible>(
    channel: Channel,
    call: u64,
    src: View<T>,
    dst: View<T>,
    #[comptime] recipe: Recipe,
) {
    let members = channel.members;
    let (mut start, mut left) = channel.share::<T>(src.len());
    loop {
        let len = left.min(members.size * channel.capacity::<T>());
        let (from, to) = (window(src, (start, len)), window(dst, (start, len)));
        for step in 1..members.size {
            let member = members.after(step);
            deliver(channel, member, window(from, part::<T>(len, members.size, member)), call);
        }
        if !channel.all_go_alike(call) {
            continue;
        }

        let own = part::<T>(len, members.size, members.index);
        let (parts, results) =
            (Inboxes { channel, own: window(from, own) }, Outboxes { channel, own: window(to, own) });
        reduce_all(channel, parts, results, true, comptime!(Recipe { store: StoreCache::Default, ..recipe }));
        channel.meet(call);
        for step in 1..members.size {
            let member = members.after(step);
            let shard = window(to, part::<T>(len, members.size, member));
            copy_all(channel.inbox::<T>(member, shard.len()), shard, recipe.store);
        }
        (start, left) = (start + len, left - len);
        if left == 0 {
            break;
        }
    }
}

/// Starts a round with `member`, which carries `data`.
#[iris_fn]
fn deliver<T: Element>(channel: Channel, member: usize, data: View<T>, call: u64) {
    copy_all(data, channel.outbox::<T>(member, data.len()), StoreCache::Default);
    channel.post(member, call);
}
