use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    put(x.tile::<8>(0), x.tile::<8>(8), next_rank());
}

fn main() {}
