//! Kernels that choose their threads and registers.

use iris::Result;
use iris::prelude::*;

#[iris_kernel]
fn total_and_transpose(
    x: Matrix<u32>,
    out: Matrix<u32>,
    #[comptime] threads: usize,
    #[comptime] registers: usize,
) {
    set_threads(threads);
    limit_registers(registers);
    let tile = load(x.tile::<32, 64>(0, 0));
    store(out.tile::<64, 32>(0, 0), tile.transpose() + sum(tile));
}

#[iris::test(ranks = [1], devices = all)]
fn the_size_of_a_block_changes_no_result(ctx: &Context) -> Result<()> {
    let (x, out) = (ctx.zeros::<u32>([30, 50])?, ctx.zeros::<u32>([50, 30])?);
    x.copy_from_slice(&Vec::from_iter(0..1500))?;
    let expected = Vec::from_iter((0..1500).map(|at| at % 30 * 50 + at / 30 + (0..1500).sum::<u32>()));
    for threads in [64, 1024] {
        out.copy_from_slice(&[0; 1500])?;
        total_and_transpose::launch(ctx, 1, &x, &out, threads, 128)?;
        assert_eq!(out.to_vec()?, expected);
    }
    Ok(())
}

#[iris_kernel]
fn ask_twice() {
    set_threads(64);
    set_threads(128);
}

#[iris_kernel]
fn bounded_product(x: Matrix<f32>) {
    limit_registers(64);
    let tile = load(x.tile::<16, 16>(0, 0));
    store(x.tile::<16, 16>(0, 0), dot(tile, tile, tile));
}

#[iris::test(ranks = [1], devices = all)]
fn bounds_that_cannot_be_kept_are_refused(ctx: &Context) -> Result<()> {
    let x = ctx.zeros::<u32>([1, 1])?;
    for (outcome, cause) in [
        (
            total_and_transpose::launch(ctx, 1, &x, &x, 96, 64),
            "96 threads, which is no power of two from 64 to 1024",
        ),
        (total_and_transpose::launch(ctx, 1, &x, &x, 2048, 64), "2048 threads"),
        (total_and_transpose::launch(ctx, 1, &x, &x, 64, 8), "the limit must be 32 to 255"),
        (ask_twice::launch(ctx, 1), "both 64 and 128 threads"),
        (bounded_product::launch(ctx, 1, &ctx.zeros::<f32>([1, 1])?), "a kernel with a `dot`"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}
