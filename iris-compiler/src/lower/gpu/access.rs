//! Loads and stores of one chunk.
//!
//! A chunk moves in *pieces* of up to 16 bytes. A piece that is aligned and wholly live takes one access. Any other
//! takes a loop over its live lanes.

use super::plan::WIDE_BYTES;
use super::primitives::{Primitives, word};
use super::tiles::{Distribution, Round, Tiles};
use crate::ir::{Access, Addressing, Lanes, LoadCache, Ordering, Scalar, Scope, StoreCache, Value};
use crate::lower::atomic::{Action, Atomic};
use crate::lower::vector::width_of;
use crate::lower::{Emitter, Program, Val};

/// Returns the chunk of a tile in the current round.
pub type Read<'r, 'c> = &'r dyn Fn(Value) -> Val<'c>;

/// An [`Access`] that has lanes.
#[derive(Clone, Copy)]
pub struct TileAccess {
    pub element: Scalar,
    pub base: Value,
    pub lanes: Lanes,
}

impl TileAccess {
    pub fn of(Access { element, base, lanes }: Access) -> Option<Self> {
        Some(Self { element, base, lanes: lanes? })
    }

    fn piece_lanes(self, width: u32) -> u32 {
        match self.lanes.addressing {
            Addressing::Rows { .. } => width.min(WIDE_BYTES / self.element.bytes()),
            Addressing::Indexed { .. } => 1,
        }
    }

    /// The address of every `step`th lane of the chunk.
    pub fn addresses<'c>(
        self,
        cx: &Program<'_, 'c>,
        round: Round<'c>,
        step: u32,
        read: Read<'_, 'c>,
    ) -> Vec<Val<'c>> {
        let (e, base, element) = (cx.e, cx.scalar(self.base), self.element);
        let lanes = (0..round.width).step_by(step as usize);
        match self.lanes.addressing {
            Addressing::Rows { stride } => {
                let row = e.offset(base, element, e.mul(e.resize(round.row, 64), cx.scalar(stride)));
                let first = e.offset(row, element, e.resize(round.col, 64));
                lanes.map(|lane| e.offset(first, element, e.u64(lane.into()))).collect()
            }
            Addressing::Indexed { indices } => {
                let indices = read(indices);
                lanes.map(|lane| e.offset(base, element, e.lane(indices, lane))).collect()
            }
        }
    }

    /// The chunk's live lanes, as the bits of an `i32`.
    fn live_bits<'c>(self, cx: &Program<'_, 'c>, round: Round<'c>, read: Read<'_, 'c>) -> Val<'c> {
        let (e, live, width) = (cx.e, self.lanes.live, round.width);
        let [rows, cols] = [live.rows, live.cols].map(|count| e.resize(cx.scalar(count), 32));
        let count = e.umin(e.saturating_sub(cols, round.col), width);
        let bits = e.select(e.ult(round.row, rows), e.not(e.shl(e.u32(u32::MAX), count)), 0);
        if cx.is_true(live.mask) {
            return bits;
        }
        let mask = read(live.mask);
        let bit = |lane| e.shl(e.resize(e.lane(mask, lane), 32), lane);
        e.and(bits, (1..width).fold(bit(0), |bits, lane| e.or(bits, bit(lane))))
    }
}

/// Whether all the lanes of these unmasked accesses are live, and all their pieces are aligned.
pub fn all_whole<'c>(cx: &Program<'_, 'c>, distribution: &Distribution, accesses: &[TileAccess]) -> Val<'c> {
    let (e, shape) = (cx.e, distribution.shape);
    let (mut full, mut misalignment) = (e.bool(true), e.u32(0));
    for &access @ TileAccess { element, base, lanes: Lanes { live, addressing, .. } } in accesses {
        full = e.and(full, e.eq(cx.scalar(live.rows), shape.rows));
        full = e.and(full, e.eq(cx.scalar(live.cols), shape.cols));
        let mut starts = e.resize(e.address(cx.scalar(base)), 32);
        if let (Addressing::Rows { stride }, 2..) = (addressing, shape.rows) {
            starts = e.or(starts, e.mul(e.resize(cx.scalar(stride), 32), element.bytes()));
        }
        if let lanes @ 2.. = access.piece_lanes(distribution.width) {
            misalignment = e.or(misalignment, e.and(starts, lanes * element.bytes() - 1));
        }
    }
    e.and(full, e.eq(misalignment, 0))
}

/// One thread's part of a tile access, in one round.
pub struct Pieces<'a, 'c> {
    e: &'a Emitter<'c>,
    primitives: &'a dyn Primitives<'c>,
    element: Scalar,
    /// The lanes in each piece.
    lanes: u32,
    /// The address of each piece, and how much of it is live.
    pieces: Vec<(Val<'c>, Coverage<'c>)>,
}

#[derive(Clone, Copy)]
enum Coverage<'c> {
    /// The piece is aligned and live, or, if there is a condition and it is false, wholly dead.
    Whole(Option<Val<'c>>),
    /// The live lanes, as the bits of an `i32`. The address need not be aligned.
    Lanes(Val<'c>),
}

impl<'a, 'c> Pieces<'a, 'c> {
    /// Cuts an access into pieces. `is_whole` promises that [`all_whole`] holds for it.
    pub fn new(
        tiles: &Tiles<'a, 'c>,
        access: TileAccess,
        round: Round<'c>,
        is_whole: bool,
        read: Read<'_, 'c>,
    ) -> Self {
        let (e, lanes) = (tiles.e, access.piece_lanes(round.width));
        let live = (!is_whole).then(|| access.live_bits(tiles.cx, round, read));
        let coverage =
            |piece: u32| match live.map(|live| e.and(e.lshr(live, piece * lanes), (1 << lanes) - 1)) {
                None => Coverage::Whole(round.exists),
                Some(bit) if lanes == 1 => Coverage::Whole(Some(e.ne(bit, 0))),
                Some(bits) => Coverage::Lanes(bits),
            };
        let pieces = access.addresses(tiles.cx, round, lanes, read).into_iter().zip((0..).map(coverage));
        let (primitives, element) = (tiles.block.primitives, access.element);
        Self { e, primitives, element, lanes, pieces: pieces.collect() }
    }

    /// Loads the chunk. Dead lanes read as zero.
    pub fn load(&self, cache: LoadCache) -> Val<'c> {
        let (e, ty) = (self.e, word(self.e, self.bytes()));
        let load = |&(address, coverage): &(Val<'c>, Coverage<'c>)| {
            let wide = || self.primitives.load(address, self.bytes(), cache);
            let loaded = match coverage {
                Coverage::Whole(None) => wide(),
                Coverage::Whole(Some(live)) => e.or_zero(live, ty, wide),
                Coverage::Lanes(live) => {
                    let by_lanes = || e.bitcast(self.load_lanes(address, live, cache), ty);
                    let arm = |whole| [if whole { wide() } else { e.or_zero(e.ne(live, 0), ty, by_lanes) }];
                    e.choose(self.is_whole(address, live), arm)[0]
                }
            };
            e.bitcast(loaded, e.vector(e.stored_ty(self.element), self.lanes))
        };
        e.loaded(self.element, e.concatenate(&self.pieces.iter().map(load).collect::<Vec<_>>()))
    }

    pub fn store(&self, chunk: Val<'c>, cache: StoreCache) {
        let (e, lanes, chunk) = (self.e, self.lanes, self.e.stored(self.element, chunk));
        for (&(address, coverage), first) in self.pieces.iter().zip((0..).step_by(lanes as usize)) {
            let value = e.bitcast(e.pick(chunk, first..first + lanes), word(e, self.bytes()));
            let wide = || self.primitives.store(address, value, self.bytes(), cache);
            match coverage {
                Coverage::Whole(None) => wide(),
                Coverage::Whole(Some(live)) => e.if_then(live, wide),
                Coverage::Lanes(live) => {
                    let registers = e.bitcast(value, self.zeros().get_type());
                    let by_lanes = || self.store_lanes(address, registers, live, cache);
                    e.if_else(self.is_whole(address, live), wide, || e.if_then(e.ne(live, 0), by_lanes));
                }
            }
        }
    }

    /// Makes the atomic load or store `action` on each live lane, and returns the chunk that a load reads. A relaxed
    /// piece that is whole takes one access.
    pub fn atomic(&self, action: Action<'c>, ordering: Ordering, scope: Scope) -> Val<'c> {
        let (&Self { e, primitives, element, lanes, .. }, is_load) = (self, matches!(action, Action::Load));
        let zeros = e.vector(e.ty(element), lanes).const_zero();
        let access = |(&(address, coverage), first): (&(Val<'c>, Coverage<'c>), u32)| {
            let action = match action {
                Action::Store(chunk) => Action::Store(e.pick(chunk, first..first + lanes)),
                load => load,
            };
            let piece = Atomic { scope, ..Atomic::new(address, element, action, ordering) };
            let one = |lane, into| {
                let found = primitives.atomic(piece.of_lane(e, lane));
                if is_load { e.insert(into, lane, found) } else { into }
            };
            let whole = || match (lanes, ordering) {
                (2.., Ordering::Relaxed) => primitives.atomic_vector(e, piece, lanes),
                _ => (0..lanes).fold(zeros, |into, lane| one(lane, into)),
            };
            let by_lanes = |live| {
                (0..lanes).fold(zeros, |into, lane| {
                    let is_live = e.ne(e.and(live, 1 << lane), 0);
                    e.choose(is_live, |is_live| [if is_live { one(lane, into) } else { into }])[0]
                })
            };
            match coverage {
                Coverage::Whole(None) => whole(),
                Coverage::Whole(Some(live)) => e.or_zero(live, zeros.get_type(), whole),
                Coverage::Lanes(live) if ordering != Ordering::Relaxed => by_lanes(live),
                Coverage::Lanes(live) => e
                    .choose(self.is_whole(address, live), |all| [if all { whole() } else { by_lanes(live) }])
                    [0],
            }
        };
        e.concatenate(&Vec::from_iter(self.pieces.iter().zip((0..).step_by(lanes as usize)).map(access)))
    }

    fn bytes(&self) -> u32 {
        self.lanes * self.element.bytes()
    }

    fn is_whole(&self, address: Val<'c>, live: Val<'c>) -> Val<'c> {
        let e = self.e;
        let is_aligned = e.eq(e.and(e.resize(e.address(address), 32), self.bytes() - 1), 0);
        e.and(is_aligned, e.eq(live, (1 << self.lanes) - 1))
    }

    /// The size of the registers that hold a piece. Each holds one lane or several.
    fn register_bits(&self) -> u32 {
        8 * self.element.bytes().max(4).min(self.bytes())
    }

    /// A piece of zeros, as a vector of its registers.
    fn zeros(&self) -> Val<'c> {
        self.e.vector(self.e.int(self.register_bits()), 8 * self.bytes() / self.register_bits()).const_zero()
    }

    /// For the first of the `live` lanes: its address, the register that holds it, and its first bit in that register.
    fn first_lane(&self, address: Val<'c>, live: Val<'c>) -> [Val<'c>; 3] {
        let (e, bits) = (self.e, self.register_bits());
        let lane = e.overloaded("llvm.cttz", &[e.int(32)], &[live, e.bool(true)]);
        let bit = e.mul(lane, 8 * self.element.bytes());
        [
            e.offset(address, self.element, e.resize(lane, 64)),
            e.udiv(bit, bits),
            e.resize(e.urem(bit, bits), bits),
        ]
    }

    // The two loops pick a register with selects, because a run-time index would send the vector through memory.

    fn load_lanes(&self, address: Val<'c>, live: Val<'c>, cache: LoadCache) -> Val<'c> {
        let (e, bytes, zeros) = (self.e, self.element.bytes(), self.zeros());
        let numbers = e.const_vector(32, 0..width_of(zeros));
        let [_, loaded] = e.repeat([live, zeros], |[live, loaded]| {
            let [address, register, shift] = self.first_lane(address, live);
            let lane = e.bitcast(self.primitives.load(address, bytes, cache), e.int(8 * bytes));
            let placed = e.shl(e.resize(lane, self.register_bits()), shift);
            let merged = if bytes < 4 { e.or(loaded, placed) } else { placed };
            let rest = e.and(live, e.sub(live, 1));
            ([rest, e.select(e.eq(numbers, register), merged, loaded)], e.ne(rest, 0))
        });
        loaded
    }

    fn store_lanes(&self, address: Val<'c>, registers: Val<'c>, live: Val<'c>, cache: StoreCache) {
        let (e, bytes) = (self.e, self.element.bytes());
        e.repeat([live], |[live]| {
            let [address, register, shift] = self.first_lane(address, live);
            let pick = |picked, index| e.select(e.eq(register, index), e.lane(registers, index), picked);
            let picked = (1..width_of(registers)).fold(e.lane(registers, 0), pick);
            let lane = e.bitcast(e.resize(e.lshr(picked, shift), 8 * bytes), word(e, bytes));
            self.primitives.store(address, lane, bytes, cache);
            let rest = e.and(live, e.sub(live, 1));
            ([rest], e.ne(rest, 0))
        });
    }
}
