//! Matrix products, as a register-blocked kernel over packed factors.
//!
//! First all of `b` is packed into *panels* a few vectors wide, which stay in L2. Then `a` is packed a *strip* of a few
//! rows at a time, which stays in L1. Each strip is multiplied by each panel, with a block of the accumulator in
//! registers. Packing widens 16-bit floats and writes zeros for dead lanes, so the inner loop deals with neither.

mod ahead;
mod blocking;
mod product;

use super::access::copy;
use super::scratch::Scratch;
use super::sweep::Sweep;
use crate::ir::{Dot, Factor, Scalar, Shape, Source, Value};
use crate::lower::{Emitter, Val};
use blocking::{Blocking, LINE_LANES};
use product::{Product, Rows};

const F32_BYTES: u32 = Scalar::F32.bytes();

pub fn lower(scratch: &Scratch<'_, '_>, dot: &Dot, result: Value) {
    let (cx, e, shape) = (scratch.cx, scratch.cx.e, dot.shape());
    let blocking = Blocking::new(e.target, dot);
    let padded = blocking.padded(shape);
    // A scalar that stands for a factor needs room for one row.
    let [lanes_of_a, lanes_of_b] = [dot.a, dot.b].map(|factor| match factor.source {
        Source::Tile(tile) if !cx.is_tile(tile) => factor.shape.cols,
        _ => 0,
    });
    let panel_lanes = blocking.panel_lanes() * padded.cols / blocking.cols();
    let staging_lanes = if padded == shape { 0 } else { padded.lanes() };
    let lanes = [panel_lanes, blocking.rows * blocking.strip_pitch(), staging_lanes, lanes_of_a, lanes_of_b];
    let [panels, strip, staging, row_of_a, row_of_b] = temporaries(scratch, lanes);

    let (a, b) = (rows_of(scratch, dot.a, row_of_a), rows_of(scratch, dot.b, row_of_b));
    let next_b = if b.is_in_heap { ahead::guess_next_tile(e, dot.element, b) } else { b.base };
    let product = Product { e, element: dot.element, blocking, a, b, next_b, panels, strip };
    scratch.assign_in_parallel(&[(result, dot.acc)]);
    let slot = scratch.slot(result);
    if padded == shape {
        return product.add_to(slot);
    }
    copy_rows(e, shape, (staging, padded.cols), (slot, shape.cols));
    product.add_to(staging);
    copy_rows(e, shape, (slot, shape.cols), (staging, padded.cols));
}

/// Cuts the scratch's temporary into parts, with room for `lanes` `f32`s each. Each part starts a cache line.
fn temporaries<'c, const N: usize>(scratch: &Scratch<'_, 'c>, lanes: [u32; N]) -> [Val<'c>; N] {
    let lanes = lanes.map(|lanes| lanes.next_multiple_of(LINE_LANES));
    let (room, mut used) = (scratch.temporary(Scalar::F32, lanes.iter().sum()), 0);
    lanes.map(|lanes| {
        used += lanes;
        scratch.cx.e.field(room, ((used - lanes) * F32_BYTES) as usize)
    })
}

/// Where the rows of `factor` are. If a scalar stands for the factor, this writes one row of it to `room`.
fn rows_of<'c>(scratch: &Scratch<'_, 'c>, factor: Factor, room: Val<'c>) -> Rows<'c> {
    let (cx, e, Factor { source, shape, rows, cols, .. }) = (scratch.cx, scratch.cx.e, factor);
    let (base, stride) = match source {
        Source::Memory { base, stride, .. } => (cx.scalar(base), cx.scalar(stride)),
        Source::Tile(tile) if cx.is_tile(tile) => (scratch.slot(tile), e.u64(shape.cols.into())),
        Source::Shared(_) => crate::lower::reject("a factor in shared memory"),
        Source::Tile(scalar) => {
            let sweep = Sweep::new(e, Shape::line(shape.cols), [Scalar::F32], 1);
            sweep.everywhere(e, |chunk| chunk.write(e, room, cx.element_of(scalar), cx.scalar(scalar)));
            (room, e.u64(0))
        }
    };
    let is_in_heap = matches!(source, Source::Memory { .. });
    Rows { base, stride, rows: cx.scalar(rows), cols: cx.scalar(cols), shape, is_in_heap }
}

/// Copies a `shape` of `f32`s. Each side is an address and the lanes from one row to the next.
fn copy_rows<'c>(e: &Emitter<'c>, shape: Shape, to: (Val<'c>, u32), from: (Val<'c>, u32)) {
    e.for_range(e.u64(0), shape.rows, 1, |row| {
        let [to, from] = [to, from].map(|(start, pitch)| e.offset(start, Scalar::F32, e.mul(row, pitch)));
        copy(e, to, from, e.u64((shape.cols * F32_BYTES).into()));
    });
}
