//! The memory through which partial sums travel.

use std::fmt;

use iris::kernel::{Argument, Binding, Queue};
use iris::prelude::*;
use iris::{Result, SignalBuffer};
use parking_lot::Mutex;

use super::order::CallOrder;
use super::ring::{Ring, SIGNALS, SLOTS};
use super::tiling::Tiling;
use crate::collective::tuning::Tuning;

/// Room for the factors of a shallow product. A GPU gets none: it does not cache a peer's memory, so it would fetch the
/// factors again for every tile.
const FACTOR_BYTES: usize = 4 << 20;

/// The batches of all programs together have about this many tiles, and each has at least one.
const BATCH: usize = 8;

/// The memory through which [`Group::matmul_all_reduce`](crate::collective::Group::matmul_all_reduce) and
/// [`Group::matmul_reduce_scatter`](crate::collective::Group::matmul_reduce_scatter) pass their sums.
///
/// One workspace serves any number of calls, of any shape, type and group. Calls that share it run one after the other, even
/// on different streams and threads. Members that make them in different orders get an error.
pub struct MatmulWorkspace {
    slots: Buffer<f32>,
    signals: SignalBuffer,
    pub(super) factors: Buffer<f32>,
    depth: Buffer<usize>,
    pub(super) order: Mutex<CallOrder>,
}

impl MatmulWorkspace {
    /// Allocates in the symmetric heap, so every rank of the world calls it.
    #[track_caller]
    pub fn new(ctx: &Context) -> Result<Self> {
        let programs = ctx.all_gather(Tuning::programs_at_once(ctx)?)?.into_iter().min().unwrap_or(1).max(1);
        let [rows, cols] = Tiling::largest(ctx.device()).size();
        let slot_lanes = programs * batch(programs) * SLOTS * rows * cols;
        let factor_bytes = if ctx.device().is_gpu() { 0 } else { FACTOR_BYTES };
        Ok(Self {
            slots: ctx.empty(slot_lanes)?.into_scratch(),
            signals: ctx.signals(programs * SIGNALS)?,
            factors: ctx.empty(factor_bytes / size_of::<f32>())?.into_scratch(),
            depth: ctx.zeros(1)?,
            order: Mutex::new(CallOrder::new()),
        })
    }

    /// The most programs that the workspace has room for. The device can run them all at once.
    pub(super) fn programs(&self) -> usize {
        self.signals.len() / SIGNALS
    }

    pub(super) fn heap_offset(&self) -> usize {
        self.slots.heap_offset() as usize
    }
}

/// The tiles in each program's batch, if there are `programs` of them.
fn batch(programs: usize) -> usize {
    (BATCH / programs).max(1)
}

// SAFETY: every view is bound for the given queue, and neither a view nor the binding is kept.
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
