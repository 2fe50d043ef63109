use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>, _cache: StoreCache) {
    x[0] = 1.0;
}

fn main() {}
