use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    match program_id() {
        0 => x[0] = 1.0,
        _ => {}
    }
}

fn main() {}
