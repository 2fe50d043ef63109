//! A fused `a * x + b` and a row softmax, beside the same loops in AVX intrinsics, on the same buffers.

use std::slice;

use iris::prelude::*;

use crate::timing::Implementation;
use crate::vectorised::Loops;
use crate::{Result, compare};

const BLOCK: usize = 4096;

#[iris_kernel]
fn scale_and_shift(x: View<f32>, y: View<f32>, a: f32, b: f32) {
    let at = program_id() * BLOCK;
    store(y.tile::<BLOCK>(at), a * load(x.tile::<BLOCK>(at)) + b);
}

#[iris_kernel]
fn softmax_of_row<const COLS: usize>(x: Matrix<f32>, y: Matrix<f32>) {
    let row = load(x.row(program_id()).tile::<COLS>(0));
    let powers = exp(row - row.reduce(Reduction::Max));
    store(y.row(program_id()).tile::<COLS>(0), powers * sum(powers).recip());
}

pub fn axpy(ctx: &Context) -> Result<()> {
    let loops = Loops::widest()?;
    for (size, count) in [("64 KiB", 16 << 10), ("1 MiB", 256 << 10), ("64 MiB", 16 << 20)] {
        let (x, y) = (ctx.normal::<f32>(count, 0.0, 1.0, 1)?, ctx.zeros::<f32>(count)?);
        let launch = || scale_and_shift::launch(ctx, count.div_ceil(BLOCK), &x, &y, 1.5, 0.25);
        check_and_compare(ctx, &format!("a * x + b, {size}"), [&x, &y], launch, |x, y| {
            loops.axpy(x, y, 1.5, 0.25)
        })?;
    }
    Ok(())
}

pub fn softmax(ctx: &Context) -> Result<()> {
    softmax_of::<256>(ctx, 256)?;
    softmax_of::<1024>(ctx, 64)?;
    softmax_of::<4096>(ctx, 16)?;
    softmax_of::<1024>(ctx, 4096)
}

fn softmax_of<const COLS: usize>(ctx: &Context, rows: usize) -> Result<()> {
    let loops = Loops::widest()?;
    let (x, y) = (ctx.normal::<f32>([rows, COLS], 0.0, 3.0, 1)?, ctx.zeros::<f32>([rows, COLS])?);
    let launch = || softmax_of_row::launch::<COLS>(ctx, rows, &x, &y);
    check_and_compare(ctx, &format!("softmax, {rows} rows of {COLS}"), [&x, &y], launch, |x, y| {
        x.chunks(COLS).zip(y.chunks_mut(COLS)).for_each(|(x, y)| loops.softmax(x, y));
    })
}

fn check_and_compare(
    ctx: &Context,
    name: &str,
    [x, y]: [&Buffer<f32>; 2],
    launch: impl Fn() -> iris::Result<()>,
    by_hand: impl Fn(&[f32], &mut [f32]),
) -> Result<()> {
    launch()?;
    let mut expected = vec![f32::NAN; y.len()];
    by_hand(&x.to_vec()?, &mut expected);
    let agree = |(ours, theirs): (f32, f32)| (ours - theirs).abs() <= 1e-5 * theirs.abs();
    if !y.to_vec()?.into_iter().zip(expected).all(agree) {
        return Err(format!("{name}: the kernel and the hand-written loop disagree").into());
    }
    let by_hand = || {
        // SAFETY: the buffers are disjoint, the world has one rank, and on `cpu` no launch is in flight.
        let (x, y) = unsafe {
            (slice::from_raw_parts(x.as_ptr(), x.len()), slice::from_raw_parts_mut(y.as_ptr(), y.len()))
        };
        by_hand(x, y);
        Ok(())
    };
    compare(
        ctx,
        &[
            Implementation::on_stream(ctx, name, || Ok(launch()?)),
            Implementation::on_stream(ctx, "by hand", by_hand),
        ],
    )
}
