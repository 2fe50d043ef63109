//! Calls of changing kinds, sizes and protocols back to back, with no barrier between them.

use std::time::Duration;

use iris::prelude::*;
use iris::{AsSpan, DeviceKind, Result};

use crate::{ALGORITHMS, AnyBuffer};

/// Counts for packets in one program and in several, and for the protocols with fences. The last is rare, and is past
/// a GPU's limit for packets.
const COUNTS: [usize; 6] = [1, 2, 30, 101, 700, 8_200];

/// Fills `data` with `first`, `first + 1` and so on. It is a kernel because a copy from the host would wait for the stream.
#[iris_kernel]
fn count_from(data: View<i32>, first: i32) {
    store(data.tile::<1024>(program_id() * 1024), iota::<i32, 1024>() + (program_id() * 1024) as i32 + first);
}

/// Adds to `wrong[0]` the number of elements that are not `first + step * index`.
#[iris_kernel]
fn count_wrong(data: View<i32>, first: i32, step: i32, wrong: View<i32>) {
    for at in (0..data.len()).step_by(1024) {
        let expected = (iota::<i32, 1024>() + at as i32) * step + first;
        wrong[0] += sum(load(data.tile::<1024>(at)).ne(expected).cast::<i32>());
    }
}

fn run(ctx: &Context, calls: usize) -> Result<()> {
    let (mut group, size, own) = (ctx.world_group()?, ctx.world_size(), ctx.rank().index());
    let (sources, results) = (ctx.zeros::<i32>(size * COUNTS[5])?, ctx.zeros::<i32>(size * COUNTS[5])?);
    // SAFETY: the buffer outlives the barrier at the end.
    let foreign = unsafe { ctx.foreign(results.as_ptr(), results.len()) };
    let (wrong, usage) = (ctx.zeros::<i32>(1)?, ctx.heap_usage());
    for call in 0..calls {
        let random = (call as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let random = (random ^ random >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
        let [kind, count, peer, delay, protocol, home] =
            [0, 8, 16, 24, 32, 40].map(|shift| (random >> shift & 0xff) as usize);
        let (count, peer) = (COUNTS[if count < 4 { 5 } else { count % 5 }], peer % size);
        if delay < 8 && peer == own {
            std::thread::sleep(Duration::from_micros(300));
        }
        // Little data then takes the paths of much data. A foreign buffer, on one rank or on all, makes them staged.
        group.set_protocol((protocol % 4 == 0).then_some(Protocol::Direct));
        let is_foreign = home % 4 == 0 || home % 4 == 1 && peer == own;
        let room = if is_foreign { foreign.span()? } else { results.span()? };
        let [all_dst, dst] = [size * count, count].map(|len| AnyBuffer(room.get(0..len).unwrap()));
        let (all_src, src) = (sources.slice(..size * count)?, sources.slice(..count)?);

        let first_of = |rank: usize| (call * (rank + 1)) as i32;
        let first_sum: i32 = (0..size).map(first_of).sum();
        count_from::launch(ctx, (size * count).div_ceil(1024), &all_src, first_of(own))?;
        // Each kind gives the block of the results to check, with its first value and its step.
        let checked = match kind % 13 {
            way @ 0..4 => group
                .all_reduce_with(&src, &dst, ReduceOp::Sum, ALGORITHMS[way])
                .map(|()| Some((0, first_sum, size))),
            4 => group.all_reduce(&src, &dst, ReduceOp::Sum).map(|()| Some((0, first_sum, size))),
            5 => group
                .reduce_scatter(&all_src, &dst, ReduceOp::Sum)
                .map(|()| Some((0, first_sum + (size * own * count) as i32, size))),
            6 => group
                .reduce(&src, &dst, ReduceOp::Sum, Rank::new(peer))
                .map(|()| (peer == own).then_some((0, first_sum, size))),
            7 => group.all_gather(&src, &all_dst).map(|()| Some((peer, first_of(peer), 1))),
            8 => group
                .all_to_all(&all_src, &all_dst)
                .map(|()| Some((peer, first_of(peer) + (own * count) as i32, 1))),
            9 => group
                .all_to_all_v(&all_src, &vec![count; size], &all_dst, &vec![count; size])
                .map(|()| Some((peer, first_of(peer) + (own * count) as i32, 1))),
            10 => group.broadcast(&src, &dst, Rank::new(peer)).map(|()| Some((0, first_of(peer), 1))),
            11 => group.barrier().map(|()| None),
            _ => {
                let from = ctx.previous_rank();
                group
                    .send_receive(&src, ctx.next_rank(), &dst, from)
                    .map(|()| Some((0, first_of(from.index()), 1)))
            }
        }?;
        if let Some((block, first, step)) = checked {
            let result = results.slice(block * count..(block + 1) * count)?;
            count_wrong::launch(ctx, 1, &result, first, step as i32, &wrong)?;
        }
    }
    assert_eq!((wrong.to_vec()?, ctx.heap_usage()), (vec![0], usage));
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn changing_inputs_and_a_late_rank_leave_no_stale_data(ctx: &Context) -> Result<()> {
    let calls = match ctx.device() {
        DeviceKind::Reference | DeviceKind::Simt(_) | DeviceKind::SimtAs(_) => 40,
        _ if std::env::var_os("VIRTUAL_GPU").is_some() => 1_000,
        _ => 10_000,
    };
    run(ctx, calls)
}

#[iris::test(ranks = [3], devices = [reference, simt32])]
#[ignore = "needs minutes; run on request"]
fn ten_thousand_calls_on_the_slow_devices(ctx: &Context) -> Result<()> {
    run(ctx, 10_000)
}

/// `scripts/virtual-gpu --gpus 3 cargo test --test collectives ten_thousand_calls_on_gpus -- --ignored`
#[iris::test(ranks = 3)]
#[ignore = "needs minutes on the virtual GPU; run on request"]
fn ten_thousand_calls_on_gpus(ctx: &Context) -> Result<()> {
    run(ctx, 10_000)
}
