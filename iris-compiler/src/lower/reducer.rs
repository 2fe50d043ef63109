//! The combining step of a reduction, which every target does in the same order.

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
