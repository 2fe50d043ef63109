//! Builds tensor maps on the device, so that a launch needs nothing new and any matrix will do, a peer's too.
//!
//! TMA reads a map from device memory. So each kernel has a variable with one *seat* for each block that the GPU can
//! hold at once, and a block locks a seat for as long as it runs. A seat has room for all the kernel's maps. It also
//! remembers the matrix that each describes, so that the next block need not build the same map again.

use inkwell::AtomicRMWBinOp;
use inkwell::module::Linkage;

use super::Hopper;
use super::primitives::{MapFields, TensorMap, WARP};
use super::swizzle::{CHUNK_BYTES, ELEMENT_BYTES, SwizzledTile};
use crate::ir::{Matrix, Ordering, Scalar, Scope};
use crate::lower::atomic::{Action, Atomic};
use crate::lower::{Program, Val};

/// The multiprocessors of a whole Hopper chip. No card has more.
const MULTIPROCESSORS: u32 = 144;

/// A matrix's address, its stride and its size, which are three words.
const KEY_BYTES: u32 = 24;

/// The first stride, in bytes, and the first count of rows or columns that a map cannot describe.
const STRIDE_LIMIT: u64 = 1 << 40;
const SIZE_LIMIT: u64 = 1 << 31;

/// The seat of this block. It holds the maps, then their keys, then the lock.
pub struct Seat<'a, 'c> {
    hopper: Hopper<'a, 'c>,
    start: Val<'c>,
    maps: u32,
}

/// Whether TMA can copy from `matrix`.
pub fn is_describable<'c>(hopper: Hopper<'_, 'c>, cx: &Program<'_, 'c>, matrix: Matrix) -> Val<'c> {
    let (e, Matrix { base, stride, rows, cols }) = (hopper.e, matrix);
    let [base, stride, rows, cols] = [base, stride, rows, cols].map(|value| cx.scalar(value));
    let conditions = [
        e.eq(e.urem(e.or(e.address(base), e.mul(stride, ELEMENT_BYTES)), CHUNK_BYTES), 0),
        e.ult(stride, STRIDE_LIMIT / u64::from(ELEMENT_BYTES)),
        e.uge(stride, cols),
        e.ult(e.sub(rows, 1), SIZE_LIMIT - 1),
        e.ult(e.sub(cols, 1), SIZE_LIMIT - 1),
    ];
    conditions.into_iter().fold(hopper.primitives.has_tensor_maps(), |all, holds| e.and(all, holds))
}

impl<'a, 'c> Seat<'a, 'c> {
    /// Locks a seat for `maps` maps, in the warp for which `is_taker` holds. Only that warp may use it.
    pub fn take(
        hopper: Hopper<'a, 'c>,
        maps: u32,
        blocks_per_multiprocessor: u32,
        is_taker: Val<'c>,
    ) -> Self {
        let (Hopper { e, block, primitives }, seats) = (hopper, MULTIPROCESSORS * blocks_per_multiprocessor);
        let bytes =
            (maps * (TensorMap::BYTES + KEY_BYTES) + Scalar::U32.bytes()).next_multiple_of(TensorMap::BYTES);
        let ty = e.context.i8_type().array_type(seats * bytes);
        let space = e.ty(Scalar::Ptr).into_pointer_type().get_address_space();
        let all = e.module.add_global(ty, Some(space), "iris_tensor_maps");
        all.set_linkage(Linkage::Internal);
        all.set_alignment(TensorMap::BYTES);
        all.set_initializer(&ty.const_zero());
        let seat = |number| Self {
            hopper,
            maps,
            start: e.offset(all.as_pointer_value().into(), Scalar::U8, e.mul(number, bytes)),
        };
        let number = e.or_zero(e.and(is_taker, hopper.is_first_lane()), e.int(32), || {
            // The first try usually succeeds, and finds the maps of the multiprocessor's last block.
            let first = e.mul(primitives.multiprocessor(), blocks_per_multiprocessor);
            let [after] = e.repeat([first], |[number]| {
                let take = Action::Update(AtomicRMWBinOp::Xchg, e.u32(1));
                let was_taken = seat(e.urem(number, seats)).access_lock(take, Ordering::Acquire);
                ([e.add(number, 1)], e.ne(was_taken, 0))
            });
            e.urem(e.sub(after, 1), seats)
        });
        primitives.sync_warp();
        seat(block.primitives.first_lane(number))
    }

    /// Unlocks the seat. No copy that uses its maps may be in flight.
    pub fn leave(&self) {
        let e = self.hopper.e;
        self.hopper.primitives.sync_warp();
        e.if_then(self.hopper.is_first_lane(), || {
            _ = self.access_lock(Action::Store(e.u32(0)), Ordering::Release)
        });
    }

    fn access_lock(&self, action: Action<'c>, ordering: Ordering) -> Val<'c> {
        let lock = Atomic::new(self.key(self.maps), Scalar::U32, action, ordering);
        self.hopper.block.primitives.atomic(Atomic { scope: Scope::Device, ..lock })
    }

    pub fn map(&self, index: u32) -> TensorMap<'c> {
        TensorMap(self.hopper.e.field(self.start, (index * TensorMap::BYTES) as usize))
    }

    fn key(&self, index: u32) -> Val<'c> {
        self.hopper.e.field(self.map(self.maps).0, (index * KEY_BYTES) as usize)
    }

    /// Makes a map describe `matrix`, which [`is_describable`], for copies into `tile`. `draft` points to shared memory
    /// of a map's size and alignment.
    pub fn describe(
        &self,
        cx: &Program<'_, 'c>,
        index: u32,
        matrix: Matrix,
        tile: SwizzledTile,
        draft: Val<'c>,
    ) {
        let (Hopper { e, block, primitives }, map) = (self.hopper, self.map(index));
        let (base, stride) =
            (e.address(cx.scalar(matrix.base)), e.mul(cx.scalar(matrix.stride), ELEMENT_BYTES));
        let [rows, cols] = [matrix.rows, matrix.cols].map(|count| cx.scalar(count));
        // No matrix is empty, so none has the key of zeros with which a seat starts.
        let key =
            [base, stride, e.or(e.shl(rows, 32), cols)].into_iter().zip((0..).step_by(size_of::<u64>()));
        let key = Vec::from_iter(key.map(|(word, offset)| (word, e.field(self.key(index), offset))));
        let differs = |any, &(word, place): &_| e.or(any, e.ne(e.load_scalar(Scalar::U64, place), word));
        e.if_then(key.iter().fold(e.bool(false), differs), || {
            primitives.sync_warp();
            e.store(e.offset(draft, Scalar::U32, e.urem(block.thread, WARP)), e.u32(0), 4);
            e.if_then(self.hopper.is_first_lane(), || {
                key.iter().for_each(|&(word, place)| _ = e.store(place, word, 8))
            });
            primitives.sync_warp();
            let [rows, cols] = [rows, cols].map(|count| e.resize(count, 32));
            let (box_rows, box_row_bytes) = (tile.shape.rows, tile.row_bytes());
            primitives.write_tensor_map(
                map,
                draft,
                MapFields { base, stride, rows, cols, box_rows, box_row_bytes },
            );
        });
        primitives.acquire_tensor_map(map);
    }
}
