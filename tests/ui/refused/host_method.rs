use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    x[0] = x[1].sin();
}

fn main() {}
