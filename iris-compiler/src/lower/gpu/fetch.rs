//! Copies a tile from device memory into shared memory, with zeros for its dead lanes.
//!
//! Rows that start and end aligned move in chunks of 16 bytes, with no branch. With `cp.async` or a direct load they go
//! straight into shared memory, and on other targets through registers. Any other rows move lane by lane.

use itertools::{Itertools, chain};

use super::block::ThreadBlock;
use super::plan::{KernelPlan, WIDE_BYTES, padded};
use super::share::{Share, apply, row_and_col};
use super::shared_tile::SharedTile;
use crate::features::{Features, SharedFill};
use crate::ir::{LoadCache, Scalar, Shape, Slot, WHOLE_FETCH_SPAN};
use crate::layout::{Layout, LinearMap, bits_for, col_bits, is_inside, row_bits, split};
use crate::lower::{Emitter, Val};

/// Whether a thread can start a copy into shared memory and carry on while it runs.
pub fn is_asynchronous(features: &Features) -> bool {
    features.shared_fill != SharedFill::ThroughRegisters
}

/// Waits for all the copies that this thread has started.
pub fn complete_all(block: &ThreadBlock<'_, '_>) {
    block.primitives.commit_copies();
    block.primitives.await_copies(0);
}

/// The shape that a tile has in shared memory: powers of two, with whole chunks in each row.
pub fn shared_shape(element: Scalar, shape: Shape) -> Shape {
    padded(Shape { cols: shape.cols.max(WIDE_BYTES / element.bytes()), ..shape })
}

/// The layout in which threads load a tile of a [`shared_shape`].
///
/// With direct loads, the threads follow the order of a [swizzled](SharedTile::swizzled) tile.
///
/// Through registers, a factor of 16-bit floats must come to lie along K in shared memory. If its K `runs_down` the
/// rows, each thread loads the same chunk of adjacent rows, and so transposes them as it stores them.
pub fn layout(plan: &KernelPlan, element: Scalar, shape: Shape, runs_down: bool) -> Layout {
    let width = WIDE_BYTES / element.bytes();
    let chunk = col_bits(0..bits_for(width));
    match plan.features.shared_fill {
        SharedFill::DirectLoad => plan.distribute(
            shape,
            chunk,
            SharedTile::swizzled_order(element, shape).skip(bits_for(width) as usize),
        ),
        SharedFill::ThroughRegisters if runs_down && element.is_half() => {
            let rounds = (shape.lanes() / width).div_ceil(plan.threads).min(shape.rows);
            plan.blocked_by(shape, chain(chunk, row_bits(0..bits_for(rounds.min(width)))))
        }
        SharedFill::ThroughRegisters | SharedFill::AsyncCopy => plan.blocked_by(shape, chunk),
    }
}

/// The [`layout`] in which threads load a pipeline's slot.
pub fn slot_layout(plan: &KernelPlan, slot: Slot) -> Layout {
    layout(plan, slot.element, shared_shape(slot.element, slot.shape), plan.products.runs_down(slot))
}

/// The copy of one tile.
#[derive(Clone)]
pub struct Fetch<'a, 'c> {
    e: &'a Emitter<'c>,
    block: &'a ThreadBlock<'a, 'c>,
    element: Scalar,
    shape: Shape,
    layout: Layout,
    base: Val<'c>,
    stride: Val<'c>,
    /// The live rows and columns, as `i32`s.
    live: [Val<'c>; 2],
    /// For each register, whether its lane is wanted.
    pub mask: Option<Vec<Val<'c>>>,
    /// Whether it is known to move by chunks.
    pub is_whole: bool,
}

/// A chunk that this thread copies.
#[derive(Clone, Copy)]
struct Chunk<'c> {
    /// Its first register, and that register's position in the first thread.
    register: usize,
    position: u32,
    row: Val<'c>,
    col: Val<'c>,
}

impl<'a, 'c> Fetch<'a, 'c> {
    /// `shape` is a [`shared_shape`], and `live` has the live rows and columns as `u64`s.
    pub fn new(
        block: &'a ThreadBlock<'a, 'c>,
        element: Scalar,
        shape: Shape,
        layout: Layout,
        [base, stride]: [Val<'c>; 2],
        live: [Val<'c>; 2],
    ) -> Self {
        let (e, live) = (block.e, live.map(|count| block.e.resize(count, 32)));
        Self { e, block, element, shape, layout, base, stride, live, mask: None, is_whole: false }
    }

    /// The copy of the lanes from a row and a column on.
    pub fn starting_at(self, [row, col]: [Val<'c>; 2]) -> Self {
        let (e, [rows, cols]) = (self.e, self.live);
        let live = [(rows, row, self.shape.rows), (cols, col, self.shape.cols)];
        let live = live.map(|(count, first, most)| e.umin(e.saturating_sub(count, first), most));
        Self { base: self.source(row, col), live, ..self }
    }

    /// Fills `tile`, which is at `start`. Where copies are asynchronous, the caller must still wait for them.
    pub fn fill(&self, tile: &SharedTile, start: Val<'c>) {
        match self.block.plan.features.shared_fill {
            SharedFill::ThroughRegisters => {
                store(self.block, tile, start, (self.shape, &self.layout), &self.load())
            }
            SharedFill::AsyncCopy => self.copy_or_store(tile, start, || self.copy_chunks(tile, start)),
            SharedFill::DirectLoad => self.fill_directly(tile, start),
        }
    }

    /// Calls `copy` if the tile moves by chunks, and otherwise fills it lane by lane.
    fn copy_or_store(&self, tile: &SharedTile, start: Val<'c>, copy: impl Fn()) {
        self.by_chunks_or_lanes(|by_chunks| {
            if by_chunks {
                copy()
            } else {
                store(&self.block.unhoisted(), tile, start, (self.shape, &self.layout), &self.load_lanes())
            }
            Vec::new()
        });
    }

    /// A direct load cannot swizzle its destination. So each thread loads the chunk that belongs in its place, which
    /// the layout gives to a neighbour in its warp.
    fn fill_directly(&self, tile: &SharedTile, start: Val<'c>) {
        let block @ &ThreadBlock { e, primitives, plan, thread, .. } = self.block;
        // The swizzle is its own inverse, and it leaves spare threads alone.
        let places = self
            .layout
            .threads
            .iter()
            .zip(0..)
            .map(|(bit, index)| (tile.offset(bit) / WIDE_BYTES) | (1 << index));
        let neighbour = apply(e, &places.collect::<LinearMap>(), thread);
        let mask = self.mask.as_ref().map(|mask| mask_of_thread(block, mask, neighbour));
        let fetch =
            Fetch { block: &ThreadBlock { thread: neighbour, ..block.clone() }, mask, ..self.clone() };
        let first_thread = primitives.first_lane(e.round_down(thread, plan.warp));
        let of_warp = e.offset(start, Scalar::U8, e.mul(first_thread, WIDE_BYTES));
        fetch.copy_or_store(tile, start, || {
            for chunk in fetch.chunks(fetch.block) {
                let (to, offset) =
                    (e.field(of_warp, tile.offset(chunk.position) as usize), fetch.offset(chunk));
                e.if_then(fetch.exists(chunk), || {
                    primitives.load_direct(e, to, self.base, offset, fetch.is_live(chunk))
                });
            }
        });
    }

    /// Loads this thread's chunks into registers, as words.
    pub fn load(&self) -> Vec<Val<'c>> {
        let load = |&chunk: &Chunk<'c>| {
            self.block.primitives.load_or_zero(self.e, self.base, self.offset(chunk), self.is_live(chunk))
        };
        self.by_chunks_or_lanes(|by_chunks| match by_chunks {
            true => self.chunks(self.block).iter().map(load).collect(),
            false => self.load_lanes(),
        })
    }

    fn by_chunks_or_lanes(&self, mut build: impl FnMut(bool) -> Vec<Val<'c>>) -> Vec<Val<'c>> {
        if self.is_whole { build(true) } else { self.e.choose(self.e.likely(self.moves_by_chunks()), build) }
    }

    /// Whether each of this thread's chunks is aligned, and either all live or all dead.
    fn moves_by_chunks(&self) -> Val<'c> {
        let (e, bytes) = (self.e, self.element.bytes());
        let lengths = e.mul(e.or(e.resize(self.stride, 32), self.live[1]), bytes);
        let is_aligned = e.eq(e.and(e.or(e.resize(e.address(self.base), 32), lengths), WIDE_BYTES - 1), 0);
        let is_near =
            e.ult(self.stride, WHOLE_FETCH_SPAN / u64::from(bytes) / u64::from(self.shape.rows + 1));
        let chunks = self.mask.iter().flat_map(|mask| mask.chunks(self.width() as usize));
        let agrees = chunks.flat_map(|lanes| lanes[1..].iter().map(|&lane| e.eq(lane, lanes[0])));
        agrees.fold(e.and(is_aligned, is_near), |all, agrees| e.and(all, agrees))
    }

    fn copy_chunks(&self, tile: &SharedTile, start: Val<'c>) {
        let (e, to) = (self.e, tile.addresses(self.block, start, &self.layout.threads, None));
        for chunk in self.chunks(self.block) {
            let from = e.offset(self.base, Scalar::U8, e.resize(self.offset(chunk), 64));
            self.block.primitives.copy_async(
                to(chunk.position),
                from,
                WIDE_BYTES,
                self.is_live(chunk),
                self.exists(chunk),
            );
        }
    }

    /// Loads one lane of every chunk in each iteration of a loop. Each lane enters its chunk at the far end.
    fn load_lanes(&self) -> Vec<Val<'c>> {
        let (e, block, width, bytes) = (self.e, &self.block.unhoisted(), self.width(), self.element.bytes());
        let (chunks, lane_ty) = (self.chunks(block), e.int(8 * bytes));
        let (ty, words) = (e.vector(lane_ty, width), e.vector(e.int(32), WIDE_BYTES / 4));
        let wanted = |chunk: &Chunk<'c>| match &self.mask {
            Some(mask) => pack_bits(e, &mask[chunk.register..][..width as usize]),
            None => e.u32(u32::MAX),
        };
        let wanted = chunks.iter().map(wanted).collect_vec();
        e.fold_range([0, width, 1], vec![words.const_zero(); chunks.len()], |lane, loaded| {
            let load = |(&Chunk { row, col, .. }, &wanted): (&Chunk<'c>, &Val<'c>)| {
                let (col, is_wanted) = (e.add(col, lane), e.ne(e.and(wanted, e.shl(e.u32(1), lane)), 0));
                let load = || {
                    e.bitcast(
                        block.primitives.load(self.source(row, col), bytes, LoadCache::Default),
                        lane_ty,
                    )
                };
                e.or_zero(e.and(self.is_inside(row, col), is_wanted), lane_ty, load)
            };
            let lanes = chunks.iter().zip(&wanted).map(load).collect_vec();
            let shift = |(old, lane)| {
                e.bitcast(e.shuffle(e.bitcast(old, ty), e.splat(lane, width), 1..=width), words)
            };
            loaded.into_iter().zip(lanes).map(shift).collect()
        })
    }

    fn width(&self) -> u32 {
        WIDE_BYTES / self.element.bytes()
    }

    fn chunks(&self, block: &ThreadBlock<'_, 'c>) -> Vec<Chunk<'c>> {
        let (e, Layout { registers, threads }) = (self.e, &self.layout);
        let [row, col] = row_and_col(e, apply(e, threads, block.thread));
        let chunk = |register: u32| {
            let position = registers.apply(register);
            let [down, across] = split(position);
            Chunk { register: register as usize, position, row: e.add(row, down), col: e.add(col, across) }
        };
        (0..registers.size()).step_by(self.width() as usize).map(chunk).collect()
    }

    /// The distance from the base to a chunk, as an `i32` of bytes.
    fn offset(&self, Chunk { row, col, .. }: Chunk<'c>) -> Val<'c> {
        let e = self.e;
        e.mul(e.add(e.mul(row, e.resize(self.stride, 32)), col), self.element.bytes())
    }

    fn source(&self, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        let e = self.e;
        e.offset(self.base, self.element, e.add(e.mul(e.resize(row, 64), self.stride), e.resize(col, 64)))
    }

    fn is_inside(&self, row: Val<'c>, col: Val<'c>) -> Val<'c> {
        self.e.and(self.e.ult(row, self.live[0]), self.e.ult(col, self.live[1]))
    }

    /// Whether a chunk is part of the tile. A small tile leaves some threads without one.
    fn exists(&self, chunk: Chunk<'c>) -> Val<'c> {
        let has_spare_threads = !is_inside(self.layout.threads.span(), self.shape);
        if has_spare_threads { self.e.ult(chunk.row, self.shape.rows) } else { self.e.bool(true) }
    }

    /// Whether a chunk is live, in a copy that moves by chunks.
    fn is_live(&self, Chunk { register, row, col, .. }: Chunk<'c>) -> Val<'c> {
        let inside = self.is_inside(row, col);
        self.mask.as_ref().map_or(inside, |mask| self.e.and(inside, mask[register]))
    }
}

/// The `mask` of another `thread` of this warp.
fn mask_of_thread<'c>(block: &ThreadBlock<'_, 'c>, mask: &[Val<'c>], thread: Val<'c>) -> Vec<Val<'c>> {
    let (e, lane) = (block.e, block.e.and(thread, block.plan.warp - 1));
    let shuffle = |lanes: &[Val<'c>]| {
        let word = block.primitives.shuffle_from(pack_bits(e, lanes), lane);
        (0..lanes.len()).map(move |bit| e.ne(e.and(word, 1_u32 << bit), 0))
    };
    mask.chunks(u32::BITS as usize).flat_map(shuffle).collect()
}

/// The `i32` whose low bits are these booleans.
fn pack_bits<'c>(e: &Emitter<'c>, bits: &[Val<'c>]) -> Val<'c> {
    bits.iter().zip(0_u32..).fold(e.u32(0), |word, (&bit, place)| e.or(word, e.shl(e.resize(bit, 32), place)))
}

/// Stores the `words` that [`Fetch::load`] returned.
pub fn store<'c>(
    block: &ThreadBlock<'_, 'c>,
    tile: &SharedTile,
    start: Val<'c>,
    (shape, layout): (Shape, &Layout),
    words: &[Val<'c>],
) {
    let (e, element) = (block.e, tile.element);
    let ty = e.vector(e.stored_ty(element), WIDE_BYTES / element.bytes());
    let lanes = words.iter().flat_map(|&word| e.lanes(e.loaded(element, e.bitcast(word, ty)))).collect();
    tile.store(block, start, &Share { element, shape, layout: layout.clone(), lanes }, e.u32(0));
}
