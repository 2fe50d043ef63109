//! Where the fused products round, and in which order they add.

use iris::Result;
use iris::prelude::*;

/// Too deep for the factors to travel in place of the partial sums, and ragged in its tiles.
const SHAPE: [usize; 3] = [6, 70, 9];

fn factors(ctx: &Context) -> Result<[Buffer<bf16>; 2]> {
    let ([rows, cols, depth], seed) = (SHAPE, ctx.rank().index() as u64);
    let normal = |shape: [usize; 2], seed| ctx.normal(shape, bf16::ZERO, bf16::ONE, seed);
    Ok([normal([rows, depth], seed)?, normal([depth, cols], seed + 10)?])
}

/// Checks that both fused sums give the bits of `matmul` into a `U`, followed by `all_reduce`.
fn check_against_two_calls<U: Factor + Reducible>(ctx: &Context, partial_sums: PartialSums) -> Result<()> {
    let (group, workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?.with_partial_sums(partial_sums));
    let ([a, b], [rows, cols, _]) = (factors(ctx)?, SHAPE);
    let (expected, out) = (ctx.empty::<U>([rows, cols])?, ctx.zeros::<U>([rows, cols])?);
    ctx.matmul(&a, &b, None, &expected)?;
    group.all_reduce(&expected, &expected, ReduceOp::Sum)?;

    group.matmul_all_reduce(&a, &b, None, &out, &workspace)?;
    assert_eq!(out.to_vec()?, expected.to_vec()?);
    let share = ctx.zeros::<U>([rows / group.size(), cols])?;
    group.matmul_reduce_scatter(&a, &b, None, &share, Split::Rows, &workspace)?;
    assert_eq!(share.to_vec()?, expected.slice_rows(group.share(rows))?.to_vec()?);
    ctx.barrier()
}

#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn rounded_partial_sums_give_the_bits_of_two_calls(ctx: &Context) -> Result<()> {
    check_against_two_calls::<bf16>(ctx, PartialSums::Rounded)
}

#[iris::test(ranks = [2, 3, 6])]
fn partial_sums_are_added_in_the_order_of_the_members(ctx: &Context) -> Result<()> {
    check_against_two_calls::<f32>(ctx, PartialSums::F32)
}

/// Each member's product is 257, which `bf16` rounds to 256.
#[iris::test(ranks = 3)]
fn partial_sums_are_rounded_only_on_request(ctx: &Context) -> Result<()> {
    let (group, mut workspace) = (ctx.world_group()?, MatmulWorkspace::new(ctx)?);
    let (a, b) = (ctx.from_slice(&[256.0, 1.0].map(bf16::from_f32))?, ctx.ones::<bf16>([2, 1])?);
    let out = ctx.zeros::<bf16>([1, 1])?;
    for sum in [771.0, 768.0] {
        group.matmul_all_reduce(&a, &b, None, &out, &workspace)?;
        assert_eq!(out.to_vec()?, [bf16::from_f32(sum)]);
        workspace = workspace.with_partial_sums(PartialSums::Rounded);
    }
    ctx.barrier()
}
