use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    let first = &x;
    first[0] = 1.0;
}

fn main() {}
