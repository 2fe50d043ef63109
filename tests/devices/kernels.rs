//! The tests' kernels. For `hip`, the virtual GPU imitates those named `mock_*`, so change it along with them.

use iris::prelude::*;
use iris::{Context, Result};

#[iris_kernel]
pub fn mock_put(from: View<u32>, to: Symmetric<u32>, peer: Rank) {
    for tile in 0..from.len().div_ceil(1024) {
        put(from.tile::<1024>(tile * 1024), to.tile::<1024>(tile * 1024), peer);
    }
}

#[iris_kernel]
pub fn mock_signal(flag: Symmetric<u32>, peer: Rank) {
    atomic(flag.at(0).on(peer)).ordering(Release).store(1);
}

#[iris_kernel]
pub fn mock_wait(flag: View<u32>) {
    watch(flag.at(0), Comparison::Eq, 1);
}

/// The virtual GPU needs the fingerprint to record the fault.
#[iris_kernel]
pub fn mock_fault(words: View<u32>, index: usize, _fingerprint: u64) {
    words[index] = 1;
}

pub const FAULT_LINE: u32 = line!() - 3;

/// Writes the bits of each scalar, the rank and the world's size. The imitation for `hip` also writes the clock's rate.
#[iris_kernel]
pub fn mock_scalars(out: View<u64>, byte: i8, half: u16, float: f32, flag: bool, double: f64) {
    out[0] = byte as u8 as u64;
    out[1] = half as u64;
    out[2] = float.to_bits() as u64;
    out[3] = flag as u64;
    out[4] = double.to_bits();
    out[5] = rank().index() as u64;
    out[6] = world_size() as u64;
}

/// A product whose tiles take more shared memory than PTX can declare.
#[iris_kernel]
pub fn mock_product(x: Matrix<f32>) {
    let (a, b) = (load(x.tile::<16, 128>(0, 0)), load(x.tile::<128, 96>(0, 0)));
    store(x.tile(0, 0), dot(a, b, Tile::splat(0.0)));
}

/// Prepares the put, the signal and the wait, so that none has to be loaded behind a waiting kernel.
pub fn prepare_all(ctx: &Context) -> Result<()> {
    let kernels = [mock_put::kernel()?, mock_signal::kernel()?, mock_wait::kernel()?];
    kernels.into_iter().try_for_each(|kernel| ctx.default_stream().prepare(kernel))
}

/// Program `i` adds `i + 1` to element `i`.
#[iris_kernel]
pub fn mark(marks: View<u32>) {
    let (x, y, z) = program_ids();
    let (width, height, _) = program_counts();
    let program = (z * height + y) * width + x;
    marks[program] += program as u32 + 1;
}

/// A step whose result depends on the order of all the steps.
#[iris_kernel]
pub fn mix(state: View<u32>, step: u32) {
    state[0] = state[0].wrapping_mul(31).wrapping_add(step);
}

/// No program ends until all have started.
#[iris_kernel]
pub fn meet(arrived: View<u32>) {
    atomic(arrived.at(0)).fetch_add(1);
    watch(arrived.at(0), Comparison::Eq, program_count() as u32);
}
