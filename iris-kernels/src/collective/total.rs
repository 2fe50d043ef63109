//! The running total of a reduction, from its first value to its result.

use iris::DType;
use iris::prelude::*;

use super::loops::{BLOCK, window};
use super::{Accumulator, ReduceOp, Reducible};

/// How a reduction accumulates its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Accumulation {
    pub op: ReduceOp,
    /// Whether it also keeps a scaled sum, as an [average](super::average) does if its plain sum may overflow.
    pub has_scaled_sum: bool,
}

impl Accumulation {
    /// The accumulation that is right for any values of `dtype`.
    #[inline]
    pub fn new(op: ReduceOp, dtype: DType) -> Self {
        // The other types have far less range than their accumulators.
        let may_overflow = dtype.bytes() >= 4 || dtype == DType::BF16;
        Self { op, has_scaled_sum: op == ReduceOp::Average && may_overflow }
    }

    /// The same for values whose sum is known not to overflow.
    pub fn unscaled(self) -> Self {
        Self { has_scaled_sum: false, ..self }
    }

    /// The accumulation that combines unfinished totals. It does not divide, and treats a scaled sum as one more
    /// element.
    pub fn running(self) -> Self {
        Self { op: if self.op == ReduceOp::Average { ReduceOp::Sum } else { self.op }, has_scaled_sum: false }
    }

    /// How many accumulators one element's total takes.
    pub fn width(self) -> usize {
        1 + usize::from(self.has_scaled_sum)
    }
}

/// The combined values, and their scaled sum. If no scaled sum is kept, nothing reads the second tile, so the compiler
/// removes it.
pub(super) type Total<A, const R: usize, const C: usize = 1> = (Tile<A, R, C>, Tile<A, R, C>);

/// The total of one member's `values`.
#[iris_fn]
pub(super) fn total_of<T: Reducible, const R: usize, const C: usize>(
    values: Tile<T, R, C>,
    #[comptime] method: Accumulation,
) -> Total<T::Accumulator, R, C> {
    let values = values.cast::<T::Accumulator>();
    if method.has_scaled_sum { (values, <T::Accumulator>::scale(values)) } else { (values, values) }
}

#[iris_fn]
pub(super) fn merge<A: Accumulator, const R: usize, const C: usize>(
    a: Total<A, R, C>,
    b: Total<A, R, C>,
    #[comptime] method: Accumulation,
) -> Total<A, R, C> {
    let combined = A::combine(a.0, b.0, method.op);
    if method.has_scaled_sum { (combined, A::combine(a.1, b.1, method.op)) } else { (combined, a.1) }
}

/// Turns the total of `members` values into the result.
#[iris_fn]
pub(super) fn finish<A: Accumulator, const R: usize, const C: usize>(
    total: Total<A, R, C>,
    members: usize,
    #[comptime] method: Accumulation,
) -> Tile<A, R, C> {
    if method.has_scaled_sum {
        A::average(total.0, total.1, members.cast::<A>())
    } else if comptime!(method.op == ReduceOp::Average) {
        total.0 / members.cast::<A>()
    } else {
        total.0
    }
}

/// Totals in memory.
#[derive(Clone, Copy)]
pub(super) struct Totals<A> {
    combined: View<A>,
    scaled: View<A>,
}

/// The totals that fill `memory`. Scaled sums take its second half.
#[iris_fn]
pub(super) fn totals_in<A: Accumulator>(memory: View<A>, #[comptime] method: Accumulation) -> Totals<A> {
    if method.has_scaled_sum {
        let len = memory.len() / 2;
        Totals { combined: window(memory, (0, len)), scaled: window(memory, (len, len)) }
    } else {
        Totals { combined: memory, scaled: memory }
    }
}

#[iris_fn]
impl<A: Accumulator> Totals<A> {
    /// The totals of some elements, given as a start and a length.
    pub fn of_elements(self, elements: (usize, usize)) -> Self {
        Self { combined: window(self.combined, elements), scaled: window(self.scaled, elements) }
    }

    pub fn read(self, at: usize, #[comptime] method: Accumulation) -> Total<A, BLOCK> {
        let combined = load(self.combined.tile::<BLOCK>(at));
        if method.has_scaled_sum {
            (combined, load(self.scaled.tile::<BLOCK>(at)))
        } else {
            (combined, combined)
        }
    }

    pub fn write(self, at: usize, total: Total<A, BLOCK>, #[comptime] method: Accumulation) {
        store(self.combined.tile::<BLOCK>(at), total.0);
        if method.has_scaled_sum {
            store(self.scaled.tile::<BLOCK>(at), total.1);
        }
    }

    /// Merges `total` into the totals from `at` on, while other members do the same.
    pub fn merge_atomically(self, at: usize, total: Total<A, BLOCK>, #[comptime] method: Accumulation) {
        A::combine_atomically(self.combined, at, total.0, method.op);
        if method.has_scaled_sum {
            A::combine_atomically(self.scaled, at, total.1, method.op);
        }
    }
}
