//! Matrix products, alone and fused with a collective.

mod bias;
mod bundle;
pub(crate) mod catalog;
mod fused;
mod gather;
mod operands;
mod order;
mod ring;
mod shallow;
mod tiles;
mod tiling;
mod workspace;

use iris::Result;
use iris::kernel::Queue;
use iris::log::entry;
use iris::prelude::*;

pub use fused::Split;
use operands::{Operand, Operands, bias_or_empty, size};
pub use tiles::{matmul, product};
pub use tiling::Style;
use tiling::{Tiling, with_tile};
pub use workspace::MatmulWorkspace;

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
        operands.require(Operand::Out, operands.product()?, &"the size of the product")?;
        operands.check_rest()?;
        bundle::include_matmul::<T, U>(self.device(), bias.is_some())?;
        multiply(self, a, b, &bias_or_empty(bias, out)?, out)
    }
}

impl<Q: Queue> Matmul for Q {}

/// [`Matmul::matmul`], once the sizes are known to fit. An empty `bias` is none.
#[track_caller]
fn multiply<T: Factor, U: Factor>(
    queue: &impl Queue,
    a: &Buffer<T>,
    b: &Buffer<T>,
    bias: &Buffer<U>,
    out: &Buffer<U>,
) -> Result<()> {
    let ([rows, cols], device) = (size(out), queue.device());
    let style = Style::new(device, out.len() * size_of::<U>(), !bias.is_empty());
    with_tile!(Tiling::choose(device, queue.threads(), [rows, cols], 1), {
        matmul::launch::<T, U, M, N, K>(queue, rows.div_ceil(M) * cols.div_ceil(N), a, b, bias, out, style)
    })
}
