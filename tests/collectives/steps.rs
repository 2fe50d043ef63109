//! The methods of `Members`, in a user's kernel.

use iris::Result;
use iris::prelude::*;

use crate::groups::settings;
use crate::{total, value};

/// Each member takes every `size`-th band of two rows, and broadcasts twice the members' maximum.
#[iris_kernel]
fn doubled_maximum(members: Members, src: SymmetricMatrix<i16>, dst: SymmetricMatrix<i32>) {
    members.barrier();
    let first = program_id() * members.size() + members.index();
    for band in (first..src.rows().div_ceil(2)).step_by(program_count() * members.size()) {
        let greatest = members.reduce(src.tile::<2, 8>(2 * band, 0), ReduceOp::Max);
        members.broadcast(dst.tile::<2, 8>(2 * band, 0), greatest * 2);
    }
    members.barrier();
}

#[iris::test(ranks = [1, 3], devices = [reference, cpu, simt32])]
fn a_kernel_reduces_and_broadcasts_between_library_calls(ctx: &Context) -> Result<()> {
    let group = ctx.group(&ctx.ranks().rev().collect::<Vec<_>>())?.unwrap();
    let given = |rank, index| (value(rank, index) % 1000) as i16;
    let (src, dst) = (ctx.from_fn([23, 5], |index| given(ctx.rank(), index))?, ctx.zeros::<i32>([23, 5])?);
    group.barrier()?;
    doubled_maximum::launch(group.stream(), group.max_programs(), &group, &src, &dst)?;
    group.all_reduce(&dst, &dst, ReduceOp::Sum)?;
    let greatest = |index| ctx.ranks().map(|rank| i32::from(given(rank, index))).max().unwrap();
    let expected: Vec<_> = (0..23 * 5).map(|index| 2 * greatest(index) * group.size() as i32).collect();
    assert_eq!(dst.to_vec()?, expected);
    ctx.barrier()
}

/// Runs the three steps on every tile of a block. The tiles are ragged in both directions.
#[iris_kernel]
fn exchange_tiles(
    members: Members,
    src: SymmetricMatrix<i32>,
    sums: SymmetricMatrix<i32>,
    swapped: SymmetricMatrix<i32>,
) {
    members.barrier();
    for row in (2 * program_id()..src.rows() / members.size()).step_by(2 * program_count()) {
        for col in (0..src.cols()).step_by(4) {
            let sum = members.reduce_scatter::<_, 2, 4>(src, row, col, ReduceOp::Sum);
            members.all_gather(sums, row, col, sum);
            members.all_to_all::<_, 2, 4>(src.local(), swapped, row, col);
        }
    }
    members.barrier();
}

#[iris::test(ranks = [1, 3], devices = [reference, cpu, simt32])]
fn a_kernel_scatters_gathers_and_exchanges_tiles(ctx: &Context) -> Result<()> {
    let group = ctx.group(&ctx.ranks().rev().collect::<Vec<_>>())?.unwrap();
    let (shape, block) = ([5 * group.size(), 7], 5 * 7);
    let src = ctx.from_fn(shape, |index| value(ctx.rank(), index))?;
    let (sums, swapped) = (ctx.zeros::<i32>(shape)?, ctx.zeros::<i32>(shape)?);
    exchange_tiles::launch(group.stream(), group.max_programs(), &group, &src, &sums, &swapped)?;
    assert_eq!(sums.to_vec()?, Vec::from_iter((0..src.len()).map(|index| total(&group, index))));
    let sent = |index| value(group.ranks()[index / block], group.index() * block + index % block);
    assert_eq!(swapped.to_vec()?, Vec::from_iter((0..src.len()).map(sent)));
    ctx.barrier()
}

#[test]
fn matrices_that_do_not_split_into_equal_blocks_fault() -> Result<()> {
    for (rows, other_rows, cause) in [(3, 3, "as many rows for each member"), (2, 4, "must have one shape")] {
        let world = iris::run_ranks_with(settings()?, 2, |ctx| {
            let (group, src) = (ctx.world_group()?, ctx.zeros::<i32>([rows, 1])?);
            let (sums, swapped) = (ctx.zeros_like(&src)?, ctx.zeros::<i32>([other_rows, 1])?);
            exchange_tiles::launch(ctx, 1, &group, &src, &sums, &swapped)?;
            ctx.barrier()
        });
        let error = world.unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(file!()), "{error}");
    }
    Ok(())
}

#[iris_kernel]
fn reach(members: Members, index: usize, out: View<usize>) {
    members.barrier();
    out[0] = members.rank(index).index();
}

#[test]
fn a_grid_or_a_member_out_of_range_faults() -> Result<()> {
    for (extra_programs, index, cause) in
        [(1, 0, "at most `group.max_programs()`"), (0, 1, "no member at this index")]
    {
        let ctx = iris::init_with(settings()?)?;
        let (group, out) = (ctx.world_group()?, ctx.zeros::<usize>(1)?);
        let grid = 1 + extra_programs * group.max_programs();
        let error =
            reach::launch(&ctx, grid, &group, index, &out).and_then(|()| ctx.synchronize()).unwrap_err();
        assert!(error.to_string().contains(cause) && error.to_string().contains(file!()), "{error}");
    }
    Ok(())
}
