//! The barrier that runs on a stream, with no word from the host.

use std::fmt;

use crate::kernel::{Argument, Binding, Queue};
use crate::lang::{Barrier, Symmetric};
use crate::log::entry;
use crate::stream::Sequence;
use crate::world::network::Envoy;
use crate::world::{BarrierCounter, World};
use crate::{DeviceError, Result, Stream, WorldError, iris_kernel};

#[iris_kernel]
fn stream_barrier(barrier: Barrier) {
    barrier.wait();
}

/// One rank's share of the barrier that all its streams use.
pub(super) struct StreamBarrier {
    /// In the heap, and filled before the ranks finish `init`.
    address: u64,
    words: usize,
    has_other_hosts: bool,
    envoy: Option<Envoy>,
    /// The barriers that this rank has queued.
    queued: Sequence,
    counter: BarrierCounter,
}

impl StreamBarrier {
    /// # Safety
    /// [`Barrier::WORDS`] at `address` must be this rank's heap, and kept for it.
    pub(super) unsafe fn new(world: &World, stream: &Stream, address: u64) -> Result<Self> {
        let words = Barrier::initial_words(world.host_ranks());
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        // SAFETY: the caller's promise is the same.
        unsafe { stream.write(address, &bytes) }?;
        let (has_other_hosts, envoy) = (world.hosts().count() > 1, world.envoy());
        let (queued, counter) = (Sequence::default(), BarrierCounter::new(world));
        Ok(Self { address, words: words.len(), has_other_hosts, envoy, queued, counter })
    }
}

impl fmt::Debug for StreamBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamBarrier").field("address", &self.address).finish_non_exhaustive()
    }
}

// SAFETY: it binds for this queue, and keeps nothing.
unsafe impl Argument<Barrier> for &StreamBarrier {
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Barrier> {
        // SAFETY: the words are the heap's own, and it waits for all kernels before it is unmapped.
        Ok(Barrier::new(unsafe { Symmetric::from_raw_parts(self.address, self.words) }))
    }
}

impl Stream {
    /// Queues a barrier across ranks: later work on this stream starts once every rank's stream has reached its
    /// own, and sees what they wrote before it. The call does not wait, except on the first rank of each host of a
    /// world that has several.
    ///
    /// A rank's stream barriers run in the order in which it queued them, whichever streams they are on, and pair
    /// with the other ranks' in that order. Within one host it can be captured into a graph.
    #[entry(module = Collective, name = "stream.barrier")]
    pub fn barrier(&self) -> Result<()> {
        let heap = self.heap().ok_or(WorldError::Closed)?;
        let barrier = &heap.barrier;
        if self.is_capturing()? {
            if barrier.has_other_hosts {
                return Err(DeviceError::Capturing.into());
            }
            barrier.counter.give_up();
        }
        barrier.queued.append(self, || {
            barrier.counter.count(*self == heap.stream);
            stream_barrier::launch(self, 1, barrier).inspect_err(|_| barrier.counter.give_up())?;
            if let Some(envoy) = &barrier.envoy {
                self.synchronize()?;
                envoy.meet()?;
            }
            if barrier.has_other_hosts {
                stream_barrier::launch(self, 1, barrier)?;
            }
            Ok(())
        })
    }
}
