use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    x[0] = sum(load(x.tile::<8>(0).cache(StoreCache::Streaming)));
}

fn main() {}
