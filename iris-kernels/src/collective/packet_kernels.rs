//! The kernels of the small collectives on GPUs. Each is a single round of [packets](super::packets).

use iris::prelude::*;

use super::loops::{MAX_REGISTERS, window};
use super::packets::{LANES, PacketRound, PacketSlots};
use super::total::{Accumulation, finish, merge, total_of};
use super::{Members, ReduceOp, Reducible};

/// An all-reduce or a reduce-scatter. Member `i` gets the reduction of the elements from `i * stride` on.
#[iris_kernel(level = "trace", skip(members, slots, call))]
pub(crate) fn reduce_packets<T: Reducible>(
    members: Members,
    slots: PacketSlots,
    call: u64,
    src: View<T>,
    stride: usize,
    dst: View<T>,
    #[comptime] op: ReduceOp,
) {
    let round = send_blocks(members, slots, call, src, stride, dst.len());
    let (start, len) = round.share::<T>(dst.len());
    let (own, dst) = (window(src, (members.index * stride + start, len)), window(dst, (start, len)));
    let method = comptime!(Accumulation::new(op, T::DTYPE));
    for at in (0..len).step_by(LANES) {
        let mut total = total_of(tile_from(round, 0, own, at), method);
        for member in 1..members.size {
            total = merge(total, total_of(tile_from(round, member, own, at), method), method);
        }
        store(dst.tile::<LANES>(at), finish(total, members.size, method).cast::<T>());
    }
}

/// An all-gather or an all-to-all, of blocks of `count` words. Member `i` gets the block at `i * stride`.
#[iris_kernel(level = "trace", skip(members, slots, call))]
pub(super) fn exchange_packets<W: Element>(
    members: Members,
    slots: PacketSlots,
    call: u64,
    src: View<W>,
    stride: usize,
    dst: View<W>,
    count: usize,
) {
    let round = send_blocks(members, slots, call, src, stride, count);
    let (start, len) = round.share::<W>(count);
    let own = window(src, (members.index * stride + start, len));
    for member in 0..members.size {
        let block = window(dst, (member * count + start, len));
        for at in (0..len).step_by(LANES) {
            store(block.tile::<LANES>(at), tile_from(round, member, own, at));
        }
    }
}

/// Sends each peer this program's part of its block of `count` elements, and checks that all members are in `call`.
#[iris_fn]
fn send_blocks<T: Element>(
    members: Members,
    slots: PacketSlots,
    call: u64,
    src: View<T>,
    stride: usize,
    count: usize,
) -> PacketRound {
    // A thread has at most 16 bytes of a tile.
    set_threads(comptime!(LANES * size_of::<T>().max(4) / 16));
    limit_registers(MAX_REGISTERS);
    let round = PacketRound::start(members, slots);
    let (start, len) = round.share::<T>(count);
    for step in 1..members.size {
        let member = round.channel.peer(step);
        round.send(member, window(src, (member * stride + start, len)), call);
    }
    round.channel.expect_all(call);
    round
}

/// The tile at `at` of what `member` gives to this member, which gives itself `own`.
#[iris_fn]
fn tile_from<T: Element>(round: PacketRound, member: usize, own: View<T>, at: usize) -> Tile<T, LANES> {
    if member == round.channel.members.index {
        load(own.tile::<LANES>(at))
    } else {
        round.receive::<T>(member, own.len(), at)
    }
}
