use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<u32>) {
    x[0] = atomic(x.at(1)).ordering(Release).load();
}

fn main() {}
