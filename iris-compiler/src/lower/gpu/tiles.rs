//! Where a thread keeps its share of each tile, and how it walks over it.

use super::Lowering;
use super::layout::{Layout, WIDE_BYTES};
use crate::ir::{Live, Scalar, Value};
use crate::lower::emit::{Ty, Val, lanes_of};
use crate::lower::program::Program;

/// The most rounds whose loads are in flight together, for a tile in registers and for one in memory.
const UNROLLED_BATCH: u32 = 8;
const LOOPED_BATCH: u32 = 4;

/// One vector for each round.
#[derive(Clone)]
pub(super) enum Chunks<'c> {
    Registers(Vec<Val<'c>>),
    /// The address of an array in the thread's own memory.
    Memory(Val<'c>),
}

/// The number of a round, which is known at compile time for a tile in registers.
#[derive(Clone, Copy)]
pub(super) enum Index<'c> {
    Fixed(u32),
    Counted(Val<'c>),
}

/// This thread's chunk in one round. Positions are `i32`, and lie outside the tile if there is no such chunk.
#[derive(Clone, Copy)]
pub(super) struct Round<'c> {
    pub layout: Layout,
    pub index: Index<'c>,
    pub chunk: Val<'c>,
    pub row: Val<'c>,
    /// That of its first lane.
    pub col: Val<'c>,
    /// `None` if every thread has a chunk.
    pub exists: Option<Val<'c>>,
}

/// How many rounds to take at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Batch {
    /// As many as hide the latency of memory.
    Several,
    /// As few as make the least code.
    Compact,
}

impl<'c> Lowering<'_, 'c> {
    /// Builds `body` for all the rounds of `layout`, some at a time.
    pub(super) fn for_batches(&self, layout: Layout, batch: Batch, mut body: impl FnMut(&[Round<'c>])) {
        let (e, mut thread) = (self.e, self.thread);
        if self.plan.is_product(layout.shape) {
            // Or every round's position would be hoisted out of the loops around it, into registers that the sums need.
            thread = e.and(self.primitives.hide(thread), e.u32(layout.threads - 1));
        }
        if layout.in_registers {
            let round = |index| self.round(thread, layout, Index::Fixed(index), index + 1);
            let rounds: Vec<_> = (0..layout.rounds()).map(round).collect();
            return rounds.chunks(UNROLLED_BATCH as usize).for_each(body);
        }
        let step = if batch == Batch::Several { LOOPED_BATCH } else { 1 };
        let end = layout.rounds().next_multiple_of(step);
        e.for_range(e.u32(0), e.u32(end), e.u32(step), |first| {
            let round = |index| {
                self.round(thread, layout, Index::Counted(e.add(first, e.u32(index))), end - step + index + 1)
            };
            body(&(0..step).map(round).collect::<Vec<_>>());
        });
    }

    pub(super) fn for_rounds(&self, layout: Layout, mut body: impl FnMut(Round<'c>)) {
        self.for_batches(layout, Batch::Compact, |rounds| rounds.iter().copied().for_each(&mut body));
    }

    /// The round of that `index`, which is below `bound`.
    fn round(&self, thread: Val<'c>, layout: Layout, index: Index<'c>, bound: u32) -> Round<'c> {
        let (e, Layout { shape, width, threads, .. }) = (self.e, layout);
        let chunk = e.add(thread, e.mul(self.number(index), e.u32(threads)));
        let per_row = e.u32(shape.cols / width);
        let (row, in_row) = if shape.rows == 1 {
            (e.u32(0), chunk)
        } else {
            (e.udiv(chunk, per_row), e.urem(chunk, per_row))
        };
        let exists = (bound * threads > layout.chunks()).then(|| e.ult(chunk, e.u32(layout.chunks())));
        Round { layout, index, chunk, row, col: e.mul(in_row, e.u32(width)), exists }
    }

    pub(super) fn number(&self, index: Index<'c>) -> Val<'c> {
        match index {
            Index::Fixed(index) => self.e.u32(index),
            Index::Counted(index) => index,
        }
    }

    /// The column of each lane of the chunk.
    pub(super) fn columns(&self, round: Round<'c>) -> Val<'c> {
        self.e.add(round.col, self.e.const_vector(self.e.int(32), 0..round.layout.width.into()))
    }

    /// Whether each lane of the chunk is in the first `rows` rows and `cols` columns.
    pub(super) fn within(&self, cx: &Program<'_, 'c>, round: Round<'c>, rows: Value, cols: Value) -> Val<'c> {
        let (e, shape) = (self.e, round.layout.shape);
        let limit = |count, most: u32| e.resize(e.umin(cx.scalar(count), u64::from(most)), 32);
        e.and(e.ult(self.columns(round), limit(cols, shape.cols)), e.ult(round.row, limit(rows, shape.rows)))
    }

    /// Whether each lane of the chunk is live, given its part of the mask.
    pub(super) fn live(&self, cx: &Program<'_, 'c>, round: Round<'c>, live: Live, mask: Val<'c>) -> Val<'c> {
        self.e.and(self.within(cx, round, live.rows, live.cols), mask)
    }

    /// Whether any lane is true.
    pub(super) fn any(&self, lanes: Val<'c>) -> Val<'c> {
        let (e, count) = (self.e, lanes_of(lanes.get_type()).unwrap_or(1));
        (0..count).fold(e.bool(false), |any, lane| e.or(any, e.extract(lanes, e.u32(lane))))
    }

    /// The chunk of a tile, or of the tile that a scalar stands for.
    pub(super) fn read(&self, cx: &Program<'_, 'c>, value: Value, round: Round<'c>) -> Val<'c> {
        let (e, scalar, width) = (self.e, cx.scalar_of(value), round.layout.width);
        if !cx.is_tile(value) {
            return e.splat(cx.scalar(value), width);
        }
        match self.tiles.borrow().get(&value) {
            Some(chunks) => self.get(chunks, scalar, width, round.index),
            None => {
                e.unexpected(format!("{value:?}, which is no tile in scope"), e.vector(e.ty(scalar), width))
            }
        }
    }

    pub(super) fn write(&self, cx: &Program<'_, 'c>, tile: Value, round: Round<'c>, chunk: Val<'c>) {
        let (scalar, mut tiles) = (cx.scalar_of(tile), self.tiles.borrow_mut());
        let chunks = tiles.entry(tile).or_insert_with(|| self.allocate(scalar, round.layout));
        self.set(chunks, scalar, round.index, self.e.splat(chunk, round.layout.width));
    }

    /// Room for a tile whose lanes are not set yet.
    pub(super) fn allocate(&self, scalar: Scalar, layout: Layout) -> Chunks<'c> {
        let e = self.e;
        if layout.in_registers {
            let unset = e.vector(e.ty(scalar), layout.width).const_zero();
            return Chunks::Registers(vec![unset; layout.rounds() as usize]);
        }
        let (rounds, bytes) = (layout.rounds().next_multiple_of(LOOPED_BATCH), layout.width * scalar.bytes());
        Chunks::Memory(self.variable(rounds * bytes))
    }

    pub(super) fn get(&self, chunks: &Chunks<'c>, scalar: Scalar, width: u32, index: Index<'c>) -> Val<'c> {
        let e = self.e;
        match (chunks, index) {
            (Chunks::Registers(registers), Index::Fixed(index)) => registers[index as usize],
            (Chunks::Memory(array), _) => self.load_chunk(*array, self.number(index), scalar, width),
            _ => e.unexpected("a loop over registers", e.vector(e.ty(scalar), width)),
        }
    }

    pub(super) fn set(&self, chunks: &mut Chunks<'c>, scalar: Scalar, index: Index<'c>, chunk: Val<'c>) {
        match (chunks, index) {
            (Chunks::Registers(registers), Index::Fixed(index)) => registers[index as usize] = chunk,
            (Chunks::Memory(array), _) => self.store_chunk(*array, self.number(index), scalar, chunk),
            _ => {
                self.e.unexpected("a loop over registers", chunk.get_type());
            }
        }
    }

    /// Reads from an array of chunks in private or shared memory.
    pub(super) fn load_chunk(&self, array: Val<'c>, index: Val<'c>, scalar: Scalar, width: u32) -> Val<'c> {
        let (e, bytes) = (self.e, width * scalar.bytes());
        let ty = e.vector(e.stored_ty(scalar), width);
        let address = e.offset(array, e.int(8), e.mul(index, e.u32(bytes)));
        e.loaded(scalar, e.bitcast(e.load(self.packed(ty), address, bytes.min(WIDE_BYTES)), ty))
    }

    pub(super) fn store_chunk(&self, array: Val<'c>, index: Val<'c>, scalar: Scalar, chunk: Val<'c>) {
        let (e, bytes) = (self.e, lanes_of(chunk.get_type()).unwrap_or(1) * scalar.bytes());
        let address = e.offset(array, e.int(8), e.mul(index, e.u32(bytes)));
        e.store(address, self.pack(e.stored(scalar, chunk)), bytes.min(WIDE_BYTES));
    }

    /// Narrow lanes cross between blocks as whole words, or LLVM would give each a register of its own.
    fn packed(&self, ty: Ty<'c>) -> Ty<'c> {
        let Ty::VectorType(vector) = ty else { return ty };
        let Ty::IntType(lane) = vector.get_element_type() else { return ty };
        let bits = lane.get_bit_width() * vector.get_size();
        if matches!(lane.get_bit_width(), 8 | 16) && bits >= 32 {
            self.e.vector(self.e.int(32), bits / 32)
        } else {
            ty
        }
    }

    pub(super) fn pack(&self, chunk: Val<'c>) -> Val<'c> {
        self.e.bitcast(chunk, self.packed(chunk.get_type()))
    }

    fn layout_of(&self, cx: &Program<'_, 'c>, tile: Value) -> Option<Layout> {
        cx.kernel.type_of(tile).shape.map(|shape| self.plan.layout(shape))
    }

    /// The registers that carry each `(tile, source)` over a jump. Tiles in memory have none.
    pub(super) fn registers(&self, cx: &Program<'_, 'c>, moves: &[(Value, Value)]) -> Vec<Val<'c>> {
        let mut registers = Vec::new();
        for &(tile, source) in moves {
            if let Some(layout) = self.layout_of(cx, tile).filter(|layout| layout.in_registers) {
                self.for_rounds(layout, |round| registers.push(self.pack(self.read(cx, source, round))));
            }
        }
        registers
    }

    /// Defines `tiles` from what [`Lowering::registers`] gave.
    pub(super) fn adopt(&self, cx: &Program<'_, 'c>, tiles: &[Value], registers: Vec<Val<'c>>) {
        let (e, mut registers) = (self.e, registers.into_iter());
        for &tile in tiles {
            if let Some(layout) = self.layout_of(cx, tile).filter(|layout| layout.in_registers) {
                let ty = e.vector(e.ty(cx.scalar_of(tile)), layout.width);
                let chunks =
                    registers.by_ref().take(layout.rounds() as usize).map(|chunk| e.bitcast(chunk, ty));
                self.tiles.borrow_mut().insert(tile, Chunks::Registers(chunks.collect()));
            }
        }
    }

    /// Sets each tile that is in memory to its source, all at once.
    pub(super) fn copy_in_memory(&self, cx: &Program<'_, 'c>, moves: &[(Value, Value)]) {
        let mut left: Vec<_> = moves.iter().filter(|(tile, source)| tile != source).collect();
        while let Some(&&(first, _)) = left.first() {
            let shape = |tile| cx.kernel.type_of(tile).shape;
            let alike: Vec<_> = left.extract_if(.., |(tile, _)| shape(*tile) == shape(first)).collect();
            let Some(layout) = self.layout_of(cx, first).filter(|layout| !layout.in_registers) else {
                continue;
            };
            self.for_rounds(layout, |round| {
                let chunks: Vec<_> = alike.iter().map(|(_, source)| self.read(cx, *source, round)).collect();
                alike.iter().zip(chunks).for_each(|((tile, _), chunk)| self.write(cx, *tile, round, chunk));
            });
        }
    }
}
