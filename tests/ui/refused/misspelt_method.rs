use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    x[0] = sum(load(x.tyle::<8>(0)));
}

fn main() {}
