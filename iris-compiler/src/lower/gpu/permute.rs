//! Moves lanes between threads, through the window in shared memory.

use super::layout::Layout;
use super::tiles::{ChunkArray, Round, Tiles, pack};
use crate::ir::{Permutation, Shape, Value};
use crate::lower::program::last_source_lane;
use crate::lower::{Emitter, Val};

/// A window of this size does not limit occupancy. A larger source passes through it in parts.
const WINDOW_BYTES: u32 = 16 << 10;

/// The swizzle moves chunks only within aligned groups of this many, which span all the banks.
const SWIZZLED_CHUNKS: u32 = 8;

pub fn lower(tiles: &Tiles<'_, '_>, tile: Value, from: Shape, by: Permutation, result: Value) {
    let (&Tiles { e, cx, block, .. }, element) = (tiles, tiles.cx.element_of(result));
    let shape = cx.kernel.type_of(result).shape.unwrap_or(from);
    let (source, target) = (tiles.layout(from), tiles.layout(shape));
    if !cx.is_tile(tile) || stays_in_place(source, target, by) {
        return tiles.for_rounds(target, |round| tiles.write(result, round, tiles.read(tile, round)));
    }

    // Only the source's lanes from `first` to `end` are needed, and the window holds `lanes` of them at a time.
    let (width, last) = (source.width, last_source_lane(by, shape).min((from.lanes() - 1).into()) as u32);
    let end = (last + 1).next_multiple_of(width);
    let first = by.offset.min(end - 1) / width * width;
    let lanes = (end - first).next_multiple_of(SWIZZLED_CHUNKS * width).min(WINDOW_BYTES / element.bytes());
    let window = ChunkArray { start: block.window(lanes * element.bytes()), element, width };
    let run = run_length(source, target, by);
    let swizzled = |chunk| if by.col_step > 1 { swizzle(e, chunk) } else { chunk };

    let is_one_part = lanes >= end - first;
    let part = |start| {
        tiles.for_rounds(source, |round| {
            let place = e.sub(round.chunk, e.udiv(start, width));
            let store = || window.set(e, swizzled(place), tiles.read(tile, round));
            e.if_then(e.ult(place, lanes / width), store);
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
    let steps = (0..round.layout.width).map(|lane| lane.wrapping_mul(by.col_step));
    e.add(e.add(row, e.mul(round.col, by.col_step)), e.const_vector(32, steps))
}

/// Whether every thread already holds the lanes that it takes, in the same rounds.
fn stays_in_place(source: Layout, target: Layout, by: Permutation) -> bool {
    let keeps_numbers = by.offset == 0
        && (target.shape.cols == 1 || by.col_step == 1)
        && (target.shape.rows == 1 || by.row_step == target.shape.cols);
    keeps_numbers && source.width == target.width && source.chunks() == target.chunks()
}

/// How many neighbouring lanes of the result always form an aligned run of the source, which one load can read.
fn run_length(source: Layout, target: Layout, by: Permutation) -> u32 {
    let row_step = if target.shape.rows == 1 { 0 } else { by.row_step };
    let alignment = 1 << (by.offset | row_step | source.width | target.width).trailing_zeros();
    if by.col_step == 1 { alignment } else { 1 }
}
