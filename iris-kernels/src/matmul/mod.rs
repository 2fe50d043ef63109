//! Matrix products, alone and fused with a collective.

mod bias;
mod bundle;
mod fused;
pub(crate) mod gather;
mod inbox;
mod operands;
mod order;
pub(crate) mod shallow;
pub(crate) mod staged;
pub(crate) mod sum;
mod tickets;
mod tiles;
pub(crate) mod tiling;
mod workspace;

use iris::Result;
use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;

pub use fused::Split;
use operands::{Operands, bias_or_empty, size};
pub use tiles::{matmul, product};
pub use tiling::Style;
use tiling::{Tiling, with_tile};
pub use workspace::{MatmulWorkspace, PartialSums};

/// Multiplies matrices on one rank, on a context or a stream.
pub trait Matmul: Queue + Sized {
    /// Sets `out` to `a × b`, plus `bias` in every row. It is queued like any launch.
    ///
    /// Sums are kept in `f32` and rounded once. Any of the matrices may be a block of a larger one, but `out` must
    /// not overlap the others.
    #[entry(module = Launch)]
    fn matmul<T: Factor, U: Factor>(
        &self,
        a: &Buffer<T>,
        b: &Buffer<T>,
        bias: Option<&Buffer<U>>,
        out: &Buffer<U>,
    ) -> Result<()> {
        let operands = Operands::new("matmul", a, b, bias, out);
        operands.require(operands.out, operands.product()?, &"the size of the product")?;
        operands.check_bias_and_overlap()?;
        bundle::include_matmul::<T, U>(self.as_stream(), bias.is_some())?;
        multiply(self.as_stream(), a, b, &bias_or_empty(bias, out)?, out)
    }
}

impl<Q: Queue> Matmul for Q {}

/// Launches [`Matmul::matmul`] on matrices that have been checked. An empty `bias` means none.
#[track_caller]
fn multiply<T: Factor, U: Factor>(
    stream: &Stream,
    a: &Buffer<T>,
    b: &Buffer<T>,
    bias: &Buffer<U>,
    out: &Buffer<U>,
) -> Result<()> {
    let tiling = Tiling::choose(stream.device(), stream.threads(), size(out), 1);
    let tiling = tiling.widened::<T>(stream.device(), stream.gpu(), size(out));
    let style = Style::for_result(stream, out, !bias.is_empty());
    with_tile!(on_one_rank tiling, matmul::launch(stream, tiling.tiles(size(out)), a, b, bias, out, style))
}
