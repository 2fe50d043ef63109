//! Broadcasts, slices and transposes.

use std::collections::HashMap;

use super::Cpu;
use super::access::{Mask, Place};
use super::scratch::shape_of;
use super::sweep::{Chunk, Sweep};
use crate::ir::{Inst, Kernel, LoadCache, Op, Permutation, Scalar, Shape, Value, walk};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// The most rows and columns of a block that is transposed in registers.
const LARGEST_BLOCK: u32 = 16;

/// The lanes of a tile in another order.
#[derive(Clone, Copy)]
pub struct Permuted {
    pub tile: Value,
    pub from: Shape,
    pub by: Permutation,
}

impl Permuted {
    /// The results of `Permute` that need no slot: the broadcasts and slices that only groups read, each of which can
    /// take a vector straight from the source.
    pub fn find_views(kernel: &Kernel) -> HashMap<Value, Self> {
        let mut views = HashMap::new();
        walk(&kernel.body, &mut |inst| views.extend(Self::as_view(kernel, inst)));
        forget_those_read_outside_groups(&kernel.body, &mut views);
        views
    }

    fn as_view(kernel: &Kernel, inst: &Inst) -> Option<(Value, Self)> {
        let (&Op::Permute { tile, from, by }, &[result]) = (&inst.op, &inst.results[..]) else { return None };
        let (Shape { rows, cols }, _) = kernel.type_of(result).shape.zip(kernel.type_of(tile).shape)?;
        let last =
            u64::from(by.row_step) * u64::from(rows - 1) + u64::from(by.col_step) * u64::from(cols - 1);
        // Lanes past the source would change between readers, with whatever lies after its slot.
        let is_inside = u64::from(by.offset) + last < from.lanes().into();
        (by.col_step <= 1 && is_inside).then_some((result, Self { tile, from, by }))
    }

    /// The lanes of `chunk`, from the `slot` of the source.
    pub fn read<'c>(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar, chunk: &Chunk<'c>) -> Val<'c> {
        let (first, step, width) =
            (self.lane(e, chunk.row, chunk.col), u64::from(self.by.col_step), chunk.width);
        let lanes = match step {
            0 | 1 => first,
            _ => e.add(e.const_vector(e.int(64), (0..width.into()).map(|lane| lane * step)), first),
        };
        let address = self.address(e, slot, element, lanes);
        if step == 0 {
            e.loaded(element, e.load(e.stored_ty(element), address, element.bytes()))
        } else {
            Place { element, width, address, mask: Mask::All }.load(e, LoadCache::Default)
        }
    }

    fn lane<'c>(&self, e: &Emitter<'c>, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let Permutation { offset, row_step, col_step } = self.by;
        e.add(e.add(e.mul(row, u64::from(row_step)), u64::from(offset)), e.mul(col, u64::from(col_step)))
    }

    fn address<'c>(&self, e: &Emitter<'c>, slot: Val<'c>, element: Scalar, lane: Val<'c>) -> Val<'c> {
        e.offset(slot, e.stored_ty(element), e.umin(lane, u64::from(self.from.lanes() - 1)))
    }
}

fn forget_those_read_outside_groups(block: &[Inst], views: &mut HashMap<Value, Permuted>) {
    for inst in block.iter().filter(|inst| !matches!(inst.op, Op::Fused { .. })) {
        for operand in inst.op.operands() {
            views.remove(&operand);
        }
        inst.op.blocks().into_iter().for_each(|inner| forget_those_read_outside_groups(inner, views));
    }
}

impl<'c> Cpu<'_, 'c> {
    pub(super) fn permute(
        &self,
        cx: &Program<'_, 'c>,
        permuted @ Permuted { tile, by, .. }: Permuted,
        result: Value,
    ) {
        if self.views.contains_key(&result) {
            return;
        }
        if !cx.is_tile(tile) {
            return self.fill(cx, result, tile);
        }
        let (e, element, shape) = (cx.e, cx.scalar_of(tile), shape_of(cx, result));
        let (source, target, is_gather) = (self.slot(e, tile), self.slot(e, result), by.col_step > 1);
        let block =
            (e.target.vector_bytes() / element.bytes()).min(LARGEST_BLOCK).min(shape.rows).min(shape.cols);
        if is_gather && by.row_step == 1 && block > 1 {
            return self.transpose(cx, permuted, result, 1 << block.ilog2());
        }
        let elements = [element].into_iter().chain(is_gather.then_some(Scalar::U64));
        let sweep = Sweep::new(e, shape, elements, if is_gather { 1 } else { 2 });
        sweep
            .everywhere(e, |chunk| chunk.write(e, target, element, permuted.read(e, source, element, chunk)));
    }

    /// Goes by squares of `block` lanes a side. The last of each row and column overlaps the one before, so that all
    /// are whole.
    fn transpose(&self, cx: &Program<'_, 'c>, permuted: Permuted, result: Value, block: u32) {
        let (e, element, shape) = (cx.e, cx.scalar_of(result), shape_of(cx, result));
        let (ty, source, target) = (e.stored_ty(element), self.slot(e, permuted.tile), self.slot(e, result));
        let each_start = |size: u32, visit: &dyn Fn(Val<'c>)| {
            let last = u64::from(size - block);
            e.for_range(e.u64(0), e.u64(size.into()), u64::from(block), |start| visit(e.umin(start, last)));
        };
        let square = |row, col| {
            let columns = (0..block.into()).map(|part: u64| {
                let address = permuted.address(e, source, element, permuted.lane(e, row, e.add(col, part)));
                e.load(e.vector(ty, block), address, element.bytes())
            });
            for (part, lanes) in (0..).zip(transpose_square(e, columns.collect())) {
                let first = e.add(e.mul(e.add(row, part), u64::from(shape.cols)), col);
                e.store(e.offset(target, ty, first), lanes, element.bytes());
            }
        };
        each_start(shape.rows, &|row| each_start(shape.cols, &|col| square(row, col)));
    }
}

/// Transposes as many vectors as each has lanes. Interleaving the first half with the second rotates the bits of
/// each lane's number by one place, and a transpose is half a turn.
fn transpose_square<'c>(e: &Emitter<'c>, vectors: Vec<Val<'c>>) -> Vec<Val<'c>> {
    let size = vectors.len() as u32;
    (0..size.ilog2()).fold(vectors, |vectors, _| {
        let (first, second) = vectors.split_at(vectors.len() / 2);
        let interleave =
            |a, b, start| e.shuffle(a, b, (0..size).map(|lane| start + lane / 2 + lane % 2 * size));
        first
            .iter()
            .zip(second)
            .flat_map(|(&a, &b)| [interleave(a, b, 0), interleave(a, b, size / 2)])
            .collect()
    })
}
