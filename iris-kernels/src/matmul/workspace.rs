//! The memory through which partial sums travel, and the type in which they do.

use std::fmt;

use iris::Result;
use iris::kernel::{Argument, Binding, Queue};
use iris::prelude::*;
use parking_lot::Mutex;

use super::inbox::{FIRST_FLAG, FLAGS_PER_SLOT, Workspace};
use super::order::CallOrder;
use super::tiling::Tiling;
use crate::collective::tuning::Tuning;

/// Room for the factors of a shallow product. A GPU gets none: it does not cache a peer's memory, so it would fetch the
/// factors again for every tile.
const FACTOR_BYTES: usize = 4 << 20;

/// A partial sum is in its slot for about as long as two products take, so each program needs two slots.
const SLOTS_PER_PROGRAM: usize = 2;

/// With few programs, this many slots let a member run ahead of one that is slow for a moment.
const MIN_SLOTS: usize = 16;

/// Smaller tiles or narrower elements cut the same memory into more slots, up to this many times as many.
const MAX_CUTS: usize = 2;

/// The type in which each member's product travels in [`Group::matmul_all_reduce`](crate::collective::Group::matmul_all_reduce)
/// and [`Group::matmul_reduce_scatter`](crate::collective::Group::matmul_reduce_scatter). Either way the products are
/// added in `f32`. Choose with [`MatmulWorkspace::with_partial_sums`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PartialSums {
    /// As `f32`, so that only the result is rounded.
    #[default]
    F32,
    /// Rounded to the type of `out`, as it is when `matmul` and the collective are two calls. For a 16-bit `out` that
    /// halves the partial sums' bytes. An `f16` partial sum can overflow even if the result would not.
    Rounded,
}

/// The memory through which [`Group::matmul_all_reduce`](crate::collective::Group::matmul_all_reduce) and
/// [`Group::matmul_reduce_scatter`](crate::collective::Group::matmul_reduce_scatter) pass their sums.
///
/// One workspace serves any number of calls, of any shape, type and group. Calls that share it run one after the other, even
/// on different streams and threads. Members that make them in different orders get an error.
pub struct MatmulWorkspace {
    slots: Buffer<f32>,
    words: Buffer<u64>,
    pub(super) factors: Buffer<f32>,
    depth: Buffer<usize>,
    /// How many programs every rank can run at once.
    pub(super) programs: usize,
    partial_sums: PartialSums,
    pub(super) order: Mutex<CallOrder>,
}

impl MatmulWorkspace {
    /// Allocates in the symmetric heap, so every rank of the world calls it.
    #[track_caller]
    pub fn new(ctx: &Context) -> Result<Self> {
        let ranks = ctx.all_gather([Tuning::programs_at_once(ctx)?, ctx.host_ranks().len()])?;
        let programs = ranks.iter().map(|&[programs, _]| programs).min().unwrap_or(1).max(1);
        // The largest group needs a slot for each member.
        let members = ranks.iter().map(|&[_, on_host]| on_host).max().unwrap_or(1);
        let slots = (programs * SLOTS_PER_PROGRAM).max(MIN_SLOTS).max(members);
        let [rows, cols] = Tiling::largest(ctx.device()).size();
        let factor_bytes = if ctx.device().is_gpu() { 0 } else { FACTOR_BYTES };
        Ok(Self {
            slots: ctx.empty(slots * rows * cols)?.into_scratch(),
            words: ctx.zeros(FIRST_FLAG + slots * MAX_CUTS * FLAGS_PER_SLOT)?.into_scratch(),
            factors: ctx.empty(factor_bytes / size_of::<f32>())?.into_scratch(),
            depth: ctx.zeros(1)?,
            programs,
            partial_sums: PartialSums::default(),
            order: Mutex::new(CallOrder::new()),
        })
    }

    /// Makes the calls that use this workspace send their partial sums in this way. All members must choose the same.
    #[must_use]
    pub fn with_partial_sums(self, partial_sums: PartialSums) -> Self {
        Self { partial_sums, ..self }
    }

    /// How partial sums travel to a result of type `U`. Rounding to `f32` changes nothing, so it needs no kernel of its own.
    pub(super) fn partial_sums<U>(&self) -> PartialSums {
        if size_of::<U>() < size_of::<f32>() { self.partial_sums } else { PartialSums::F32 }
    }

    /// How many rows of slots there are, with a slot in each for each of `members`. There is at least one.
    pub(super) fn rows_of_slots<U>(&self, tiling: Tiling, members: usize) -> usize {
        let element = match self.partial_sums {
            PartialSums::F32 => size_of::<f32>(),
            PartialSums::Rounded => size_of::<U>(),
        };
        let [rows, cols] = tiling.size();
        let slots = self.slots.len() * size_of::<f32>() / (rows * cols * element);
        slots.min((self.words.len() - FIRST_FLAG) / FLAGS_PER_SLOT) / members
    }

    pub(super) fn heap_offset(&self) -> usize {
        self.slots.heap_offset() as usize
    }
}

// SAFETY: every view is bound for the given queue, and neither a view nor the binding is kept.
unsafe impl Argument<Workspace> for &MatmulWorkspace {
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Workspace> {
        Ok(Workspace {
            slots: (&self.slots).bind(queue, binding)?,
            words: (&self.words).bind(queue, binding)?,
            factors: (&self.factors).bind(queue, binding)?,
            depth: (&self.depth).bind(queue, binding)?,
        })
    }
}

impl fmt::Debug for MatmulWorkspace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MatmulWorkspace at heap+{:#x}", self.heap_offset())
    }
}
