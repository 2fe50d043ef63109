//! The register blocking of a product: the block of the accumulator that stays in registers, and the packed layouts.

use super::F32_BYTES;
use crate::Target;
use crate::ir::{Dot, Shape};

/// The `f32`s in a cache line.
pub const LINE_LANES: u32 = 16;

/// The columns of `a` in one iteration of the inner loop.
pub const UNROLL: u32 = 8;

#[derive(Clone, Copy)]
pub struct Blocking {
    /// The lanes in a vector.
    pub width: u32,
    /// The vectors across a block.
    pub vectors: u32,
    pub rows: u32,
    /// The height of the blocks that take the last rows. It divides `rows`.
    pub last_rows: u32,
    /// The columns of `a`.
    pub depth: u32,
}

impl Blocking {
    /// The accumulator takes three quarters of the registers. Without FMA it takes half, because each multiplication
    /// needs a register too. The squarest block needs the fewest loads.
    pub fn new(target: Target, dot: &Dot) -> Self {
        let (width, shape) = (target.vector_bytes() / F32_BYTES, dot.shape());
        let across = shape.cols.div_ceil(width);
        let (rows, last_rows, vectors) = match width {
            16 if across.is_multiple_of(4) => (6, 2, 4),
            16 => (12, 4, 2),
            8 => (6, 2, 2),
            _ => (4, 2, 2),
        };
        let last_rows = last_rows.min(shape.rows);
        let rows = if shape.rows < rows { last_rows } else { rows };
        Self { width, vectors: vectors.min(across), rows, last_rows, depth: dot.a.shape.cols }
    }

    /// The columns of a block, and of a panel of `b`.
    pub fn cols(self) -> u32 {
        self.vectors * self.width
    }

    /// `shape`, rounded up to whole blocks.
    pub fn padded(self, shape: Shape) -> Shape {
        Shape {
            rows: shape.rows.next_multiple_of(self.last_rows),
            cols: shape.cols.next_multiple_of(self.cols()),
        }
    }

    /// The lanes from one panel of `b` to the next. A row of padding spreads the panels over the cache's sets.
    pub fn panel_lanes(self) -> u32 {
        (self.depth + 1) * self.cols()
    }

    /// The vectors of `a` to pack at once: up to four, as long as whole runs fit a row.
    pub fn strip_run(self) -> u32 {
        1 << self.depth.div_ceil(self.width).trailing_zeros().min(2)
    }

    /// The lanes from one packed row of `a` to the next: an odd number of lines, to spread rows over the cache's sets.
    pub fn strip_pitch(self) -> u32 {
        (self.depth.div_ceil(LINE_LANES) | 1) * LINE_LANES
    }
}
