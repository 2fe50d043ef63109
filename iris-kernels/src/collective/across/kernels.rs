//! The kernels that reduce what has come from other hosts. They wait for nobody.

use iris::prelude::*;

use crate::collective::channel::part;
use crate::collective::combine::finish;
use crate::collective::steps::{BLOCK, window};
use crate::collective::{Accumulator, ReduceOp, Reducible};

/// Turns values into running totals.
#[iris_kernel(level = "trace")]
pub(in crate::collective) fn widen<T: Reducible>(src: View<T>, totals: View<T::Accumulator>) {
    let share = part::<T>(src.len(), program_count(), program_id());
    let (src, totals) = (window(src, share), window(totals, share));
    for at in (0..src.len()).step_by(BLOCK) {
        store(totals.tile::<BLOCK>(at), load(src.tile::<BLOCK>(at)).cast::<T::Accumulator>());
    }
}

/// Combines `first` with each block of its length in `others`, in order, into the result for `members` values.
#[iris_kernel(level = "trace")]
pub(in crate::collective) fn fold<T: Reducible>(
    first: View<T::Accumulator>,
    others: View<T::Accumulator>,
    results: View<T>,
    members: usize,
    #[comptime] op: ReduceOp,
) {
    let (start, len) = part::<T>(first.len(), program_count(), program_id());
    let (own, next, results) =
        (window(first, (start, len)), window(others, (start, len)), window(results, (start, len)));
    for at in (0..len).step_by(BLOCK) {
        let mut total =
            <T::Accumulator>::combine(load(own.tile::<BLOCK>(at)), load(next.tile::<BLOCK>(at)), op);
        for block in (first.len()..others.len()).step_by(first.len()) {
            let other = window(others, (block + start, len));
            total = <T::Accumulator>::combine(total, load(other.tile::<BLOCK>(at)), op);
        }
        store(results.tile::<BLOCK>(at), finish(total, members, op).cast::<T>());
    }
}
