//! The kernels of `all_gather`, `all_to_all` and `broadcast` on GPUs, for data that does not go as packets.
//!
//! They store into their peers, because a store does not wait for the link as a load does. If any member has a
//! foreign buffer, all go through the workspace.

use iris::prelude::*;

use super::Members;
use super::call::IS_DIRECT;
use super::channel::Channel;
use super::direct::{peer_buffers, share_buffers};
use super::loops::{BLOCK, EVERYONE, Outboxes, Views, copy_all, shape_block, window};
use super::numbers::record_of_numbers;
use super::parts::part_beside_root;
use super::tuning::Style;

/// A program moves on to other links after this many bytes, so that it keeps them all busy.
const TURN_BYTES: usize = 32 << 10;

/// Which blocks go where. Lengths count words.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub count: usize,
    /// Member `i` gets the block of `src` that starts at `i * stride`.
    pub stride: usize,
    /// The only member that sends, or [`EVERYONE`]. Then `dst` has a block from each.
    pub sender: usize,
    /// Whether this member must copy the block that it sends to itself.
    pub copies_own: bool,
}

record_of_numbers!(Blocks { count, stride, sender, copies_own });

#[iris_fn]
impl Blocks {
    fn sends(self, member: usize) -> bool {
        self.sender == EVERYONE || self.sender == member
    }

    /// Where the block from `member` starts in `dst`.
    fn start_of(self, member: usize) -> usize {
        if self.sender == EVERYONE { member * self.count } else { 0 }
    }
}

/// Each member that sends writes one block to every other. `offset` is where `dst` is in the heap, if `call` is direct.
#[iris_kernel(level = "trace", skip(members, call, heap))]
#[allow(clippy::too_many_arguments)]
pub(super) fn exchange_by_stores<W: Element>(
    members: Members,
    call: u64,
    heap: Symmetric<u128>,
    offset: usize,
    src: View<W>,
    dst: View<W>,
    blocks: Blocks,
    #[comptime] style: Style,
) {
    shape_block::<W>();
    let channel = Channel::open(members, true);
    let ((first, share), sends) = (channel.share::<W>(blocks.count), blocks.sends(members.index));
    let is_direct = call & IS_DIRECT != 0 && share_buffers(channel, call, offset, 0);
    let turn = if is_direct { TURN_BYTES / size_of::<W>() } else { channel.capacity::<W>() };
    let (mut start, mut left) = (first, share);
    loop {
        let len = left.min(turn);
        let target = blocks.start_of(members.index) + start;
        for step in 1..if sends { members.size } else { 1 } {
            let member = channel.peer(step);
            let to = if is_direct {
                peer_buffers::<W>(channel, heap, 0, (target, len)).of(member)
            } else {
                channel.outbox::<W>(member, len)
            };
            copy_all(window(src, (member * blocks.stride + start, len)), to, style);
        }
        if !is_direct {
            // A member that started with the direct protocol has sent no data, so all repeat the round.
            channel.post_to_all(call & !IS_DIRECT);
            if !channel.agree_on_protocol(call & !IS_DIRECT) {
                continue;
            }
        }
        for member in 0..members.size {
            let is_own = member == members.index;
            if blocks.sends(member) && (if is_own { blocks.copies_own } else { !is_direct }) {
                let from = if is_own {
                    window(src, (member * blocks.stride + start, len))
                } else {
                    channel.inbox::<W>(member, len)
                };
                copy_all(from, window(dst, (blocks.start_of(member) + start, len)), style);
            }
        }
        (start, left) = (start + len, left - len);
        if left == 0 {
            break;
        }
    }
    if is_direct {
        channel.barrier(call);
    }
}

/// A broadcast in which the root sends its data only once. Each other member takes one shard from it, and passes that
/// shard on to the rest. If `call` is direct, `offset` is where the root's `src` or another member's `dst` is.
#[iris_kernel(level = "trace", skip(members, call, heap))]
#[allow(clippy::too_many_arguments)]
pub(super) fn broadcast_in_shards<W: Element>(
    members: Members,
    call: u64,
    heap: Symmetric<u128>,
    offset: usize,
    src: View<W>,
    dst: View<W>,
    blocks: Blocks,
    #[comptime] style: Style,
) {
    shape_block::<W>();
    let (channel, root) = (Channel::open(members, true), blocks.sender);
    let (first, share) = channel.share::<W>(blocks.count);
    let is_direct = call & IS_DIRECT != 0 && share_buffers(channel, call, offset, 0);
    if is_direct {
        let (skipped, len) = part_beside_root::<W>(share, members.size, root, members.index);
        let buffers = peer_buffers::<W>(channel, heap, 0, (first + skipped, len));
        pass_on(channel, buffers.of(root), buffers, root);
    } else {
        relay(channel, call & !IS_DIRECT, src, dst, root, style);
    }
    if blocks.copies_own {
        copy_all(window(src, (first, share)), window(dst, (first, share)), style);
    }
    if is_direct {
        channel.barrier(call);
    }
}

/// [`broadcast_in_shards()`] through the workspace. In each round the root sends the shards of one chunk, while the
/// others pass on those of the chunk before.
#[iris_fn]
fn relay<W: Element>(
    channel: Channel,
    call: u64,
    src: View<W>,
    dst: View<W>,
    root: usize,
    #[comptime] style: Style,
) {
    let (members, size) = (channel.members, channel.members.size);
    let (mut start, mut left) = channel.share::<W>(dst.len());
    let (step_len, mut earlier) = (channel.pipeline_step::<W>(left), dst.slice(0..0));
    loop {
        let len = left.min(step_len);
        if members.index == root {
            for step in 1..size {
                let member = channel.peer(step);
                let shard = window(window(src, (start, len)), part_beside_root::<W>(len, size, root, member));
                copy_all(shard, channel.outbox::<W>(member, shard.len()), style);
            }
        } else {
            let own = window(earlier, part_beside_root::<W>(earlier.len(), size, root, members.index));
            pass_on(channel, channel.inbox::<W>(root, own.len()), Outboxes { channel, own }, root);
        }
        channel.post_to_all(call);
        if !channel.agree_on_protocol(call) {
            continue;
        }
        for step in 1..if members.index == root { 1 } else { size } {
            let member = members.after(step);
            let shard = window(earlier, part_beside_root::<W>(earlier.len(), size, root, member));
            copy_all(channel.inbox::<W>(member, shard.len()), shard, style);
        }
        if len == 0 {
            break;
        }
        earlier = window(dst, (start, len));
        (start, left) = (start + len, left - len);
    }
}

/// Copies `shard` to the target of every member but `root`.
#[iris_fn]
fn pass_on<W: Element>(channel: Channel, shard: View<W>, targets: impl Views<W>, root: usize) {
    // The root's links are busy while the others load, and theirs while they store. Short turns keep both busy.
    let even = ((TURN_BYTES / size_of::<W>()) as u32).div_ceil(channel.members.size as u32);
    let turn = (even as usize).next_multiple_of(256).min(BLOCK);
    for at in (0..shard.len()).step_by(turn) {
        let tile = load(shard.slice(at..shard.len().min(at + turn)).tile::<BLOCK>(0));
        for step in 0..channel.members.size {
            let member = if step == 0 { channel.members.index } else { channel.peer(step) };
            if member != root {
                store(targets.of(member).tile::<BLOCK>(at), tile);
            }
        }
    }
}
