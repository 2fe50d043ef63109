//! Tracks the waiting kernels of a GPU's primary context, and tells when other work may start beside them.
//!
//! A waiting kernel may need any later launch in order to finish, so no launch may be stuck behind it. There are three
//! ways to get stuck:
//!
//! - A driver may make a load, a free or a new stream wait for every kernel of the context, and hold up other threads'
//!   launches meanwhile. Those calls are made only while the context is *clear*: it has no waiting kernel.
//! - Waiting kernels may fill the multiprocessors. See [`residency`](residency).
//! - Streams that share a hardware queue run in one order. See [`hardware_queues`](super::hardware_queues).
//!
//! The gate only answers. [`launch`](super::launch) decides what becomes of a launch that cannot start.

pub(super) mod residency;
pub(super) mod stream;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::driver::{Driver, RawStream};
use crate::lock;
use residency::{Blocks, Residents};
use stream::{Admission, Tracked};

/// One for each card. Its methods need the primary context to be bound.
pub(super) struct Gate {
    multiprocessors: u64,
    hardware_queues: usize,
    /// Whether even a kernel that never waits could get stuck, and so has to be [admitted](Self::admit).
    is_contended: AtomicBool,
    state: Mutex<State>,
    loaded: Condvar,
}

#[derive(Default)]
struct State {
    /// In the order of their creation.
    streams: Vec<StreamState>,
    /// The sum of the streams' [`Residents::multiprocessors`]. It may count kernels that have finished.
    claimed: u64,
    /// Whether a stream has been taken that shares its hardware queue with an older one.
    has_shared_queues: bool,
    foreseen_loads: usize,
    /// In the order in which they must run.
    deferred: Vec<Deferred>,
    /// Whether one of them is a load.
    has_deferred_loads: bool,
}

struct StreamState {
    tracked: Arc<Tracked>,
    /// The waiting kernels that were launched since the stream was last seen idle.
    residents: Residents,
}

/// A free or a load, to be made once the context is clear and `is_due`.
pub(super) struct Deferred {
    pub is_due: Box<dyn Fn() -> bool + Send>,
    pub run: Box<dyn FnOnce() + Send>,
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
    fn is_held(&self) -> bool {
        Arc::strong_count(&self.tracked) > 1
    }
}

impl State {
    fn is_clear(&self, driver: &dyn Driver) -> bool {
        !self.streams.iter().any(|stream| stream.tracked.may_be_waiting(driver))
    }

    fn run_deferred(&mut self) {
        self.deferred.extract_if(.., |work| (work.is_due)()).for_each(|work| (work.run)());
        self.has_deferred_loads = false;
    }

    fn forget_if_finished(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        if stream.tracked.has_finished() {
            self.claimed -= stream.residents.multiprocessors();
            stream.residents.clear();
        }
    }

    /// The waiting kernels of every stream but one.
    fn residents_beside(&self, index: usize) -> impl Iterator<Item = &Residents> {
        let others = self.streams.iter().filter(move |stream| stream.tracked.index != index);
        others.map(|stream| &stream.residents)
    }

    fn enter<'a>(&mut self, stream: &'a Tracked, waiting: Option<Blocks>) -> Admission<'a> {
        let residents = &mut self.streams[stream.index].residents;
        self.claimed -= residents.multiprocessors();
        waiting.into_iter().for_each(|blocks| residents.add(blocks));
        self.claimed += residents.multiprocessors();
        stream.count_admission()
    }
}

impl Gate {
    pub(super) fn new(multiprocessors: u32, hardware_queues: usize) -> Self {
        Self {
            multiprocessors: multiprocessors.into(),
            hardware_queues,
            is_contended: false.into(),
            state: Mutex::default(),
            loaded: Condvar::new(),
        }
    }

    pub(super) fn hardware_queues(&self) -> usize {
        self.hardware_queues
    }

    /// Adds a new stream, which stays until the process ends.
    pub(super) fn add_stream(&self, raw: RawStream) {
        let streams = &mut lock(&self.state).streams;
        let tracked = Arc::new(Tracked::new(raw, streams.len()));
        streams.push(StreamState { tracked, residents: Residents::default() });
    }

    /// The oldest stream that nobody holds. Drivers deal their hardware queues to streams in turn, so those in use
    /// then share as few as they can.
    pub(super) fn take_stream(&self) -> Option<Arc<Tracked>> {
        let mut state = lock(&self.state);
        let stream = state.streams.iter().find(|stream| !stream.is_held())?.tracked.clone();
        stream.forget_holder();
        state.has_shared_queues |= stream.index >= self.hardware_queues;
        self.publish_contention(&state, 0);
        Some(stream)
    }

    /// How many streams are held, and how many there are.
    pub(super) fn count_streams(&self) -> (usize, usize) {
        let streams = &lock(&self.state).streams;
        (streams.iter().filter(|stream| stream.is_held()).count(), streams.len())
    }

    /// Read it while [`Tracked::queuing`]. A waiting kernel that sets it later then finds the stream busy.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.is_contended.load(Relaxed)
    }

    /// While the waiting kernels have fewer blocks than the GPU has multiprocessors, each block can have its own and
    /// one is left over. Then any mixture of kernels fits.
    fn publish_contention(&self, state: &State, arriving: u64) -> bool {
        let is_contended = state.has_shared_queues || state.claimed + arriving >= self.multiprocessors;
        self.is_contended.store(is_contended, Relaxed);
        is_contended
    }

    /// Lets a launch onto `stream`, unless it could get stuck or make another stream's launch stick.
    ///
    /// All the `blocks` of a kernel that `waits` must fit at once. Any other kernel needs room for one at a time.
    pub(super) fn admit<'a>(
        &self,
        driver: &dyn Driver,
        stream: &'a Tracked,
        blocks: Blocks,
        waits: bool,
    ) -> Result<Admission<'a>, Conflict> {
        // A captured launch runs nothing now, and a query of another stream could end the capture.
        let is_captured = || stream.is_capturing(driver).unwrap_or(false);
        let mut state = lock(&self.state);
        if waits && (state.foreseen_loads > 0 || state.has_deferred_loads) && !is_captured() {
            state = self.let_loads_go_first(driver, state);
        }
        state.forget_if_finished(stream.index);
        let waiting = waits.then_some(blocks);
        let own = state.streams[stream.index].residents.multiprocessors();
        let arriving = waiting.map_or(0, |blocks| blocks.count.saturating_sub(own));
        if self.publish_contention(&state, arriving) && !is_captured() {
            let blocks = if waits { blocks } else { Blocks { count: 1, ..blocks } };
            (0..state.streams.len()).for_each(|index| state.forget_if_finished(index));
            if self.conflict(driver, &state, stream, blocks, waits).is_some() {
                // Only now is it worth asking the driver which kernels have finished.
                for index in 0..state.streams.len() {
                    let other = &state.streams[index];
                    if !other.residents.is_empty() && !other.tracked.is_busy(driver) {
                        state.forget_if_finished(index);
                    }
                }
                self.conflict(driver, &state, stream, blocks, waits).map_or(Ok(()), Err)?;
            }
        }
        // The lock is not held during the launch, which blocks when the driver's queue is full. The kernel at the
        // head of that queue may need another rank's.
        let admission = state.enter(stream, waiting);
        self.publish_contention(&state, 0);
        Ok(admission)
    }

    /// As [`admit`](Self::admit), whatever the conflict. `waiting` has the blocks of a kernel that waits.
    pub(super) fn force<'a>(&self, stream: &'a Tracked, waiting: Option<Blocks>) -> Admission<'a> {
        let mut state = lock(&self.state);
        let admission = state.enter(stream, waiting);
        self.publish_contention(&state, 0);
        admission
    }

    /// Precedes making `stream` wait for an event of another context. A waiting kernel may come before that event, so
    /// the stream counts as having one, though with no blocks here.
    pub(super) fn admit_foreign_wait<'a>(&self, stream: &'a Tracked) -> Admission<'a> {
        self.force(stream, Some(Blocks { count: 0, occupancy: 1 }))
    }

    /// A waiting kernel would end the time in which kernels can be loaded. If another is waiting already, that time has
    /// ended, and the other may need this one.
    fn let_loads_go_first<'a>(
        &self,
        driver: &dyn Driver,
        mut state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        while state.is_clear(driver) {
            state.run_deferred();
            if state.foreseen_loads == 0 {
                break;
            }
            state = self.loaded.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state
    }

    fn conflict(
        &self,
        driver: &dyn Driver,
        state: &State,
        stream: &Tracked,
        blocks: Blocks,
        waits: bool,
    ) -> Option<Conflict> {
        let others = || state.streams.iter().filter(|other| other.tracked.index != stream.index);
        if self.waiting_in_queue_of(state, stream).next().is_some() {
            return Some(Conflict::SharedQueue);
        }
        let taken = |index, occupancy| -> u64 {
            state.residents_beside(index).map(|residents| residents.displaced(occupancy)).sum()
        };
        if !blocks.fit(self.multiprocessors, taken(stream.index, blocks.occupancy)) {
            let is_full = others().any(|other| other.residents.fill(self.multiprocessors));
            return Some(if is_full { Conflict::Full } else { Conflict::Crowded });
        }
        // The new kernel may start before work that other streams have queued, and then wait for that work.
        let crowds_out = |other: &StreamState| {
            let one_block = Blocks { count: 1, occupancy: other.tracked.occupancy() };
            let lacks_room = other.residents.iter().chain([one_block]).any(|theirs| {
                let own = state.streams[stream.index].residents.displaced(theirs.occupancy);
                let more = blocks.displaced(theirs.occupancy).saturating_sub(own);
                !theirs.fit(self.multiprocessors, taken(other.tracked.index, theirs.occupancy) + more)
            });
            lacks_room && (other.tracked.is_being_queued_on() || other.tracked.is_busy(driver))
        };
        (waits && others().filter(|other| other.is_held()).any(crowds_out)).then_some(Conflict::Crowded)
    }

    /// The other streams of the hardware queue of `stream` that have launched waiting kernels.
    fn waiting_in_queue_of<'a>(
        &self,
        state: &'a State,
        stream: &Tracked,
    ) -> impl Iterator<Item = &'a Tracked> {
        let queue =
            state.streams.iter().skip(stream.index % self.hardware_queues).step_by(self.hardware_queues);
        queue
            .filter(|other| other.tracked.index != stream.index && !other.residents.is_empty())
            .map(|other| &*other.tracked)
    }

    /// Whether work on `stream` would be behind another stream's waiting kernel in their hardware queue.
    pub(super) fn is_queue_blocked(&self, driver: &dyn Driver, stream: &Tracked) -> bool {
        let state = lock(&self.state);
        !stream.is_capturing(driver).unwrap_or(false)
            && self.waiting_in_queue_of(&state, stream).any(|other| other.may_be_waiting(driver))
    }

    /// Holds back waiting kernels while `prepare` compiles a kernel and loads it.
    pub(super) fn foresee<T>(&self, prepare: impl FnOnce() -> T) -> T {
        struct Foreseen<'a>(&'a Gate);
        impl Drop for Foreseen<'_> {
            fn drop(&mut self) {
                lock(&self.0.state).foreseen_loads -= 1;
                self.0.loaded.notify_all();
            }
        }
        lock(&self.state).foreseen_loads += 1;
        let _foreseen = Foreseen(self);
        prepare()
    }

    /// Runs `work`, which must not use the gate, if the context is clear.
    pub(super) fn if_clear<T>(&self, driver: &dyn Driver, work: impl FnOnce() -> T) -> Option<T> {
        let mut state = lock(&self.state);
        state.is_clear(driver).then(|| {
            state.run_deferred();
            work()
        })
    }

    /// Whether a stream other than `stream` may have a waiting kernel.
    pub(super) fn waits_beside(&self, driver: &dyn Driver, stream: &Tracked) -> bool {
        let state = lock(&self.state);
        let mut others = state.streams.iter().filter(|other| other.tracked.index != stream.index);
        others.any(|other| other.tracked.may_be_waiting(driver))
    }

    /// Frees now if it can, and otherwise at the next load or free that finds the context clear. The last rank's
    /// teardown is one.
    pub(super) fn free(&self, driver: &dyn Driver, free: Deferred) {
        let mut state = lock(&self.state);
        state.deferred.push(free);
        if state.is_clear(driver) {
            state.run_deferred();
        }
    }

    /// Runs `load` when the context is next found clear, and so before the next waiting kernel at the latest.
    pub(super) fn defer_load(&self, load: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        state.deferred.push(Deferred { is_due: Box::new(|| true), run: Box::new(load) });
        state.has_deferred_loads = true;
    }
}
