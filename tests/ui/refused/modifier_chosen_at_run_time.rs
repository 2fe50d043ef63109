use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    let cache = if x.len() > 8 { StoreCache::Streaming } else { StoreCache::Default };
    store(x.tile::<8>(0).cache(cache), 1.0);
}

fn main() {}
