//! A bias that only some members have.

use iris::Result;
use iris::prelude::*;

/// What the members without the bias give.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Others {
    None,
    Zeros,
}

/// Asserts that the rows of `out` are `sum` plus the bias, from the column `left` on.
#[track_caller]
fn assert_biased(out: &Buffer<f32>, sum: usize, left: usize, case: impl std::fmt::Debug) -> Result<()> {
    let row = (0..out.cols()).map(|col| (sum + 100 + left + col) as f32);
    assert_eq!(out.to_vec()?, row.cycle().take(out.len()).collect::<Vec<_>>(), "{case:?}");
    Ok(())
}

/// On these devices, members exchange their factors at a depth of 2, and their partial sums at 20.
#[iris::test(ranks = 3, devices = [reference, cpu])]
fn one_members_bias_reaches_every_element_of_a_sum_once(ctx: &Context) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let (size, own, rows, cols) = (group.size(), group.index(), 24, 72);
    let (out, room) = (ctx.zeros::<f32>([rows, cols])?, ctx.zeros::<f32>(cols + size)?);
    let bias = room.slice(own..own + cols)?;
    for (depth, holder, others) in
        [(2, 0, Others::None), (20, 0, Others::Zeros), (20, size - 1, Others::None)]
    {
        let (a, b) = (ctx.ones::<f32>([rows, depth])?, ctx.ones::<f32>([depth, cols])?);
        let values =
            Vec::from_iter((0..cols).map(|col| if own == holder { (100 + col) as f32 } else { 0.0 }));
        let (given, case) =
            ((own == holder || others == Others::Zeros).then_some(&bias), (depth, holder, others));
        bias.copy_from_slice(&values)?;
        group.matmul_all_reduce(&a, &b, given, &out, &workspace)?;
        assert_biased(&out, size * depth, 0, case)?;
        for (split, share, left) in [
            (Split::Rows, out.slice_rows(..rows / size)?, 0),
            (Split::Columns, out.block(.., ..cols / size)?, own * cols / size),
        ] {
            bias.copy_from_slice(&values)?;
            share.fill(0.0)?;
            group.matmul_reduce_scatter(&a, &b, given, &share, split, &workspace)?;
            // No peer may still be reading.
            bias.fill(f32::NAN)?;
            assert_biased(&share, size * depth, left, (case, split))?;
        }
    }
    ctx.barrier()
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn gathered_rows_take_the_first_members_bias_unless_they_have_their_own(ctx: &Context) -> Result<()> {
    let (group, size) = (ctx.world_group()?, ctx.world_size());
    let (a, b, out) = (ctx.ones::<f32>([1, 3])?, ctx.ones::<f32>([3, 5])?, ctx.zeros::<f32>([size, 5])?);
    let bias = ctx.from_fn(5, |col| (100 + col + 10 * group.index()) as f32)?;
    group.matmul_all_gather(&a, &b, (group.index() == 0).then_some(&bias), &out, Split::Rows)?;
    assert_biased(&out, 3, 0, "on the first member")?;
    group.matmul_all_gather(&a, &b, Some(&bias), &out, Split::Rows)?;
    (0..size)
        .try_for_each(|member| assert_biased(&out.row(member)?, 3 + 10 * member, 0, "on each member"))?;
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu])]
fn a_member_of_a_gather_with_no_bias_takes_the_one_that_exists(ctx: &Context) -> Result<()> {
    let (group, size, cols) = (ctx.world_group()?, ctx.world_size(), 70);
    let (a, out) = (ctx.ones::<f32>([1, size])?, ctx.zeros::<f32>([size, cols])?);
    let (b, wide) = (ctx.ones::<f32>([size, cols])?, out.reshape([1, size * cols])?);
    let (column, own) = (ctx.ones::<f32>([size, 1])?, group.index());
    for holders in [0..1, size - 1..size, 1..size] {
        let bias = ctx.from_fn(cols, |col| if holders.contains(&own) { (100 + col) as f32 } else { -1.0 })?;
        let bias = holders.contains(&own).then_some(&bias);
        let calls: [&dyn Fn() -> Result<()>; 4] = [
            &|| group.all_gather_matmul(&a, &b, bias, &out, Split::Rows),
            &|| group.all_gather_matmul(&column, &b, bias, &out, Split::Columns),
            &|| group.matmul_all_gather(&a, &b, bias, &out, Split::Rows),
            &|| group.matmul_all_gather(&a, &b, bias, &wide, Split::Columns),
        ];
        for (index, call) in calls.iter().enumerate() {
            out.fill(0.0)?;
            call()?;
            assert_biased(&out, size, 0, (&holders, index))?;
        }
    }
    ctx.barrier()
}
