//! `dot` itself: tile sizes that suit no machine, dead lanes, and factors that come from anywhere.

use iris::Result;
use iris::compiler::{CpuLevel, Stage, Target};
use iris::prelude::*;

use crate::host::{Framed, Host};

#[iris_kernel]
fn accumulate<T: Factor, const M: usize, const N: usize, const K: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    c: Matrix<f32>,
) {
    let mut sum = load(c.tile::<M, N>(0, 0));
    for k in (0..a.cols()).step_by(K) {
        sum = dot(load(a.tile::<M, K>(0, k)), load(b.tile::<K, N>(k, 0)), sum);
    }
    store(c.tile(0, 0), sum);
}

fn check_tile<T: Factor, const M: usize, const N: usize, const K: usize>(ctx: &Context) -> Result<()> {
    for [m, n, k] in [[M, N, 2 * K], [M - M / 3, N - N / 4, K + K / 2], [1, 1, 1], [M, N, 0]] {
        let (a, b, c) =
            (Host::random::<T>(m, k, 1), Host::random::<T>(k, n, 2), Host::random::<f32>(m, n, 3));
        let (x, y, sum) =
            (Framed::<T>::new(ctx, &a)?, Framed::<T>::new(ctx, &b)?, Framed::<f32>::new(ctx, &c)?);
        accumulate::launch::<T, M, N, K>(ctx, 1, &x.block, &y.block, &sum.block)?;
        let product = a.times(&b, None);
        let expected = Host::from_fn(m, n, |row, col| product.at(row, col) + c.at(row, col));
        sum.check(&expected, &format!("{m}x{n}x{k} of {} in tiles of {M}x{N}x{K}", T::SCALAR))?;
    }
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn any_tile_size_and_any_ragged_edge_works(ctx: &Context) -> Result<()> {
    check_tile::<f32, 32, 64, 16>(ctx)?;
    check_tile::<f32, 13, 35, 9>(ctx)?;
    check_tile::<bf16, 13, 35, 9>(ctx)?;
    check_tile::<f16, 16, 8, 32>(ctx)?;
    check_tile::<f32, 5, 1, 3>(ctx)?;
    check_tile::<f32, 3, 5, 1>(ctx)?;
    check_tile::<f32, 1, 1, 1>(ctx)
}

#[iris_kernel]
fn repeat_product(a: Matrix<f32>, b: Matrix<f32>, out: Matrix<f32>, times: usize) {
    let mut sum = Tile::<f32, 64, 64>::splat(0.0);
    for time in 0..times {
        for k in (time..a.cols()).step_by(32) {
            sum = dot(load(a.tile::<64, 32>(0, k)), load(b.tile::<32, 64>(k, 0)), sum);
        }
    }
    store(out.tile(0, 0), sum);
}

#[test]
fn a_cpu_never_copies_the_sums_of_nested_loops() -> Result<()> {
    let code = repeat_product::kernel()?.dump(Target::Cpu(CpuLevel::V3), Stage::Asm)?;
    assert!(code.contains("vfmadd") && !code.contains("memmove"), "{code}");
    Ok(())
}

const SIDE: usize = 16;
type Square = Tile<f32, SIDE, SIDE>;

#[iris_kernel]
fn from_tiles(x: Matrix<f32>, out: Matrix<f32>) {
    let (tile, zero) = (load(x.tile::<SIDE, SIDE>(0, 0)), Square::splat(0.0));
    let is_lower = Tile::<u8, SIDE, SIDE>::column_numbers().le(Tile::row_numbers());
    store(out.tile(0, 0), dot(tile.mask(is_lower), tile.transpose(), zero));
    store(out.tile(SIDE, 0), dot(Square::splat(2.0), load(x.tile::<SIDE, SIDE>(0, 0).fill(0.0)), zero));
    store(out.tile(2 * SIDE, 0), dot(tile, tile, tile.mask(is_lower)));
    // The accumulator is read again after the product.
    let twice = tile * 2.0;
    store(out.tile(3 * SIDE, 0), dot(twice, tile, twice) - twice);
}

#[iris::test(ranks = 1, devices = all)]
fn factors_may_be_masked_computed_constant_or_the_accumulator(ctx: &Context) -> Result<()> {
    let n = SIDE - 3;
    let x = Host::random::<f32>(n, n, 1);
    let out = ctx.full([4 * SIDE, SIDE], f32::NAN)?;
    from_tiles::launch(ctx, 1, &Framed::<f32>::new(ctx, &x)?.block, &out)?;

    let lower = Host::from_fn(n, n, |row, col| if col <= row { x.at(row, col) } else { 0.0 });
    let square = x.times(&x, None);
    let expected = [
        lower.times(&Host::from_fn(n, n, |row, col| x.at(col, row)), None),
        Host::from_fn(SIDE, n, |_, _| 2.0).times(&x, None).padded(SIDE, SIDE, 0.0),
        Host::from_fn(
            n,
            n,
            |row, col| if col <= row { square.at(row, col) + x.at(row, col) } else { f64::NAN },
        ),
        Host::from_fn(n, n, |row, col| 2.0 * square.at(row, col)),
    ];
    for (case, expected) in expected.iter().enumerate() {
        let got = Host::of(&out.slice_rows(case * SIDE..(case + 1) * SIDE)?)?;
        got.assert_near::<f32>(&expected.padded(SIDE, SIDE, f64::NAN), &format!("product {case}"));
    }
    Ok(())
}

#[iris_kernel]
fn overwrite_factors(x: Matrix<f32>, y: Matrix<f32>, out: Matrix<f32>) {
    let before = load(x.tile::<SIDE, SIDE>(0, 0));
    store(x.tile::<SIDE, SIDE>(0, 0), 0.0);
    let product = dot(before, load(y.tile::<SIDE, SIDE>(0, 0)), Square::splat(0.0));
    store(y.tile::<SIDE, SIDE>(0, 0), 1.0);
    store(out.tile(0, 0), dot(product, load(y.tile::<SIDE, SIDE>(0, 0)), product));
}

#[iris::test(ranks = 1, devices = all)]
fn a_factor_has_the_values_that_it_was_loaded_with(ctx: &Context) -> Result<()> {
    let [x, y] = [1, 2].map(|seed| Host::random::<f32>(SIDE, SIDE, seed));
    let (a, b, out) = (Framed::new(ctx, &x)?, Framed::new(ctx, &y)?, Framed::poisoned(ctx, SIDE, SIDE)?);
    overwrite_factors::launch(ctx, 1, &a.block, &b.block, &out.block)?;
    let ones_and_identity = Host::from_fn(SIDE, SIDE, |row, col| if row == col { 2.0 } else { 1.0 });
    out.check(&x.times(&y, None).times(&ones_and_identity, None), "a chain")
}

#[iris::test(ranks = 1, devices = all)]
fn a_nan_reaches_its_own_row_and_no_other(ctx: &Context) -> Result<()> {
    let (mut a, b) = (Host::random::<f32>(20, 20, 1), Host::random::<f32>(20, 40, 2));
    a.values[7 * 20 + 19] = f64::NAN;
    let (x, y) = (Framed::<f32>::new(ctx, &a)?, Framed::<f32>::new(ctx, &b)?);
    let sum = Framed::<f32>::new(ctx, &Host::from_fn(20, 40, |_, _| 0.0))?;
    accumulate::launch::<f32, 32, 64, 16>(ctx, 1, &x.block, &y.block, &sum.block)?;
    sum.check(&a.times(&b, None), "one NaN")
}

/// Multiplies matrices full of `x` and of `y`, whose sums are exact in any order.
fn check_constant_factors<T: Factor>(ctx: &Context, x: f64, y: f64) -> Result<()> {
    let (a, b) = (ctx.full::<T>([SIDE, SIDE], x.cast())?, ctx.full::<T>([SIDE, SIDE], y.cast())?);
    let sum = ctx.zeros::<f32>([SIDE, SIDE])?;
    accumulate::launch::<T, SIDE, SIDE, SIDE>(ctx, 1, &a, &b, &sum)?;
    assert_eq!(sum.to_vec()?, [(x * y * SIDE as f64) as f32; SIDE * SIDE], "{x:e} by {y:e} in {}", T::SCALAR);
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn subnormal_factors_are_not_flushed(ctx: &Context) -> Result<()> {
    let power = |exponent| 2_f64.powi(exponent);
    check_constant_factors::<f16>(ctx, power(-24), power(-20))?;
    check_constant_factors::<bf16>(ctx, power(-133), power(100))?;
    check_constant_factors::<f32>(ctx, power(100), power(-149))
}
