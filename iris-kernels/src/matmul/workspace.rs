//! The memory through which partial sums travel.

use std::fmt;

use iris::kernel::{Argument, Binding, Queue};
use iris::prelude::*;
use iris::{Result, SignalBuffer};

use super::order::Turns;
use super::ring::{Ring, SIGNALS, SLOTS};
use super::tiling::Tiling;
use crate::collective::Tuning;

/// Room for the factors of a shallow product. A GPU has none: it does not cache a peer's memory, so it would fetch
/// them again for every tile.
const FACTOR_BYTES: usize = 4 << 20;

/// The tiles in one batch of all programs, if they are fewer than this.
const BATCH: usize = 8;

/// What [`Group::matmul_all_reduce`](crate::collective::Group::matmul_all_reduce) and
/// [`Group::matmul_reduce_scatter`](crate::collective::Group::matmul_reduce_scatter) pass their sums through.
///
/// One serves any number of calls, of any shape, type and group. Calls that share it run one after the other, even
/// on different streams and threads. Members that make them in different orders get an error.
pub struct MatmulWorkspace {
    slots: Buffer<f32>,
    signals: SignalBuffer,
    factors: Buffer<f32>,
    depth: Buffer<usize>,
    pub(super) turns: Turns,
}

impl MatmulWorkspace {
    /// Allocates in the symmetric heap, so every rank of the world calls it.
    #[track_caller]
    pub fn new(ctx: &Context) -> Result<Self> {
        let programs = ctx.all_gather(Tuning::programs_at_once(ctx)?)?.into_iter().min().unwrap_or(1).max(1);
        Ok(Self {
            slots: ctx
                .empty(programs * batch(programs) * SLOTS * Tiling::largest(ctx.device()).lanes())?
                .into_scratch(),
            signals: ctx.signals(programs * SIGNALS)?,
            factors: ctx
                .empty(if ctx.device().is_gpu() { 0 } else { FACTOR_BYTES / size_of::<f32>() })?
                .into_scratch(),
            depth: ctx.zeros(1)?,
            turns: Turns::default(),
        })
    }

    /// The most programs that it has room for, all of which the device can run at once.
    pub(super) fn programs(&self) -> usize {
        self.signals.len() / SIGNALS
    }

    pub(super) fn factor_bytes(&self) -> usize {
        self.factors.len() * size_of::<f32>()
    }

    pub(super) fn heap_offset(&self) -> usize {
        self.slots.heap_offset() as usize
    }
}

/// The tiles in the batch of each of so many `programs`.
fn batch(programs: usize) -> usize {
    (BATCH / programs).max(1)
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Ring> for &MatmulWorkspace {
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Ring> {
        Ok(Ring {
            slots: (&self.slots).bind(queue, binding)?,
            signals: (&self.signals).bind(queue, binding)?,
            batch: batch(self.programs()),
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
