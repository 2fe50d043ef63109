//! The operands of a matrix product.

use super::{LoadCache, Scalar, Shape, Slot, Value};

/// `acc + a × b`, as an `f32` tile with the rows of `a` and the columns of `b`.
///
/// The lanes of a factor outside its first `rows` rows and `cols` columns count as zero. A target may skip their
/// products, which changes the result only next to an infinity or a NaN, or in the sign of a zero. Each target adds
/// in its own fixed order, and may or may not round a product before adding it.
///
/// If a factor, `acc` or the result has a single column, its tile has the type of a row: see [`Shape::laid_out`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dot {
    /// The element type of both factors: `f32`, `f16` or `bf16`.
    pub element: Scalar,
    /// M rows of K columns.
    pub a: Factor,
    /// K rows of N columns.
    pub b: Factor,
    /// The accumulator: an `f32` tile of M rows and N columns, or a scalar.
    pub acc: Value,
}

/// One of the two matrices that a [`Dot`] multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    /// Where its lanes are.
    pub source: Source,
    /// Its size as a matrix.
    pub shape: Shape,
    /// A `u64` scalar, at most the shape's rows.
    pub rows: Value,
    /// A `u64` scalar, at most the shape's columns.
    pub cols: Value,
    /// Whether `source` holds the transpose of the factor. The other fields describe the factor itself. It is only set
    /// for targets that pipeline, and never for a single row or column.
    pub is_transposed: bool,
}

/// Where the lanes of a [`Factor`] are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Source {
    /// A tile, or a scalar that stands for one.
    Tile(Value),
    /// The product loads the live lanes itself, from `row * stride + column` elements past `base`.
    Memory { base: Value, stride: Value, cache: LoadCache },
    /// A tile of a pipeline's current stage. Its dead lanes hold zeros, so the factor counts all lanes as live.
    Shared(Slot),
}

impl Factor {
    /// The shape of the matrix that the source holds.
    pub fn source_shape(&self) -> Shape {
        if self.is_transposed { self.shape.transposed() } else { self.shape }
    }

    /// The live rows and columns of the matrix that the source holds.
    pub fn source_extent(&self) -> [Value; 2] {
        if self.is_transposed { [self.cols, self.rows] } else { [self.rows, self.cols] }
    }
}

impl Dot {
    /// The size of the result as a matrix.
    pub fn shape(&self) -> Shape {
        Shape { rows: self.a.shape.rows, cols: self.b.shape.cols }
    }

    /// Whether the product loads a factor from global memory.
    pub fn reads_memory(&self) -> bool {
        [self.a, self.b].iter().any(|factor| matches!(factor.source, Source::Memory { .. }))
    }

    /// Whether a factor is in a pipeline's current stage.
    pub fn reads_stage(&self) -> bool {
        [self.a, self.b].iter().any(|factor| matches!(factor.source, Source::Shared(_)))
    }

    pub(super) fn for_each_operand_mut(&mut self, visit: &mut impl FnMut(&mut Value)) {
        for Factor { source, rows, cols, .. } in [&mut self.a, &mut self.b] {
            match source {
                Source::Tile(tile) => visit(tile),
                Source::Memory { base, stride, .. } => [base, stride].into_iter().for_each(&mut *visit),
                Source::Shared(_) => {}
            }
            [rows, cols].into_iter().for_each(&mut *visit);
        }
        visit(&mut self.acc);
    }
}
