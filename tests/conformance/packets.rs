//! Data that carries its own flags.

use std::fmt::Debug;

use iris::Result;
use iris::prelude::*;

use crate::{by_speed, poisoned};

/// Sends `src` to the next rank in tiles of `SENT` lanes, and receives `dst` in tiles of `TAKEN`.
#[iris_kernel]
fn pass_on<T: Element, const SENT: usize, const TAKEN: usize>(
    src: View<T>,
    words: Symmetric<u64>,
    dst: View<T>,
    flag: u32,
) {
    let packets = words.packets::<T>(src.len());
    for at in (0..src.len()).step_by(SENT) {
        packets.on(next_rank()).store(at, load(src.tile::<SENT>(at)), flag);
    }
    for at in (0..dst.len()).step_by(TAKEN) {
        store(dst.tile::<TAKEN>(at), packets.watch::<TAKEN>(at, flag));
    }
}

fn assert_passed_on<T: Element + Debug, const SENT: usize, const TAKEN: usize>(
    ctx: &Context,
    element: fn(usize) -> T,
) -> Result<()> {
    // The second length leaves the words misaligned for wide accesses.
    for (len, skipped) in [(2 * SENT + 3, 0), (SENT - 1, 1), (1, 0), (0, 0)] {
        let values = |rank: Rank| Vec::from_iter((0..len).map(|index| element(index + 7 * rank.index())));
        let (src, dst) = (poisoned::<T>(ctx, len)?, poisoned::<T>(ctx, len + TAKEN)?);
        let (words, end) = (ctx.zeros::<u64>(packets_for::<T>(len) + 4)?, skipped + packets_for::<T>(len));
        src.copy_from_slice(&values(ctx.rank()))?;
        let untouched = dst.slice(len..)?.to_vec()?;
        pass_on::launch::<T, SENT, TAKEN>(ctx, 1, &src, &words.slice(skipped..)?, &dst, u32::MAX)?;
        assert_eq!(dst.to_vec()?, [values(ctx.previous_rank()), untouched].concat());
        ctx.barrier()?;
        assert!(words.to_vec()?[end..].iter().all(|&word| word == 0), "packets went past their room");
    }
    Ok(())
}

#[iris::test(ranks = [2], devices = all)]
fn packets_carry_elements_of_every_size(ctx: &Context) -> Result<()> {
    assert_passed_on::<bool, 8, 24>(ctx, |index| index % 3 == 0)?;
    assert_passed_on::<bf16, 2048, 100>(ctx, |index| bf16::from_bits(index as u16))?;
    assert_passed_on::<f32, 6, 1024>(ctx, |index| index as f32)?;
    assert_passed_on::<i128, 5, 1>(ctx, |index| (index as i128 + 1).wrapping_mul(i128::MAX / 11))
}

#[iris_kernel]
fn send_odd_lanes(words: View<u64>) {
    let lanes = iota::<u16, 12>();
    words.packets::<u16>(8).store(0, (lanes + 0x10).mask((lanes % 2).eq(1)), 0xf);
}

#[iris::test(ranks = [1], devices = all)]
fn a_packet_is_its_flag_above_its_data_and_dead_lanes_are_zeros(ctx: &Context) -> Result<()> {
    let words = ctx.zeros::<u64>(5)?;
    send_odd_lanes::launch(ctx, 1, &words)?;
    assert_eq!(words.to_vec()?, [0xf_0011_0000, 0xf_0013_0000, 0xf_0015_0000, 0xf_0017_0000, 0]);
    Ok(())
}

#[iris_kernel]
fn relay(words: View<u64>, len: usize, start: usize) {
    let packets = words.packets::<u16>(len);
    packets.store(start, iota::<u16, 8>(), 7);
    packets.watch::<8>(0, 7);
}

/// Defines a test that `relay` faults with the given message.
macro_rules! faults {
    ($($name:ident($len:expr, $start:expr) => $cause:expr;)*) => {$(
        #[iris::test(ranks = [1], devices = all, timeout = "300ms")]
        fn $name(ctx: &Context) -> Result<()> {
            let launched = relay::launch(ctx, 1, &ctx.zeros::<u64>(4)?, $len, $start);
            let error = launched.and_then(|()| ctx.synchronize()).unwrap_err().to_string();
            assert!(error.contains($cause), "{error}");
            Ok(())
        }
    )*};
}

faults! {
    too_little_room_faults(9, 0) => "a slice ending at 6 does not fit a view of length 4";
    a_length_that_overflows_faults(usize::MAX, 0) => "does not fit a view of length 4";
    a_start_inside_a_line_faults(8, 2) => "starts at element 2, and must start at a multiple of 4";
    a_missing_packet_times_out(8, 4) => "packets with the flag 7 did not arrive";
    a_start_far_past_the_end_sends_nothing(8, usize::MAX - 3) => "packets with the flag 7 did not arrive";
}

const MOST_RANKS: usize = 8;

/// In each round every rank sends a number to all, and waits for all of theirs at once. Rounds alternate between two
/// rows of slots, and the flag wraps.
#[iris_kernel]
fn sum_in_rounds(slots: SymmetricMatrix<u64>, total: View<u64>, rounds: u32) {
    for round in 0..rounds {
        let (row, flag) = (slots.row(round as usize % 2), round.wrapping_sub(5));
        for peer in ranks() {
            store_packets(row.on(peer).tile::<1>(rank().index()), round + rank().index() as u32, flag);
        }
        total[0] += sum(watch_packets(row.tile::<MOST_RANKS>(0), flag).cast::<u64>());
    }
}

#[iris::test(ranks = [1, 3], devices = all)]
fn two_slots_serve_round_after_round(ctx: &Context) -> Result<()> {
    let rounds = if std::env::var_os("VIRTUAL_GPU").is_some() { 100 } else { by_speed(ctx, 2000, 50) };
    let size = ctx.world_size();
    let (slots, total) = (ctx.zeros::<u64>([2, size])?, ctx.zeros::<u64>(1)?);
    sum_in_rounds::launch(ctx, 1, &slots, &total, rounds as u32)?;
    let expected: usize = (0..rounds).flat_map(|round| round..round + size).sum();
    assert_eq!(total.to_vec()?, [expected as u64]);
    ctx.barrier()
}
