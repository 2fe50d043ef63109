//! Matrix products, as a register-blocked kernel over packed factors.
//!
//! All of `b` is packed into panels a few vectors wide, which stay in the second-level cache. Then, a few rows of `a`
//! at a time, those rows are copied to where they stay in the first-level cache, and are multiplied by each panel with
//! the sums in registers. Packing widens 16-bit floats and puts zeros in dead lanes, so the inner loop knows neither.

mod ahead;
mod blocking;
mod product;

use super::Cpu;
use super::access::copy;
use super::sweep::Sweep;
use crate::ir::{Dot, Factor, Scalar, Shape, Source, Value};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;
use blocking::Blocking;
use product::{Product, Rows};

const SUM_BYTES: u32 = Scalar::F32.bytes();

impl<'c> Cpu<'_, 'c> {
    pub(super) fn dot(&mut self, cx: &Program<'_, 'c>, dot: &Dot, result: Value) {
        let (e, shape) = (cx.e, dot.shape());
        let blocking = Blocking::new(e.target, dot);
        let padded = blocking.padded(shape);
        let repeated = |factor: Factor| {
            matches!(factor.source, Source::Tile(tile) if !cx.is_tile(tile)).then_some(factor.shape.cols)
        };
        let [panels, strip, staging, row_of_a, row_of_b] = self.spare_parts(
            e,
            [
                blocking.panel_lanes() * padded.cols / blocking.cols(),
                blocking.rows * blocking.strip_pitch(),
                if padded == shape { 0 } else { padded.lanes() },
                repeated(dot.a).unwrap_or(0),
                repeated(dot.b).unwrap_or(0),
            ],
        );
        let (a, b) = (self.rows_of(cx, dot.a, row_of_a), self.rows_of(cx, dot.b, row_of_b));
        let next_b = if b.is_far { ahead::guess_next_tile(e, dot.element, b) } else { b.base };
        let product = Product { e, element: dot.element, blocking, a, b, next_b, panels, strip };

        self.assign_at_once(cx, &[(result, dot.acc)]);
        let slot = self.slot(e, result);
        if padded == shape {
            return product.add_to(slot);
        }
        copy_rows(e, shape, (staging, padded.cols), (slot, shape.cols));
        product.add_to(staging);
        copy_rows(e, shape, (slot, shape.cols), (staging, padded.cols));
    }

    /// Room for so many `f32`s each, until the end of the instruction. Each part starts a cache line.
    fn spare_parts<const N: usize>(&mut self, e: &Emitter<'c>, lanes: [u32; N]) -> [Val<'c>; N] {
        let lanes = lanes.map(|lanes| lanes.next_multiple_of(blocking::LINE_LANES));
        let (room, mut used) = (self.spare(e, Scalar::F32, lanes.iter().sum()), 0);
        lanes.map(|lanes| {
            used += lanes;
            e.field(room, ((used - lanes) * SUM_BYTES) as usize)
        })
    }

    /// `room` holds one row, for a scalar that stands for the factor.
    fn rows_of(&self, cx: &Program<'_, 'c>, factor: Factor, room: Val<'c>) -> Rows<'c> {
        let (e, Factor { source, shape, rows, cols }) = (cx.e, factor);
        let (base, stride) = match source {
            Source::Memory { base, stride, .. } => (cx.scalar(base), cx.scalar(stride)),
            Source::Tile(tile) if cx.is_tile(tile) => (self.slot(e, tile), e.u64(shape.cols.into())),
            Source::Tile(scalar) => {
                let element = cx.scalar_of(scalar);
                let sweep = Sweep::new(e, Shape::line(shape.cols), [Scalar::F32], 1);
                sweep.everywhere(e, |chunk| chunk.write(e, room, element, cx.scalar(scalar)));
                (room, e.u64(0))
            }
        };
        let is_far = matches!(source, Source::Memory { .. });
        Rows { base, stride, rows: cx.scalar(rows), cols: cx.scalar(cols), shape, is_far }
    }
}

/// Copies a `shape` of sums between two places, each an address and the lanes from one row to the next.
fn copy_rows<'c>(e: &Emitter<'c>, shape: Shape, to: (Val<'c>, u32), from: (Val<'c>, u32)) {
    e.for_range(e.u64(0), e.u64(shape.rows.into()), 1, |row| {
        let [to, from] =
            [to, from].map(|(start, pitch)| e.offset(start, e.ty(Scalar::F32), e.mul(row, u64::from(pitch))));
        copy(e, to, from, e.u64((shape.cols * SUM_BYTES).into()));
    });
}
