//! Averages whose sums overflow, and NaNs in `Min` and `Max`.

use iris::Result;
use iris::prelude::*;

use crate::ALGORITHMS;
use crate::checks::extremes::{Way, check_float_averages, check_integer_averages, check_nans};

type AverageCheck = fn(&Context, &Group, Way, usize) -> Result<()>;

/// The 128-bit types come last.
const AVERAGES: [AverageCheck; 14] = [
    check_integer_averages::<i32>,
    check_float_averages::<bf16>,
    check_integer_averages::<u64>,
    check_float_averages::<f32>,
    check_float_averages::<f64>,
    check_integer_averages::<u32>,
    check_integer_averages::<i64>,
    check_float_averages::<f16>,
    check_integer_averages::<i8>,
    check_integer_averages::<u8>,
    check_integer_averages::<i16>,
    check_integer_averages::<u16>,
    check_integer_averages::<i128>,
    check_integer_averages::<u128>,
];

fn ways() -> impl Iterator<Item = Way> + Clone {
    ALGORITHMS.map(Way::AllReduce).into_iter().chain([Way::ReduceScatter, Way::Reduce, Way::InKernel])
}

/// On the slow devices, this many elements take more than one round through the workspace.
const COUNT: usize = 1_001;

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn each_way_averages_values_whose_sum_overflows(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    AVERAGES.iter().zip(ways()).try_for_each(|(check, way)| check(ctx, &group, way, COUNT))?;
    ctx.barrier()
}

#[iris::test(ranks = 2)]
fn a_pair_averages_the_narrowest_and_the_widest_types(ctx: &Context) -> Result<()> {
    let (group, way) = (ctx.world_group()?, Way::AllReduce(Algorithm::OneShot));
    check_float_averages::<f16>(ctx, &group, way, 50)?;
    check_integer_averages::<i8>(ctx, &group, way, 50)?;
    check_integer_averages::<i128>(ctx, &group, way, 50)?;
    ctx.barrier()
}

type NanCheck = fn(&Context, &Group, Way, ReduceOp) -> Result<()>;

const NANS: [NanCheck; 4] = [check_nans::<f32>, check_nans::<bf16>, check_nans::<f64>, check_nans::<f16>];

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn each_way_lets_a_nan_win_min_and_max(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (turn, way) in ways().enumerate() {
        NANS[turn % 4](ctx, &group, way, [ReduceOp::Max, ReduceOp::Min][turn / 2 % 2])?;
    }
    ctx.barrier()
}

#[iris::test(ranks = [2, 3], devices = all)]
#[ignore = "needs minutes to compile 56 kernels for each device; run on request"]
fn every_way_lets_a_nan_of_every_type_win(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (check, op) in NANS.into_iter().flat_map(|check| [(check, ReduceOp::Min), (check, ReduceOp::Max)]) {
        ways().try_for_each(|way| check(ctx, &group, way, op))?;
    }
    ctx.barrier()
}

#[iris::test(ranks = [2, 3], devices = all)]
#[ignore = "needs minutes to compile 100 kernels for each device; run on request"]
fn every_way_averages_every_type(ctx: &Context) -> Result<()> {
    let group = ctx.world_group()?;
    for (turn, check) in AVERAGES.iter().enumerate() {
        let mut ways = ways().filter(|way| turn < 12 || !matches!(way, Way::AllReduce(Algorithm::Atomic)));
        ways.try_for_each(|way| check(ctx, &group, way, 5 * COUNT))?;
    }
    ctx.barrier()
}
