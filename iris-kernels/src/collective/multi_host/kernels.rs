//! The kernels that prepare totals for other hosts, and reduce those that have come. They wait for nobody.

use iris::prelude::*;

use crate::collective::Reducible;
use crate::collective::channel::part;
use crate::collective::loops::{BLOCK, window};
use crate::collective::total::{Method, finish, merge, total_of, totals_in};

/// Turns values into running totals.
#[iris_kernel(level = "trace")]
pub(in crate::collective) fn widen<T: Reducible>(
    src: View<T>,
    totals: View<T::Accumulator>,
    #[comptime] method: Method,
) {
    let share = part::<T>(src.len(), program_count(), program_id());
    let (src, totals) = (window(src, share), totals_in(totals, method).of_elements(share));
    for at in (0..src.len()).step_by(BLOCK) {
        totals.write(at, total_of(load(src.tile::<BLOCK>(at)), method), method);
    }
}

/// Combines `first` with each block of its length in `others`, in order, into the result for `members` values.
#[iris_kernel(level = "trace")]
pub(in crate::collective) fn fold<T: Reducible>(
    first: View<T::Accumulator>,
    others: View<T::Accumulator>,
    results: View<T>,
    members: usize,
    #[comptime] method: Method,
) {
    let share = part::<T>(first.len() / comptime!(method.width()), program_count(), program_id());
    let (own, results) = (totals_in(first, method).of_elements(share), window(results, share));
    let next = totals_in(window(others, (0, first.len())), method).of_elements(share);
    for at in (0..results.len()).step_by(BLOCK) {
        let mut total = merge(own.read(at, method), next.read(at, method), method);
        for block in (first.len()..others.len()).step_by(first.len()) {
            let other = totals_in(window(others, (block, first.len())), method).of_elements(share);
            total = merge(total, other.read(at, method), method);
        }
        store(results.tile::<BLOCK>(at), finish(total, members, method).cast::<T>());
    }
}

/// Sets some of `flags` if an element of `src` lies outside `least..=greatest`, and clears the rest. The grid has at most
/// one program for each flag.
#[iris_kernel(level = "trace")]
pub(in crate::collective) fn flag_outliers<T: Reducible>(
    src: View<T>,
    least: T::Accumulator,
    greatest: T::Accumulator,
    flags: View<u32>,
) {
    let (src, mut is_found) = (window(src, part::<T>(src.len(), program_count(), program_id())), false);
    for at in (0..src.len()).step_by(BLOCK) {
        let values = load(src.tile::<BLOCK>(at)).cast::<T::Accumulator>();
        is_found |= any(values.lt(least) | values.gt(greatest));
    }
    for flag in (program_id()..flags.len()).step_by(program_count()) {
        flags[flag] = is_found as u32;
    }
}
