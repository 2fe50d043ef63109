//! Signals, waits and the barrier inside a kernel.

use iris::Result;
use iris::prelude::*;

use crate::{by_speed, poisoned};

const LANES: usize = 256;

/// Each round sends a tile to the next rank, and checks the one from the rank before.
#[iris_kernel]
fn data_then_signal(
    inbox: Symmetric<u32>,
    signals: Signals,
    stale: View<u32>,
    rounds: u32,
    #[comptime] cache: StoreCache,
) {
    let (arrived, read) = (signals.at(0), signals.at(1));
    for round in 1..=rounds {
        let expected = iota::<u32, LANES>() + round * LANES as u32;
        store(inbox.on(next_rank()).tile::<LANES>(0).cache(cache), expected);
        signal_add(arrived, 1, next_rank());
        wait(arrived, 1);
        if any(load(inbox.tile::<LANES>(0)).ne(expected)) {
            stale[0] += 1;
        }
        signal_add(read, 1, previous_rank());
        wait(read, 1);
    }
    stale[1] += rounds;
}

#[iris::test(ranks = [2], devices = all)]
fn a_reader_never_sees_stale_data(ctx: &Context) -> Result<()> {
    // Hardware rarely returns a stale value. The virtual GPU does so whenever the memory model allows it.
    let rounds =
        if std::env::var_os("VIRTUAL_GPU").is_some() { 200 } else { by_speed(ctx, 100_000, 200) as u32 };
    let (signals, stale) = (ctx.signals(2)?, ctx.zeros::<u32>(2)?);
    for &cache in StoreCache::ALL {
        data_then_signal::launch(ctx, 1, &poisoned::<u32>(ctx, LANES)?, &signals, &stale, rounds, cache)?;
    }
    assert_eq!(stale.to_vec()?, [0, 5 * rounds]);
    Ok(())
}

#[iris::test(ranks = [1, 3, 8], devices = all, run_as = all)]
fn a_ring_makes_progress_with_more_ranks_than_cores(ctx: &Context) -> Result<()> {
    let (signals, stale) = (ctx.signals(2)?, ctx.zeros::<u32>(2)?);
    data_then_signal::launch(
        ctx,
        1,
        &poisoned::<u32>(ctx, LANES)?,
        &signals,
        &stale,
        50,
        StoreCache::Default,
    )?;
    assert_eq!(stale.to_vec()?, [0, 50]);
    Ok(())
}

#[iris_kernel]
fn pass_along(src: View<i32>, inbox: Symmetric<i32>, out: View<i32>, signals: Signals) {
    put_signal(src.tile::<8>(0), inbox.tile::<8>(0), signals.at(0), next_rank());
    wait_until(signals.at(0), Comparison::Ge, 1);
    copy(inbox.tile::<8>(0), out.tile::<8>(0));
    signal_set(signals.at(1), 42, previous_rank());
    out[8] = wait_until(signals.at(1), Comparison::Eq, 42) as i32;
}

#[iris::test(ranks = [1, 2, 4], devices = all)]
fn the_same_signals_serve_launch_after_launch_with_no_reset(ctx: &Context) -> Result<()> {
    let (src, inbox, out) = (ctx.zeros::<i32>(8)?, poisoned::<i32>(ctx, 8)?, poisoned::<i32>(ctx, 9)?);
    let signals = ctx.signals(2)?;
    for launch in 0..20 {
        // A flag left from the launch before would let the other ranks run ahead of this one.
        if launch % ctx.world_size() == ctx.rank().index() {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        let value = |rank: Rank| (launch * 10 + rank.index()) as i32;
        src.copy_from_slice(&[value(ctx.rank()); 8])?;
        pass_along::launch(ctx, 1, &src, &inbox, &out, &signals)?;
        assert_eq!(out.to_vec()?, [&[value(ctx.previous_rank()); 8][..], &[42]].concat());
    }
    ctx.barrier()?;
    assert_eq!(signals.to_vec()?, [0, 0]);
    Ok(())
}

#[iris_kernel]
fn wait_for_each_comparison(signals: Signals, seen: View<u64>) {
    use Comparison::*;
    for (slot, (comparison, value)) in
        comptime!([(Eq, 5), (Ne, 0), (Lt, 6), (Le, 5), (Gt, 4), (Ge, 5)].into_iter().enumerate())
    {
        signal_set(signals.at(slot), 5, rank());
        seen[slot] = wait_until(signals.at(slot), comparison, value);
    }
    signal_add(signals.at(0), 7, rank());
    wait(signals.at(0), 3);
}

#[iris::test(ranks = [1], devices = all)]
fn a_wait_takes_only_what_it_waited_for(ctx: &Context) -> Result<()> {
    let (signals, seen) = (ctx.signals(6)?, ctx.zeros::<u64>(6)?);
    wait_for_each_comparison::launch(ctx, 1, &signals, &seen)?;
    assert_eq!((seen.to_vec()?, signals.to_vec()?), (vec![5; 6], vec![4, 0, 0, 0, 0, 0]));
    Ok(())
}

/// In each round every program writes its cell, and after the barrier sums the cells of all programs of all ranks.
#[iris_kernel]
fn sum_in_rounds(cells: Symmetric<u64>, totals: View<u64>, barrier: Barrier) {
    for round in 1..=4 {
        cells[program_id()] = round;
        barrier.wait();
        for peer in ranks() {
            totals[program_id()] += sum(load(cells.on(peer).tile::<4>(0)));
        }
        barrier.wait();
    }
}

#[iris::test(ranks = [1, 2, 3, 4, 8], devices = all)]
fn a_barrier_holds_every_program_of_every_rank(ctx: &Context) -> Result<()> {
    let barrier = ctx.kernel_barrier()?;
    for programs in [3, 1, 2] {
        let (cells, totals) = (ctx.zeros::<u64>(programs)?, ctx.zeros::<u64>(programs)?);
        sum_in_rounds::launch(ctx, Grid::cooperative(programs), &cells, &totals, &barrier)?;
        assert_eq!(totals.to_vec()?, vec![(10 * programs * ctx.world_size()) as u64; programs]);
    }
    Ok(())
}

#[iris::test(ranks = [1])]
fn a_barrier_is_refused_where_programs_may_not_run_together(ctx: &Context) -> Result<()> {
    let (cells, barrier) = (ctx.zeros::<u64>(2)?, ctx.kernel_barrier()?);
    let error = sum_in_rounds::launch(ctx, 2, &cells, &cells, &barrier).unwrap_err();
    assert!(error.to_string().contains("Grid::cooperative"), "{error}");
    Ok(())
}
