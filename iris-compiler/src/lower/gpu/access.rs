//! Loads and stores of one chunk.
//!
//! A chunk moves in pieces of up to 16 bytes. A piece that is aligned and wholly live takes one access, and any
//! other takes a loop over its live lanes.

use super::Lowering;
use super::layout::{Layout, WIDE_BYTES};
use super::primitives::word;
use super::tiles::Round;
use crate::ir::{Addressing, Lanes, LoadCache, Scalar, StoreCache, Value};
use crate::lower::emit::{Ty, Val, element_of, lanes_of};
use crate::lower::program::Program;

/// One thread's part of a tile access, in one round.
pub(super) struct Pieces<'c> {
    element: Scalar,
    /// The lanes in each.
    lanes: u32,
    pieces: Vec<Piece<'c>>,
}

#[derive(Clone, Copy)]
struct Piece<'c> {
    address: Val<'c>,
    coverage: Coverage<'c>,
}

#[derive(Clone, Copy)]
enum Coverage<'c> {
    /// One access, unless there is a condition and it is false.
    Whole(Option<Val<'c>>),
    /// The live lanes, as the bits of an `i32`. The address need not be aligned.
    Lanes(Val<'c>),
}

/// A tile access, before it is cut into rounds.
#[derive(Clone, Copy)]
pub(super) struct TileAccess {
    pub element: Scalar,
    pub base: Value,
    pub lanes: Lanes,
}

impl TileAccess {
    /// The stride, if the access has rows and no mask, and so can be made with no test of its lanes.
    pub fn unmasked_stride(self, cx: &Program<'_, '_>) -> Option<Value> {
        let Addressing::Rows { stride } = self.lanes.addressing else { return None };
        is_true(cx, self.lanes.live.mask).then_some(stride)
    }

    fn piece_lanes(self, layout: Layout) -> u32 {
        match self.lanes.addressing {
            Addressing::Rows { .. } => layout.width.min(WIDE_BYTES / self.element.bytes()),
            Addressing::Indexed { .. } => 1,
        }
    }
}

pub(super) fn is_true(cx: &Program<'_, '_>, value: Value) -> bool {
    cx.kernel.constant_of(value) == Some(true.into())
}

impl<'c> Lowering<'_, 'c> {
    /// Whether all the lanes of these unmasked accesses are live, and all their pieces aligned.
    pub(super) fn all_whole(&self, cx: &Program<'_, 'c>, layout: Layout, accesses: &[TileAccess]) -> Val<'c> {
        let (e, shape) = (self.e, layout.shape);
        let (mut full, mut stray_bits) = (e.bool(true), e.u32(0));
        for &access in accesses {
            let live = access.lanes.live;
            full = e.and(full, e.eq(cx.scalar(live.rows), u64::from(shape.rows)));
            full = e.and(full, e.eq(cx.scalar(live.cols), u64::from(shape.cols)));
            let (lanes, bytes) = (access.piece_lanes(layout), access.element.bytes());
            let mut starts = e.resize(e.address(cx.scalar(access.base)), 32);
            if let Some(stride) = access.unmasked_stride(cx).filter(|_| shape.rows > 1) {
                starts = e.or(starts, e.mul(e.resize(cx.scalar(stride), 32), e.u32(bytes)));
            }
            if lanes > 1 {
                stray_bits = e.or(stray_bits, e.and(starts, e.u32(lanes * bytes - 1)));
            }
        }
        e.and(full, e.eq(stray_bits, 0))
    }

    /// The address of each `step`th lane of the chunk. `read` gives the chunk of a tile.
    pub(super) fn addresses(
        &self,
        cx: &Program<'_, 'c>,
        access: TileAccess,
        round: Round<'c>,
        step: u32,
        read: &impl Fn(Value) -> Val<'c>,
    ) -> Vec<Val<'c>> {
        let (e, base, ty) = (self.e, cx.scalar(access.base), self.e.stored_ty(access.element));
        let lanes = (0..round.layout.width).step_by(step as usize);
        match access.lanes.addressing {
            Addressing::Rows { stride } => {
                let row = e.offset(base, ty, e.mul(e.resize(round.row, 64), cx.scalar(stride)));
                let first = e.offset(row, ty, e.resize(round.col, 64));
                lanes.map(|lane| e.offset(first, ty, e.u64(lane.into()))).collect()
            }
            Addressing::Indexed { indices } => {
                let indices = read(indices);
                lanes.map(|lane| e.offset(base, ty, e.extract(indices, e.u32(lane)))).collect()
            }
        }
    }

    /// Cuts an access into pieces. With `whole`, [`Lowering::all_whole`] is known to hold for it.
    pub(super) fn pieces(
        &self,
        cx: &Program<'_, 'c>,
        access: TileAccess,
        round: Round<'c>,
        whole: bool,
        read: &impl Fn(Value) -> Val<'c>,
    ) -> Pieces<'c> {
        let (e, lanes) = (self.e, access.piece_lanes(round.layout));
        let live = (!whole).then(|| self.live_bits(cx, access, round, read));
        let piece = |(address, first): (_, u32)| {
            let bits = live.map(|live| e.and(e.lshr(live, e.u32(first)), e.u32((1 << lanes) - 1)));
            let coverage = match bits {
                None => Coverage::Whole(round.exists),
                Some(bit) if lanes == 1 => Coverage::Whole(Some(e.ne(bit, 0))),
                Some(bits) => Coverage::Lanes(bits),
            };
            Piece { address, coverage }
        };
        let addresses = self.addresses(cx, access, round, lanes, read);
        let pieces = addresses.into_iter().zip((0..).step_by(lanes as usize)).map(piece).collect();
        Pieces { element: access.element, lanes, pieces }
    }

    /// The chunk's live lanes, as the bits of an `i32`.
    fn live_bits(
        &self,
        cx: &Program<'_, 'c>,
        access: TileAccess,
        round: Round<'c>,
        read: &impl Fn(Value) -> Val<'c>,
    ) -> Val<'c> {
        let (e, live, width) = (self.e, access.lanes.live, round.layout.width);
        let [rows, cols] = [live.rows, live.cols].map(|count| e.resize(cx.scalar(count), 32));
        let count = e.umin(e.lanewise("llvm.usub.sat", [cols, round.col]), e.u32(width));
        let bits = e.select(e.ult(round.row, rows), e.not(e.shl(e.u32(u32::MAX), count)), 0);
        if is_true(cx, live.mask) {
            return bits;
        }
        let mask = read(live.mask);
        let bit = |lane| e.shl(e.resize(e.extract(mask, e.u32(lane)), 32), e.u32(lane));
        e.and(bits, (1..width).fold(bit(0), |bits, lane| e.or(bits, bit(lane))))
    }

    /// Dead lanes read as zero.
    pub(super) fn load_pieces(
        &self,
        Pieces { element, lanes, pieces }: Pieces<'c>,
        cache: LoadCache,
    ) -> Val<'c> {
        let (e, bytes) = (self.e, lanes * element.bytes());
        let (ty, units) = (word(e, bytes), self.units(element, lanes));
        let load = |Piece { address, coverage }| {
            let wide = || self.primitives.load(address, bytes, cache);
            let loaded = match coverage {
                Coverage::Whole(None) => wide(),
                Coverage::Whole(Some(live)) => self.or_zero(live, ty, wide),
                Coverage::Lanes(live) => {
                    let by_lanes = || e.bitcast(self.load_lanes(address, element, units, live, cache), ty);
                    e.choose(self.is_whole(address, live, lanes, bytes), |whole| {
                        vec![if whole { wide() } else { self.or_zero(e.ne(live, 0), ty, by_lanes) }]
                    })[0]
                }
            };
            e.bitcast(loaded, e.vector(e.stored_ty(element), lanes))
        };
        e.loaded(element, self.concatenate(&pieces.into_iter().map(load).collect::<Vec<_>>()))
    }

    pub(super) fn store_pieces(&self, pieces: Pieces<'c>, chunk: Val<'c>, cache: StoreCache) {
        let (e, Pieces { element, lanes, pieces }) = (self.e, pieces);
        let (bytes, chunk) = (lanes * element.bytes(), e.stored(element, chunk));
        for (Piece { address, coverage }, first) in pieces.into_iter().zip((0..).step_by(lanes as usize)) {
            let value = e.bitcast(e.shuffle(chunk, chunk, first..first + lanes), word(e, bytes));
            let wide = || self.primitives.store(address, value, bytes, cache);
            match coverage {
                Coverage::Whole(None) => wide(),
                Coverage::Whole(Some(live)) => e.if_then(live, wide),
                Coverage::Lanes(live) => {
                    let units = e.bitcast(value, self.units(element, lanes));
                    let by_lanes = || self.store_lanes(address, element, units, live, cache);
                    let is_whole = self.is_whole(address, live, lanes, bytes);
                    self.either(is_whole, wide, || e.if_then(e.ne(live, 0), by_lanes));
                }
            }
        }
    }

    fn is_whole(&self, address: Val<'c>, live: Val<'c>, lanes: u32, bytes: u32) -> Val<'c> {
        let e = self.e;
        let aligned = e.eq(e.and(e.resize(e.address(address), 32), e.u32(bytes - 1)), 0);
        e.and(aligned, e.eq(live, e.u32((1 << lanes) - 1)))
    }

    /// A piece as the registers that hold it, each of which has one lane or several.
    fn units(&self, element: Scalar, lanes: u32) -> Ty<'c> {
        let bytes = lanes * element.bytes();
        let unit = element.bytes().max(4).min(bytes);
        self.e.vector(self.e.int(8 * unit), bytes / unit)
    }

    /// The first of the `live` lanes: its address, the unit that holds it, and its first bit in that unit.
    fn first_lane(&self, address: Val<'c>, element: Scalar, units: Ty<'c>, live: Val<'c>) -> [Val<'c>; 3] {
        let (e, unit_bits) = (self.e, element_of(units).into_int_type().get_bit_width());
        let lane = e.intrinsic("llvm.cttz", &[e.int(32)], &[live, e.bool(true)]);
        let bit = e.mul(lane, e.u32(8 * element.bytes()));
        let address = e.offset(address, e.stored_ty(element), e.resize(lane, 64));
        [address, e.udiv(bit, e.u32(unit_bits)), e.resize(e.urem(bit, e.u32(unit_bits)), unit_bits)]
    }

    // The two loops pick a unit with selects: a run-time index would send the vector through memory.

    fn load_lanes(
        &self,
        address: Val<'c>,
        element: Scalar,
        units: Ty<'c>,
        live: Val<'c>,
        cache: LoadCache,
    ) -> Val<'c> {
        let (e, unit_bits) = (self.e, element_of(units).into_int_type().get_bit_width());
        let numbers = e.const_vector(e.int(32), 0..lanes_of(units).unwrap_or(1).into());
        let [_, loaded] = e.repeat([live, units.const_zero()], |[live, loaded]| {
            let [address, unit, shift] = self.first_lane(address, element, units, live);
            let lane =
                e.bitcast(self.primitives.load(address, element.bytes(), cache), e.int(8 * element.bytes()));
            let placed = e.shl(e.resize(lane, unit_bits), shift);
            let merged = if element.bytes() < 4 { e.or(loaded, placed) } else { placed };
            let rest = e.and(live, e.sub(live, 1));
            ([rest, e.select(e.eq(numbers, unit), merged, loaded)], e.ne(rest, 0))
        });
        loaded
    }

    fn store_lanes(
        &self,
        address: Val<'c>,
        element: Scalar,
        units: Val<'c>,
        live: Val<'c>,
        cache: StoreCache,
    ) {
        let (e, ty, bytes) = (self.e, units.get_type(), element.bytes());
        e.repeat([live], |[live]| {
            let [address, unit, shift] = self.first_lane(address, element, ty, live);
            let pick =
                |picked, index| e.select(e.eq(unit, e.u32(index)), e.extract(units, e.u32(index)), picked);
            let picked = (1..lanes_of(ty).unwrap_or(1)).fold(e.extract(units, e.u32(0)), pick);
            let lane = e.bitcast(e.resize(e.lshr(picked, shift), 8 * bytes), word(e, bytes));
            self.primitives.store(address, lane, bytes, cache);
            let rest = e.and(live, e.sub(live, 1));
            ([rest], e.ne(rest, 0))
        });
    }

    /// Joins a power of two of vectors end to end.
    pub(super) fn concatenate(&self, vectors: &[Val<'c>]) -> Val<'c> {
        if let [only] = vectors {
            return *only;
        }
        let (low, high) = vectors.split_at(vectors.len() / 2);
        let (low, high) = (self.concatenate(low), self.concatenate(high));
        self.e.shuffle(low, high, 0..2 * lanes_of(low.get_type()).unwrap_or(1))
    }
}
