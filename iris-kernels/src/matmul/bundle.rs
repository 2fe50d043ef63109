//! The kernels that a product adds to a bundle: those for every size, and for any number of ranks and threads.

use iris::Result;
use iris::kernel::{Kernel, Queue};
use iris::prelude::*;

use super::tiling::{HUGE, Tiling, with_tile};
use super::{Style, matmul, shallow, staged};
use crate::collective::barrier::group_barrier;

type Instantiate<'a> = &'a dyn Fn(Tiling, Style) -> Result<&'static Kernel>;

/// Includes `kernel` with each tiling and style that a call on `stream` may choose.
pub(super) fn include_product(stream: &Stream, has_bias: bool, kernel: Instantiate<'_>) -> Result<()> {
    stream.include_kernels(|bundle| {
        let (device, sizes) = (stream.device(), [0, usize::MAX]);
        // A member whose share has no columns launches the kernel with no bias.
        let (tilings, biases) = ([Tiling::Small, Tiling::largest(device)], [false, has_bias]);
        for (tiling, bytes, has_bias) in itertools::iproduct!(tilings, sizes, biases) {
            bundle.push(kernel(tiling, Style::new(device, bytes, has_bias))?);
        }
        Ok(())
    })
}

/// Includes the product on one rank.
pub(super) fn include_matmul<T: Factor, U: Factor>(stream: &Stream, has_bias: bool) -> Result<()> {
    let kernel = |tiling, style| with_tile!(on_one_rank tiling, matmul::kernel(style));
    let widened = |tiling: Tiling| tiling.widened::<T>(stream.device(), stream.gpu(), HUGE);
    include_product(stream, has_bias, &kernel)?;
    include_product(stream, has_bias, &|tiling, style| kernel(widened(tiling), style))
}

/// Includes the kernels of `all_gather_matmul`: the one that reads `a` where it is, and the one that copies it.
pub(super) fn include_gather(
    stream: &Stream,
    has_bias: bool,
    direct: Instantiate<'_>,
    staged: Instantiate<'_>,
) -> Result<()> {
    stream.include_kernels(|bundle| {
        include_product(stream, has_bias, direct)?;
        if Style::new(stream.device(), 0, has_bias).has_links {
            bundle.push(staged::clear_counters::kernel()?);
            include_product(stream, has_bias, staged)?;
        }
        Ok(())
    })
}

/// Includes the kernel that sends partial sums, and all kernels that may run in its place or beside it.
pub(super) fn include_sum<T: Factor, U: Factor>(
    stream: &Stream,
    has_bias: bool,
    sum: Instantiate<'_>,
) -> Result<()> {
    stream.include_kernels(|bundle| {
        include_matmul::<T, U>(stream, has_bias)?;
        include_product(stream, false, sum)?;
        bundle.push(group_barrier::kernel()?);
        if stream.device().is_gpu() {
            return Ok(());
        }
        bundle.extend([shallow::post_depth::kernel()?, shallow::post_factor::kernel::<T>()?]);
        include_product(stream, false, &|tiling, style| sum(tiling, Style { has_posted: true, ..style }))?;
        let sum_of_posted = |tiling, style| with_tile!(on_host tiling, shallow::sum_of_posted::kernel(style));
        include_product(stream, false, &sum_of_posted)
    })
}
