use iris::prelude::*;

#[iris_kernel]
fn kernel(x: View<f32>) {
    let tile = load(x.tile::<8>(0));
    if tile.gt(0.0) {
        x[0] = 1.0;
    }
}

fn main() {}
