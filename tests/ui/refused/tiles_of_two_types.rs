use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>, n: View<i32>) {
    store(x.tile::<8>(0), load(n.tile::<8>(0)));
}

fn main() {}
