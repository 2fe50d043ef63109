//! The combining step of a reduction, which every target does in the same order.

use inkwell::FloatPredicate;

use super::{Emitter, Program, Val};
use crate::ir::{Reduction, Scalar, Value};

/// The reduction of one tile. It combines scalars or vectors.
#[derive(Clone, Copy)]
pub struct Reducer<'a, 'c> {
    pub e: &'a Emitter<'c>,
    pub reduction: Reduction,
    pub tile: Value,
    pub element: Scalar,
}

impl<'a, 'c> Reducer<'a, 'c> {
    pub fn new(cx: &Program<'a, 'c>, reduction: Reduction, tile: Value) -> Self {
        Self { e: cx.e, reduction, tile, element: cx.element_of(tile) }
    }

    /// Whether the result depends on the order of combining. Only a sum of floats does.
    pub fn is_ordered(self) -> bool {
        self.reduction == Reduction::Sum && self.element.is_float()
    }

    pub fn identity(self) -> Val<'c> {
        self.e.constant(self.reduction.identity(self.element))
    }

    pub fn pair(self, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        self.e.binary(self.reduction.operation(self.element), self.element, a, b)
    }

    /// The minimum or the maximum of an even number of `f32`s, for a target whose own instructions ignore a NaN.
    ///
    /// Testing each pair for a NaN would triple the work. A sum of squares is a NaN only if one of them is, and takes
    /// one packed FMA for two lanes.
    pub fn extreme(self, lanes: &[Val<'c>]) -> Val<'c> {
        let (e, name) =
            (self.e, if self.reduction == Reduction::Min { "llvm.minnum" } else { "llvm.maxnum" });
        let extreme = lanes[1..].iter().fold(lanes[0], |best, &lane| e.lanewise(name, [best, lane]));
        let (first, pairs) = (e.gather(&lanes[..2]), lanes[2..].chunks(2).map(|pair| e.gather(pair)));
        let squares = pairs.fold(e.fmul(first, first), |sum, pair| e.fma(Scalar::F32, [pair, pair, sum]));
        e.select(e.fcmp(FloatPredicate::ORD, e.lane(squares, 0), e.lane(squares, 1)), extreme, f64::NAN)
    }

    /// Combines the upper half of `values` with the lower until one is left, as if they were padded to a power of two.
    pub fn halve(self, values: impl IntoIterator<Item = Val<'c>>) -> Val<'c> {
        let mut values = Vec::from_iter(values);
        while values.len() > 1 {
            let upper = values.split_off(values.len().next_power_of_two() / 2);
            values.iter_mut().zip(upper).for_each(|(low, high)| *low = self.pair(*low, high));
        }
        values[0]
    }
}
