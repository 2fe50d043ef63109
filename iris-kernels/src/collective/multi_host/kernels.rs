//! The kernels that prepare running totals for other hosts and combine those that arrive. None waits for a peer.

use iris::kernel::Kernel;
use iris::prelude::*;
use iris::{DType, Result};

use super::Session;
use crate::collective::local_reduce::{KernelsFor, ReduceKernels, Reduction};
use crate::collective::loops::{BLOCK, shape_block, window};
use crate::collective::parts::part;
use crate::collective::span::DynSpan;
use crate::collective::total::{Accumulation, finish, merge, total_of, totals_in};
use crate::collective::{Accumulator, Reducible};

/// Launches this file's kernels for one element type.
pub(in crate::collective) trait TotalKernels: Sync {
    /// The type of the running totals.
    fn accumulator(&self) -> DType;

    /// The kernels that reduce values of that type.
    fn for_accumulator(&self) -> &'static dyn ReduceKernels;

    #[track_caller]
    fn widen(&self, on: &Session, src: DynSpan, totals: DynSpan, method: Accumulation) -> Result<()>;

    /// Sets some of `flags` if the group's sum of values like those of `src` could overflow, and clears the rest.
    #[track_caller]
    fn flag_outliers(&self, on: &Session, src: DynSpan, flags: DynSpan) -> Result<()>;

    /// `parts` are the kernel's `first` and `others`.
    #[track_caller]
    fn fold(&self, on: &Session, parts: [DynSpan; 2], results: DynSpan, method: Accumulation) -> Result<()>;

    /// Every instantiation that a reduction by `method` may launch, for a bundle.
    fn variants(&self, method: Accumulation) -> Result<Vec<&'static Kernel>>;
}

impl<T: Reducible> TotalKernels for KernelsFor<T> {
    fn accumulator(&self) -> DType {
        T::Accumulator::DTYPE
    }

    fn for_accumulator(&self) -> &'static dyn ReduceKernels {
        KernelsFor::<T::Accumulator>::ERASED
    }

    fn widen(&self, on: &Session, src: DynSpan, totals: DynSpan, method: Accumulation) -> Result<()> {
        let grid = on.local.tuning.programs(totals.bytes.len());
        widen::launch::<T>(on.stream, grid, src.typed(), totals.typed(), method)
    }

    fn flag_outliers(&self, on: &Session, src: DynSpan, flags: DynSpan) -> Result<()> {
        // Only half of the range is used, which leaves room for rounding.
        let limit = <T::Accumulator>::GREATEST_FINITE.cast::<f64>() / (2 * on.topology.ranks.len()) as f64;
        let [least, greatest] = [-limit, limit].map(f64::cast::<T::Accumulator>);
        let grid = on.local.tuning.programs(src.bytes.len()).min(flags.len());
        flag_outliers::launch::<T>(on.stream, grid, src.typed(), least, greatest, flags.typed())
    }

    fn fold(&self, on: &Session, parts: [DynSpan; 2], results: DynSpan, method: Accumulation) -> Result<()> {
        let (grid, members) = (on.local.tuning.programs(parts[1].bytes.len()), on.topology.ranks.len());
        let [first, others] = parts.map(DynSpan::typed);
        fold::launch::<T>(on.stream, grid, first, others, results.typed(), members, method)
    }

    fn variants(&self, method: Accumulation) -> Result<Vec<&'static Kernel>> {
        let mut kernels = vec![fold::kernel::<T::Accumulator>(method.running())];
        for method in [method, method.unscaled()] {
            kernels.extend([widen::kernel::<T>(method), fold::kernel::<T>(method)]);
        }
        kernels.extend(method.has_scaled_sum.then(flag_outliers::kernel::<T>));
        kernels.into_iter().collect()
    }
}

impl Reduction<'_> {
    pub(super) fn total_kernels(&self) -> &'static dyn TotalKernels {
        self.kernels.for_totals().expect("only a build with a network has groups that span hosts")
    }

    /// The same reduction for running totals. It combines them, and does not round or divide them.
    pub(in crate::collective) fn of_totals(&self) -> Self {
        Self { method: self.method.running(), kernels: self.total_kernels().for_accumulator(), ..*self }
    }
}

/// Turns values into running totals.
#[iris_kernel(level = "trace")]
pub(crate) fn widen<T: Reducible>(
    src: View<T>,
    totals: View<T::Accumulator>,
    #[comptime] method: Accumulation,
) {
    shape_block::<T>();
    let share = part::<T>(src.len(), program_count(), program_id());
    let (src, totals) = (window(src, share), totals_in(totals, method).of_elements(share));
    for at in (0..src.len()).step_by(BLOCK) {
        totals.write(at, total_of(load(src.tile::<BLOCK>(at)), method), method);
    }
}

/// Combines the totals in `first` with each block of the same length in `others`, in order. Writes the results of a
/// reduction of `members` values.
#[iris_kernel(level = "trace")]
pub(crate) fn fold<T: Reducible>(
    first: View<T::Accumulator>,
    others: View<T::Accumulator>,
    results: View<T>,
    members: usize,
    #[comptime] method: Accumulation,
) {
    shape_block::<T>();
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
pub(crate) fn flag_outliers<T: Reducible>(
    src: View<T>,
    least: T::Accumulator,
    greatest: T::Accumulator,
    flags: View<u32>,
) {
    shape_block::<T>();
    let (src, mut is_found) = (window(src, part::<T>(src.len(), program_count(), program_id())), false);
    for at in (0..src.len()).step_by(BLOCK) {
        let values = load(src.tile::<BLOCK>(at)).cast::<T::Accumulator>();
        is_found |= any(values.lt(least) | values.gt(greatest));
    }
    for flag in (program_id()..flags.len()).step_by(program_count()) {
        flags[flag] = is_found as u32;
    }
}
