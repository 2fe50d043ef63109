//! Calls back to back, with no barrier between them.

use std::time::Duration;

use iris::prelude::*;
use iris::{DeviceKind, Result};

use crate::ALGORITHMS;

/// Counts below and above the size from which peers read a buffer directly.
const COUNTS: [usize; 3] = [1, 30, 700];

/// Fills `data` with `first`, `first + 1` and so on. It is a kernel because a copy from the host would wait for the stream.
#[iris_kernel]
fn count_from(data: View<i32>, first: i32) {
    store(data.tile::<1024>(program_id() * 1024), iota::<i32, 1024>() + (program_id() * 1024) as i32 + first);
}

/// Adds to `wrong[0]` the number of elements that are not `first + step * index`.
#[iris_kernel]
fn count_wrong(data: View<i32>, first: i32, step: i32, wrong: View<i32>) {
    let expected = iota::<i32, 1024>() * step + first;
    wrong[0] += sum(load(data.tile::<1024>(0)).ne(expected).cast::<i32>());
}

fn run(ctx: &Context, rounds: usize) -> Result<()> {
    let (group, size, own) = (ctx.world_group()?, ctx.world_size(), ctx.rank().index());
    let (sources, results) = (ctx.zeros::<i32>(size * 700)?, ctx.zeros::<i32>(size * 700)?);
    let (wrong, usage) = (ctx.zeros::<i32>(1)?, ctx.heap_usage());
    for round in 0..rounds {
        let random = (round as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24;
        let [kind, count, peer, delay] = [0, 8, 16, 24].map(|shift| (random >> shift & 0xff) as usize);
        let (count, peer) = (COUNTS[count % 3], peer % size);
        if delay < 8 && peer == own {
            std::thread::sleep(Duration::from_micros(300));
        }
        let first_of = |rank: usize| (round * (rank + 1)) as i32;
        let first_sum: i32 = (0..size).map(first_of).sum();
        let (all_src, all_dst) = (sources.slice(..size * count)?, results.slice(..size * count)?);
        let (src, dst) = (all_src.slice(..count)?, all_dst.slice(..count)?);
        let block = all_dst.slice(peer * count..(peer + 1) * count)?;
        count_from::launch(ctx, (size * count).div_ceil(1024), &all_src, first_of(own))?;
        let (result, first, step) = match kind % 9 {
            way @ 0..4 => group
                .all_reduce_with(&src, &dst, ReduceOp::Sum, ALGORITHMS[way])
                .map(|()| (dst, first_sum, size)),
            4 => group
                .reduce_scatter(&all_src, &dst, ReduceOp::Sum)
                .map(|()| (dst, first_sum + (size * own * count) as i32, size)),
            5 => group.all_gather(&src, &all_dst).map(|()| (block, first_of(peer), 1)),
            6 => group
                .all_to_all(&all_src, &all_dst)
                .map(|()| (block, first_of(peer) + (own * count) as i32, 1)),
            7 => group.broadcast(&src, &dst, Rank::new(peer)).map(|()| (dst, first_of(peer), 1)),
            _ => {
                let from = ctx.previous_rank();
                group
                    .send_receive(&src, ctx.next_rank(), &dst, from)
                    .map(|()| (dst, first_of(from.index()), 1))
            }
        }?;
        count_wrong::launch(ctx, 1, &result, first, step as i32, &wrong)?;
    }
    assert_eq!((wrong.to_vec()?, ctx.heap_usage()), (vec![0], usage));
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn changing_inputs_and_a_late_rank_leave_no_stale_data(ctx: &Context) -> Result<()> {
    let rounds = match ctx.device() {
        DeviceKind::Reference | DeviceKind::Simt(_) | DeviceKind::SimtAs(_) => 40,
        _ if std::env::var_os("VIRTUAL_GPU").is_some() => 1_000,
        _ => 10_000,
    };
    run(ctx, rounds)
}

#[iris::test(ranks = [3], devices = [reference, simt32])]
#[ignore = "needs minutes; run on request"]
fn ten_thousand_calls_on_the_slow_devices(ctx: &Context) -> Result<()> {
    run(ctx, 10_000)
}
