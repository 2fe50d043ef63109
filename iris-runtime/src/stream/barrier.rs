//! The barrier that runs on a stream, without the host's help.

use std::fmt;
use std::sync::Arc;

use iris_device::{Device, DeviceError, Heaps};
use iris_lang::kernel::raw;
use iris_lang::lang::{Barrier, Rank};
use iris_macros::entry;
use iris_macros::iris_kernel;
use iris_world::{BarrierCounter, LeaderBarrier, World, WorldError};

use super::{Argument, Binding, Queue, Sequence, Stream};
use crate::error::Result;

#[iris_kernel]
fn stream_barrier(barrier: Barrier) {
    barrier.wait();
}

/// One rank's share of the barrier that all its streams use.
pub(crate) struct StreamBarrier {
    _heaps: Arc<Heaps>,
    /// The barrier's words. They are in the heap, and are filled before the ranks finish `init`.
    address: u64,
    words: usize,
    has_other_hosts: bool,
    /// Set on the first rank of each host, if the world has several.
    between_hosts: Option<LeaderBarrier>,
    /// The barriers that this rank has queued.
    queued: Sequence,
    counter: BarrierCounter,
}

impl StreamBarrier {
    /// Makes the barrier, and the rank's default stream.
    ///
    /// # Safety
    /// The first [`raw::BARRIER_WORDS`] of this rank's heap must be kept for it.
    pub(crate) unsafe fn new(
        world: &World,
        device: &Device,
        heaps: Arc<Heaps>,
    ) -> Result<(Arc<Self>, Stream)> {
        let ranks: Vec<_> = world.host_ranks().iter().copied().map(Rank::new).collect();
        let words = raw::barrier_initial_words(&ranks, Rank::new(world.rank()));
        let address = heaps.of(world.rank()).address();
        let barrier = Arc::new(Self {
            _heaps: heaps,
            address,
            words: words.len(),
            has_other_hosts: world.hosts().count() > 1,
            between_hosts: world.leader_barrier(),
            queued: Sequence::default(),
            counter: world.barrier_counter(),
        });
        let (executor, device) = (device.streams().first(), device.clone());
        let stream = Stream { executor, device, barrier: Arc::downgrade(&barrier), is_default: true };
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        // SAFETY: a region has memory behind its first page.
        unsafe { stream.write(address, &bytes) }?;
        Ok((barrier, stream))
    }
}

impl fmt::Debug for StreamBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamBarrier").field("address", &self.address).finish_non_exhaustive()
    }
}

// SAFETY: only `Stream::barrier` binds it, and for a stream of the rank that owns these words.
unsafe impl Argument<Barrier> for &StreamBarrier {
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Barrier> {
        // SAFETY: the words are the heap's own, and it waits for all kernels before it is unmapped.
        Ok(raw::barrier(unsafe { raw::view(self.address, self.words) }))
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
        let barrier = &*self.barrier.upgrade().ok_or(WorldError::Closed)?;
        if self.is_capturing()? {
            if barrier.has_other_hosts {
                return Err(DeviceError::Capturing.into());
            }
            barrier.counter.mark_unreliable();
        }
        barrier.queued.append(self, || {
            barrier.counter.count(self.is_default);
            stream_barrier::launch(self, 1, barrier).inspect_err(|_| barrier.counter.mark_unreliable())?;
            if let Some(between_hosts) = &barrier.between_hosts {
                self.synchronize()?;
                between_hosts.wait()?;
            }
            // The host's other ranks wait in this second round until their leader has met the other hosts.
            if barrier.has_other_hosts {
                stream_barrier::launch(self, 1, barrier)?;
            }
            Ok(())
        })
    }
}
