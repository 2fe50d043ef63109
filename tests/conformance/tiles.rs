//! 1-D tiles, and how their dead lanes are ignored.

use iris::Result;
use iris::prelude::*;

use crate::{POISON, poisoned};

const X: i32 = POISON as i32;

#[iris_kernel]
fn lane_operations(a: View<i32>, b: View<i32>, out: Matrix<i32>) {
    let (a, b) = (load(a.tile::<8>(0)), load(b.tile::<8>(0)));
    let mut running = a;
    running += b;
    running <<= 1;
    store(out.row(0).tile(0), a / b);
    store(out.row(1).tile(0), 100 % b - -a);
    store(out.row(2).tile(0), running ^ 1);
    store(out.row(3).tile(0), select(a.lt(b) | a.eq(9), a, 0));
    store(out.row(4).tile(0), max(abs(a), 5).fill(-1));
    store(out.row(5).tile(0), (a.cast::<f32>() * 0.5).cast::<i32>().mask(b.gt(0)));
    store(out.row(6).tile(0), a.is_live().cast::<i32>() + iota());
    store(out.row(7).tile::<8>(0), 3);
}

#[iris::test(ranks = [1], devices = all)]
fn dead_lanes_neither_fault_nor_are_stored(ctx: &Context) -> Result<()> {
    let (a, b) = (ctx.from_slice(&[9, -7, 4, 0, 30, 1])?, ctx.from_slice(&[2, 2, -3, 7, 7])?);
    let out = poisoned::<i32>(ctx, [8, 8])?;
    lane_operations::launch(ctx, 1, &a, &b, &out)?;
    let expected = [
        [4, -3, -1, 0, 4, X, X, X],
        [9, -7, 5, 2, 32, X, X, X],
        [23, -9, 3, 15, 75, 3, X, X],
        [9, -7, 0, 0, 0, X, X, X],
        [9, 7, 5, 5, 30, 5, -1, -1],
        [4, -3, X, 0, 15, X, X, X],
        [1, 2, 3, 4, 5, 6, 6, 7],
        [3; 8],
    ];
    assert_eq!(out.to_vec()?, expected.concat());
    Ok(())
}

#[iris_kernel]
fn reductions<T: Float, const N: usize>(x: View<T>, out: View<T>) {
    let x = load(x.tile::<N>(0));
    out[0] = sum(exp(x));
    out[1] = x.reduce(Reduction::Min);
    out[2] = x.reduce(Reduction::Max);
    out[3] = (any(x.gt(T::ZERO)) as u8 + 2 * all(x.lt(T::ZERO)) as u8).cast();
}

fn check_reductions<T: Float, const N: usize>(ctx: &Context, len: usize, tolerance: f64) -> Result<()> {
    let (x, out) = (ctx.from_fn(len, |i| (-1.0 - (i % 7) as f64 / 4.0).cast::<T>())?, poisoned::<T>(ctx, 4)?);
    reductions::launch::<T, N>(ctx, 1, &x, &out)?;
    let [x, out] =
        [x.to_vec()?, out.to_vec()?].map(|values| Vec::from_iter(values.into_iter().map(T::cast::<f64>)));
    let total: f64 = x.iter().map(|x| x.exp()).sum();
    assert!((out[0] - total).abs() <= total * tolerance, "{} is not {total} for {len} of {N}", out[0]);
    let (least, greatest) =
        (x.iter().copied().fold(f64::INFINITY, f64::min), x.iter().copied().fold(-f64::INFINITY, f64::max));
    assert_eq!(out[1..], [least, greatest, 2.0]);
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn dead_lanes_add_nothing_to_a_reduction(ctx: &Context) -> Result<()> {
    for len in [0, 1, 5, 100] {
        check_reductions::<f32, 100>(ctx, len, 1e-6)?;
    }
    check_reductions::<f64, 1>(ctx, 1, 1e-15)?;
    check_reductions::<bf16, 2048>(ctx, 2000, 1e-2)?;
    check_reductions::<f32, 65_536>(ctx, 65_535, 1e-6)
}

#[iris_kernel]
fn sum_in_order(x: View<f32>) {
    x[0] = sum(load(x.tile::<4>(0)));
}

#[iris::test(ranks = [1], devices = all)]
fn a_sum_adds_the_upper_half_to_the_lower(ctx: &Context) -> Result<()> {
    let x = ctx.from_slice(&[1e8f32, 1.0, -1e8, 1.0])?;
    sum_in_order::launch(ctx, 1, &x)?;
    assert_eq!(x.to_vec()?[0], 2.0);
    Ok(())
}

#[iris_kernel]
fn store_then_shift(scratch: View<i32>, out: View<i32>) {
    store(scratch.tile::<512>(0), iota() * 3);
    store(out.tile::<512>(0), load(scratch.tile::<512>(1)));
    out[511] = scratch[300];
}

#[iris::test(ranks = [1], devices = all)]
fn a_load_sees_what_other_lanes_have_stored(ctx: &Context) -> Result<()> {
    let out = poisoned::<i32>(ctx, 512)?;
    store_then_shift::launch(ctx, 1, &poisoned::<i32>(ctx, 512)?, &out)?;
    assert_eq!(out.to_vec()?, Vec::from_iter((1..512).map(|i| i * 3).chain([900])));
    Ok(())
}

#[iris_kernel]
fn sum_of_tiles(x: View<i64>, out: View<i64>, negate: bool) {
    let (mut total, mut last) = (Tile::splat(0), Tile::splat(-1));
    for start in (0..x.len()).step_by(4) {
        last = load(x.tile::<4>(start));
        total += last.fill(0);
    }
    let (view, total) = if negate { (out.slice(1..5), -total) } else { (out, total) };
    store(view.tile(0), total);
    store(out.tile(5), last);
}

#[iris::test(ranks = [1], devices = all)]
fn tiles_and_their_liveness_flow_through_loops_and_branches(ctx: &Context) -> Result<()> {
    const X: i64 = POISON as i64;
    for (len, negate, expected) in [
        (10, false, [12, 15, 8, 10, X, 8, 9, X, X]),
        (8, true, [X, -4, -6, -8, -10, 4, 5, 6, 7]),
        (0, false, [0, 0, 0, 0, X, -1, -1, -1, -1]),
    ] {
        let out = poisoned::<i64>(ctx, 9)?;
        sum_of_tiles::launch(ctx, 1, &ctx.arange::<i64>(len)?, &out, negate)?;
        assert_eq!(out.to_vec()?, expected);
    }
    Ok(())
}

#[iris_kernel]
fn permute(src: Symmetric<i32>, indices: View<i16>, gathered: View<i32>, scattered: Symmetric<i32>) {
    let indices = load(indices.tile::<8>(0));
    let indices = indices.mask(indices.ge(0));
    store(gathered.tile(0), gather(src.on(next_rank()), indices));
    scatter(scattered.on(next_rank()), indices, load(src.tile(0)));
    // The mask comes first, so the indices that it leaves out may be anything.
    copy(src.indexed(iota::<u8, 2>() * 200).mask(iota::<u8, 2>().eq(0)).fill(-1), gathered.tile(6));
}

#[iris::test(ranks = [1, 2], devices = all)]
fn gather_and_scatter_follow_their_live_indices(ctx: &Context) -> Result<()> {
    let [own, next, previous] =
        [ctx.rank(), ctx.next_rank(), ctx.previous_rank()].map(|rank| 10 * rank.index() as i32);
    let (src, indices) = (ctx.from_fn(5, |i| own + i as i32)?, ctx.from_slice(&[4i16, 0, -1, 2])?);
    let (gathered, scattered) = (poisoned::<i32>(ctx, 8)?, poisoned::<i32>(ctx, 5)?);
    permute::launch(ctx, 1, &src, &indices, &gathered, &scattered)?;
    ctx.barrier()?;
    assert_eq!(gathered.to_vec()?, [next + 4, next, X, next + 2, X, X, own, -1]);
    assert_eq!(scattered.to_vec()?, [previous + 1, X, previous + 3, X, previous]);
    Ok(())
}

#[iris_kernel]
fn math(x: View<f32>, out: Matrix<f32>) {
    let x = load(x.tile::<256>(0));
    store(out.row(0).tile(0), exp(x));
    store(out.row(1).tile(0), ln(x));
    store(out.row(2).tile(0), tanh(x));
    store(out.row(3).tile(0), sqrt(x));
    store(out.row(4).tile(0), rsqrt(x));
    store(out.row(5).tile(0), fma(x, 0.1, x));
}

#[iris::test(ranks = [1], devices = all)]
fn math_is_accurate_and_has_the_same_bits_everywhere(ctx: &Context) -> Result<()> {
    let (x, out) = (ctx.linspace(256, 0.01f32..=20.0)?, ctx.zeros::<f32>([6, 256])?);
    math::launch(ctx, 1, &x, &out)?;
    let exact: [fn(f64) -> f64; 6] =
        [f64::exp, f64::ln, f64::tanh, f64::sqrt, |x| 1.0 / x.sqrt(), |x| x * f64::from(0.1f32) + x];
    let own: [fn(f32) -> f32; 6] = [exp, ln, tanh, sqrt, rsqrt, |x| fma(x, 0.1, x)];
    for (row, (exact, own)) in exact.into_iter().zip(own).enumerate() {
        for (x, got) in x.to_vec()?.into_iter().zip(out.row(row)?.to_vec()?) {
            assert_eq!(got, own(x), "function {row} of {x}");
            assert!((f64::from(got) / exact(x.into()) - 1.0).abs() < 3e-7, "function {row} of {x}");
        }
    }
    Ok(())
}

#[iris_kernel]
fn two_to_the(x: View<f32>) {
    let place = x.tile::<256>(program_id() * 256);
    store(place, iris::lang::approx_exp2(load(place)));
}

#[iris::test(ranks = [1], devices = all)]
fn approx_exp2_is_within_two_units_in_the_last_place(ctx: &Context) -> Result<()> {
    let x = ctx.linspace(1000, -126.0f32..=127.9)?;
    let exact = Vec::from_iter(x.to_vec()?.into_iter().map(|x| f64::from(x).exp2() as f32));
    two_to_the::launch(ctx, 4, &x)?;
    for (got, exact) in x.to_vec()?.into_iter().zip(exact) {
        assert!(got.to_bits().abs_diff(exact.to_bits()) <= 2, "{got} for {exact}");
    }
    let ends = ctx.from_slice(&[f32::NEG_INFINITY, -200.0, 0.0, 128.0, f32::INFINITY, f32::NAN])?;
    two_to_the::launch(ctx, 1, &ends)?;
    assert_eq!(format!("{:?}", ends.to_vec()?), "[0.0, 0.0, 1.0, inf, inf, NaN]");
    Ok(())
}

#[iris_kernel]
fn exponentiate<T: Float>(x: View<T>) {
    let place = x.tile::<64>(program_id() * 64);
    store(place, exp(load(place)));
}

fn check_exp<T: Float>(ctx: &Context, limit: f64) -> Result<()> {
    let steps = (-500..=500).map(|step| f64::from(step) / 500.0 * limit);
    let x: Vec<T> = steps.chain([f64::INFINITY, f64::NEG_INFINITY, f64::NAN]).map(Element::cast).collect();
    let buffer = ctx.from_slice(&x)?;
    exponentiate::launch::<T>(ctx, x.len().div_ceil(64), &buffer)?;
    for (x, got) in x.into_iter().zip(buffer.to_vec()?) {
        assert_eq!(format!("{got:?}"), format!("{:?}", exp(x)), "{x:?}");
    }
    Ok(())
}

#[iris::test(ranks = [1], devices = all)]
fn exp_of_a_tile_has_the_same_bits_from_zero_through_subnormals_to_infinity(ctx: &Context) -> Result<()> {
    check_exp::<f32>(ctx, 110.0)?;
    check_exp::<f64>(ctx, 750.0)
}

#[iris_kernel]
fn clip(x: View<f32>) {
    let tile = load(x.tile::<8>(0));
    store(x.tile(0), tile.max(0.0).min(Tile::splat(2.0)));
}

#[iris::test(ranks = 1, devices = all)]
fn min_and_max_are_methods_too(ctx: &Context) -> Result<()> {
    let x = ctx.from_slice(&[-1.0, 1.5, 3.0, f32::NAN])?;
    clip::launch(ctx, 1, &x)?;
    assert_eq!(x.to_vec()?, [0.0, 1.5, 2.0, 0.0]);
    Ok(())
}
