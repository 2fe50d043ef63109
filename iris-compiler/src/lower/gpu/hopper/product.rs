//! Multiplies with `wgmma`.
//!
//! A warp's fragments of A and of the accumulator are those of `mma`, and the four warps of a warpgroup lie one below
//! the other. So a [`Tiling`] describes both instructions, and only the places of its warps differ. One `wgmma` does
//! all the work that a warpgroup has across the result.

use itertools::{Itertools, chain, iproduct};

use super::Hopper;
use super::primitives::{FactorA, WARP, WARPGROUP, Wgmma, WgmmaGroup};
use super::swizzle::{CHUNK_BYTES, Major, SwizzledTile};
use crate::features::Features;
use crate::ir::{Dot, Shape};
use crate::layout::{LinearMap, bits_for, col_bits, row_bits, split, transposed};
use crate::lower::gpu::dot::{Multiplier, Operand, Side};
use crate::lower::gpu::plan::{MAX_THREADS, padded};
use crate::lower::gpu::share::apply;
use crate::lower::{Val, reject};

/// M and K of every instruction.
const ROWS: u32 = 64;
pub const DEPTH: u32 = 16;

/// The columns of one fragment of the accumulator, and of the widest panel.
const FRAGMENT_COLS: u32 = 8;
const PANEL_COLS: u32 = 64;

/// The lanes of an accumulator in one thread: usually, and at most. All must be in registers while the instructions
/// run.
const USUAL_LANES: u32 = 64;
const MAX_LANES: u32 = 128;

/// Whether `dot` is lowered to `wgmma`. A thinner factor would be mostly padding, and has no swizzle.
pub fn takes_wgmma(features: &Features, dot: &Dot) -> bool {
    let (shape @ Shape { rows, cols }, depth) = (padded(dot.shape()), padded(dot.a.shape).cols);
    let is_wide = rows >= ROWS && cols.min(depth) >= DEPTH;
    features.has_wgmma && dot.element.is_half() && is_wide && shape.lanes() <= MAX_LANES * MAX_THREADS
}

/// The fewest threads that suit `dot`, if it takes `wgmma`. With a large result, a second warpgroup leaves registers
/// for the epilogue, and multiplies while the first one waits.
pub fn fewest_threads(features: &Features, dot: &Dot) -> u32 {
    let threads = (padded(dot.shape()).lanes() / USUAL_LANES).clamp(WARPGROUP, MAX_THREADS);
    if takes_wgmma(features, dot) { threads } else { 0 }
}

/// The positions of the bits of a warp's number in a result of `shape`, and those of the warp's fragments down and
/// across it. Warpgroups divide the rows if there are enough, and otherwise the panels. Spare ones repeat the work.
pub fn warp_positions(shape: Shape, threads: u32) -> (LinearMap, [LinearMap; 2]) {
    let (first_row, levels) = (bits_for(ROWS * WARP / WARPGROUP), bits_for(threads / WARP));
    let (rows, cols) = (bits_for(shape.rows), bits_for(shape.cols));
    let down = levels.min(rows - first_row);
    let own_cols = cols - (levels - down).min(cols.saturating_sub(bits_for(PANEL_COLS)));
    let warps = chain!(row_bits(first_row..first_row + down), col_bits(own_cols..cols), std::iter::repeat(0));
    let repeats =
        [row_bits(first_row + down..rows).collect(), col_bits(bits_for(FRAGMENT_COLS)..own_cols).collect()];
    (warps.take(levels as usize).collect(), repeats)
}

/// A factor in shared memory.
struct Described<'c> {
    tile: SwizzledTile,
    major: Major,
    is_transposed: bool,
    /// The address of the warpgroup's part, in chunks.
    start: Val<'c>,
}

impl<'c> Hopper<'_, 'c> {
    /// Like [`Multiplier::run`]. If the product `stays_in_flight`, its result is not ready yet.
    pub fn multiply(
        &self,
        product: &Multiplier<'_, 'c>,
        mut acc: Vec<Val<'c>>,
        stays_in_flight: bool,
    ) -> Vec<Val<'c>> {
        let (e, &Multiplier { tiling, element, depth, ref operands, .. }) = (self.e, product);
        let [a, Some(b)] = [Side::A, Side::B].map(|side| self.describe(product, side)) else {
            reject("a `wgmma` whose second factor is in registers")
        };
        // Along N, the hardware's layouts consist of whole panels.
        let cols = tiling.live_repeats(Side::B).count() as u32 * FRAGMENT_COLS;
        let cols = if b.major == Major::Mn { cols.next_multiple_of(b.tile.panel_cols()) } else { cols };
        let [down, across] = &tiling.repeats;

        let instruction = |(step, repeat): (u32, u32)| {
            let a = match (&a, &operands[0]) {
                (_, Operand::Registers(lanes)) => {
                    let fragment = &lanes[8 * (step * down.size() + repeat) as usize..];
                    let word = |index: usize| e.bitcast(e.gather(&fragment[2 * index..][..2]), e.int(32));
                    FactorA::Registers(std::array::from_fn(word))
                }
                (Some(a), _) => {
                    FactorA::Shared(self.descriptor(a, down.apply(repeat) | Side::A.at_depth(step * DEPTH)))
                }
                (None, _) => reject("a factor with no source"),
            };
            Wgmma { a, b: self.descriptor(&b, Side::B.at_depth(step * DEPTH)), accumulator: repeat as usize }
        };
        let instructions =
            iproduct!(0..depth.div_ceil(DEPTH), tiling.live_repeats(Side::A)).map(instruction).collect();

        let used = iproduct!(tiling.live_repeats(Side::A), 0..cols / FRAGMENT_COLS);
        let used = used.map(|(row, col)| (row * across.size() + col) as usize).collect_vec();
        let is_zero = acc.iter().all(|fragment| *fragment == fragment.get_type().const_zero());
        let start = (!is_zero).then(|| used.iter().flat_map(|&index| e.lanes(acc[index])).collect());
        let majors = [a.map_or(Major::K, |a| a.major), b.major];
        let group = WgmmaGroup { element, cols, majors, instructions, start, stays_in_flight };
        for (index, lanes) in used.into_iter().zip(self.primitives.multiply(&group).chunks(4)) {
            acc[index] = e.gather(lanes);
        }
        acc
    }

    fn describe(&self, product: &Multiplier<'_, 'c>, side: Side) -> Option<Described<'c>> {
        let Operand::Shared { ref tile, start, is_transposed } = product.operands[side as usize] else {
            return None;
        };
        let (e, [last_row, last_col]) = (self.e, split(tile.extent));
        let stored = |position| if is_transposed { transposed(position) } else { position };
        let warpgroups = product.tiling.warps.iter().skip(bits_for(WARPGROUP / WARP) as usize);
        let parts = warpgroups.map(|position| tile.offset(stored(position & !side.depth_mask()))).collect();
        let address = e.add(self.primitives.shared_address(start), apply(e, &parts, self.block.warpgroup));
        Some(Described {
            tile: SwizzledTile { shape: Shape { rows: last_row + 1, cols: last_col + 1 } },
            major: if is_transposed == (side == Side::B) { Major::K } else { Major::Mn },
            is_transposed,
            start: e.urem(e.udiv(address, CHUNK_BYTES), 1 << 14),
        })
    }

    /// The matrix descriptor of the lanes from `position` on, within the warpgroup's part of a factor.
    fn descriptor(&self, factor: &Described<'c>, position: u32) -> Val<'c> {
        let (e, fields) = (self.e, factor.tile.descriptor(factor.major));
        let offset =
            factor.tile.offsets().apply(if factor.is_transposed { transposed(position) } else { position });
        let low = e.add(factor.start, fields as u32 + offset / CHUNK_BYTES);
        e.or(e.resize(low, 64), fields >> 32 << 32)
    }
}
