//! Reduces a whole tile to a scalar.
//!
//! Halving pairs lanes by the highest bit of their numbers first. The highest bits select the round, so each thread
//! first halves its own chunks. The next bits select the warp, so the first warp then halves what all warps have left
//! in shared memory. Shuffles do the rest.

use super::block::ThreadBlock;
use super::layout::Layout;
use super::tiles::{ChunkArray, Chunks, Tiles};
use crate::ir::{Live, Scalar, Shape};
use crate::lower::Val;
use crate::lower::reducer::Reducer;

pub fn lower<'c>(tiles: &Tiles<'_, 'c>, reducer: Reducer<'_, 'c>, shape: Shape, live: Live) -> Val<'c> {
    let (&Tiles { e, cx, block, .. }, layout) = (tiles, tiles.layout(shape));
    let Reducer { tile, element, .. } = reducer;

    let mut chunks = Chunks::new(block, element, layout);
    tiles.for_rounds(layout, |round| {
        let live = round.live(cx, live, tiles.read(live.mask, round));
        chunks.set(e, round.index, e.select(live, tiles.read(tile, round), reducer.identity()));
    });
    let (mut own, mut width) = (halve_rounds(reducer, layout, chunks), layout.width);
    if !reducer.is_ordered() {
        (own, width) = (reducer.halve((0..width).map(|lane| e.lane(own, lane))), 1);
    }

    // The threads after the first `threads` hold only padding.
    let (thread, warp) = (block.thread, block.plan.warp);
    let threads = layout.chunks().next_power_of_two().clamp(warp, layout.threads);
    let window = (threads * width > warp).then(|| block.window(threads * width * element.bytes()));
    if let Some(start) = window {
        e.if_then(e.ult(thread, threads), || ChunkArray { start, element, width }.set(e, thread, own));
        block.barrier();
    }
    let column = |start| {
        let load = |lane| ChunkArray { start, element, width: 1 }.get(e, e.add(thread, lane));
        reducer.halve((0..threads * width).step_by(warp as usize).map(load))
    };
    block.through_mailbox(element, |send| {
        e.if_then(e.ult(thread, warp), || {
            let mut value = e.lane(window.map_or(own, column), 0);
            for mask in (0..warp.ilog2()).rev().map(|bit| 1 << bit) {
                value = reducer.pair(value, shuffle(block, element, value, mask));
            }
            block.once(|| send(value));
        });
    })
}

/// Reduces a thread's chunks to one.
fn halve_rounds<'c>(reducer: Reducer<'_, 'c>, layout: Layout, mut chunks: Chunks<'c>) -> Val<'c> {
    if let Chunks::Registers(registers) = chunks {
        return reducer.halve(registers);
    }
    let (e, mut count) = (reducer.e, layout.rounds());
    while count > 1 {
        let half = count.next_power_of_two() / 2;
        e.for_range(e.u32(0), count - half, 1, |index| {
            let [low, high] = [index, e.add(index, half)].map(|index| chunks.get(e, index));
            chunks.set(e, index, reducer.pair(low, high));
        });
        count = half;
    }
    chunks.get(e, e.u32(0))
}

/// Shuffles a scalar of any size, one word at a time.
fn shuffle<'c>(block: &ThreadBlock<'_, 'c>, element: Scalar, value: Val<'c>, mask: u32) -> Val<'c> {
    let (e, bits, words) = (block.e, 8 * element.bytes(), element.bytes().div_ceil(4));
    let whole = e.resize(e.bitcast(value, e.int(bits)), 32 * words);
    let parts = e.bitcast(whole, e.vector(e.int(32), words));
    let shuffled = e.each_lane([parts], |[word]| block.primitives.shuffle(word, mask));
    e.bitcast(e.resize(e.bitcast(shuffled, whole.get_type()), bits), value.get_type())
}
