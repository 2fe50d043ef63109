use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    let value = x[0];
    x[1] = valeu + value;
}

fn main() {}
