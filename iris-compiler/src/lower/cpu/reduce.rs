//! Reduces a whole tile to a scalar.
//!
//! A sum of floats has a fixed order: the upper half of the tile is added to the lower half until one lane is left.
//! Each pass over memory does several such halvings, and skips the halves that hold no live lane. Any other reduction
//! may go in any order, so where possible it is a [`FusedReduction`].

use super::demand::Extent;
use super::scratch::Scratch;
use super::sweep::{Chunk, Columns, Sweep};
use crate::ir::{Inst, Live, Op, Reduction, Scalar, Shape, UnaryOp, Value};
use crate::lower::memory::Variable;
use crate::lower::reducer::Reducer;
use crate::lower::vector::width_of;
use crate::lower::{Program, Val};

/// The most halvings in one pass.
const MAX_LEVELS: u32 = 4;

/// A tile that needs at most this many halvings takes one inline pass. A call and a second pass would cost more.
const MAX_INLINE_LEVELS: u32 = 5;

/// A reduction that the sweep which computes its tile can accumulate in registers.
#[derive(Clone, Copy)]
pub struct FusedReduction {
    pub reduction: Reduction,
    pub tile: Value,
    pub extent: Extent,
    pub result: Value,
}

impl FusedReduction {
    pub fn of(cx: &Program<'_, '_>, inst: &Inst) -> Option<Self> {
        let Op::Reduce { reduction, tile, live, .. } = inst.op else { return None };
        let fused = Self { reduction, tile, extent: Extent::of(&inst.op)?, result: inst.results[0] };
        (cx.is_true(live.mask) && !Reducer::new(cx, reduction, tile).is_ordered()).then_some(fused)
    }
}

/// The running state of a [`FusedReduction`]: one variable for each vector of the unrolled loop.
pub struct Accumulator<'a, 'c> {
    reducer: Reducer<'a, 'c>,
    parts: Vec<Variable<'c>>,
}

impl<'a, 'c> Accumulator<'a, 'c> {
    pub fn new(reducer: Reducer<'a, 'c>, sweep: Sweep) -> Self {
        let identity = reducer.e.splat(reducer.identity(), sweep.width);
        Self { reducer, parts: (0..sweep.unroll).map(|_| Variable::new(reducer.e, identity)).collect() }
    }

    /// Combines the `live` lanes of `lanes` into one of the parts.
    pub fn add(&self, part: usize, live: Val<'c>, lanes: Val<'c>) {
        let (e, part) = (self.reducer.e, self.parts[part]);
        let lanes = e.select(live, lanes, self.reducer.identity());
        part.set(e, self.reducer.pair(part.get(e), lanes));
    }

    pub fn total(&self) -> Val<'c> {
        let (e, reducer) = (self.reducer.e, self.reducer);
        let all =
            self.parts[1..].iter().fold(self.parts[0].get(e), |all, part| reducer.pair(all, part.get(e)));
        across_lanes(reducer, all)
    }
}

/// Reduces the `live` lanes of a tile that is in its slot.
pub fn lower<'c>(reducer: Reducer<'_, 'c>, scratch: &Scratch<'_, 'c>, shape: Shape, live: Live) -> Val<'c> {
    let (cx, Reducer { e, reduction, tile, element }) = (scratch.cx, reducer);
    let width = Sweep::new(e, Shape::line(shape.lanes()), [element], 1).width;
    let (rows, cols, pitch) = (cx.scalar(live.rows), cx.scalar(live.cols), u64::from(shape.cols));
    // A pass reads up to a power of two, past the end of its slot. The temporary follows every slot and is that long.
    let padded = shape.lanes().next_power_of_two();
    let temporary = scratch.temporary(element, padded);

    let has_whole_rows = shape.rows == 1 || cx.kernel.constant_of(live.cols) == Some(pitch.into());
    let (source, count) = if cx.is_tile(tile) && cx.is_true(live.mask) && has_whole_rows {
        (scratch.slot(tile), e.mul(rows, cols))
    } else {
        // The live lanes are not a prefix of the slot. So copy the live rows, with the identity in each dead lane.
        let end = if shape.rows == 1 { cols } else { e.u64(pitch) };
        let copy = |chunk: &Chunk<'c>| {
            let [lanes, mask] = [tile, live.mask].map(|value| scratch.read(value, chunk));
            let lanes = e.select(e.and(chunk.before(e, cols), mask), lanes, reducer.identity());
            chunk.write(e, temporary, element, lanes);
        };
        let columns = |_| Columns { head: None, full: end, end };
        Sweep::new(e, shape, [element], 1).run(e, rows, columns, |chunks| chunks.iter().for_each(copy));
        (temporary, e.mul(rows, end))
    };

    let levels = (padded / width).ilog2();
    if levels <= MAX_INLINE_LEVELS {
        let pass = Pass { reducer, width, radix: 1 << levels, source, count };
        return across_lanes(reducer, pass.run(e.u64(width.into()), |combine| combine(e.u64(0))));
    }
    let radix = 1 << levels.div_ceil(levels.div_ceil(MAX_LEVELS));
    let name = format!("iris_{reduction:?}_{radix}x{width}x{}", element.name()).to_lowercase();
    let define =
        |[source, count, to]: [_; 3]| Some(Pass { reducer, width, radix, source, count }.run_to_end(to));
    e.call_helper(&name, &[], Some(e.ty(element)), [source, count, temporary], define)
}

/// One pass over the first `count` lanes at `source`, which combines `radix` vectors of `width` lanes into one.
#[derive(Clone, Copy)]
struct Pass<'a, 'c> {
    reducer: Reducer<'a, 'c>,
    width: u32,
    radix: u32,
    source: Val<'c>,
    count: Val<'c>,
}

impl<'c> Pass<'_, 'c> {
    /// Repeats the pass until one lane is left. Partial results go to `temporary`, which may be the source.
    fn run_to_end(self, temporary: Val<'c>) -> Val<'c> {
        let Self { reducer: Reducer { e, element, .. }, width, radix, .. } = self;
        let nothing = e.poison(e.vector(e.ty(element), width));
        let [.., last] = e.repeat([self.source, self.count, nothing], |[source, count, _]| {
            let zeros = e.unary(UnaryOp::LeadingZeros, Scalar::U64, e.sub(e.umax(count, radix * width), 1));
            let stride = e.udiv(e.shl(e.u64(1), e.sub(e.u64(64), zeros)), radix);
            let last = Self { source, count, ..self }.run(stride, |combine| {
                let [_, last] = e.repeat([e.u64(0), nothing], |[start, _]| {
                    let (combined, next) = (combine(start), e.add(start, width));
                    e.store(e.offset(temporary, element, start), combined, element.bytes());
                    ([next, combined], e.ult(next, stride))
                });
                last
            });
            ([temporary, stride, last], e.ugt(stride, width))
        });
        across_lanes(self.reducer, last)
    }

    /// Hands `visit` a function that combines `radix` vectors, `stride` lanes apart, starting at a given lane. Lanes
    /// from `count` on count as the identity. `visit` is called twice, because a pass with no such lane needs no masks.
    fn run(self, stride: Val<'c>, visit: impl Fn(&dyn Fn(Val<'c>) -> Val<'c>) -> Val<'c>) -> Val<'c> {
        let Self { reducer: reducer @ Reducer { e, element, .. }, width, radix, source, count } = self;
        let load = |start, part: u32, is_full| {
            let distance = e.mul(stride, part);
            let address = e.offset(e.offset(source, element, start), element, distance);
            let vector = e.load(e.vector(e.ty(element), width), address, element.bytes());
            if is_full {
                return vector;
            }
            let lanes = e.add(e.const_vector(32, 0..width), e.resize(start, 32));
            e.select(e.slt(lanes, e.resize(e.sub(count, distance), 32)), vector, reducer.identity())
        };
        e.choose(e.eq(e.mul(stride, radix), count), |is_full| {
            [visit(&|start| reducer.halve((0..radix).map(|part| load(start, part, is_full))))]
        })[0]
    }
}

/// Reduces one vector to a scalar, by halving.
fn across_lanes<'c>(reducer: Reducer<'_, 'c>, mut lanes: Val<'c>) -> Val<'c> {
    let e = reducer.e;
    for half in (0..width_of(lanes).ilog2()).rev().map(|level| 1 << level) {
        lanes = reducer.pair(e.pick(lanes, 0..half), e.pick(lanes, half..2 * half));
    }
    e.lane(lanes, 0)
}
