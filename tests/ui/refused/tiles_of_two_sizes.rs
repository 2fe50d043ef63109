use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    store(x.tile::<8>(0), load(x.tile::<8>(0)) + load(x.tile::<4>(0)));
}

fn main() {}
