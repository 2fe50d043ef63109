use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    println!("{}", x[0]);
}

fn main() {}
