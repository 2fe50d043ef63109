//! The methods of `Members`, in a user's kernel.

use iris::Result;
use iris::prelude::*;

use crate::groups::settings;
use crate::value;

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
