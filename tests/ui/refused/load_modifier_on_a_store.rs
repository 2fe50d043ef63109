use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    store(x.tile::<8>(0).cache(LoadCache::Global), 1.0);
}

fn main() {}
