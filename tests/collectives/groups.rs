//! Groups of some ranks, streams, and calls that are refused.

use iris::prelude::*;
use iris::{Result, Settings};

use crate::{Home, Operand, total, value, values_of};

/// The environment's settings, for tests that start their own worlds.
pub fn settings() -> Result<Settings> {
    Ok(Settings::from_env()?.with_heap_size(64 << 20).with_log_level(iris::log::LevelFilter::OFF))
}

fn ranks<const N: usize>(numbers: [usize; N]) -> [Rank; N] {
    numbers.map(Rank::new)
}

/// A staged sum, a direct one and a gather on `group`. Every rank allocates, whether it has a group or not.
fn exercise(ctx: &Context, group: Option<&Group>) -> Result<()> {
    let (src, dst) = (
        Operand::new(ctx, Home::Heap, 1500, values_of(ctx, 1500))?,
        Operand::poisoned(ctx, Home::Heap, 1500)?,
    );
    let gathered = ctx.zeros::<i32>(ctx.world_size())?;
    let Some(group) = group else { return Ok(()) };
    group.all_reduce(&src.part(ctx, 0, 3)?, &dst.part(ctx, 0, 3)?, ReduceOp::Sum)?;
    group.all_reduce(&src.part(ctx, 3, 1497)?, &dst.part(ctx, 3, 1497)?, ReduceOp::Sum)?;
    dst.check(group, |index| total(group, index))?;
    let gathered = gathered.slice(..group.size())?;
    group.all_gather(&src.part(ctx, 0, 1)?, &gathered)?;
    assert_eq!(gathered.to_vec()?, group.ranks().iter().map(|rank| value(*rank, 0)).collect::<Vec<_>>());
    Ok(())
}

#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn two_of_three_ranks_and_then_all(ctx: &Context) -> Result<()> {
    let (pair, world) = (ctx.group(&ranks([0, ctx.world_size() - 1]))?, ctx.world_group()?);
    assert_eq!(pair.is_some(), [0, ctx.world_size() - 1].contains(&ctx.rank().index()));
    exercise(ctx, pair.as_ref())?;
    exercise(ctx, Some(&world))?;
    exercise(ctx, pair.as_ref())?;
    ctx.barrier()
}

#[iris::test(ranks = 8, devices = [reference, cpu, simt32])]
fn disjoint_groups_of_uneven_stride_run_at_once(ctx: &Context) -> Result<()> {
    let lists = [&ranks([5, 0, 1])[..], &ranks([2, 4, 7, 6]), &ranks([3])];
    let own = lists.iter().find(|list| list.contains(&ctx.rank())).unwrap();
    let own: Vec<_> = own.iter().copied().filter(|rank| rank.index() < ctx.world_size()).collect();
    let group = ctx.group(&own)?.unwrap();
    assert_eq!((group.ranks(), group.ranks()[group.index()]), (&own[..], ctx.rank()));
    exercise(ctx, Some(&group))?;
    ctx.barrier()
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn calls_stay_in_order_across_streams(ctx: &Context) -> Result<()> {
    let (mut group, streams) = (ctx.world_group()?, [ctx.new_stream()?, ctx.new_stream()?]);
    let data = ctx.ones::<i32>(1500)?;
    for turn in 0..10 {
        group.set_stream(&streams[turn % 2])?;
        group.all_reduce(&data, &data, ReduceOp::Sum)?;
    }
    group.stream().synchronize()?;
    assert_eq!(data.to_vec()?, [(ctx.world_size() as i32).pow(10); 1500]);
    ctx.barrier()
}

#[iris::test(ranks = 2)]
fn dropped_groups_free_their_workspace(ctx: &Context) -> Result<()> {
    // This is more groups than the heap holds, and more than a rank can have at once.
    for _ in 0..260 {
        ctx.world_group()?.barrier()?;
    }
    ctx.barrier()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn bad_lists_are_refused_on_every_rank() -> Result<()> {
    iris::run_ranks_with(settings()?, 3, |ctx| {
        refused(ctx.group(&ranks([0, 3])), "rank 0 lists rank 3, but the world has 3");
        refused(ctx.group(&ranks([1, 2, 1])), "lists rank 1 twice");
        let list = if ctx.rank().index() == 1 { ranks([1, 0]) } else { ranks([0, 1]) };
        refused(ctx.group(&list), "rank 0 lists [0, 1], but rank 1 lists [1, 0]");
        assert!(ctx.group(&[])?.is_none());
        exercise(ctx, Some(&ctx.world_group()?))?;
        ctx.barrier()
    })?;
    Ok(())
}

#[test]
fn bad_arguments_are_refused_and_leave_the_group_usable() -> Result<()> {
    iris::run_ranks_with(settings()?, 2, |ctx| {
        let (group, sum) = (ctx.world_group()?, ReduceOp::Sum);
        let (four, six, wide) = (ctx.zeros::<f32>(4)?, ctx.zeros::<f32>(6)?, ctx.zeros::<u128>(1)?);
        refused(
            group.all_reduce(&four, &six, sum),
            "cannot all_reduce: the source has 4 elements and the destination 6",
        );
        refused(group.all_gather(&four, &six), "the destination must have 2 times as many");
        refused(group.reduce_scatter(&six, &four, sum), "the source must have 2 times as many");
        refused(group.all_to_all(&six.slice(..3)?, &four.slice(..3)?), "the same multiple of 2");
        refused(group.all_reduce(&six.slice(..4)?, &six.slice(1..5)?, sum), "overlap");
        refused(
            group.all_gather(&four.slice(1..3)?, &four),
            "overlap; in place, the first must start at element",
        );
        refused(group.all_reduce(&six.reshape([2, 3])?.block(.., ..2)?, &four, sum), "contiguous");
        refused(group.all_reduce_with(&wide, &wide, sum, Algorithm::Atomic), "no atomic operations");
        refused(group.broadcast(&four, &four, Rank::new(2)), "the root, rank 2, is not in Group[0, 1]");
        refused(group.send(&four, ctx.rank()), "to itself");
        refused(group.send_receive(&four, ctx.next_rank(), &four, ctx.next_rank()), "overlap");
        refused(group.all_to_all_v(&four, &[1], &six, &[1, 1]), "1 send counts for 2 members");
        refused(group.all_to_all_v(&four, &[2, 2], &six, &[2, 5]), "the receive counts add up to 7");
        refused(group.all_to_all_v(&four, &[usize::MAX; 2], &six, &[1, 1]), "more than the 68719476735");
        refused(group.all_to_all_v(&four, &[1, 1], &six, &[2, 2]), "sends itself 1 elements, but receives 2");
        exercise(ctx, Some(&group))?;
        ctx.barrier()
    })?;
    Ok(())
}

#[test]
fn another_contexts_buffers_and_streams_are_refused() -> Result<()> {
    let (ctx, other) = (iris::init_with(settings()?)?, iris::init_with(settings()?)?);
    let (mut group, theirs) = (ctx.world_group()?, other.zeros::<f32>(4)?);
    refused(group.all_reduce(&theirs, &ctx.zeros::<f32>(4)?, ReduceOp::Sum), "context");
    refused(group.set_stream(other.default_stream()), "another context");
    Ok(())
}
