//! A thread's share of a tile as separate lanes, for the operations that move lanes or combine them.

use std::collections::BTreeMap;

use super::block::ThreadBlock;
use super::plan::MAX_UNROLLED_LANES;
use crate::ir::{Scalar, Shape};
use crate::layout::{COLS, Layout, LinearMap, ROW_SHIFT, split, transposed};
use crate::lower::{Emitter, Val};

#[derive(Clone)]
pub struct Share<'c> {
    pub element: Scalar,
    pub shape: Shape,
    pub layout: Layout,
    /// One for each register of the layout. Padding holds arbitrary values.
    pub lanes: Vec<Val<'c>>,
}

impl<'c> Share<'c> {
    /// The same registers, as the transpose of the tile.
    pub fn transposed(self) -> Self {
        Self { shape: self.shape.transposed(), layout: self.layout.then(transposed), ..self }
    }

    /// The position of each lane, as an `i32`, if the first has the position `first`.
    fn positions(&self, e: &Emitter<'c>, first: Val<'c>) -> impl Iterator<Item = [Val<'c>; 2]> {
        let [row, col] = row_and_col(e, first);
        let offsets =
            (0..self.layout.registers.size()).map(|register| split(self.layout.registers.apply(register)));
        offsets.map(move |[down, across]| [e.add(row, down), e.add(col, across)])
    }

    /// Puts `filler` in each lane outside the first `rows` rows and `cols` columns, which are `i32`s.
    pub fn fill_outside(&mut self, block: &ThreadBlock<'_, 'c>, [rows, cols]: [Val<'c>; 2], filler: Val<'c>) {
        let e = block.e;
        let positions = self.positions(e, apply(e, &self.layout.threads, block.thread));
        let fill = |([row, col], &lane): ([Val<'c>; 2], _)| {
            e.select(e.and(e.ult(row, rows), e.ult(col, cols)), lane, filler)
        };
        self.lanes = positions.zip(&self.lanes).map(fill).collect();
    }

    /// Like [`fill_outside`](Self::fill_outside), for `u64` counts that usually cover the whole tile.
    pub fn fill_dead(&mut self, block: &ThreadBlock<'_, 'c>, live: [Val<'c>; 2], filler: Val<'c>) {
        let (e, live) = (block.e, live.map(|count| block.e.resize(count, 32)));
        let [last_row, last_col] = split(self.layout.span());
        // A branch would keep two copies of a large share in registers.
        let is_large = self.layout.registers.size() > MAX_UNROLLED_LANES;
        if is_large || last_row >= self.shape.rows || last_col >= self.shape.cols {
            return self.fill_outside(block, live, filler);
        }
        let is_full = e.and(e.eq(live[0], self.shape.rows), e.eq(live[1], self.shape.cols));
        let whole = self.clone();
        self.lanes = e.choose(e.likely(is_full), |is_full| {
            let mut share = whole.clone();
            if !is_full {
                share.fill_outside(block, live, filler);
            }
            share.lanes
        });
    }
}

/// Computes `map` of the `i32` `number` at run time.
pub fn apply<'c>(e: &Emitter<'c>, map: &LinearMap, number: Val<'c>) -> Val<'c> {
    // All the bits that move by the same distance take one mask and one shift.
    let mut masks = BTreeMap::<i32, u32>::new();
    for (basis, from) in map.iter().zip(0..) {
        for to in (0..32).filter(|to| basis >> to & 1 == 1) {
            *masks.entry(to - from).or_default() |= 1 << from;
        }
    }
    let moved = masks.into_iter().map(|(distance, mask)| match e.and(number, mask) {
        bits if distance < 0 => e.lshr(bits, -distance),
        bits => e.shl(bits, distance),
    });
    moved.reduce(|image, bits| e.xor(image, bits)).unwrap_or_else(|| e.u32(0))
}

/// The row and the column of a position that is known only at run time.
pub fn row_and_col<'c>(e: &Emitter<'c>, position: Val<'c>) -> [Val<'c>; 2] {
    [e.lshr(position, ROW_SHIFT), e.and(position, COLS)]
}
