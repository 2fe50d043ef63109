//! `matmul` on one rank.

use iris::compiler::{Gfx, Gpu, Sm};
use iris::kernel::Queue;
use iris::prelude::*;
use iris::{DeviceKind, Result, Settings};

use crate::host::{Framed, Host, Rows, on_threads};

fn check<T: Factor, U: Factor>(ctx: &Context, shape: [usize; 3], has_bias: bool) -> Result<()> {
    check_with::<T, U>(ctx, shape, has_bias, Rows::AtOddPlaces)
}

fn check_with<T: Factor, U: Factor>(
    ctx: &Context,
    [m, n, k]: [usize; 3],
    has_bias: bool,
    rows: Rows,
) -> Result<()> {
    let (a, b, bias) = (Host::random::<T>(m, k, 1), Host::random::<T>(k, n, 2), Host::random::<U>(1, n, 3));
    let (x, y) = (Framed::<T>::with(ctx, &a, rows)?, Framed::<T>::with(ctx, &b, rows)?);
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

/// The product is deep enough for a GPU to reuse each stage of its pipeline.
#[iris::test(ranks = 1, devices = all)]
fn aligned_factors_match_f64(ctx: &Context) -> Result<()> {
    check_with::<bf16, bf16>(ctx, [33, 72, 200], true, Rows::Aligned)?;
    check_with::<f32, f32>(ctx, [33, 72, 200], true, Rows::Aligned)
}

/// One GPU for each way to fill shared memory and each kind of matrix instruction. The depth takes the steady loop and
/// then a ragged round.
#[test]
fn each_gpus_large_tiles_match_f64() -> Result<()> {
    let nvidia = [Sm::Sm80, Sm::Sm90].map(Gpu::Nvidia).map(|gpu| (gpu, [129, 264, 200]));
    let amd = Gfx::ALL.iter().map(|&gfx| (Gpu::Amd(gfx), [65, 136, 136]));
    for (gpu, shape) in nvidia.into_iter().chain(amd) {
        let settings = Settings::from_env()?.with_device(DeviceKind::SimtAs(gpu));
        iris::run_ranks_with(settings, 1, |ctx| {
            assert_eq!(ctx.gpu(), Some(gpu));
            check_with::<bf16, bf16>(ctx, shape, true, Rows::Aligned)
        })?;
    }
    Ok(())
}

/// A GPU makes each result from 2 by 33 tiles of 128 by 128, with ragged edges.
#[iris::test(ranks = 1)]
fn a_result_with_a_gpus_large_tiles_matches_f64(ctx: &Context) -> Result<()> {
    check_with::<bf16, bf16>(ctx, [130, 4104, 136], true, Rows::Aligned)?;
    check_with::<f16, f32>(ctx, [130, 4099, 35], false, Rows::AtOddPlaces)?;
    check_with::<f32, f32>(ctx, [130, 4104, 72], true, Rows::Aligned)
}

/// A GPU with enough shared memory makes the result from 2 by 65 tiles of 128 by 256.
#[iris::test(ranks = 1)]
fn a_result_with_a_gpus_wide_tiles_matches_f64(ctx: &Context) -> Result<()> {
    check_with::<bf16, bf16>(ctx, [130, 16392, 8], true, Rows::Aligned)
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
