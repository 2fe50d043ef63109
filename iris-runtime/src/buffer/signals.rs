//! The memory behind a kernel's `Signals` and `Barrier` parameters.

use std::fmt;
use std::sync::Arc;

use super::{Buffer, Shape};
use crate::stream::Sequence;
use crate::stream::{Argument, Binding, Queue};
use crate::{Context, Result};
use iris_lang::kernel::raw;
use iris_lang::lang::{Barrier, Signals};

/// Signal slots on every rank, from [`Context::signals`]. A kernel takes `&signals` for a [`Signals`].
pub struct SignalBuffer {
    /// One row for each slot.
    words: Buffer<u64>,
}

/// The state of a barrier that kernels pass, from [`Context::kernel_barrier`]. A kernel takes `&barrier` for a
/// [`Barrier`].
///
/// Launches that take it run one after another, in the order in which they were queued, whichever streams they are on.
pub struct KernelBarrier {
    words: Buffer<u32>,
    launches: Arc<Sequence>,
}

impl Context {
    /// `slots` signals on every rank, all zero. Collective.
    #[track_caller]
    pub fn signals(&self, slots: usize) -> Result<SignalBuffer> {
        let shape = Shape::Matrix(slots, raw::WORDS_PER_SIGNAL);
        Ok(SignalBuffer { words: self.allocate("signals", shape, Buffer::clear)? })
    }

    /// A barrier of this host's ranks for use inside kernels. Collective.
    #[track_caller]
    pub fn kernel_barrier(&self) -> Result<KernelBarrier> {
        let initial = raw::barrier_initial_words(self.host_ranks(), self.rank());
        let fill = |words: &Buffer<u32>| words.slice(..initial.len())?.copy_from_slice(&initial);
        let words = self.allocate("kernel_barrier", raw::BARRIER_WORDS.into(), fill)?;
        Ok(KernelBarrier { words: words.slice(..initial.len())?.into_scratch(), launches: Arc::default() })
    }
}

impl SignalBuffer {
    /// The number of slots.
    pub fn len(&self) -> usize {
        self.words.rows()
    }

    /// Whether it has no slots.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The value of each of this rank's slots, once the default stream has finished.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<u64>> {
        Ok(self.words.to_vec()?.into_iter().step_by(raw::WORDS_PER_SIGNAL).collect())
    }
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Signals> for &SignalBuffer {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Signals> {
        Ok(raw::signals((&self.words).bind(queue, binding)?))
    }
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Barrier> for &KernelBarrier {
    #[inline]
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<Barrier> {
        let words = (&self.words).bind(queue, binding)?;
        self.launches.join();
        Ok(raw::barrier(words))
    }
}

impl fmt::Debug for SignalBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SignalBuffer[{}] at heap+{:#x}", self.len(), self.words.heap_offset())
    }
}

impl fmt::Debug for KernelBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelBarrier at heap+{:#x}", self.words.heap_offset())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::Result;
    use crate::prelude::*;

    /// Passes the barrier `rounds` times, and between two passes checks what the previous rank has stored.
    #[iris_kernel]
    fn pass_on(barrier: Barrier, word: Symmetric<usize>, first: usize, rounds: usize) {
        for round in (first..first + rounds).step_by(2) {
            word.on(next_rank())[0] = round;
            barrier.wait();
            assert!(word[0] == round, "the barrier let this rank through early");
            barrier.wait();
        }
    }

    #[iris::test(ranks = 3, devices = [reference, simt32])]
    fn a_barriers_rounds_wrap(ctx: &Context) -> Result<()> {
        let (barrier, word) = (ctx.kernel_barrier()?, ctx.zeros::<usize>(1)?);
        pass_on::launch(ctx, 1, &barrier, &word, 1_usize, 10_usize)?;
        ctx.barrier()?;
        // Only the counter and the flags hold the last two rounds' numbers. Move those to just below the wrap.
        let late = |word: u32| if word >= 9 { word.wrapping_sub(14) } else { word };
        barrier.words.copy_from_slice(&Vec::from_iter(barrier.words.to_vec()?.into_iter().map(late)))?;
        ctx.barrier()?;
        for launch in 0..5 {
            std::thread::sleep(Duration::from_millis(2 * u64::from(launch % 3 == ctx.rank().index())));
            pass_on::launch(ctx, 1, &barrier, &word, 100 + launch, 2_usize)?;
        }
        ctx.barrier()?;
        assert_eq!(barrier.words.to_vec()?.into_iter().max(), Some(6));
        Ok(())
    }
}
