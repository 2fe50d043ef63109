use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>, scale: f32) {
    x[0] = comptime!(scale.sin());
}

fn main() {}
