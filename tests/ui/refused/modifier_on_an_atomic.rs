use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    atomic(x.at(0).cache(StoreCache::Streaming)).fetch_add(1.0);
}

fn main() {}
