//! `matmul` on one rank.

use iris::Result;
use iris::prelude::*;

use crate::host::{Framed, Host, on_threads};

fn check<T: Factor, U: Factor>(ctx: &Context, [m, n, k]: [usize; 3], has_bias: bool) -> Result<()> {
    let (a, b, bias) = (Host::random::<T>(m, k, 1), Host::random::<T>(k, n, 2), Host::random::<U>(1, n, 3));
    let (x, y) = (Framed::<T>::new(ctx, &a)?, Framed::<T>::new(ctx, &b)?);
    let (row, out) = (Framed::<U>::new(ctx, &bias)?, Framed::<U>::poisoned(ctx, m, n)?);
    ctx.matmul(&x.block, &y.block, has_bias.then_some(&row.block), &out.block)?;
    out.check(&a.times(&b, has_bias.then_some(&bias)), &format!("{m}x{n}x{k} of {}", T::SCALAR))
}

#[iris::test(ranks = 1, devices = all)]
fn ragged_shapes_match_f64(ctx: &Context) -> Result<()> {
    for shape in [[1, 1, 1], [0, 5, 3], [5, 0, 3], [3, 5, 0], [530, 2, 1]] {
        check::<f32, f32>(ctx, shape, true)?;
    }
    check::<f32, f32>(ctx, [127, 257, 65], false)
}

#[iris::test(ranks = 1, devices = all)]
fn sixteen_bit_floats_are_summed_in_f32(ctx: &Context) -> Result<()> {
    check::<bf16, bf16>(ctx, [33, 70, 100], true)?;
    check::<f16, f32>(ctx, [33, 70, 100], false)
}

#[test]
fn large_tiles_match_f64() -> Result<()> {
    on_threads(1, 2, |ctx| {
        check::<f32, f32>(ctx, [270, 290, 140], true)?;
        check::<bf16, bf16>(ctx, [3, 1030, 260], false)
    })
}

#[iris::test(ranks = 1)]
fn a_result_that_bypasses_the_caches_matches_f64(ctx: &Context) -> Result<()> {
    check::<f32, f32>(ctx, [1025, 2049, 2], false)
}
