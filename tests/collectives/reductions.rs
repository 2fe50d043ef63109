//! The types, operations and bits of reductions.

use iris::Result;
use iris::prelude::*;

use crate::{ALGORITHMS, value};

const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max, ReduceOp::Average];

#[iris::test(ranks = [1, 2], run_as = processes, heap_size = "128M")]
fn a_large_odd_count_has_its_tail_written(ctx: &Context) -> Result<()> {
    let (group, count) = (ctx.world_group()?, 10_556_587);
    let (src, dst) = (ctx.full(count, ctx.rank().index() as i32 + 1)?, ctx.zeros::<i32>(count)?);
    let sum: i32 = (1..=ctx.world_size() as i32).sum();
    for dst in [&dst, &src] {
        group.all_reduce(&src, dst, ReduceOp::Sum)?;
        // Check only the ends and the border of two ranks' shards: an unoptimised build takes seconds to read it all.
        for start in [0, count / 2 - 10_000, count - 20_000] {
            assert!(dst.slice(start..start + 20_000)?.to_vec()? == [sum; 20_000]);
        }
    }
    ctx.barrier()
}

/// Values from -3 to 4, or 1 to 4 for unsigned types, so that every type holds every result of three ranks exactly.
fn check_type<T: Reducible>(ctx: &Context, group: &Group, op: ReduceOp, algorithm: Algorithm) -> Result<()> {
    let has_sign = (-1).cast::<T>() < T::ZERO;
    let small = |rank, index| if has_sign { value(rank, index) % 8 - 3 } else { value(rank, index) % 4 + 1 };
    let (src, dst) =
        (ctx.from_fn(70, |index| small(ctx.rank(), index).cast::<T>())?, ctx.full(70, 99.cast::<T>())?);
    group.all_reduce_with(&src, &dst, op, algorithm)?;
    let expected = (0..70).map(|index| {
        let values = group.ranks().iter().map(|rank| small(*rank, index));
        match op {
            ReduceOp::Sum => values.sum::<i32>().cast::<T>(),
            ReduceOp::Product => values.product::<i32>().cast(),
            ReduceOp::Min => values.min().unwrap().cast(),
            ReduceOp::Max => values.max().unwrap().cast(),
            _ => (f64::from(values.sum::<i32>()) / group.size() as f64).cast(),
        }
    });
    assert_eq!(
        dst.to_vec()?,
        expected.collect::<Vec<_>>(),
        "{} {op:?} {algorithm:?}",
        std::any::type_name::<T>()
    );
    Ok(())
}

type TypeCheck = fn(&Context, &Group, ReduceOp, Algorithm) -> Result<()>;

/// The 128-bit types come last.
const TYPES: [TypeCheck; 14] = [
    check_type::<f32>,
    check_type::<bf16>,
    check_type::<i8>,
    check_type::<u64>,
    check_type::<f16>,
    check_type::<f64>,
    check_type::<u8>,
    check_type::<i16>,
    check_type::<u16>,
    check_type::<i32>,
    check_type::<u32>,
    check_type::<i64>,
    check_type::<i128>,
    check_type::<u128>,
];

#[iris::test(ranks = 3, devices = [reference])]
fn each_type_operation_and_algorithm_is_used(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (turn, check) in TYPES.iter().enumerate() {
        check(ctx, &group, OPS[turn % 5], ALGORITHMS[turn % 4])?;
    }
    ctx.barrier()
}

#[iris::test(ranks = [2, 3], devices = [cpu, simt64])]
#[ignore = "needs a minute"]
fn each_type_operation_and_algorithm_is_compiled(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (turn, check) in TYPES.iter().enumerate() {
        check(ctx, &group, OPS[(turn + group.size()) % 5], ALGORITHMS[turn % 4])?;
    }
    ctx.barrier()
}

#[iris::test(ranks = [2, 3], devices = all)]
#[ignore = "needs minutes to compile 270 kernels for each device; run on request"]
fn every_type_has_every_operation_and_algorithm(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (turn, check) in TYPES.iter().enumerate() {
        for algorithm in &ALGORITHMS[..if turn < 12 { 4 } else { 3 }] {
            OPS.into_iter().try_for_each(|op| check(ctx, &group, op, *algorithm))?;
        }
    }
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn narrow_floats_accumulate_in_f32(ctx: &Context) -> Result<()> {
    check_bf16(ctx)
}

#[iris::test(ranks = 3, devices = [simt32])]
#[ignore = "needs ten seconds"]
fn narrow_floats_accumulate_in_f32_in_the_gpu_lowering(ctx: &Context) -> Result<()> {
    check_bf16(ctx)
}

fn check_bf16(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    // Each rank has the large value at one index, so that no order of addition gets the right sum by luck.
    let src =
        ctx.from_fn(3, |index| bf16::from_f32(if index == ctx.rank().index() { 256.0 } else { 1.0 }))?;
    for algorithm in ALGORITHMS {
        let dst = ctx.zeros_like(&src)?;
        group.all_reduce_with(&src, &dst, ReduceOp::Sum, algorithm)?;
        assert_eq!(dst.to_vec()?, [bf16::from_f32(258.0); 3], "{algorithm:?}");
    }
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn integer_sums_wrap_and_narrow_averages_do_not(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    let (wide, narrow) = (ctx.full(1, i32::MAX)?, ctx.full(1, 200_u8)?);
    group.all_reduce(&wide, &wide, ReduceOp::Sum)?;
    group.all_reduce(&narrow, &narrow, ReduceOp::Average)?;
    assert_eq!((wide.to_vec()?, narrow.to_vec()?), (vec![i32::MAX.wrapping_mul(3)], vec![200]));
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn every_rank_gets_the_same_bits_on_every_run(ctx: &Context) -> Result<()> {
    let (group, count) = (ctx.world_group()?, 1000);
    let given = |rank: Rank, index| value(rank, index) as f32 / [3.0, 7e3, -11.0][rank.index() % 3];
    let (src, dst) = (ctx.from_fn(count, |index| given(ctx.rank(), index))?, ctx.zeros::<f32>(count)?);
    let in_order = (0..count).map(|index| ctx.ranks().map(|rank| given(rank, index)).sum::<f32>().to_bits());
    let in_order: Vec<_> = in_order.collect();
    for algorithm in ALGORITHMS {
        let run = |late: usize| -> Result<Vec<u32>> {
            std::thread::sleep(std::time::Duration::from_millis(5) * u32::from(ctx.rank().index() == late));
            group.all_reduce_with(&src, &dst, ReduceOp::Sum, algorithm)?;
            let bits: Vec<_> = dst.to_vec()?.into_iter().map(f32::to_bits).collect();
            assert!(ctx.all_gather(bits.clone())?.iter().all(|theirs| *theirs == bits), "{algorithm:?}");
            Ok(bits)
        };
        let (first, second) = (run(0)?, run(2)?);
        assert!(algorithm == Algorithm::Atomic || first == second, "{algorithm:?}");
        assert!(
            !matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot) || first == in_order,
            "{algorithm:?}"
        );
    }
    ctx.barrier()
}
