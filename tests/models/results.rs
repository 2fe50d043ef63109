//! The kernels' results at ragged sizes.

use iris::Result;
use iris::prelude::*;

use crate::kernels::{EPSILON, Exponential, attention, rms_norm, rms_norm_rows, softmax, softmax_rows};
use crate::loops::{self, SIDE};
use crate::reference::{self, BF16_TOLERANCE, Host, inner_product};

const F32_TOLERANCE: f64 = 1e-5;

fn random<T: Float>(ctx: &Context, shape: [usize; 2], seed: u64) -> Result<Buffer<T>> {
    ctx.uniform(shape, (-2.0).cast()..2.0.cast(), seed)
}

/// Has `launch` write a result of `shape`, and compares each row with `expected`. The result is a block of a larger
/// matrix, whose other elements must stay as they were.
#[track_caller]
fn check<T: Float>(
    ctx: &Context,
    [rows, cols]: [usize; 2],
    launch: impl FnOnce(&Buffer<T>) -> Result<()>,
    expected: impl Fn(usize) -> Vec<f64>,
) -> Result<()> {
    let frame = ctx.full::<T>([rows + 1, cols + 8], f32::NAN.cast())?;
    let out = frame.block(..rows, ..cols)?;
    launch(&out)?;
    let expected: Vec<_> = (0..rows).map(|row| (row, expected(row))).collect();
    let tolerance = if size_of::<T>() == 2 { BF16_TOLERANCE } else { F32_TOLERANCE };
    assert_eq!(Host::read(&out)?.check(&expected, tolerance), Ok(()), "{rows} by {cols}");
    let written = frame.to_vec()?.into_iter().filter(|value| !value.cast::<f32>().is_nan()).count();
    assert_eq!(written, rows * cols, "the kernel wrote outside its result");
    Ok(())
}

/// Checks a softmax and an RMSNorm of matrices of each shape.
fn check_rows<T: Float>(
    ctx: &Context,
    shapes: &[[usize; 2]],
    softmax: impl Fn(&Buffer<T>, &Buffer<T>) -> Result<()>,
    rms_norm: impl Fn(&Buffer<T>, &Buffer<T>, &Buffer<T>) -> Result<()>,
) -> Result<()> {
    for &shape @ [_, cols] in shapes {
        let (x, weight) = (random::<T>(ctx, shape, 1)?, random::<T>(ctx, [1, cols], 2)?);
        let (host, weights) = (Host::read(&x)?, Host::read(&weight)?);
        check(ctx, shape, |out| softmax(&x, out), |row| reference::softmax(host.row(row)))?;
        let normalized = |row| {
            let mean_square = inner_product(host.row(row), host.row(row)) / cols as f64;
            let scale = (mean_square + f64::from(EPSILON)).sqrt().recip();
            host.row(row).zip(weights.row(0)).map(|(x, weight)| x * scale * weight).collect()
        };
        check(ctx, shape, |out| rms_norm(&x, &weight, out), normalized)?;
    }
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn softmax_and_rms_norm_of_one_row_match_f64(ctx: &Context) -> Result<()> {
    check_rows::<f32>(
        ctx,
        &[[2, 1024], [3, 777], [2, 1]],
        |x, out| softmax::launch::<f32, 1024>(ctx, x.rows(), x, out),
        |x, weight, out| rms_norm::launch::<f32, 1024>(ctx, x.rows(), x, weight, out),
    )
}

#[iris::test(ranks = 1, devices = all)]
fn softmax_and_rms_norm_of_several_rows_match_f64(ctx: &Context) -> Result<()> {
    check_rows::<bf16>(
        ctx,
        &[[35, 128], [33, 77]],
        |x, out| softmax_rows::launch::<bf16, 32, 128>(ctx, 2, x, out),
        |x, weight, out| rms_norm_rows::launch::<bf16, 32, 128>(ctx, 2, x, weight, out),
    )
}

fn check_attention<const M: usize, const N: usize, const D: usize>(
    ctx: &Context,
    [heads, len]: [usize; 2],
    kind: Exponential,
) -> Result<()> {
    let shape = [heads * len, D];
    let [q, k, v] = [random::<bf16>(ctx, shape, 1)?, random(ctx, shape, 2)?, random(ctx, shape, 3)?];
    let inputs = [Host::read(&q)?, Host::read(&k)?, Host::read(&v)?];
    check::<bf16>(
        ctx,
        shape,
        |out| attention::launch::<M, N, D>(ctx, [len.div_ceil(M), heads], &q, &k, &v, out, len, kind),
        |row| reference::attention(&inputs, len, row),
    )
}

/// The last program has more rounds of keys than a pipeline has stages.
#[iris::test(ranks = 1, devices = all)]
fn attention_with_heads_of_64_matches_f64(ctx: &Context) -> Result<()> {
    check_attention::<64, 32, 64>(ctx, [2, 201], Exponential::Accurate)
}

/// This is the kernel that the benchmarks count.
#[iris::test(ranks = 1, devices = all)]
fn attention_with_heads_of_128_matches_f64(ctx: &Context) -> Result<()> {
    check_attention::<128, 64, 128>(ctx, [1, 199], Exponential::Approximate)
}

/// M, N and K. Each fills no whole number of tiles, and only the first shape's rows are aligned.
const PRODUCTS: [[usize; 3]; 2] = [[150, 80, 208], [65, 7, 75]];

fn grid(m: usize, n: usize) -> [usize; 2] {
    [m.div_ceil(SIDE), n.div_ceil(SIDE)]
}

#[iris::test(ranks = 1, devices = all)]
fn products_through_a_mask_a_cast_and_a_transpose_match_f64(ctx: &Context) -> Result<()> {
    for [m, n, k] in PRODUCTS {
        let (a, b) = (random::<bf16>(ctx, [m, k], 1)?, random::<bf16>(ctx, [k, n], 2)?);
        let (host_a, host_b) = (Host::read(&a)?, Host::read(&b)?);
        let masked = |row| host_b.weighted_rows(host_a.row(row).take(row + 1));
        check::<f32>(ctx, [m, n], |out| loops::masked::launch(ctx, grid(m, n), &a, &b, out), masked)?;

        let bytes = ctx.random_integers([k, n], i8::MIN..i8::MAX, 3)?;
        let host_bytes = Host::read(&bytes)?;
        let cast = |row| host_bytes.weighted_rows(host_a.row(row));
        check::<f32>(ctx, [m, n], |out| loops::cast::launch(ctx, grid(m, n), &a, &bytes, out), cast)?;

        let b = random::<bf16>(ctx, [n, k], 4)?;
        let host_b = Host::read(&b)?;
        let transposed = |row| (0..n).map(|col| inner_product(host_a.row(row), host_b.row(col))).collect();
        check::<f32>(ctx, [m, n], |out| loops::transposed::launch(ctx, grid(m, n), &a, &b, out), transposed)?;
    }
    Ok(())
}

#[iris::test(ranks = 2, devices = all)]
fn products_of_a_peers_factor_match_f64(ctx: &Context) -> Result<()> {
    let (rank, peer) = (ctx.rank(), ctx.next_rank());
    for [m, n, k] in PRODUCTS {
        let factor_of = |rank: Rank| random::<bf16>(ctx, [m, k], 10 + rank.index() as u64);
        let (a, b) = (factor_of(rank)?, random::<bf16>(ctx, [k, n], 2)?);
        let (host_a, host_b) = (Host::read(&factor_of(peer)?)?, Host::read(&b)?);
        let product = |row| host_b.weighted_rows(host_a.row(row));
        check::<f32>(ctx, [m, n], |out| loops::remote::launch(ctx, grid(m, n), &a, &b, out, peer), product)?;

        // One rank's loop starts before the other sends, so a load that ran ahead of its wait would read a NaN.
        let [down, across] = grid(m, n);
        let (inbox, arrived) = (ctx.full([m, k], bf16::NAN)?, ctx.signals(down * across)?);
        let send = || loops::send::launch(ctx, down, &a, &inbox, &arrived, across, peer);
        let receive = |out: &_| loops::waiting::launch(ctx, [down, across], &inbox, &b, out, &arrived);
        ctx.default_stream().prepare(loops::send::kernel()?)?;
        ctx.default_stream().prepare(loops::waiting::kernel()?)?;
        let exchange = |out: &_| match rank.index() {
            0 => receive(out).and_then(|()| send()),
            _ => send().and_then(|()| receive(out)),
        };
        check::<f32>(ctx, [m, n], exchange, product)?;
        ctx.barrier()?;
    }
    Ok(())
}
