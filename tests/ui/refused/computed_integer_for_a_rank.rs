use iris::prelude::*;

#[iris_kernel]
fn kernel(x: Symmetric<f32>) {
    put(x.tile::<8>(0), x.tile::<8>(8), program_id() + 1);
}

fn main() {}
