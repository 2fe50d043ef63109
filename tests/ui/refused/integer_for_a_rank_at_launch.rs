use iris::prelude::*;

#[iris_kernel]
fn kernel(x: Symmetric<f32>, peer: Rank) {
    x.on(peer)[0] = 1.0;
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let x = ctx.zeros::<f32>(8)?;
    kernel::launch(&ctx, 1, &x, 1usize)
}
