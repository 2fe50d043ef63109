use iris::prelude::*;

#[iris_kernel(block = 128)]
fn kernel(x: View<f32>) {
    x[0] = 1.0;
}

fn main() {}
