//! The kernels of `all_reduce`, `reduce_scatter` and `reduce`, for two members or more.

use iris::prelude::*;

use super::call::IS_DIRECT;
use super::channel::Channel;
use super::direct::{peer_buffers, share_buffers};
use super::loops::{EVERYONE, Inboxes, Outboxes, Views, copy_all, shape_block, window};
use super::numbers::record_of_numbers;
use super::parts::{part, part_beside_root};
use super::reduce_loops::{ReduceConfig, reduce_all};
use super::tuning::Style;
use super::{Members, Reducible};

/// Which members get a result, and which elements they get.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    /// The length of a result.
    pub count: usize,
    /// Member `i` gets the reduction of the elements from `i * stride` on.
    pub stride: usize,
    /// The only member that gets a result, or [`EVERYONE`].
    pub root: usize,
}

record_of_numbers!(Shares { count, stride, root });

impl Shares {
    #[inline]
    pub fn whole(count: usize) -> Self {
        Self { count, stride: 0, root: EVERYONE }
    }
}

/// How a reduction in shards divides the work, and where it writes the results.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Delivery {
    /// Each member reduces one shard, and writes it to all members: the two-shot all-reduce.
    ToAll,
    /// Each member reduces one shard, and writes it to the root. Between GPUs the root takes no shard, because the
    /// others' results already fill its links.
    ToRoot,
    /// Each member reduces its own block, and keeps it.
    Scattered,
}

impl Delivery {
    /// Whether large data takes two shots through the workspace. Between two members, one shot moves no more.
    pub fn is_staged_in_shards(self, config: ReduceConfig) -> bool {
        !config.is_pair && (self == Self::ToAll || self == Self::ToRoot && config.style.hardware.has_links())
    }
}

/// Opens the channel of a reduction's kernel, and shapes its block.
#[iris_fn]
pub(super) fn open<T: Element>(members: Members, #[comptime] style: Style) -> Channel {
    shape_block::<T>();
    Channel::open(members, comptime!(style.hardware.has_links()))
}

/// Reduces by the [direct](super::direct) protocol. If any member has a foreign buffer, and so runs a staged kernel, this
/// kernel falls back to the same algorithm.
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
    let channel = open::<T>(members, config.style);
    if !share_buffers(channel, call, src_offset, dst_offset) {
        if comptime!(delivery.is_staged_in_shards(config)) {
            in_two_shots(channel, call & !IS_DIRECT, src, dst, shares.root, delivery, config);
        } else {
            in_one_shot(channel, call & !IS_DIRECT, src, dst, shares, config);
        }
        return;
    }

    let (first, share) = channel.share::<T>(shares.count);
    let (skipped, len) = if comptime!(delivery == Delivery::Scattered) {
        (members.index * shares.stride, share)
    } else if comptime!(delivery == Delivery::ToRoot && delivery.is_staged_in_shards(config)) {
        part_beside_root::<T>(share, members.size, shares.root, members.index)
    } else {
        part::<T>(share, members.size, members.index)
    };
    let parts = peer_buffers::<T>(channel, heap, 0, (first + skipped, len));
    let results = peer_buffers::<T>(channel, heap, 1, (first + skipped, len));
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
    in_one_shot(open::<T>(members, config.style), call, src, dst, shares, config);
}

/// Through the workspace, each member collects and reduces one shard, and sends it to all or to the `root`.
#[iris_kernel(level = "trace", skip(members, call))]
pub(crate) fn reduce_two_shot<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    root: usize,
    #[comptime] delivery: Delivery,
    #[comptime] config: ReduceConfig,
) {
    in_two_shots(open::<T>(members, config.style), call, src, dst, root, delivery, config);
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
            let member = channel.peer(step);
            let sent = if root == EVERYONE || root == member { len } else { 0 };
            deliver(channel, member, window(src, (member * stride + start, sent)), config.style);
        }
        channel.post_to_all(call);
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
    root: usize,
    #[comptime] delivery: Delivery,
    #[comptime] config: ReduceConfig,
) {
    match delivery {
        Delivery::ToRoot => shards_to_root(channel, call, src, dst, root, config),
        _ => shards_to_all(channel, call, src, dst, config),
    }
}

#[iris_fn]
pub(super) fn shards_to_all<T: Reducible>(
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
            let member = channel.peer(step);
            deliver(channel, member, window(from, part::<T>(len, members.size, member)), config.style);
        }
        channel.post_to_all(call);
        if !channel.agree_on_protocol(call) {
            continue;
        }

        let own = part::<T>(len, members.size, members.index);
        let parts = Inboxes { channel, own: window(from, own) };
        let results = Outboxes { channel, own: window(to, own) };
        reduce_all(channel, parts, results, true, comptime!(config.cached()));
        channel.barrier(call);
        for step in 1..members.size {
            let member = members.after(step);
            let shard = window(to, part::<T>(len, members.size, member));
            copy_all(channel.inbox::<T>(member, shard.len()), shard, config.style);
        }
        (start, left) = (start + len, left - len);
        if left == 0 {
            break;
        }
    }
}

/// Each round carries the values of one chunk to the members that reduce it, and the results of the chunk before to the
/// root.
#[iris_fn]
fn shards_to_root<T: Reducible>(
    channel: Channel,
    call: u64,
    src: View<T>,
    dst: View<T>,
    root: usize,
    #[comptime] config: ReduceConfig,
) {
    let (members, size) = (channel.members, channel.members.size);
    let (mut start, mut left) = channel.share::<T>(src.len());
    let (step_len, mut earlier_len) = (channel.pipeline_step::<T>(left), 0);
    loop {
        let len = left.min(step_len);
        let from = window(src, (start, len));
        for step in 1..size {
            let member = channel.peer(step);
            deliver(
                channel,
                member,
                window(from, part_beside_root::<T>(len, size, root, member)),
                config.style,
            );
        }
        channel.post_to_all(call);
        if !channel.agree_on_protocol(call) {
            continue;
        }
        if members.index == root {
            let to = window(dst, (start - earlier_len, earlier_len));
            for step in 1..size {
                let member = members.after(step);
                let shard = window(to, part_beside_root::<T>(earlier_len, size, root, member));
                copy_all(channel.inbox::<T>(member, shard.len()), shard, config.style);
            }
        } else {
            let own = window(from, part_beside_root::<T>(len, size, root, members.index));
            let results = channel.outbox::<T>(root, own.len());
            reduce_all(channel, Inboxes { channel, own }, results, false, comptime!(config.cached()));
        }
        if len == 0 {
            break;
        }
        (start, left, earlier_len) = (start + len, left - len, len);
    }
}

/// Writes `data` where the next post to `member` delivers it.
#[iris_fn]
fn deliver<T: Element>(channel: Channel, member: usize, data: View<T>, #[comptime] style: Style) {
    copy_all(data, channel.outbox::<T>(member, data.len()), comptime!(style.cached()));
}
