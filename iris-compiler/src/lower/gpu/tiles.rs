//! Keeps each thread's share of every tile, and builds the loops over a share.

use std::cell::RefCell;
use std::collections::HashMap;

use super::block::ThreadBlock;
use super::layout::{Layout, WIDE_BYTES};
use crate::ir::{Live, Scalar, Shape, Value};
use crate::lower::vector::width_of;
use crate::lower::{Emitter, Program, Ty, Val, reject};

/// The most rounds whose loads are in flight together, for a tile in registers and for one in memory.
const UNROLLED_BATCH: u32 = 8;
const LOOPED_BATCH: u32 = 4;

/// A thread's share of one tile: one chunk for each round.
pub enum Chunks<'c> {
    Registers(Vec<Val<'c>>),
    Memory(ChunkArray<'c>),
}

/// This thread's chunk in one round. Positions are `i32`s, and lie outside the tile if the thread has no such chunk.
#[derive(Clone, Copy)]
pub struct Round<'c> {
    pub layout: Layout,
    /// The number of the round. It is a constant for a tile in registers.
    pub index: Val<'c>,
    /// The number of the chunk in the whole tile.
    pub chunk: Val<'c>,
    /// The position of the chunk's first lane.
    pub row: Val<'c>,
    pub col: Val<'c>,
    /// Whether this thread has a chunk, or `None` if every thread has.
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
    shares: RefCell<HashMap<Value, Chunks<'c>>>,
}

impl<'c> Chunks<'c> {
    /// Room for a tile whose lanes are not set yet.
    pub fn new(block: &ThreadBlock<'_, 'c>, element: Scalar, layout: Layout) -> Self {
        if layout.in_registers {
            let unset = block.e.vector(block.e.ty(element), layout.width).const_zero();
            return Self::Registers(vec![unset; layout.rounds() as usize]);
        }
        let lanes = layout.rounds().next_multiple_of(LOOPED_BATCH) * layout.width;
        let start = block.private_memory(lanes * element.bytes());
        Self::Memory(ChunkArray { start, element, width: layout.width })
    }

    pub fn get(&self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        match *self {
            Self::Registers(ref registers) => registers[register_number(index)],
            Self::Memory(array) => array.get(e, index),
        }
    }

    pub fn set(&mut self, e: &Emitter<'c>, index: Val<'c>, chunk: Val<'c>) {
        match *self {
            Self::Registers(ref mut registers) => registers[register_number(index)] = chunk,
            Self::Memory(array) => array.set(e, index, chunk),
        }
    }
}

/// The value of a round's index, if that is a constant.
pub fn constant_index(index: Val<'_>) -> Option<u32> {
    Some(index.into_int_value().get_zero_extended_constant()? as u32)
}

fn register_number(index: Val<'_>) -> usize {
    constant_index(index).unwrap_or_else(|| reject("a loop over registers")) as usize
}

impl<'c> Round<'c> {
    /// The column of each lane of the chunk.
    pub fn columns(self, e: &Emitter<'c>) -> Val<'c> {
        e.add(self.col, e.const_vector(32, 0..self.layout.width))
    }

    /// Whether each lane of the chunk is in the first `rows` rows and `cols` columns.
    pub fn within(self, cx: &Program<'_, 'c>, rows: Value, cols: Value) -> Val<'c> {
        let (e, shape) = (cx.e, self.layout.shape);
        let limit = |count, most: u32| e.resize(e.umin(cx.scalar(count), most), 32);
        e.and(e.ult(self.columns(e), limit(cols, shape.cols)), e.ult(self.row, limit(rows, shape.rows)))
    }

    /// Whether each lane of the chunk is live. `mask` is the chunk of `live.mask`.
    pub fn live(self, cx: &Program<'_, 'c>, live: Live, mask: Val<'c>) -> Val<'c> {
        cx.e.and(self.within(cx, live.rows, live.cols), mask)
    }
}

impl<'a, 'c> Tiles<'a, 'c> {
    pub fn new(cx: &'a Program<'a, 'c>, block: &'a ThreadBlock<'a, 'c>) -> Self {
        Self { e: cx.e, cx, block, shares: RefCell::default() }
    }

    pub fn layout(&self, shape: Shape) -> Layout {
        self.block.plan.layout(shape)
    }

    /// Builds `body` for all the rounds of `layout`, a batch at a time.
    pub fn for_batches(&self, layout: Layout, batch: Batch, mut body: impl FnMut(&[Round<'c>])) {
        let (e, mut thread, Layout { shape, width, threads, .. }) = (self.e, self.block.thread, layout);
        if self.block.plan.is_product(shape) {
            // LLVM would hoist every round's position out of the enclosing loops, into registers that the accumulator
            // needs.
            thread = e.and(self.block.primitives.opaque(thread), threads - 1);
        }
        // `index` is always below `bound`.
        let round = |index, bound: u32| {
            let (chunk, per_row) = (e.add(thread, e.mul(index, threads)), shape.cols / width);
            let [row, in_row] = if shape.rows == 1 {
                [e.u32(0), chunk]
            } else {
                [e.udiv(chunk, per_row), e.urem(chunk, per_row)]
            };
            let exists = (bound * threads > layout.chunks()).then(|| e.ult(chunk, layout.chunks()));
            Round { layout, index, chunk, row, col: e.mul(in_row, width), exists }
        };
        if layout.in_registers {
            let rounds: Vec<_> = (0..layout.rounds()).map(|index| round(e.u32(index), index + 1)).collect();
            return rounds.chunks(UNROLLED_BATCH as usize).for_each(body);
        }
        let step = if batch == Batch::Several { LOOPED_BATCH } else { 1 };
        let end = layout.rounds().next_multiple_of(step);
        e.for_range(e.u32(0), end, step, |first| {
            body(&Vec::from_iter((0..step).map(|index| round(e.add(first, index), end - step + index + 1))));
        });
    }

    pub fn for_rounds(&self, layout: Layout, mut body: impl FnMut(Round<'c>)) {
        self.for_batches(layout, Batch::Compact, |rounds| rounds.iter().copied().for_each(&mut body));
    }

    /// The chunk of `value` in `round`. A scalar stands for a tile that has it in every lane.
    pub fn read(&self, value: Value, round: Round<'c>) -> Val<'c> {
        match self.shares.borrow().get(&value) {
            Some(chunks) => chunks.get(self.e, round.index),
            None => self.e.splat(self.cx.scalar(value), round.layout.width),
        }
    }

    pub fn write(&self, tile: Value, round: Round<'c>, chunk: Val<'c>) {
        let (element, mut shares) = (self.cx.element_of(tile), self.shares.borrow_mut());
        let chunks = shares.entry(tile).or_insert_with(|| Chunks::new(self.block, element, round.layout));
        chunks.set(self.e, round.index, self.e.splat(chunk, round.layout.width));
    }

    /// The layout of `tile`, if it is kept in registers.
    fn register_layout(&self, tile: Value) -> Option<Layout> {
        Some(self.layout(self.cx.kernel.type_of(tile).shape?)).filter(|layout| layout.in_registers)
    }

    /// The registers that carry each `(tile, source)` over a jump. Tiles in memory need none.
    pub fn send(&self, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let mut registers = Vec::new();
        for (layout, source) in moves.iter().filter_map(|it| Some((self.register_layout(it.0)?, it.1))) {
            self.for_rounds(layout, |round| registers.push(pack(self.e, self.read(source, round))));
        }
        registers
    }

    /// Defines `tiles` from the registers that [`send`](Self::send) returned.
    pub fn receive(&self, tiles: &[Value], registers: Vec<Val<'c>>) {
        let (e, mut registers) = (self.e, registers.into_iter());
        for (tile, layout) in tiles.iter().filter_map(|&tile| Some((tile, self.register_layout(tile)?))) {
            let ty = e.vector(e.ty(self.cx.element_of(tile)), layout.width);
            let chunks = registers.by_ref().take(layout.rounds() as usize).map(|chunk| e.bitcast(chunk, ty));
            self.shares.borrow_mut().insert(tile, Chunks::Registers(chunks.collect()));
        }
    }

    /// Assigns in parallel each `(tile, source)` whose tile is in memory.
    pub fn assign_in_memory(&self, moves: &[(Value, Value)]) {
        let needs_copy =
            |&(tile, source): &(Value, Value)| tile != source && self.register_layout(tile).is_none();
        let mut left: Vec<_> = moves.iter().copied().filter(needs_copy).collect();
        while let Some(shape) = left.first().map(|&(tile, _)| self.cx.shape_of(tile)) {
            let alike: Vec<_> = left.extract_if(.., |(tile, _)| self.cx.shape_of(*tile) == shape).collect();
            self.for_rounds(self.layout(shape), |round| {
                let chunks: Vec<_> = alike.iter().map(|&(_, source)| self.read(source, round)).collect();
                alike.iter().zip(chunks).for_each(|(&(tile, _), chunk)| self.write(tile, round, chunk));
            });
        }
    }
}

/// An array of chunks, of `width` lanes each, in private or shared memory.
#[derive(Clone, Copy)]
pub struct ChunkArray<'c> {
    pub start: Val<'c>,
    pub element: Scalar,
    pub width: u32,
}

impl<'c> ChunkArray<'c> {
    pub fn get(self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        load_chunk(e, self.address(e, index), self.element, self.width)
    }

    pub fn set(self, e: &Emitter<'c>, index: Val<'c>, chunk: Val<'c>) {
        store_chunk(e, self.address(e, index), self.element, chunk);
    }

    fn address(self, e: &Emitter<'c>, index: Val<'c>) -> Val<'c> {
        e.offset(self.start, Scalar::U8, e.mul(index, self.width * self.element.bytes()))
    }
}

/// Loads an aligned chunk of `width` lanes from private or shared memory.
pub fn load_chunk<'c>(e: &Emitter<'c>, address: Val<'c>, element: Scalar, width: u32) -> Val<'c> {
    let (ty, align) = (e.vector(e.stored_ty(element), width), WIDE_BYTES.min(width * element.bytes()));
    e.loaded(element, e.bitcast(e.load(packed(e, ty), address, align), ty))
}

pub fn store_chunk<'c>(e: &Emitter<'c>, address: Val<'c>, element: Scalar, chunk: Val<'c>) {
    e.store(address, pack(e, e.stored(element, chunk)), WIDE_BYTES.min(width_of(chunk) * element.bytes()));
}

/// Packs narrow lanes into words. Across basic blocks, LLVM would otherwise give each lane a register of its own.
pub fn pack<'c>(e: &Emitter<'c>, chunk: Val<'c>) -> Val<'c> {
    e.bitcast(chunk, packed(e, chunk.get_type()))
}

fn packed<'c>(e: &Emitter<'c>, ty: Ty<'c>) -> Ty<'c> {
    let Ty::VectorType(vector) = ty else { return ty };
    let Ty::IntType(lane) = vector.get_element_type() else { return ty };
    let bits = lane.get_bit_width() * vector.get_size();
    if matches!(lane.get_bit_width(), 8 | 16) && bits >= 32 { e.vector(e.int(32), bits / 32) } else { ty }
}
