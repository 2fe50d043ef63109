//! How the producers copy a tile that TMA cannot take. They have few registers, so every copy is a short loop.

use inkwell::values::InstructionOpcode;
use itertools::Itertools;

use super::Hopper;
use super::primitives::WARPGROUP;
use super::swizzle::{CHUNK_BYTES, ELEMENT_BYTES, SwizzledTile};
use crate::ir::{Access, LoadCache, Scalar};
use crate::lower::program::stride_of;
use crate::lower::{Program, Val, reject};

/// The sizes of `cp.async`, largest first.
const COPY_BYTES: [u32; 3] = [16, 8, 4];

/// Starts to copy the tile of `access` to the address `to`, with zeros in its dead lanes. `thread` numbers the
/// producers.
pub fn fetch<'c>(
    Hopper { e, block, primitives }: Hopper<'_, 'c>,
    cx: &Program<'_, 'c>,
    thread: Val<'c>,
    to: Val<'c>,
    access: Access,
    cache: LoadCache,
) {
    let Some((lanes, stride)) = access.lanes.zip(stride_of(access)) else {
        reject("a fetch that is not by rows")
    };
    let (tile, base, stride) =
        (SwizzledTile { shape: lanes.shape }, cx.scalar(access.base), cx.scalar(stride));
    let [rows, cols] = [lanes.live.rows, lanes.live.cols].map(|count| e.resize(cx.scalar(count), 32));
    let rows = e.select(cx.scalar(lanes.live.mask), rows, 0);

    // Hands `body` each run of `bytes` that is this thread's: where it goes, where it comes from, and its live lanes.
    let for_runs = |bytes: u32, body: &dyn Fn(Val<'c>, Val<'c>, Val<'c>)| {
        let runs_per_row = tile.shape.cols * ELEMENT_BYTES / bytes;
        e.for_range(thread, tile.shape.rows * runs_per_row, WARPGROUP, |run| {
            primitives.keep_rolled();
            let (row, col) =
                (e.udiv(run, runs_per_row), e.mul(e.urem(run, runs_per_row), bytes / ELEMENT_BYTES));
            let from =
                e.offset(base, access.element, e.add(e.mul(e.resize(row, 64), stride), e.resize(col, 64)));
            let live = e.select(e.ult(row, rows), e.saturating_sub(cols, col), 0);
            body(e.offset(to, Scalar::U8, tile.locate(e, row, col)), from, live);
        });
    };

    let low_bits =
        e.or(e.resize(e.address(base), 32), e.mul(e.or(e.resize(stride, 32), cols), ELEMENT_BYTES));
    let done = e.block("fetched");
    for bytes in COPY_BYTES {
        e.leave_if(e.eq(e.urem(low_bits, bytes), 0), || {
            for_runs(bytes, &|to, from, live| {
                block.primitives.copy_async(to, from, bytes, e.ne(live, 0), e.bool(true))
            });
            e.jump(done);
        });
    }
    for_runs(CHUNK_BYTES, &|to, from, live| {
        // LLVM would otherwise keep a pointer for each lane, from one round of the producer to the next.
        let halves = e.bitcast(e.address(from), e.vector(e.int(32), 2));
        let address = e.bitcast(e.each_lane([halves], |[half]| block.primitives.opaque(half)), e.int(64));
        let from = e.convert(InstructionOpcode::IntToPtr, address, from.get_type());
        let load = |lane: u32| {
            let from = e.field(from, (lane * ELEMENT_BYTES) as usize);
            e.or_zero(e.ugt(live, lane), e.int(16), || block.primitives.load(from, ELEMENT_BYTES, cache))
        };
        let chunk = e.concatenate(&(0..CHUNK_BYTES / ELEMENT_BYTES).map(load).collect_vec());
        e.store(to, chunk, CHUNK_BYTES);
    });
    e.jump(done);
    e.enter(done);
}
