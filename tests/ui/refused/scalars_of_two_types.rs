use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>, n: i32) {
    let total = x[0] + n;
    x[1] = total;
}

fn main() {}
