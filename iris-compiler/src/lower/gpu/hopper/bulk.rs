//! Copies a large tile from one place in device memory to another with TMA, so that it never enters a register.
//!
//! The tile is cut into *pieces*. One thread of each warp moves a piece into shared memory and out again, so one warp's
//! loads overlap another's stores.

use super::Hopper;
use super::primitives::{Fenced, Mbarrier, Progress, WARP};
use super::queue::wait;
use super::swizzle::CHUNK_BYTES;
use crate::ir::{Access, Block, LoadCache, Op, Scalar, Shape, StoreCache, Value};
use crate::lower::program::stride_of;
use crate::lower::{Program, Val};

/// A smaller tile takes only a few loads and stores in each thread.
const MIN_TILE_BYTES: u32 = 16 << 10;

const MIN_PIECE_BYTES: u32 = 512;
const MAX_PIECE_BYTES: u32 = 4 << 10;

/// A fused group that does nothing but copy.
pub struct BulkCopy<'a, 'c> {
    hopper: Hopper<'a, 'c>,
    cx: &'a Program<'a, 'c>,
    shape: Shape,
    /// The source and the destination.
    accesses: [Access; 2],
    piece_bytes: u32,
}

impl<'a, 'c> BulkCopy<'a, 'c> {
    /// Recognises a group by its `body` and its `results`.
    pub fn of(
        hopper: Hopper<'a, 'c>,
        cx: &'a Program<'a, 'c>,
        body: &Block,
        results: &[Value],
    ) -> Option<Self> {
        let [load, store] = Vec::from_iter(body.iter().filter(|inst| inst.op != Op::Barrier))[..] else {
            return None;
        };
        let Op::Load { access: from, cache: LoadCache::Default } = load.op else { return None };
        let Op::Store { access: to, value, cache: StoreCache::Default } = store.op else { return None };
        let (shape, accesses) = (from.shape()?, [from, to]);
        let row_bytes = shape.cols * from.element.bytes();
        let piece_bytes = MAX_PIECE_BYTES.min(1 << row_bytes.trailing_zeros());
        let copy = Self { hopper, cx, shape, accesses, piece_bytes };
        // A `bool` is not copied as it is: any byte but zero becomes one.
        let is_plain = load.results == [value] && results.is_empty() && from.element != Scalar::Bool;
        let is_large = shape.rows * row_bytes >= MIN_TILE_BYTES && piece_bytes >= MIN_PIECE_BYTES;
        let fits = copy.window_bytes() <= hopper.block.shared.available();
        (is_plain && is_large && fits && accesses.iter().all(|&it| cx.is_unmasked(it))).then_some(copy)
    }

    fn pieces_per_row(&self) -> u32 {
        self.shape.cols * self.accesses[0].element.bytes() / self.piece_bytes
    }

    fn warps(&self) -> u32 {
        (self.hopper.block.plan.threads / WARP).min(self.shape.rows * self.pieces_per_row())
    }

    /// A piece for each warp, and then a barrier for each.
    fn window_bytes(&self) -> u32 {
        self.warps() * (self.piece_bytes + Mbarrier::BYTES)
    }

    /// The bytes between the rows of `access`.
    fn stride(&self, access: Access) -> Val<'c> {
        let (e, stride) = (self.cx.e, stride_of(access).filter(|_| self.shape.rows > 1));
        stride.map_or(e.u64(0), |stride| e.mul(self.cx.scalar(stride), access.element.bytes()))
    }

    /// Whether both tiles are full and aligned, and the group is `independent`.
    pub fn applies(&self, independent: Value) -> Val<'c> {
        let (e, cx) = (self.cx.e, self.cx);
        let lanes = self.accesses.iter().filter_map(|access| Some((*access, access.lanes?.live)));
        let conditions = lanes.flat_map(|(access, live)| {
            let low_bits = e.urem(e.or(e.address(cx.scalar(access.base)), self.stride(access)), CHUNK_BYTES);
            let is_full = [(live.rows, self.shape.rows), (live.cols, self.shape.cols)];
            is_full.map(|(count, size)| e.uge(cx.scalar(count), size)).into_iter().chain([e.eq(low_bits, 0)])
        });
        conditions.fold(cx.scalar(independent), |all, holds| e.and(all, holds))
    }

    /// Copies the tile. The barriers at both ends order it with every thread's other accesses.
    pub fn run(&self) {
        let (Hopper { e, block, primitives }, bytes) = (self.hopper, self.piece_bytes);
        let window = primitives.shared_address(block.shared.window(e, self.window_bytes()));
        let warp = block.primitives.first_lane(e.udiv(block.thread, WARP));
        let buffer = e.add(window, e.mul(warp, bytes));
        let barrier = Mbarrier(e.add(e.add(window, e.mul(warp, Mbarrier::BYTES)), self.warps() * bytes));
        let in_each_warp = |body: &dyn Fn()| {
            e.if_then(e.ult(warp, self.warps()), || e.if_then(primitives.elect(), body));
        };
        in_each_warp(&|| primitives.init(barrier, 1));
        primitives.fence_proxy(Fenced::All);
        block.barrier();
        in_each_warp(&|| {
            e.for_range(warp, self.shape.rows * self.pieces_per_row(), self.warps(), |piece| {
                let row = e.resize(e.udiv(piece, self.pieces_per_row()), 64);
                let within = e.resize(e.mul(e.urem(piece, self.pieces_per_row()), bytes), 64);
                let [from, to] = self.accesses.map(|access| {
                    e.offset(
                        self.cx.scalar(access.base),
                        Scalar::U8,
                        e.add(e.mul(row, self.stride(access)), within),
                    )
                });
                primitives.arrive(barrier, bytes, e.bool(true));
                primitives.copy_bulk_in(buffer, from, bytes, barrier);
                wait(e, primitives, barrier, e.and(e.udiv(piece, self.warps()), 1));
                self.cx.unless_muted(|| primitives.copy_bulk_out(to, buffer, bytes));
                primitives.await_bulk_out(Progress::Read);
            });
            primitives.await_bulk_out(Progress::Written);
            primitives.invalidate(barrier);
        });
        primitives.sync_warp();
        block.barrier();
    }
}
