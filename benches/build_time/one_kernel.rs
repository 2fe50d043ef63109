//! A program with one kernel: a matrix product.

use iris::prelude::*;

#[iris_kernel]
fn matmul(a: Matrix<f32>, b: Matrix<f32>, c: Matrix<f32>) {
    let (row, col, _) = program_ids();
    let mut acc = Tile::<f32, 64, 64>::splat(0.0);
    for k in (0..a.cols()).step_by(32) {
        acc = dot(load(a.tile::<64, 32>(row * 64, k)), load(b.tile::<32, 64>(k, col * 64)), acc);
    }
    store(c.tile(row * 64, col * 64), acc);
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let (a, b) = (ctx.ones::<f32>([100, 50])?, ctx.ones::<f32>([50, 100])?);
    let c = ctx.zeros::<f32>([100, 100])?;
    matmul::launch(&ctx, [2, 2], &a, &b, &c)?;
    assert!(c.to_vec()?.iter().all(|&sum| sum == 50.0));
    Ok(())
}
