//! Lowers broadcasts, transposes, slices and repacking, and the changes of layout that the layout pass inserts.
//!
//! Most of them move bits of a position, and so are a [`Conversion`]. The rest go lane by lane through shared memory, as
//! do tiles that are too large for registers.

use super::chunk::{ChunkArray, pack};
use super::convert::{ANYWHERE, Conversion};
use super::shared_memory::MAX_MESSAGE_BYTES;
use super::tiles::{Distribution, Round, Tiles};
use crate::ir::{Permutation, Shape, Value};
use crate::layout::{COLS, Layout, ROWS, extent, transposed};
use crate::lower::program::last_source_lane;
use crate::lower::{Emitter, Val};

/// A window of this size does not limit occupancy. A larger source passes through it in parts.
const WINDOW_BYTES: u32 = 16 << 10;

/// The swizzle moves chunks only within aligned groups of this many, which span all the banks.
const SWIZZLED_CHUNKS: u32 = 8;

/// A permutation that keeps, exchanges or drops the axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AxisMap {
    /// The bits of a result's position that select a lane. A broadcast ignores the others.
    kept: u32,
    is_transposed: bool,
    /// The result's shape.
    shape: Shape,
}

impl AxisMap {
    pub fn of(from: Shape, by: Permutation, shape: Shape) -> Option<Self> {
        // Each axis is a number of lanes and the distance between them.
        let follows = |(count, step): (u32, u32), (size, distance): (u32, u32)| {
            count == 1 || step == 0 || step == distance && count <= size
        };
        let (down, across) = ((from.rows, from.cols), (from.cols, 1));
        let fits =
            |rows, cols| follows((shape.rows, by.row_step), rows) && follows((shape.cols, by.col_step), cols);
        let is_transposed = !fits(down, across);
        let kept = if by.row_step == 0 { 0 } else { ROWS } | if by.col_step == 0 { 0 } else { COLS };
        let map = Self { kept: kept & extent(shape), is_transposed, shape };
        (by.offset == 0 && (!is_transposed || fits(across, down))).then_some(map)
    }

    /// Whether some lanes of the result repeat others.
    pub fn is_broadcast(self) -> bool {
        self.kept != extent(self.shape)
    }

    pub fn is_transposed(self) -> bool {
        self.is_transposed
    }

    /// For each register of a result in `layout`, the position of its lane in the source.
    pub fn sources(self, layout: &Layout) -> Layout {
        layout.then(|position| match position & self.kept {
            _ if position & !extent(self.shape) != 0 => ANYWHERE,
            kept if self.is_transposed => transposed(kept),
            kept => kept,
        })
    }
}

pub fn lower(tiles: &Tiles<'_, '_>, tile: Value, from: Shape, by: Permutation, result: Value) {
    let (&Tiles { cx, block, .. }, target) = (tiles, &tiles.distribution(result));
    if !cx.is_tile(tile) {
        return tiles.for_rounds(target, |round| tiles.write(result, round, cx.scalar(tile)));
    }
    let source = &tiles.distribution(tile);
    let axes = AxisMap::of(from, by, target.shape).filter(|_| source.in_registers && target.in_registers);
    let convert = |axes: AxisMap| {
        Conversion::new(
            block,
            cx.element_of(tile),
            extent(from),
            &source.layout,
            &axes.sources(&target.layout),
        )
    };
    match axes.map(convert).filter(|conversion| conversion.fits(block)) {
        Some(conversion) => {
            tiles.define(result, &conversion.run(block, &tiles.share(tile, from, Layout::default)))
        }
        None => lane_by_lane(tiles, (tile, source), by, (result, target)),
    }
}

/// Writes the source to shared memory in the order of its lanes, and reads the same bytes as the result's lanes.
pub fn repack(tiles: &Tiles<'_, '_>, tile: Value, from: Shape, result: Value) {
    let &Tiles { e, cx, block, .. } = tiles;
    let source = &if cx.is_tile(tile) { tiles.distribution(tile) } else { tiles.blocked(from) };
    let bytes = from.lanes() * cx.element_of(tile).bytes();
    let is_message = bytes <= MAX_MESSAGE_BYTES;
    let start = if is_message { block.shared.mailbox(e, bytes) } else { block.shared.window(e, bytes) };
    let chunks = |value, width| ChunkArray { start, element: cx.element_of(value), width };
    let place = |Round { shape, width, row, col, .. }| e.udiv(e.add(e.mul(row, shape.cols), col), width);
    tiles.for_rounds(source, |round| {
        let write = || chunks(tile, round.width).set(e, place(round), tiles.read(tile, round));
        e.if_then(round.exists.unwrap_or(e.bool(true)), write);
    });
    block.barrier();
    tiles.for_rounds(&tiles.distribution(result), |round| {
        // A chunk of padding may hold anything, so it reads the first one.
        let place = round.exists.map_or(place(round), |exists| e.select(exists, place(round), 0));
        tiles.write(result, round, chunks(result, round.width).get(e, place));
    });
    if !is_message {
        block.barrier();
    }
}

/// Puts the source in the window in the order of its lanes' numbers, and lets each thread pick what it needs.
fn lane_by_lane(
    tiles: &Tiles<'_, '_>,
    (tile, source): (Value, &Distribution),
    by: Permutation,
    (result, target): (Value, &Distribution),
) {
    let (&Tiles { e, cx, block, .. }, from) = (tiles, source.shape);
    let element = cx.element_of(result);
    // Only the source's lanes from `first` to `end` are needed, and the window holds `lanes` of them at a time.
    let (width, last) =
        (source.width, last_source_lane(by, target.shape).min((from.lanes() - 1).into()) as u32);
    let end = (last + 1).next_multiple_of(width);
    let first = by.offset.min(end - 1) / width * width;
    let room = WINDOW_BYTES.min(block.shared.window_limit()) / element.bytes();
    let lanes = (end - first).next_multiple_of(SWIZZLED_CHUNKS * width).min(room);
    let window = ChunkArray { start: block.shared.window(e, lanes * element.bytes()), element, width };
    let run = run_length(source, target, by);
    let swizzled = |chunk| if by.col_step > 1 { swizzle(e, chunk) } else { chunk };

    let is_one_part = lanes >= end - first;
    let part = |start| {
        tiles.for_rounds(source, |round| {
            let place = e.udiv(e.sub(e.add(e.mul(round.row, from.cols), round.col), start), width);
            let is_here = e.and(e.ult(place, lanes / width), round.exists.unwrap_or(e.bool(true)));
            e.if_then(is_here, || window.set(e, swizzled(place), tiles.read(tile, round)));
        });
        block.barrier();
        tiles.for_rounds(target, |round| {
            let places = source_lanes(e, round, by, start);
            let load_run = |lane| {
                let place = e.umin(e.lane(places, lane), lanes - 1);
                let place = e.add(e.mul(swizzled(e.udiv(place, width)), width), e.urem(place, width));
                ChunkArray { width: run, ..window }.get(e, e.udiv(place, run))
            };
            let load =
                || e.concatenate(&Vec::from_iter((0..target.width).step_by(run as usize).map(load_run)));
            if is_one_part {
                return tiles.write(result, round, load());
            }
            // The branch skips needless loads, and also keeps one round's loads from crowding the next round's.
            let (old, is_here) = (tiles.read(result, round), e.ult(places, lanes));
            let arm = |any| [pack(e, if any { e.select(is_here, load(), old) } else { old })];
            let [new] = e.choose(e.any(is_here), arm);
            tiles.write(result, round, e.bitcast(new, old.get_type()));
        });
        block.barrier();
    };
    if is_one_part {
        return part(e.u32(first));
    }
    tiles.for_rounds(target, |round| tiles.write(result, round, e.ty(element).const_zero()));
    e.fold_range([first, end, lanes], tiles.send(&[(result, result)]), |start, registers| {
        tiles.receive(&[result], registers);
        part(start);
        tiles.send(&[(result, result)])
    });
}

/// The place of a chunk in the window. Chunks that are a power of two apart get different banks.
fn swizzle<'c>(e: &Emitter<'c>, chunk: Val<'c>) -> Val<'c> {
    let bits = SWIZZLED_CHUNKS.ilog2();
    let folded = e.xor(e.xor(e.lshr(chunk, bits), e.lshr(chunk, 2 * bits)), e.lshr(chunk, 3 * bits));
    e.xor(chunk, e.and(folded, SWIZZLED_CHUNKS - 1))
}

/// For each lane of the chunk, the lane of the source that it takes, counted from `start`.
fn source_lanes<'c>(e: &Emitter<'c>, round: Round<'c>, by: Permutation, start: Val<'c>) -> Val<'c> {
    // `start` comes first. Otherwise LLVM would hoist every lane's number out of the loop, into a register of its own.
    let row = e.add(e.sub(e.u32(by.offset), start), e.mul(round.row, by.row_step));
    let steps = (0..round.width).map(|lane| lane.wrapping_mul(by.col_step));
    e.add(e.add(row, e.mul(round.col, by.col_step)), e.const_vector(32, steps))
}

/// How many neighbouring lanes of the result always form an aligned run of the source, which one load can read.
fn run_length(source: &Distribution, target: &Distribution, by: Permutation) -> u32 {
    let row_step = if target.shape.rows == 1 { 0 } else { by.row_step };
    let alignment = 1 << (by.offset | row_step | source.width | target.width).trailing_zeros();
    if by.col_step == 1 { alignment } else { 1 }
}
