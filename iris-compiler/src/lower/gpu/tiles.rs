//! Keeps each thread's share of every tile, and builds the loops over a share.
//!
//! A share is cut into *chunks* of adjacent lanes, each of which is one LLVM vector. A thread works on one chunk in each
//! *round*.

use std::cell::RefCell;
use std::collections::HashMap;

use super::assign::Layouts;
use super::block::ThreadBlock;
use super::chunk::{ChunkArray, pack};
use super::plan::{KernelPlan, WIDE_BYTES};
use super::share::{Share, apply, row_and_col};
use crate::ir::{Live, Scalar, Shape, Value};
use crate::layout::{Layout, is_inside};
use crate::lower::{Emitter, Program, Val, reject};

/// The most rounds whose loads are in flight together, for a tile in registers and for one in memory.
const UNROLLED_BATCH: usize = 8;
const LOOPED_BATCH: u32 = 4;

/// How the threads hold a tile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distribution {
    pub shape: Shape,
    pub layout: Layout,
    /// The lanes in a chunk: a power of two that divides a row.
    pub width: u32,
    /// Whether the rounds are unrolled. If not, a thread keeps its chunks in memory.
    pub in_registers: bool,
}

/// A thread's share of one tile: one chunk for each round.
#[derive(Clone)]
enum Chunks<'c> {
    Registers(Vec<Val<'c>>),
    Memory(ChunkArray<'c>),
}

/// This thread's chunk in one round. Positions are `i32`s, and lie outside the tile if the chunk is padding.
#[derive(Clone, Copy)]
pub struct Round<'c> {
    pub shape: Shape,
    pub width: u32,
    /// The number of the round. It is a constant for a tile in registers.
    pub index: Val<'c>,
    /// The position of the chunk's first lane.
    pub row: Val<'c>,
    pub col: Val<'c>,
    /// Whether the chunk lies inside the tile, or `None` if every thread's does.
    pub exists: Option<Val<'c>>,
}

/// How many rounds an iteration takes, in a loop over a tile in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Batch {
    /// Enough to hide the latency of memory.
    Several,
    /// One, which makes the least code.
    Compact,
}

pub struct Tiles<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub cx: &'a Program<'a, 'c>,
    pub block: &'a ThreadBlock<'a, 'c>,
    pub layouts: &'a Layouts,
    shares: RefCell<HashMap<Value, Chunks<'c>>>,
}

impl Distribution {
    pub fn new(plan: &KernelPlan, shape: Shape, layout: Layout) -> Self {
        let width = layout.run_length().min(1 << shape.cols.trailing_zeros()).min(WIDE_BYTES);
        Self { shape, width, in_registers: plan.fits_registers(shape, &layout), layout }
    }

    /// The distribution in which neighbouring threads take neighbouring lanes. No tile is kept in it.
    pub fn lane_by_lane(plan: &KernelPlan, shape: Shape) -> Self {
        Self { shape, layout: plan.blocked_by(shape, std::iter::empty()), width: 1, in_registers: false }
    }

    pub fn rounds(&self) -> u32 {
        self.layout.registers.size() / self.width
    }

    /// The position of the first thread's chunk in a round.
    fn position(&self, round: u32) -> u32 {
        self.layout.registers.apply(round * self.width)
    }

    /// The rounds in which some thread has more than padding.
    fn live_rounds(&self) -> impl DoubleEndedIterator<Item = u32> {
        (0..self.rounds()).filter(|&round| is_inside(self.position(round), self.shape))
    }

    /// A round whose chunk is at the sum of two `positions`: the thread's, and one that has only bits of `reach`.
    fn round<'c>(&self, e: &Emitter<'c>, index: Val<'c>, positions: [Val<'c>; 2], reach: u32) -> Round<'c> {
        let (&Self { shape, width, .. }, [[row, col], [down, across]]) =
            (self, positions.map(|it| row_and_col(e, it)));
        let (row, col) = (e.add(row, down), e.add(col, across));
        let exists = (!is_inside(reach | self.layout.threads.span(), shape))
            .then(|| e.and(e.ult(row, shape.rows), e.ult(col, shape.cols)));
        Round { shape, width, index, row, col, exists }
    }

    /// Round `index` of the thread whose first lane has the position `first`.
    fn unrolled_round<'c>(&self, e: &Emitter<'c>, first: Val<'c>, index: u32) -> Round<'c> {
        self.round(e, e.u32(index), [first, e.u32(self.position(index))], self.position(index))
    }

    /// How many rounds a loop takes, and how many of them in each iteration.
    fn looped_rounds(&self, batch: Batch) -> [u32; 2] {
        let step = if batch == Batch::Several { LOOPED_BATCH.min(self.rounds()) } else { 1 };
        [self.live_rounds().next_back().map_or(0, |last| last + 1).next_multiple_of(step), step]
    }
}

impl<'c> Chunks<'c> {
    /// Room for a tile whose lanes are not set yet.
    fn new(block: &ThreadBlock<'_, 'c>, element: Scalar, distribution: &Distribution) -> Self {
        let width = distribution.width;
        if distribution.in_registers {
            let unset = block.e.vector(block.e.ty(element), width).const_zero();
            return Self::Registers(vec![unset; distribution.rounds() as usize]);
        }
        let [rounds, _] = distribution.looped_rounds(Batch::Several);
        Self::Memory(ChunkArray {
            start: block.private_memory(rounds * width * element.bytes()),
            element,
            width,
        })
    }

    fn get(&self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        match *self {
            Self::Registers(ref registers) => registers[register_number(index)],
            Self::Memory(array) => array.get(e, index),
        }
    }

    fn set(&mut self, e: &Emitter<'c>, index: Val<'c>, chunk: Val<'c>) {
        match *self {
            Self::Registers(ref mut registers) => registers[register_number(index)] = chunk,
            Self::Memory(array) => array.set(e, index, chunk),
        }
    }
}

fn register_number(index: Val<'_>) -> usize {
    let number = index.into_int_value().get_zero_extended_constant();
    number.unwrap_or_else(|| reject("a loop over registers")) as usize
}

impl<'c> Round<'c> {
    /// The column of each lane of the chunk.
    pub fn columns(self, e: &Emitter<'c>) -> Val<'c> {
        e.add(self.col, e.const_vector(32, 0..self.width))
    }

    /// Whether each lane of the chunk is in the first `rows` rows and `cols` columns.
    pub fn within(self, cx: &Program<'_, 'c>, rows: Value, cols: Value) -> Val<'c> {
        let (e, shape) = (cx.e, self.shape);
        let limit = |count, most: u32| e.resize(e.umin(cx.scalar(count), most), 32);
        e.and(e.ult(self.columns(e), limit(cols, shape.cols)), e.ult(self.row, limit(rows, shape.rows)))
    }

    /// Whether each lane of the chunk is live. `mask` is the chunk of `live.mask`.
    pub fn live(self, cx: &Program<'_, 'c>, live: Live, mask: Val<'c>) -> Val<'c> {
        cx.e.and(self.within(cx, live.rows, live.cols), mask)
    }
}

impl<'a, 'c> Tiles<'a, 'c> {
    pub fn new(cx: &'a Program<'a, 'c>, block: &'a ThreadBlock<'a, 'c>, layouts: &'a Layouts) -> Self {
        Self { e: cx.e, cx, block, layouts, shares: RefCell::default() }
    }

    pub fn distribution(&self, tile: Value) -> Distribution {
        Distribution::new(self.block.plan, self.cx.shape_of(tile), self.layouts[&tile].clone())
    }

    /// The distribution of the accesses of `shape`.
    pub fn blocked(&self, shape: Shape) -> Distribution {
        Distribution::new(self.block.plan, shape, self.block.plan.blocked(shape))
    }

    /// Builds `body` for all the rounds of `distribution`, a batch at a time.
    pub fn for_batches(&self, distribution: &Distribution, batch: Batch, mut body: impl FnMut(&[Round<'c>])) {
        let (e, plan, &Distribution { shape, ref layout, width, .. }) =
            (self.e, self.block.plan, distribution);
        let is_epilogue = plan.products.has_shape(shape) && *layout == plan.blocked(shape);
        // A kernel that multiplies and waits loops over its products, and they need the registers.
        let is_between_products = plan.waits && !plan.products.dots.is_empty();
        let thread = if is_epilogue || is_between_products || plan.is_short_of_registers() {
            self.block.unhoisted().thread
        } else {
            self.block.thread
        };
        let first = apply(e, &layout.threads, thread);
        if distribution.in_registers {
            let rounds = distribution.live_rounds().map(|index| distribution.unrolled_round(e, first, index));
            return Vec::from_iter(rounds).chunks(UNROLLED_BATCH).for_each(body);
        }
        let [end, step] = distribution.looped_rounds(batch);
        let looped = |index| {
            let position = apply(e, &layout.registers, e.mul(index, width));
            distribution.round(e, index, [first, position], layout.registers.span())
        };
        e.for_range(e.u32(0), end, step, |first| {
            body(&Vec::from_iter((0..step).map(|index| looped(e.add(first, index)))));
        });
    }

    /// The round of a tile in memory whose number is known only at run time. One that is all padding reads another's
    /// chunk, since it has none.
    pub fn round_at(&self, distribution: &Distribution, index: Val<'c>) -> Round<'c> {
        let (e, Distribution { layout, width, .. }) = (self.e, distribution);
        let positions =
            [apply(e, &layout.threads, self.block.thread), apply(e, &layout.registers, e.mul(index, *width))];
        let [end, _] = distribution.looped_rounds(Batch::Compact);
        distribution.round(e, e.umin(index, end - 1), positions, layout.registers.span())
    }

    /// One round of a tile in registers. `None` if it is all padding.
    pub fn unrolled_round(&self, distribution: &Distribution, index: u32) -> Option<Round<'c>> {
        let first = apply(self.e, &distribution.layout.threads, self.block.thread);
        is_inside(distribution.position(index), distribution.shape)
            .then(|| distribution.unrolled_round(self.e, first, index))
    }

    pub fn for_rounds(&self, distribution: &Distribution, mut body: impl FnMut(Round<'c>)) {
        self.for_batches(distribution, Batch::Compact, |rounds| rounds.iter().copied().for_each(&mut body));
    }

    /// The chunk of `value` in `round`. A scalar stands for a tile that has it in every lane.
    pub fn read(&self, value: Value, round: Round<'c>) -> Val<'c> {
        self.chunk(value, round.index, round.width)
    }

    fn chunk(&self, value: Value, index: Val<'c>, width: u32) -> Val<'c> {
        match self.shares.borrow().get(&value) {
            Some(chunks) => chunks.get(self.e, index),
            None => self.e.splat(self.cx.scalar(value), width),
        }
    }

    pub fn write(&self, tile: Value, round: Round<'c>, chunk: Val<'c>) {
        self.set_chunk(tile, round.index, self.e.splat(chunk, round.width));
    }

    fn set_chunk(&self, tile: Value, index: Val<'c>, chunk: Val<'c>) {
        let new = || Chunks::new(self.block, self.cx.element_of(tile), &self.distribution(tile));
        self.shares.borrow_mut().entry(tile).or_insert_with(new).set(self.e, index, chunk);
    }

    /// All of this thread's lanes of `value`. A scalar stands for a tile of `shape` in the layout `of_scalar`.
    pub fn share(&self, value: Value, shape: Shape, of_scalar: impl FnOnce() -> Layout) -> Share<'c> {
        let (e, element) = (self.e, self.cx.element_of(value));
        if !self.cx.is_tile(value) {
            let layout = of_scalar();
            let lanes = vec![self.cx.scalar(value); layout.registers.size() as usize];
            return Share { element, shape, layout, lanes };
        }
        let distribution @ Distribution { width, .. } = &self.distribution(value);
        let mut lanes = vec![e.ty(element).const_zero(); distribution.layout.registers.size() as usize];
        for round in distribution.live_rounds() {
            let (chunk, first) = (self.chunk(value, e.u32(round), *width), (round * width) as usize);
            lanes[first..][..*width as usize].copy_from_slice(&e.lanes(chunk));
        }
        Share { element, shape, layout: distribution.layout.clone(), lanes }
    }

    /// Defines `tile` from one lane for each register of its layout.
    pub fn define(&self, tile: Value, lanes: &[Val<'c>]) {
        let distribution @ &Distribution { width, .. } = &self.distribution(tile);
        for round in distribution.live_rounds() {
            let chunk = self.e.gather(&lanes[(round * width) as usize..][..width as usize]);
            self.set_chunk(tile, self.e.u32(round), chunk);
        }
    }

    /// The distribution of `tile`, if it is kept in registers.
    fn in_registers(&self, tile: Value) -> Option<Distribution> {
        Some(self.distribution(tile)).filter(|distribution| distribution.in_registers)
    }

    /// The registers that carry each `(tile, source)` over a jump. Tiles in memory need none.
    pub fn send(&self, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let (e, mut registers) = (self.e, Vec::new());
        for (distribution, source) in moves.iter().filter_map(|it| Some((self.in_registers(it.0)?, it.1))) {
            let chunk = |round| pack(e, self.chunk(source, e.u32(round), distribution.width));
            registers.extend(distribution.live_rounds().map(chunk));
        }
        registers
    }

    /// Defines `tiles` from the registers that [`send`](Self::send) returned.
    pub fn receive(&self, tiles: &[Value], registers: Vec<Val<'c>>) {
        let (e, mut registers) = (self.e, registers.into_iter());
        for (tile, distribution) in tiles.iter().filter_map(|&tile| Some((tile, self.in_registers(tile)?))) {
            let ty = e.vector(e.ty(self.cx.element_of(tile)), distribution.width);
            for (round, chunk) in distribution.live_rounds().zip(registers.by_ref()) {
                self.set_chunk(tile, e.u32(round), e.bitcast(chunk, ty));
            }
        }
    }

    /// Assigns in parallel each `(tile, source)` whose tile is in memory.
    pub fn assign_in_memory(&self, moves: &[(Value, Value)]) {
        let needs_copy =
            |&(tile, source): &(Value, Value)| tile != source && self.in_registers(tile).is_none();
        let mut left: Vec<_> = moves.iter().copied().filter(needs_copy).collect();
        while let Some(shape) = left.first().map(|&(tile, _)| self.cx.shape_of(tile)) {
            let alike: Vec<_> = left.extract_if(.., |(tile, _)| self.cx.shape_of(*tile) == shape).collect();
            self.for_rounds(&self.blocked(shape), |round| {
                let chunks: Vec<_> = alike.iter().map(|&(_, source)| self.read(source, round)).collect();
                alike.iter().zip(chunks).for_each(|(&(tile, _), chunk)| self.write(tile, round, chunk));
            });
        }
    }
}
