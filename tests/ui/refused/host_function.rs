use iris::prelude::*;

fn twice(x: f32) -> f32 {
    x + x
}

#[iris_kernel]
fn kernel(x: View<f32>) {
    x[0] = twice(x[1]);
}

fn main() {}
