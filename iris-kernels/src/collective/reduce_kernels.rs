//! The kernels of `all_reduce`, `reduce_scatter` and `reduce`, for two members or more.

use iris::Result;
use iris::kernel::{Argument, Binding, Queue, record};
use iris::prelude::*;

use super::call::IS_DIRECT;
use super::channel::{Channel, part};
use super::loops::{Inboxes, Outboxes, PeerBuffers, ReduceConfig, Views, copy_all, reduce_all, window};
use super::{Members, Reducible};

/// As a [`Shares::root`]: every member gets a result.
const EVERYONE: usize = usize::MAX;

/// Which members get a result, and which elements they get.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    /// The length of a result.
    pub count: usize,
    /// Member `i` gets the reduction of the elements from `i * stride` on.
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

// SAFETY: the value is only numbers, so it holds no view that could outlive its launch.
unsafe impl Argument<Shares> for Shares {
    #[inline]
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Shares> {
        Ok(*self)
    }
}

/// How [`reduce_direct()`] divides the work, and where it writes the results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Delivery {
    /// Each member reduces one shard, and writes it to all members: the two-shot all-reduce.
    ToAll,
    /// Each member reduces one shard, and writes it to the root.
    ToRoot,
    /// Each member reduces its own block, and keeps it.
    Scattered,
}

/// Reduces the buffers where they lie in the members' heaps. A first round sends the peers the offsets, and a second
/// tells them that this member has finished with their buffers. If any member has a foreign buffer, and so runs a
/// staged kernel, this kernel falls back to the same algorithm.
#[iris_kernel(level = "trace", skip(members, call, heap))]
#[allow(clippy::too_many_arguments)]
pub(crate) fn reduce_direct<T: Reducible>(
    members: Members,
    call: u64,
    heap: Symmetric<u128>,
    src_offset: usize,
    dst_offset: usize,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] delivery: Delivery,
    #[comptime] config: ReduceConfig,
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
    if !channel.agree_on_protocol(call) {
        if comptime!(delivery == Delivery::ToAll && !config.is_pair) {
            in_two_shots(channel, call & !IS_DIRECT, src, dst, config);
        } else {
            in_one_shot(channel, call & !IS_DIRECT, src, dst, shares, config);
        }
        return;
    }

    let parts = PeerBuffers { channel, heap, which: 0, own_offset: src_offset, start: first + skipped, len };
    let results = PeerBuffers { which: 1, own_offset: dst_offset, ..parts };
    match delivery {
        Delivery::ToAll => reduce_all(channel, parts, results, true, config),
        Delivery::ToRoot => reduce_all(channel, parts, results.of(shares.root), false, config),
        Delivery::Scattered => reduce_all(channel, parts, window(dst, (first, len)), false, config),
    }
    channel.barrier(call);
}

/// Through the workspace, each member sends its data to every member that needs a result, and those reduce it.
#[iris_kernel(level = "trace", skip(members, call))]
pub(crate) fn reduce_one_shot<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] config: ReduceConfig,
) {
    in_one_shot(Channel::open(members), call, src, dst, shares, config);
}

/// The two-shot all-reduce through the workspace: each member collects and reduces one shard, and sends it to all.
#[iris_kernel(level = "trace", skip(members, call))]
pub(crate) fn all_reduce_two_shot<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    #[comptime] config: ReduceConfig,
) {
    in_two_shots(Channel::open(members), call, src, dst, config);
}

#[iris_fn]
fn in_one_shot<T: Reducible>(
    channel: Channel,
    call: u64,
    src: View<T>,
    dst: View<T>,
    shares: Shares,
    #[comptime] config: ReduceConfig,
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
        // A member that started with the direct protocol has sent no data, so all repeat the round.
        if !channel.agree_on_protocol(call) {
            continue;
        }
        if root == EVERYONE || root == members.index {
            let own = window(src, (members.index * stride + start, len));
            reduce_all(channel, Inboxes { channel, own }, window(dst, (start, len)), false, config);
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
    #[comptime] config: ReduceConfig,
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
        if !channel.agree_on_protocol(call) {
            continue;
        }

        let own = part::<T>(len, members.size, members.index);
        let parts = Inboxes { channel, own: window(from, own) };
        let results = Outboxes { channel, own: window(to, own) };
        // Peers read the outboxes at once, so these stores must stay in the cache.
        reduce_all(channel, parts, results, true, comptime!(config.with_default_store()));
        channel.barrier(call);
        for step in 1..members.size {
            let member = members.after(step);
            let shard = window(to, part::<T>(len, members.size, member));
            copy_all(channel.inbox::<T>(member, shard.len()), shard, config.store);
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
