//! Every collective, with any count, wherever its buffers are.

use iris::Result;
use iris::prelude::*;

use crate::checks::reductions::check_all_reduce;
use crate::checks::{movement, reductions};
use crate::{ALGORITHMS, Case, Home, cases, large, value};

const TEN_MILLION: usize = 10_556_587;

fn check_on(ctx: &Context, group: &Group, cases: &[Case]) -> Result<()> {
    for &case in cases {
        // Only `TwoShot` depends on where the buffers are.
        let all_in_heap = ctx.all_gather(case.1 == Home::Heap)?.iter().all(|is| *is);
        let mut forced = ALGORITHMS.into_iter().filter(|way| *way == Algorithm::TwoShot || all_in_heap);
        forced.try_for_each(|algorithm| check_all_reduce(ctx, group, case, Some(algorithm)))?;
        reductions::check_all(ctx, group, case)?;
        movement::check_all(ctx, group, case)?;
    }
    ctx.barrier()
}

fn check_all(ctx: &Context, cases: &[Case]) -> Result<()> {
    check_on(ctx, &ctx.world_group()?, cases)
}

#[iris::test(ranks = [1, 2, 3])]
fn every_call_takes_any_count_in_place_or_not(ctx: &Context) -> Result<()> {
    check_all(ctx, &cases(ctx))
}

#[iris::test(ranks = 3, devices = [reference, simt32])]
fn the_slow_devices_do_too(ctx: &Context) -> Result<()> {
    check_all(ctx, &[(2, Home::Heap), (1_100, Home::Heap), (1_100, Home::Foreign)])
}

#[iris::test(ranks = [1, 2, 3, 4], devices = [reference, simt64])]
#[ignore = "needs two minutes"]
fn the_slow_devices_take_every_case(ctx: &Context) -> Result<()> {
    check_all(ctx, &cases(ctx))
}

#[iris::test(ranks = [4, 8])]
fn many_ranks_take_part(ctx: &Context) -> Result<()> {
    let (group, count) = (ctx.world_group()?, 17_003);
    check_on(
        ctx,
        &group,
        &[(ctx.world_size() - 1, Home::Heap), (3_001, Home::Heap), (3_001, Home::Foreign)],
    )?;
    // This count takes several rounds.
    check_all_reduce(ctx, &group, (count, Home::Foreign), None)?;
    ctx.barrier()
}

#[iris::test(ranks = [2, 3], devices = [reference, cpu])]
fn ranks_may_differ_in_where_their_buffers_are(ctx: &Context) -> Result<()> {
    let home = |odd_one| if ctx.rank().index() == odd_one { Home::Foreign } else { Home::Heap };
    check_all(ctx, &[(large(ctx), home(1)), (600, home(0)), (3, home(0))])
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn either_protocol_can_be_forced_at_any_size(ctx: &Context) -> Result<()> {
    let (mut group, odd) = (ctx.world_group()?, [Home::Heap, Home::Foreign][ctx.rank().index() % 2]);
    group.set_protocol(Some(Protocol::Direct));
    check_on(ctx, &group, &[(0, Home::Heap), (2, Home::Heap), (2, odd)])?;
    group.set_protocol(Some(Protocol::Staged));
    check_on(ctx, &group, &[(1_100, Home::Heap)])
}

#[test]
fn several_threads_of_a_rank_share_a_call() -> Result<()> {
    let settings = crate::groups::settings()?.with_threads(3.try_into().ok());
    iris::run_ranks_with(settings, 2, |ctx| {
        let (group, odd) = (ctx.world_group()?, [Home::Heap, Home::Foreign][ctx.rank().index()]);
        check_on(ctx, &group, &[(1, Home::Heap), (100_003, Home::Heap)])?;
        reductions::check_all(ctx, &group, (100_003, Home::Foreign))?;
        reductions::check_all(ctx, &group, (100_003, odd))?;
        ctx.barrier()
    })?;
    Ok(())
}

#[iris::test(ranks = [1, 2, 3], heap_size = "1G")]
#[ignore = "needs minutes and 3 GiB; run on request"]
fn ten_million_elements_go_through_every_call(ctx: &Context) -> Result<()> {
    check_all(ctx, &[(TEN_MILLION, Home::Heap), (TEN_MILLION, Home::Foreign)])
}

#[iris::test(ranks = [2, 3], devices = [reference, simt32], heap_size = "256M")]
#[ignore = "needs minutes; run on request"]
fn ten_million_elements_are_reduced_on_the_slow_devices(ctx: &Context) -> Result<()> {
    check_all_reduce(ctx, &ctx.world_group()?, (TEN_MILLION, Home::Heap), None)?;
    ctx.barrier()
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn elements_of_every_width_are_moved(ctx: &Context) -> Result<()> {
    fn check<T: Element>(ctx: &Context, group: &Group, count: usize) -> Result<()> {
        let given = |rank, index| (value(rank, index) % 5).cast::<T>();
        let src = ctx.from_fn(count + 1, |index| given(ctx.rank(), index))?.slice(1..)?;
        let dst = ctx.zeros::<T>([group.size(), count])?;
        group.all_gather(&src, &dst)?;
        let expected = ctx.ranks().flat_map(|rank| (1..=count).map(move |index| given(rank, index)));
        assert!(dst.to_vec()? == expected.collect::<Vec<_>>(), "{}", std::any::type_name::<T>());
        Ok(())
    }
    let group = ctx.world_group()?;
    for count in [3, 1_000, 4_099] {
        [check::<bool>, check::<f16>, check::<f64>, check::<u128>]
            .iter()
            .try_for_each(|check| check(ctx, &group, count))?;
    }
    ctx.barrier()
}
