use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    copy(x.tile::<8>(0), x.tile::<4>(8));
}

fn main() {}
