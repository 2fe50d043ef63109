//! Reduces a tile along an axis, or to a scalar.
//!
//! A reduction removes the bits of a position one at a time. A bit that selects a register costs only arithmetic, one
//! that selects a thread of the warp takes shuffles, and those that select the warp go through shared memory together.
//! A sum of floats must take the highest bit first, so that every target gives the same result. Any other reduction takes
//! the cheapest bits first.

use itertools::{Itertools, chain};

use super::block::ThreadBlock;
use super::chunk::ChunkArray;
use super::plan::{MAX_UNROLLED_LANES, WIDE_BYTES};
use super::share::{Share, apply};
use super::tiles::{Distribution, Round, Tiles};
use crate::ir::{Axis, Live, Scalar, Shape, Value};
use crate::layout::{
    COLS, Layout, LinearMap, ROWS, bits_for, col_bits, extent, is_inside, split, transposed,
};
use crate::lower::reducer::Reducer;
use crate::lower::{Val, reject};

/// How many bits a loop removes from a tile in memory. Few enough chunks are then left to unroll the rest.
const LOOPED_STEPS: usize = 3;

/// The layout in which a reduction along `axis` leaves its result, which is one row.
pub fn result_layout(source: &Layout, axis: Axis) -> Layout {
    source
        .then(|position| if axis == Axis::Cols { transposed(position & ROWS) } else { position & COLS })
        .without_copies()
}

/// Reduces a whole tile.
pub fn to_scalar<'c>(tiles: &Tiles<'_, 'c>, reducer: Reducer<'_, 'c>, shape: Shape, live: Live) -> Val<'c> {
    if reducer.is_ordered() && shape.rows > 1 && !shape.cols.is_power_of_two() {
        reject("a sum whose lanes' numbers do not follow their positions");
    }
    let (block, lane) = (tiles.block, reduce(tiles, reducer, shape, live, ROWS | COLS).lanes[0]);
    if !reducer.element.is_float() {
        return lane;
    }
    // Threads combine their operands in different orders, which can change the sign of a zero or the payload of a NaN.
    // A scalar must be the same in all of them.
    block.by_words(reducer.element, lane, |word| block.primitives.first_lane(word))
}

pub fn along<'c>(
    tiles: &Tiles<'_, 'c>,
    reducer: Reducer<'_, 'c>,
    (shape, live): (Shape, Live),
    axis: Axis,
    result: Value,
) {
    let line = match axis {
        Axis::Cols => reduce(tiles, reducer, shape, live, COLS).transposed(),
        Axis::Rows => reduce(tiles, reducer, shape, live, ROWS),
    };
    let line = Share { shape: tiles.cx.shape_of(result), ..line };
    tiles.define(result, &line.convert(tiles.block, tiles.layouts[&result].clone()).lanes);
}

/// Removes the bits of `axes` from the positions.
fn reduce<'c>(
    tiles: &Tiles<'_, 'c>,
    reducer: Reducer<'_, 'c>,
    shape: Shape,
    live: Live,
    axes: u32,
) -> Share<'c> {
    let block = tiles.block;
    let any_tile = [reducer.tile, live.mask].into_iter().find(|&value| tiles.cx.is_tile(value));
    let distribution = &any_tile.map_or_else(|| tiles.blocked(shape), |tile| tiles.distribution(tile));
    let Layout { registers, threads } = &distribution.layout;
    let mut bits = chain(registers.iter().rev(), threads.iter()).filter(|bit| bit & axes != 0).collect_vec();
    if reducer.is_ordered() {
        // Adding the identity is exact, so the bits of padding can come last.
        bits.sort_by_key(|&bit| (bit & extent(shape) == 0, std::cmp::Reverse(bit)));
    }
    let rounds = Rounds { tiles, reducer, distribution, live };
    let own = bits.iter().take_while(|&&bit| registers.invert(bit) != 0).count();
    let is_extreme = reducer.element == Scalar::F32 && !reducer.is_ordered();
    // With few lanes there is nothing to gain, and very many would not all fit in registers.
    let suits = own >= 2 && registers.size() <= MAX_UNROLLED_LANES;
    let tests_nans_once = is_extreme && suits && !block.plan.features.has_nan_maximum;
    let of_rounds = bits.iter().take_while(|&&bit| registers.invert(bit) >= distribution.width).count();
    let (first, bits) = bits.split_at(if tests_nans_once { own } else { of_rounds });
    let lanes = if tests_nans_once { rounds.extremes(first) } else { rounds.combine(first) };
    let layout = Layout::new(registers.iter().filter(|bit| !first.contains(bit)), threads.iter());

    // Padding now holds the identity, and counts as part of the tile. So the threads that hold it get the result too.
    let [rows, cols] = split(distribution.layout.span() | extent(shape)).map(|last| last + 1);
    let share = Share { element: reducer.element, shape: Shape { rows, cols }, layout, lanes };
    let mut partial = Partial { block, reducer, share };
    for done in 0..bits.len() {
        partial.remove(&bits[done..]);
    }
    partial.share
}

/// The first part of a reduction, which combines whole chunks. It goes depth first, so that few of them are in registers
/// at once.
struct Rounds<'a, 'c> {
    tiles: &'a Tiles<'a, 'c>,
    reducer: Reducer<'a, 'c>,
    distribution: &'a Distribution,
    live: Live,
}

impl<'c> Rounds<'_, 'c> {
    /// Removes `bits`, which select rounds, and returns the remaining lanes. Dead lanes count as the identity.
    fn combine(&self, bits: &[u32]) -> Vec<Val<'c>> {
        let (tiles @ &Tiles { e, cx, .. }, distribution) = (self.tiles, self.distribution);
        let Distribution { shape, ref layout, width, in_registers } = *distribution;
        let steps = bits.iter().map(|&bit| layout.registers.invert(bit) / width).collect_vec();
        let rounds = (0..distribution.rounds()).filter(|round| steps.iter().all(|step| round & step == 0));
        let unrolled = |is_full| {
            let chunk = |index| match tiles.unrolled_round(distribution, index) {
                Some(round) => self.chunk(round, is_full),
                None => e.splat(self.reducer.identity(), width),
            };
            rounds.clone().map(|round| self.tree(round, &steps, &chunk)).collect_vec()
        };
        let chunks = if !in_registers {
            let (first, rest) = steps.split_at(steps.len().min(LOOPED_STEPS));
            let chunk = self.combine_in_loop(first);
            rounds.clone().map(|round| self.tree(round, rest, &chunk)).collect()
        } else if is_inside(layout.span(), shape) {
            let [rows, cols] = [self.live.rows, self.live.cols].map(|count| cx.scalar(count));
            e.choose(e.likely(e.and(e.eq(rows, shape.rows), e.eq(cols, shape.cols))), unrolled)
        } else {
            unrolled(false)
        };
        chunks.into_iter().flat_map(|chunk| e.lanes(chunk)).collect()
    }

    /// Like [`combine`](Self::combine), for the `bits` of any registers, by way of [`Reducer::extreme`].
    fn extremes(&self, bits: &[u32]) -> Vec<Val<'c>> {
        let removed = self.distribution.layout.registers.invert(bits.iter().sum());
        let groups = (0..).map(|register| register & !removed).zip(self.combine(&[])).into_group_map();
        groups
            .into_iter()
            .sorted_by_key(|group| group.0)
            .map(|(_, lanes)| self.reducer.extreme(&lanes))
            .collect()
    }

    /// Takes the first `steps` of a tile in memory. Returns the function that reads what is left of a round.
    fn combine_in_loop(&self, steps: &[u32]) -> impl Fn(u32) -> Val<'c> {
        let (tiles @ &Tiles { e, block, .. }, distribution) = (self.tiles, self.distribution);
        let (element, width) = (self.reducer.element, distribution.width);
        let kept: LinearMap =
            col_bits(0..distribution.rounds().ilog2()).filter(|bit| !steps.contains(bit)).collect();
        let left =
            ChunkArray { start: block.private_memory(kept.size() * width * element.bytes()), element, width };
        e.for_range(e.u32(0), kept.size(), 1, |number| {
            let first = apply(e, &kept, number);
            let chunk = |offset| self.chunk(tiles.round_at(distribution, e.add(first, offset)), false);
            left.set(e, number, self.tree(0, steps, &chunk));
        });
        move |round| left.get(e, e.u32(kept.invert(round)))
    }

    /// Combines the `chunk`s of the rounds that differ from `round` by some of `steps`, the first step first.
    fn tree(&self, round: u32, steps: &[u32], chunk: &dyn Fn(u32) -> Val<'c>) -> Val<'c> {
        let [earlier @ .., last] = steps else { return chunk(round) };
        self.reducer.pair(self.tree(round, earlier, chunk), self.tree(round | last, earlier, chunk))
    }

    fn chunk(&self, round: Round<'c>, is_full: bool) -> Val<'c> {
        let (tiles @ &Tiles { e, cx, .. }, reducer) = (self.tiles, self.reducer);
        let mask = tiles.read(self.live.mask, round);
        let is_live = if is_full { mask } else { round.live(cx, self.live, mask) };
        e.select(is_live, tiles.read(reducer.tile, round), reducer.identity())
    }
}

/// A reduction in progress.
struct Partial<'a, 'c> {
    block: &'a ThreadBlock<'a, 'c>,
    reducer: Reducer<'a, 'c>,
    share: Share<'c>,
}

impl<'c> Partial<'_, 'c> {
    /// Removes the first of the bits that are `left`.
    fn remove(&mut self, left: &[u32]) {
        let (layout, bit) = (&self.share.layout, left[0]);
        let in_registers = layout.registers.span();
        match layout.threads.bases.iter().position(|&it| it == bit) {
            None => {
                let [low, high] = self.split(bit);
                self.share.lanes = low.into_iter().zip(high).map(|(a, b)| self.reducer.pair(a, b)).collect();
            }
            Some(place) if 1 << place < self.block.plan.warp => {
                self.remove_in_warp(place, left.iter().copied().find(|bit| bit & in_registers != 0))
            }
            Some(_) => {
                self.gather_warps(left);
                self.remove(left);
            }
        }
    }

    /// Takes `bit` out of the registers. Returns the lanes in which it was clear, and those in which it was set.
    fn split(&mut self, bit: u32) -> [Vec<Val<'c>>; 2] {
        let Share { layout, lanes, .. } = &mut self.share;
        let number = layout.registers.invert(bit);
        layout.registers.bases.retain(|&basis| basis != bit);
        [0, number].map(|half| {
            lanes
                .iter()
                .zip(0..)
                .filter(|(_, register)| register & number == half)
                .map(|(&lane, _)| lane)
                .collect()
        })
    }

    /// Combines the threads that differ in bit `place` of their numbers. If a bit of the registers is still to be
    /// removed, the two threads `divide` the work by it, which halves the shuffles.
    fn remove_in_warp(&mut self, place: usize, divide: Option<u32>) {
        let (block @ &ThreadBlock { e, .. }, reducer) = (self.block, self.reducer);
        let combine = |kept, sent| {
            reducer.pair(
                kept,
                block.by_words(reducer.element, sent, |word| block.primitives.shuffle(word, 1 << place)),
            )
        };
        self.share.lanes = match divide {
            None => self.share.lanes.iter().map(|&lane| combine(lane, lane)).collect(),
            Some(bit) => {
                let ([low, high], is_upper) = (self.split(bit), e.ne(e.and(block.thread, 1 << place), 0));
                let exchange =
                    |(low, high)| combine(e.select(is_upper, high, low), e.select(is_upper, low, high));
                low.into_iter().zip(high).map(exchange).collect()
            }
        };
        self.share.layout.threads.bases[place] = divide.unwrap_or(0);
    }

    /// Gives every warp all the lanes that differ in the bits that are `left`. Those that do not fit one wide load go to
    /// threads that would only hold copies.
    fn gather_warps(&mut self, left: &[u32]) {
        let (Layout { registers, mut threads }, warp) = (self.share.layout.clone(), self.block.plan.warp);
        let (in_warp, warps) = threads.bases.split_at_mut(warp.ilog2() as usize);
        warps.iter_mut().filter(|bit| left.contains(bit)).for_each(|bit| *bit = 0);
        let mut moved = left.iter().copied().filter(|bit| !in_warp.contains(bit)).collect_vec();
        let wide = bits_for(WIDE_BYTES / self.reducer.element.bytes()) as usize;
        for copy in in_warp.iter_mut().filter(|bit| **bit == 0) {
            if moved.len() > wide {
                *copy = moved.pop().unwrap_or(0);
            }
        }
        let layout =
            Layout::new(chain(moved, registers.iter().filter(|bit| !left.contains(bit))), threads.bases);
        self.share = self.share.clone().convert(self.block, layout);
    }
}
