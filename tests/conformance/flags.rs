//! Flags that have one writer, and waits for many of them at once.

use iris::Result;
use iris::prelude::*;

use crate::{by_speed, poisoned};

const LANES: usize = 64;
const MOST_RANKS: usize = 8;

/// Posts to all ranks behind one fence, and waits for all of theirs.
#[iris_fn]
fn meet(counters: Symmetric<u32>, count: u32) {
    fence(Release, Scope::System);
    for peer in ranks() {
        atomic(counters.on(peer).at(rank().index())).ordering(Relaxed).store(count);
    }
    watch_all(counters.tile::<MOST_RANKS>(0), Until::Reached, count, Acquire);
}

#[iris_kernel]
fn exchange(
    inbox: SymmetricMatrix<u32>,
    counters: Symmetric<u32>,
    stale: View<u32>,
    first: u32,
    rounds: u32,
) {
    for round in 0..rounds {
        let (sent, count) = (iota::<u32, LANES>() + round, first.wrapping_add(2 * round));
        for peer in ranks() {
            store(inbox.row(rank().index()).on(peer).tile::<LANES>(0), sent);
        }
        meet(counters, count.wrapping_add(1));
        for peer in ranks() {
            stale[0] += any(load(inbox.row(peer.index()).tile::<LANES>(0)).ne(sent)) as u32;
        }
        meet(counters, count.wrapping_add(2));
    }
}

#[iris::test(ranks = [3], devices = all)]
fn one_fence_and_one_wait_order_all_peers_while_the_counters_wrap(ctx: &Context) -> Result<()> {
    let rounds = if std::env::var_os("VIRTUAL_GPU").is_some() { 100 } else { by_speed(ctx, 2000, 20) as u32 };
    let (size, first) = (ctx.world_size(), u32::MAX - 8);
    let (inbox, counters, stale) =
        (poisoned::<u32>(ctx, [size, LANES])?, ctx.full(size, first)?, ctx.zeros(1)?);
    exchange::launch(ctx, 1, &inbox, &counters, &stale, first, rounds)?;
    ctx.barrier()?;
    assert_eq!((stale.to_vec()?, counters.to_vec()?), (vec![0], vec![2 * rounds - 9; size]));
    Ok(())
}

/// None of these waits would end if it counted a lane that is masked or past the end, or used another test.
#[iris_kernel]
fn wait_in_each_way(words: View<i64>, seen: Matrix<i64>) {
    let lanes = iota::<i64, 8>();
    let negative = words.tile::<8>(0).mask(lanes.lt(2));
    store(seen.row(0).tile::<8>(0), watch_all(negative, Until::Holds(Comparison::Lt), 0, Acquire));
    store(seen.row(1).tile::<8>(0), watch_all(words.tile::<8>(2), Until::Bits(0xf), lanes + 0x102, Relaxed));
    let backwards = words.indexed(4 - lanes).mask(lanes.lt(3));
    store(seen.row(2).tile::<8>(0), watch_all(backwards, Until::Bits(0xf0), 0x3f, Acquire));
    store(
        seen.row(3).tile::<8>(0),
        watch_any(words.tile::<8>(0), Until::Holds(Comparison::Eq), 0x33, Acquire),
    );
    seen[(4, 0)] = watch_all(words.at(1), Until::Reached, i64::MAX, Acquire);
    seen[(4, 1)] = watch_all(words.at(2), Until::Bits(0x3), 6, Relaxed);
}

#[iris::test(ranks = [1], devices = all)]
fn a_wait_tests_the_live_lanes_and_returns_them(ctx: &Context) -> Result<()> {
    let (words, seen) = (ctx.zeros::<i64>(5)?, ctx.zeros::<i64>([5, 6])?);
    words.copy_from_slice(&[-1, i64::MIN, 0x32, 0x33, 0x34])?;
    wait_in_each_way::launch(ctx, 1, &words, &seen)?;
    let expected = [
        [-1, i64::MIN, 0, 0, 0, 0],
        [0x32, 0x33, 0x34, 0, 0, 0],
        [0x34, 0x33, 0x32, 0, 0, 0],
        [-1, i64::MIN, 0x32, 0x33, 0x34, 0],
        [i64::MIN, 0x32, 0, 0, 0, 0],
    ];
    assert_eq!(seen.to_vec()?, expected.concat());
    Ok(())
}

/// Rank 1 raises one flag of rank 0, which waits for any of its flags and then reads the data behind that one.
#[iris_kernel]
fn take_the_first(data: Symmetric<u32>, flags: Symmetric<u32>, raised: usize) {
    if rank().index() == 1 {
        data.on(next_rank())[raised] = 5;
        atomic(flags.on(next_rank()).at(raised)).store(1);
    } else {
        let seen = watch_any(flags.tile::<512>(0), Until::Holds(Comparison::Ne), 0, Acquire);
        data[0] = sum(load(data.tile::<512>(0).mask(seen.ne(0))) * iota::<u32, 512>());
    }
}

#[iris::test(ranks = [2], devices = all)]
fn a_wait_for_any_flag_ends_with_the_first(ctx: &Context) -> Result<()> {
    let (data, flags) = (poisoned::<u32>(ctx, 500)?, ctx.zeros::<u32>(500)?);
    if ctx.rank().index() == 1 {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    take_the_first::launch(ctx, 1, &data, &flags, 333)?;
    ctx.barrier()?;
    if ctx.rank().index() == 0 {
        assert_eq!(data.to_vec()?[0], 5 * 333);
    }
    Ok(())
}

#[iris_kernel]
fn ask_for_atomics(answer: View<bool>) {
    answer[0] = has_atomics(rank());
}

#[iris::test(ranks = [1], devices = all)]
fn a_rank_has_atomics_on_its_own_memory(ctx: &Context) -> Result<()> {
    let answer = ctx.zeros::<bool>(1)?;
    ask_for_atomics::launch(ctx, 1, &answer)?;
    assert_eq!(answer.to_vec()?, [true]);
    Ok(())
}
