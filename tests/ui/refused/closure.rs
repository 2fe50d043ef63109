use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    let twice = |value: f32| value + value;
    x[0] = twice(x[1]);
}

fn main() {}
