//! Broadcasts, slices and transposes.

use std::collections::HashMap;

use super::access::{Mask, VectorAccess};
use super::scratch::Scratch;
use super::sweep::{Chunk, Sweep};
use crate::ir::{Inst, Kernel, LoadCache, Op, Permutation, Scalar, Shape, Value, instructions};
use crate::lower::program::last_source_lane;
use crate::lower::{Emitter, Val};

/// The most rows and columns of a square that is transposed in registers.
const MAX_SQUARE: u32 = 16;

/// The operands of an `Op::Permute`: the lanes of `tile` in another order.
#[derive(Clone, Copy)]
pub struct Permuted {
    pub tile: Value,
    pub from: Shape,
    pub by: Permutation,
}

impl Permuted {
    /// Finds the views: broadcasts and slices that only fused groups read. A view needs no slot, because a group can
    /// take each vector straight from the source.
    pub fn find_views(kernel: &Kernel) -> HashMap<Value, Self> {
        let mut views = instructions(&kernel.body).filter_map(|inst| Self::as_view(kernel, inst)).collect();
        remove_those_read_outside_groups(&kernel.body, &mut views);
        views
    }

    fn as_view(kernel: &Kernel, inst: &Inst) -> Option<(Value, Self)> {
        let (&Op::Permute { tile, from, by }, &[result]) = (&inst.op, &inst.results[..]) else { return None };
        let shape = kernel.type_of(result).shape.filter(|_| kernel.is_tile(tile))?;
        // A lane past the source would read whatever follows its slot, which can change from one reader to the next.
        let is_inside = last_source_lane(by, shape) < from.lanes().into();
        (by.col_step <= 1 && is_inside).then_some((result, Self { tile, from, by }))
    }

    /// Writes the permuted lanes to the slot of `result`, unless it is a view.
    pub fn lower(self, scratch: &Scratch<'_, '_>, result: Value) {
        let (cx, e, Self { tile, by, .. }) = (scratch.cx, scratch.cx.e, self);
        if scratch.views.contains_key(&result) {
            return;
        }
        if !cx.is_tile(tile) {
            return scratch.fill(result, tile);
        }
        let (element, shape, is_gather) = (cx.element_of(tile), cx.shape_of(result), by.col_step > 1);
        let (source, target) = (scratch.slot(tile), scratch.slot(result));
        let side =
            (e.target.vector_bytes() / element.bytes()).min(MAX_SQUARE).min(shape.rows).min(shape.cols);
        if is_gather && by.row_step == 1 && side > 1 {
            return self.transpose(scratch, result, 1 << side.ilog2());
        }
        let elements = [element].into_iter().chain(is_gather.then_some(Scalar::U64));
        let sweep = Sweep::new(e, shape, elements, if is_gather { 1 } else { 2 });
        sweep.everywhere(e, |chunk| chunk.write(e, target, element, self.read(e, source, element, chunk)));
    }

    /// Reads the lanes of `chunk` from `slot`, which is the source's.
    pub fn read<'c>(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar, chunk: &Chunk<'c>) -> Val<'c> {
        let (first, width) = (self.lane(e, chunk.row, chunk.col), chunk.width);
        let lanes = match u64::from(self.by.col_step) {
            0 => return e.load_scalar(element, self.address(e, slot, element, first)),
            1 => first,
            step => e.add(e.const_vector(64, (0..width.into()).map(|lane: u64| lane * step)), first),
        };
        let address = self.address(e, slot, element, lanes);
        VectorAccess { element, width, address, mask: Mask::All }.load(e, LoadCache::Default)
    }

    /// The lane of the source that a position of the result takes.
    fn lane<'c>(&self, e: &Emitter<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        e.add(e.add(e.mul(row, self.by.row_step), self.by.offset), e.mul(col, self.by.col_step))
    }

    fn address<'c>(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar, lane: Val<'c>) -> Val<'c> {
        e.offset(slot, element, e.umin(lane, self.from.lanes() - 1))
    }

    /// Transposes square by square. The last square of each row and column overlaps the one before, so all are whole.
    fn transpose<'c>(self, scratch: &Scratch<'_, 'c>, result: Value, side: u32) {
        let (e, element, shape) = (scratch.cx.e, scratch.cx.element_of(result), scratch.cx.shape_of(result));
        let (source, target) = (scratch.slot(self.tile), scratch.slot(result));
        let each_start = |size: u32, visit: &dyn Fn(Val<'c>)| {
            e.for_range(e.u64(0), size, side, |start| visit(e.umin(start, size - side)));
        };
        let square = |row, col| {
            let columns = (0..side).map(|part| {
                let address = self.address(e, source, element, self.lane(e, row, e.add(col, part)));
                e.load(e.vector(e.stored_ty(element), side), address, element.bytes())
            });
            for (part, lanes) in (0..side).zip(transpose_square(e, columns.collect())) {
                let first = e.add(e.mul(e.add(row, part), shape.cols), col);
                e.store(e.offset(target, element, first), lanes, element.bytes());
            }
        };
        each_start(shape.rows, &|row| each_start(shape.cols, &|col| square(row, col)));
    }
}

fn remove_those_read_outside_groups(block: &[Inst], views: &mut HashMap<Value, Permuted>) {
    for inst in block.iter().filter(|inst| !matches!(inst.op, Op::Fused { .. })) {
        inst.op.operands().iter().for_each(|operand| _ = views.remove(operand));
        inst.op.blocks().into_iter().for_each(|inner| remove_those_read_outside_groups(inner, views));
    }
}

/// Transposes as many vectors as each has lanes. Interleaving the first half of the vectors with the second rotates the
/// bits of each lane's number by one place. A transpose rotates them by half their count.
fn transpose_square<'c>(e: &Emitter<'c>, vectors: Vec<Val<'c>>) -> Vec<Val<'c>> {
    let size = vectors.len() as u32;
    let interleave = |(&a, &b): (&Val<'c>, &Val<'c>)| {
        [0, size / 2].map(|start| e.shuffle(a, b, (0..size).map(|lane| start + lane / 2 + lane % 2 * size)))
    };
    (0..size.ilog2()).fold(vectors, |vectors, _| {
        let (first, second) = vectors.split_at(vectors.len() / 2);
        first.iter().zip(second).flat_map(interleave).collect()
    })
}
