//! Reduces a whole tile to a scalar.
//!
//! A float sum has a fixed order. Adding the upper half of a tile to the lower half is a vector operation until one
//! vector is left, and each pass here does several halvings at once. Halves that hold no live lane change nothing, and
//! are skipped. Any other reduction may go in any order, so where it can it is a [`Fold`].

use std::collections::HashMap;

use super::Cpu;
use super::demand::Extent;
use super::plan::is_always;
use super::sweep::{Columns, Sweep};
use crate::ir::{Live, Op, Reduction, Scalar, Shape, UnaryOp, Value, walk};
use crate::lower::emit::{Emitter, Val};
use crate::lower::program::Program;

/// The most halvings in one pass.
const MOST_LEVELS: u32 = 4;

/// The most halvings of a tile that takes one pass, in line. A call and a second pass would cost more than the sums.
const MOST_INLINE_LEVELS: u32 = 5;

/// A reduction that the sweep which computes its tile can keep in registers as it goes.
#[derive(Clone, Copy)]
pub struct Fold {
    pub reduction: Reduction,
    pub extent: Extent,
    pub result: Value,
}

impl Fold {
    /// Every fold of the kernel, by its tile.
    pub fn find_all(cx: &Program<'_, '_>) -> HashMap<Value, Vec<Self>> {
        let mut folds = HashMap::<_, Vec<_>>::new();
        walk(&cx.kernel.body, &mut |inst| {
            if let (&Op::Reduce { reduction, tile, live, .. }, &[result]) = (&inst.op, &inst.results[..])
                && is_always(cx, live.mask)
                && !(reduction == Reduction::Sum && cx.scalar_of(tile).is_float())
            {
                folds.entry(tile).or_default().push(Self { reduction, extent: live.into(), result });
            }
        });
        folds
    }
}

impl<'c> Cpu<'_, 'c> {
    pub(super) fn reduce(
        &mut self,
        cx: &Program<'_, 'c>,
        reduction: Reduction,
        tile: Value,
        shape: Shape,
        live: Live,
    ) -> Val<'c> {
        let (e, element) = (cx.e, cx.scalar_of(tile));
        let width = Sweep::new(e, Shape::line(shape.lanes()), [element], 1).width;
        let reducer = Reducer { e, reduction, element, width };
        let (rows, cols, pitch) = (cx.scalar(live.rows), cx.scalar(live.cols), u64::from(shape.cols));
        // A pass reads up to a power of two, past its slot's end. The spare room follows every slot and is that long.
        let padded = shape.lanes().next_power_of_two();
        let spare = self.spare(e, element, padded);

        let has_whole_rows = shape.rows == 1 || cx.kernel.constant_of(live.cols) == Some(pitch.into());
        let (source, count) = if cx.is_tile(tile) && is_always(cx, live.mask) && has_whole_rows {
            (self.slot(e, tile), e.mul(rows, cols))
        } else {
            // The live lanes are no prefix of a slot. Copy the live rows, with the identity in each dead lane.
            let end = if shape.rows == 1 { cols } else { e.u64(pitch) };
            Sweep::new(e, shape, [element], 1).run(
                e,
                rows,
                |_| Columns { head: None, full: end, end },
                |chunks| {
                    for chunk in chunks {
                        let [lanes, mask] = [tile, live.mask].map(|value| {
                            if cx.is_tile(value) {
                                chunk.read(e, self.slot(e, value), cx.scalar_of(value))
                            } else {
                                cx.scalar(value)
                            }
                        });
                        chunk.write(
                            e,
                            spare,
                            element,
                            e.select(e.and(chunk.before(e, cols), mask), lanes, reducer.identity()),
                        );
                    }
                },
            );
            (spare, e.mul(rows, end))
        };

        let levels = (padded / width).ilog2();
        if levels <= MOST_INLINE_LEVELS {
            let stride = e.u64(width.into());
            return reducer
                .across(reducer.pass(source, count, 1 << levels, stride, |combine| combine(e.u64(0))));
        }
        let radix = 1 << levels.div_ceil(levels.div_ceil(MOST_LEVELS));
        let name = format!("iris_{reduction:?}_{radix}x{width}x{}", element.name()).to_lowercase();
        let define = |[source, count, spare]: [_; 3]| Some(reducer.passes(source, count, radix, spare));
        e.call_helper(&name, &[], Some(e.ty(element)), [source, count, spare], define)
            .unwrap_or(reducer.identity())
    }
}

/// One kind of reduction, on vectors of one type.
#[derive(Clone, Copy)]
pub struct Reducer<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub reduction: Reduction,
    pub element: Scalar,
    pub width: u32,
}

impl<'c> Reducer<'_, 'c> {
    /// Reduces the first `count` lanes at `source`, by way of `spare`, which may be the same place.
    fn passes(self, source: Val<'c>, count: Val<'c>, radix: u64, spare: Val<'c>) -> Val<'c> {
        let (e, width, ty) = (self.e, u64::from(self.width), self.e.ty(self.element));
        let nothing = e.poison(e.vector(ty, self.width));
        let [.., last] = e.repeat([source, count, nothing], |[source, count, _]| {
            let zeros = e.unary(UnaryOp::LeadingZeros, Scalar::U64, e.sub(e.umax(count, radix * width), 1));
            let stride = e.udiv(e.shl(e.u64(1), e.sub(e.u64(64), zeros)), radix);
            let last = self.pass(source, count, radix, stride, |combine| {
                let [_, last] = e.repeat([e.u64(0), nothing], |[start, _]| {
                    let (combined, next) = (combine(start), e.add(start, width));
                    e.store(e.offset(spare, ty, start), combined, self.element.bytes());
                    ([next, combined], e.ult(next, stride))
                });
                last
            });
            ([spare, stride, last], e.ugt(stride, width))
        });
        self.across(last)
    }

    /// Hands `visit` a function that combines `radix` vectors, `stride` lanes apart, from a lane of `source`. Lanes
    /// from `count` on are the identity, so it is called twice: once for when there is no such lane.
    fn pass(
        self,
        source: Val<'c>,
        count: Val<'c>,
        radix: u64,
        stride: Val<'c>,
        visit: impl Fn(&dyn Fn(Val<'c>) -> Val<'c>) -> Val<'c>,
    ) -> Val<'c> {
        let (e, ty) = (self.e, self.e.ty(self.element));
        e.choose(e.eq(e.mul(stride, radix), count), |is_full| {
            vec![visit(&|start| {
                let load = |part| {
                    let distance = e.mul(stride, part);
                    let address = e.offset(e.offset(source, ty, start), ty, distance);
                    let vector = e.load(e.vector(ty, self.width), address, self.element.bytes());
                    if is_full {
                        return vector;
                    }
                    let lanes = e.add(e.const_vector(e.int(32), 0..self.width.into()), e.resize(start, 32));
                    e.select(e.slt(lanes, e.resize(e.sub(count, distance), 32)), vector, self.identity())
                };
                self.combine(&(0..radix).map(load).collect::<Vec<_>>())
            })]
        })[0]
    }

    /// Combines a power of two of vectors into one, each of the upper half with its peer in the lower.
    pub fn combine(self, vectors: &[Val<'c>]) -> Val<'c> {
        let (lower, upper) = vectors.split_at(vectors.len() / 2);
        match lower {
            [] => upper[0],
            _ => self.combine(&lower.iter().zip(upper).map(|(&a, &b)| self.pair(a, b)).collect::<Vec<_>>()),
        }
    }

    /// Combines the lanes of what [`Reducer::combine`] gave.
    pub fn across(self, mut lanes: Val<'c>) -> Val<'c> {
        let e = self.e;
        for half in (0..self.width.ilog2()).rev().map(|level| 1 << level) {
            lanes = self.pair(e.shuffle(lanes, lanes, 0..half), e.shuffle(lanes, lanes, half..2 * half));
        }
        e.extract(lanes, e.u32(0))
    }

    pub fn pair(self, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        self.e.binary(self.reduction.operation(self.element), self.element, a, b)
    }

    pub fn identity(self) -> Val<'c> {
        self.e.constant(self.reduction.identity(self.element))
    }
}
