//! Tracks the waiting kernels of a GPU's primary context, and says when other work may start beside them.
//!
//! A *waiting kernel* is one that may wait for another kernel, such as a peer's. It may need any later launch in order
//! to finish, so no launch may get stuck behind it. There are three ways to get stuck:
//!
//! - A driver may make a load, a free or a new stream wait for every kernel of the context, and block other threads'
//!   launches meanwhile. So those calls are made only while no kernel is waiting.
//! - Waiting kernels may fill the multiprocessors. See [`residency`].
//! - Streams that share a hardware queue run in one order. See [`hardware_queues`](super::driver::hardware_queues).
//!
//! The scheduler only reports a conflict. [`launch`](super::launch) decides what becomes of that launch.

mod residency;
mod stream;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex};

pub(super) use residency::Blocks;
pub(super) use stream::{Admission, TrackedStream};

use super::driver::{Driver, RawStream};
use residency::Residents;

/// The scheduler of one GPU. Its methods query the driver, so the primary context must be bound.
pub(super) struct Scheduler {
    multiprocessors: u64,
    pub hardware_queues: usize,
    /// Whether even a kernel that never waits could get stuck, and so has to be [admitted](Self::admit).
    is_contended: AtomicBool,
    state: Mutex<State>,
    load_finished: Condvar,
}

#[derive(Default)]
struct State {
    /// The streams, in the order of their creation.
    streams: Vec<StreamState>,
    /// The sum of the streams' [`Residents::multiprocessors`]. It may still count kernels that have finished.
    claimed: u64,
    /// Whether a stream has been taken that shares its hardware queue with an older one.
    has_shared_queues: bool,
    /// How many threads are compiling a kernel that they will then load.
    announced_loads: usize,
    /// The frees and loads that are held back, in the order in which they must run.
    deferred: Vec<DeferredCall>,
    /// Whether one of the deferred calls is a load.
    has_deferred_loads: bool,
}

struct StreamState {
    tracked: Arc<TrackedStream>,
    /// The waiting kernels that were launched since the stream was last seen idle.
    residents: Residents,
}

/// A free or a load, to be made once no kernel is waiting and `is_due` gives true.
pub(super) struct DeferredCall {
    pub is_due: Box<dyn Fn() -> bool + Send + Sync>,
    pub run: Box<dyn FnOnce() + Send + Sync>,
}

/// Why a launch cannot start yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Conflict {
    /// Its blocks and those of other streams may not all fit on the multiprocessors.
    Crowded,
    /// One waiting kernel of another stream takes every multiprocessor.
    Full,
    /// Its stream shares a hardware queue with one that has a waiting kernel.
    SharedQueue,
}

impl StreamState {
    /// Whether a rank has the stream.
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.tracked) > 1
    }
}

impl State {
    /// If no kernel is waiting, makes the deferred calls that are due and gives true.
    fn flush_if_none_waiting(&mut self) -> bool {
        let none_waiting = !self.streams.iter().any(|stream| stream.tracked.may_be_waiting());
        if none_waiting {
            self.deferred.extract_if(.., |call| (call.is_due)()).for_each(|call| (call.run)());
            self.has_deferred_loads = false;
        }
        none_waiting
    }

    fn forget_if_finished(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        if stream.tracked.has_finished() {
            self.claimed -= stream.residents.multiprocessors();
            stream.residents.clear();
        }
    }

    /// Every stream but the one at `index`.
    fn others(&self, index: usize) -> impl Iterator<Item = &StreamState> {
        self.streams.iter().filter(move |other| other.tracked.index != index)
    }
}

impl Scheduler {
    pub(super) fn new(multiprocessors: u32, hardware_queues: usize) -> Self {
        Self {
            multiprocessors: multiprocessors.into(),
            hardware_queues,
            is_contended: false.into(),
            state: Mutex::default(),
            load_finished: Condvar::new(),
        }
    }

    /// Adds a new stream, which stays until the process ends.
    pub(super) fn add_stream(&self, driver: &'static Driver, raw: RawStream) {
        let streams = &mut self.state.lock().streams;
        let tracked = Arc::new(TrackedStream::new(driver, raw, streams.len()));
        streams.push(StreamState { tracked, residents: Residents::default() });
    }

    /// The oldest stream that is not in use. Drivers assign hardware queues round-robin, so the streams in use then
    /// share as few queues as they can.
    pub(super) fn take_stream(&self) -> Option<Arc<TrackedStream>> {
        let mut state = self.state.lock();
        let stream = state.streams.iter().find(|stream| !stream.is_in_use())?.tracked.clone();
        stream.reset_for_new_user();
        state.has_shared_queues |= stream.index >= self.hardware_queues;
        self.publish_contention(&state, 0);
        Some(stream)
    }

    /// How many streams are in use, and how many there are.
    pub(super) fn count_streams(&self) -> (usize, usize) {
        let streams = &self.state.lock().streams;
        (streams.iter().filter(|stream| stream.is_in_use()).count(), streams.len())
    }

    /// Whether every launch needs [`admit`](Self::admit). Read it while holding [`TrackedStream::queuing`], so that a
    /// waiting kernel that is admitted just afterwards finds the stream busy.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.is_contended.load(Relaxed)
    }

    /// Updates and returns `is_contended`, counting `arriving` more waiting blocks. While there are fewer waiting blocks
    /// than multiprocessors, one multiprocessor is always free, so any mixture of kernels fits.
    fn publish_contention(&self, state: &State, arriving: u64) -> bool {
        let is_contended = state.has_shared_queues || state.claimed + arriving >= self.multiprocessors;
        self.is_contended.store(is_contended, Relaxed);
        is_contended
    }

    /// Lets a launch onto `stream`, unless it could get stuck or make another stream's launch get stuck.
    ///
    /// All the `blocks` of a kernel that `waits` must fit at once. Any other kernel needs room for one at a time.
    pub(super) fn admit<'a>(
        &self,
        stream: &'a TrackedStream,
        blocks: Blocks,
        waits: bool,
    ) -> Result<Admission<'a>, Conflict> {
        // A captured launch runs nothing now, and a query of another stream could end the capture.
        let is_captured = || stream.is_capturing().unwrap_or(false);
        let mut state = self.state.lock();
        // No kernel can be loaded once this one is waiting, so let loads go first. But if another kernel is waiting
        // already, the loads are blocked anyway, and that kernel may need this one.
        if waits && (state.announced_loads > 0 || state.has_deferred_loads) && !is_captured() {
            while state.flush_if_none_waiting() && state.announced_loads > 0 {
                self.load_finished.wait(&mut state);
            }
        }
        state.forget_if_finished(stream.index);
        let waiting = waits.then_some(blocks);
        let own = state.streams[stream.index].residents.multiprocessors();
        let arriving = waiting.map_or(0, |blocks| blocks.count.saturating_sub(own));
        if self.publish_contention(&state, arriving) && !is_captured() {
            let blocks = if waits { blocks } else { Blocks { count: 1, ..blocks } };
            (0..state.streams.len()).for_each(|index| state.forget_if_finished(index));
            if self.check(&state, stream, blocks, waits).is_err() {
                // Only now is it worth asking the driver which kernels have finished.
                for index in 0..state.streams.len() {
                    let other = &state.streams[index];
                    if !other.residents.is_empty() && !other.tracked.is_busy() {
                        state.forget_if_finished(index);
                    }
                }
                self.check(&state, stream, blocks, waits)?;
            }
        }
        // The lock is released before the launch, which blocks while the driver's queue is full. The kernel at the
        // head of that queue may need another rank's launch.
        Ok(self.record_launch(&mut state, stream, waiting))
    }

    /// As [`admit`](Self::admit), in spite of any conflict. `waiting` has the blocks of a kernel that waits.
    pub(super) fn force<'a>(&self, stream: &'a TrackedStream, waiting: Option<Blocks>) -> Admission<'a> {
        self.record_launch(&mut self.state.lock(), stream, waiting)
    }

    /// Call this before making `stream` wait for an event of another context. That event may be behind a waiting
    /// kernel, so the stream counts as having one, with no blocks on this GPU.
    pub(super) fn admit_foreign_wait<'a>(&self, stream: &'a TrackedStream) -> Admission<'a> {
        self.force(stream, Some(Blocks { count: 0, occupancy: 1 }))
    }

    fn record_launch<'a>(
        &self,
        state: &mut State,
        stream: &'a TrackedStream,
        waiting: Option<Blocks>,
    ) -> Admission<'a> {
        if let Some(blocks) = waiting {
            let residents = &mut state.streams[stream.index].residents;
            state.claimed += blocks.count.saturating_sub(residents.multiprocessors());
            residents.add(blocks);
        }
        self.publish_contention(state, 0);
        stream.count_admission()
    }

    /// Finds the conflict, if any, between a launch of `blocks` on `stream` and the work of the other streams.
    fn check(
        &self,
        state: &State,
        stream: &TrackedStream,
        blocks: Blocks,
        waits: bool,
    ) -> Result<(), Conflict> {
        if self.waiting_in_same_queue(state, stream).next().is_some() {
            return Err(Conflict::SharedQueue);
        }
        let displaced_for = |index, occupancy| -> u64 {
            state.others(index).map(|other| other.residents.displaced(occupancy)).sum()
        };
        if !blocks.fit(self.multiprocessors, displaced_for(stream.index, blocks.occupancy)) {
            let is_full = state.others(stream.index).any(|other| other.residents.fill(self.multiprocessors));
            return Err(if is_full { Conflict::Full } else { Conflict::Crowded });
        }
        // The new kernel may start before work that another stream has queued, take its room, and then wait for it.
        let crowds_out = |StreamState { tracked, residents }: &StreamState| {
            let one_block = Blocks { count: 1, occupancy: tracked.occupancy() };
            let lacks_room = residents.iter().chain([one_block]).any(|theirs| {
                let own = state.streams[stream.index].residents.displaced(theirs.occupancy);
                let more = blocks.displaced(theirs.occupancy).saturating_sub(own);
                !theirs.fit(self.multiprocessors, displaced_for(tracked.index, theirs.occupancy) + more)
            });
            lacks_room && (tracked.is_being_queued_on() || tracked.is_busy())
        };
        let is_crowded =
            waits && state.others(stream.index).any(|other| other.is_in_use() && crowds_out(other));
        if is_crowded { Err(Conflict::Crowded) } else { Ok(()) }
    }

    /// The other streams in the hardware queue of `stream` that have launched waiting kernels.
    fn waiting_in_same_queue<'a>(
        &self,
        state: &'a State,
        stream: &TrackedStream,
    ) -> impl Iterator<Item = &'a StreamState> {
        let queue =
            state.streams.iter().skip(stream.index % self.hardware_queues).step_by(self.hardware_queues);
        queue.filter(|other| other.tracked.index != stream.index && !other.residents.is_empty())
    }

    /// Whether work on `stream` would be behind another stream's waiting kernel in their hardware queue.
    pub(super) fn is_queue_blocked(&self, stream: &TrackedStream) -> bool {
        let state = self.state.lock();
        !stream.is_capturing().unwrap_or(false)
            && self.waiting_in_same_queue(&state, stream).any(|other| other.tracked.may_be_waiting())
    }

    /// Whether a stream other than `stream` may have a waiting kernel.
    pub(super) fn is_another_waiting(&self, stream: &TrackedStream) -> bool {
        self.state.lock().others(stream.index).any(|other| other.tracked.may_be_waiting())
    }

    /// Says that a kernel is being compiled and will be loaded. The first waiting kernel is not admitted until the
    /// result has been dropped.
    pub(super) fn announce_load(&self) -> AnnouncedLoad<'_> {
        self.state.lock().announced_loads += 1;
        AnnouncedLoad(self)
    }

    /// Runs `work` if no kernel is waiting, and admits none meanwhile. `work` must not use the scheduler.
    pub(super) fn if_none_waiting<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let mut state = self.state.lock();
        state.flush_if_none_waiting().then(work)
    }

    /// Runs `free` now if no kernel is waiting. Otherwise it runs with a later load or free, at the latest when the
    /// GPU's last rank ends.
    pub(super) fn free(&self, free: DeferredCall) {
        let mut state = self.state.lock();
        state.deferred.push(free);
        state.flush_if_none_waiting();
    }

    /// Runs `load` the next time that no kernel is found waiting, before the next waiting kernel is admitted.
    pub(super) fn defer_load(&self, load: impl FnOnce() + Send + Sync + 'static) {
        let mut state = self.state.lock();
        state.deferred.push(DeferredCall { is_due: Box::new(|| true), run: Box::new(load) });
        state.has_deferred_loads = true;
    }
}

pub(super) struct AnnouncedLoad<'a>(&'a Scheduler);

impl Drop for AnnouncedLoad<'_> {
    fn drop(&mut self) {
        self.0.state.lock().announced_loads -= 1;
        self.0.load_finished.notify_all();
    }
}
