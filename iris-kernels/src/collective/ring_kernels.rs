//! The ring and atomic all-reduces, which are never chosen automatically.

use iris::prelude::*;

use super::call::IS_DIRECT;
use super::channel::Channel;
use super::loops::{BLOCK, MAX_REGISTERS, copy_all, shape_block, window};
use super::parts::part;
use super::reduce_kernels::{open, shards_to_all};
use super::reduce_loops::ReduceConfig;
use super::total::{Accumulation, Totals, finish, merge, total_of, totals_in};
use super::tuning::Style;
use super::{Members, ReduceOp, Reducible};

/// Each shard goes round the ring twice: once as a running total, and once as the result.
#[iris_kernel(level = "trace", skip(members, call))]
pub(crate) fn all_reduce_ring<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    #[comptime] op: ReduceOp,
    #[comptime] style: Style,
) {
    let (channel, size) = (open::<T>(members, style), members.size);
    let method = comptime!(Accumulation::new(op, T::DTYPE));
    let width = comptime!(method.width());
    let (next, previous) = (members.after(1), members.after(size - 1));
    let (first, share) = channel.share::<T>(src.len());
    // Compare the call with every member: the ring alone would miss a disagreement with one that is no neighbour.
    channel.barrier(call);
    let chunk = size * (channel.capacity::<T::Accumulator>() / width);
    for start in (first..first + share).step_by(chunk) {
        let len = chunk.min(first + share - start);
        let (from, to) = (window(src, (start, len)), window(dst, (start, len)));
        for hop in 0..size {
            let shard = part::<T>(len, size, members.after(size - hop));
            let (own, result) = (window(from, shard), window(to, shard));
            let so_far = totals_in(channel.inbox::<T::Accumulator>(previous, width * own.len()), method);
            for at in (0..own.len()).step_by(BLOCK) {
                let mut total = total_of(load(own.tile::<BLOCK>(at)), method);
                if hop > 0 {
                    total = merge(so_far.read(at, method), total, method);
                }
                if hop + 1 < size {
                    let outbox = channel.outbox::<T::Accumulator>(next, width * own.len());
                    totals_in(outbox, method).write(at, total, method);
                } else {
                    store(result.tile::<BLOCK>(at), finish(total, size, method).cast::<T>());
                }
            }
            if hop + 1 < size {
                sync_with_neighbours(channel, call);
            }
        }
        for hop in 1..size {
            let passed = window(to, part::<T>(len, size, members.after((size + 2 - hop) % size)));
            copy_all(passed, channel.outbox::<T>(next, passed.len()), style);
            sync_with_neighbours(channel, call);
            let taken = window(to, part::<T>(len, size, members.after(size + 1 - hop)));
            copy_all(channel.inbox::<T>(previous, taken.len()), taken, style);
        }
    }
}

#[iris_fn]
fn sync_with_neighbours(channel: Channel, call: u64) {
    let members = channel.members;
    let (next, previous) = (members.after(1), members.after(members.size - 1));
    channel.release();
    channel.post(next, call);
    if previous != next {
        channel.post(previous, call);
        channel.expect(previous, call);
    }
    channel.expect(next, call);
}

/// Each member keeps the running total of one shard, into which the others combine their values in any order.
/// If any link between two members carries no atomics, all run the two-shot algorithm, whose order is as good as any.
#[iris_kernel(level = "trace", skip(members, call))]
pub(crate) fn all_reduce_atomic<T: Reducible>(
    members: Members,
    call: u64,
    src: View<T>,
    dst: View<T>,
    #[comptime] op: ReduceOp,
    #[comptime] style: Style,
) {
    if comptime!(op == ReduceOp::Sum && size_of::<T>() > 1) {
        shape_block::<T>();
    } else {
        // A loop of compare-and-swap holds three tiles of totals, and a tile of single bytes has twice the lanes.
        set_threads(512);
        limit_registers(2 * MAX_REGISTERS);
    }
    let (channel, size) = (Channel::open(members, comptime!(style.hardware.has_links())), members.size);
    let method = comptime!(Accumulation::new(op, T::DTYPE));
    let width = comptime!(method.width());
    let (mut start, mut left) = channel.share::<T>(src.len());
    let mut can_update = true;
    for step in 1..size {
        can_update &= has_atomics(members.rank(members.after(step)));
    }
    loop {
        let len = left.min(size * (channel.capacity::<T::Accumulator>() / width));
        let (from, to) = (window(src, (start, len)), window(dst, (start, len)));
        let own = window(from, part::<T>(len, size, members.index));
        let totals = totals_kept_by::<T>(channel, members.index, own.len(), method);
        for at in (0..own.len()).step_by(BLOCK) {
            totals.write(at, total_of(load(own.tile::<BLOCK>(at)), method), method);
        }
        // `IS_DIRECT` here says that all of this member's links carry atomics, so all members learn if any does not.
        let offer = if can_update { call | IS_DIRECT } else { call };
        channel.post_to_all(offer);
        let all_can_update = channel.agree_on_protocol(offer) && can_update;
        if comptime!(style.hardware.has_links()) && !all_can_update {
            shards_to_all(channel, call, src, dst, comptime!(ReduceConfig { op, is_pair: false, style }));
            return;
        }
        for step in 1..size {
            let shard = window(from, part::<T>(len, size, channel.peer(step)));
            let totals = totals_kept_by::<T>(channel, channel.peer(step), shard.len(), method);
            for at in (0..shard.len()).step_by(BLOCK) {
                totals.merge_atomically(at, total_of(load(shard.tile::<BLOCK>(at)), method), method);
            }
        }
        channel.barrier(call);
        for step in 0..size {
            let shard = window(to, part::<T>(len, size, members.after(step)));
            let totals = totals_kept_by::<T>(channel, members.after(step), shard.len(), method);
            for at in (0..shard.len()).step_by(BLOCK) {
                store(shard.tile::<BLOCK>(at), finish(totals.read(at, method), size, method).cast::<T>());
            }
        }
        // No member may overwrite its totals while a peer still reads them.
        channel.barrier(call);
        (start, left) = (start + len, left - len);
        if left == 0 {
            break;
        }
    }
}

/// The running totals of the shard of `len` elements that `owner` keeps.
#[iris_fn]
fn totals_kept_by<T: Reducible>(
    channel: Channel,
    owner: usize,
    len: usize,
    #[comptime] method: Accumulation,
) -> Totals<T::Accumulator> {
    totals_in(channel.scratch::<T::Accumulator>(owner, comptime!(method.width()) * len), method)
}
