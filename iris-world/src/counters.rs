//! Counts the calls of [`Stream::barrier`](crate::Stream::barrier), for [`deadlock`](super::deadlock).

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::World;
use super::control::Control;

/// One rank's counts, in the control block.
#[repr(C, align(128))]
pub(super) struct Counts {
    queued: AtomicU64,
    /// The number of the latest one on the default stream.
    latest_on_default_stream: AtomicU64,
    /// Set once the barriers that run may be other than those that were counted.
    is_unreliable: AtomicBool,
    has_other_streams: AtomicBool,
}

impl Counts {
    pub(super) fn set_has_other_streams(&self, value: bool) {
        self.has_other_streams.store(value, SeqCst);
    }

    /// The number of a barrier on this rank's default stream that `peer` has not queued. A peer with another stream
    /// may have handed it to a thread that is only late, so it is taken to be on its way.
    pub(super) fn unanswered_by(&self, peer: &Self) -> Option<u64> {
        let number = self.latest_on_default_stream.load(SeqCst);
        let is_unanswered = number > peer.queued.load(SeqCst);
        let doubts = [&self.is_unreliable, &peer.is_unreliable, &peer.has_other_streams];
        (is_unanswered && !doubts.iter().any(|doubt| doubt.load(SeqCst))).then_some(number)
    }
}

/// Writes this rank's [`Counts`].
pub struct BarrierCounter {
    control: Arc<Control>,
    rank: usize,
}

impl BarrierCounter {
    pub fn new(world: &World) -> Self {
        Self { control: world.health.control.clone(), rank: world.rank }
    }

    /// Counts a barrier that this thread is about to queue.
    pub fn count(&self, is_on_default_stream: bool) {
        self.control.group_calls(self.rank).note_thread();
        let counts = self.control.stream_barriers(self.rank);
        let number = counts.queued.fetch_add(1, SeqCst) + 1;
        if is_on_default_stream {
            counts.latest_on_default_stream.store(number, SeqCst);
        }
    }

    /// For a barrier that will not run exactly once: it is in a graph, or could not be queued.
    pub fn give_up(&self) {
        self.control.stream_barriers(self.rank).is_unreliable.store(true, SeqCst);
    }
}
