//! What a call adds to an ahead-of-time bundle: its kernels for every size, and any number of ranks and threads.

use iris::bundle::{include, is_recording};
use iris::kernel::{Kernel, Queue};
use iris::prelude::*;
use iris::{DeviceKind, Result};

use super::tiling::{Tiling, with_tile};
use super::{Style, shallow, tiles};
use crate::collective::Group;

type Instantiate<'a> = &'a dyn Fn(Tiling, Style) -> Result<&'static Kernel>;

/// Includes `kernel` with each tiling and style that a call on `device` may choose.
pub(super) fn include_product(device: DeviceKind, has_bias: bool, kernel: Instantiate<'_>) -> Result<()> {
    if !is_recording() {
        return Ok(());
    }
    for tiling in [Tiling::Small, Tiling::largest(device)] {
        for bytes in [0, usize::MAX] {
            // A member whose share has no columns has no bias either.
            for has_bias in [false, has_bias] {
                include(kernel(tiling, Style::new(device, bytes, has_bias))?)?;
            }
        }
    }
    Ok(())
}

/// Includes the plain product.
pub(super) fn include_matmul<T: Factor, U: Factor>(device: DeviceKind, has_bias: bool) -> Result<()> {
    include_product(device, has_bias, &|tiling, style| {
        with_tile!(tiling, tiles::matmul::kernel::<T, U, M, N, K>(style))
    })
}

/// Includes the `ring`'s kernel, and all that may run in its place or beside it.
#[track_caller]
pub(super) fn include_sum<T: Factor, U: Factor>(
    group: &Group,
    has_bias: bool,
    ring: Instantiate<'_>,
) -> Result<()> {
    if !is_recording() {
        return Ok(());
    }
    let device = group.stream().device();
    include_matmul::<T, U>(device, has_bias)?;
    include_product(device, false, ring)?;
    if !device.is_gpu() {
        include(shallow::post_depth::kernel()?)?;
        include(shallow::post_factor::kernel::<T>()?)?;
        include_product(device, false, &|tiling, style| ring(tiling, Style { has_posted: true, ..style }))?;
        include_product(
            device,
            false,
            &|tiling, style| with_tile!(on_host tiling, shallow::sum_of_posted::kernel::<T, U, M, N, K>(style)),
        )?;
    }
    // Only some sizes end with one.
    group.barrier()
}
