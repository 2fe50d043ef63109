//! One rank's connection to the checker.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use iris_base::Worker;
use iris_observe::log::{self, Origin};
use parking_lot::Mutex;

use super::checker::Checker;
use super::event::{Allocation, ClockOwner, Event, Id, Space};
use super::journal::Journal;
use super::report::Race;

/// How often a process reads the journal while it posts no events, so that the journal's memory can be freed.
const FOLLOW_PERIOD: Duration = Duration::from_millis(50);

/// Reports to the checker what one rank does.
pub struct Observer {
    origin: Origin,
    rank: usize,
    timeout: Duration,
    shared: Arc<Mutex<Shared>>,
    /// Where this rank has mapped each rank's heap.
    heaps: OnceLock<Vec<Range<u64>>>,
    next_id: AtomicU64,
    supervisor: OnceLock<Weak<dyn Supervisor>>,
    race: OnceLock<Race>,
    _follower: Option<Worker>,
}

/// The device that fails when the checker finds a race.
pub trait Supervisor: Send + Sync {
    /// The checker has found a race, or cannot reach the journal that the ranks share.
    fn fail(&self, finding: io::Result<Race>);

    /// Whether the rank has failed already, for any reason.
    fn has_failed(&self) -> bool;
}

/// What the ranks of one process share.
#[derive(Default)]
struct Shared {
    checker: Checker,
    journal: Option<Journal>,
}

/// Exclusive access to the checker, against all threads and all ranks' processes.
pub(super) struct Transaction<'a> {
    pub checker: &'a mut Checker,
    journal: Option<&'a mut Journal>,
    race: Option<Race>,
    journal_error: Option<io::Error>,
}

/// A vector clock that is kept for later, until this is dropped.
pub struct Snapshot {
    /// The rank that made it.
    pub observer: Arc<Observer>,
    id: Id,
}

impl Observer {
    /// Creates a journal. One process of each host does this, and passes the file to the others.
    pub fn create_journal() -> io::Result<OwnedFd> {
        Journal::create()
    }

    /// The observer of the rank at `local_rank` among the `local_size` ranks of its host. Ranks that are processes need
    /// the host's `journal`. Ranks of different hosts share no memory, so each host has its own checker.
    pub fn new(
        origin: Origin,
        local_rank: usize,
        local_size: usize,
        journal: Option<OwnedFd>,
        timeout: Duration,
    ) -> io::Result<Arc<Self>> {
        let journal = journal.map(|file| Journal::open(file, local_rank, local_size));
        let (shared, _follower) = if journal.is_some() {
            let shared = Arc::new(Mutex::new(Shared { checker: Checker::default(), journal }));
            (shared.clone(), Some(follow(shared)?))
        } else {
            (shared_by_threads(log::world_id(origin)), None)
        };
        let (heaps, supervisor, race) = Default::default();
        let (rank, next_id) = (origin.rank().unwrap_or_default(), 0.into());
        Ok(Arc::new(Self { origin, rank, timeout, shared, heaps, next_id, supervisor, race, _follower }))
    }

    /// Only the first call has an effect.
    pub fn set_supervisor(&self, supervisor: Weak<dyn Supervisor>) {
        self.supervisor.get_or_init(|| supervisor);
    }

    /// Sets the addresses at which this rank has mapped each rank's heap.
    pub fn set_heaps(&self, heaps: impl Iterator<Item = Range<u64>>) {
        self.heaps.get_or_init(|| heaps.collect());
    }

    /// The race whose second access was this rank's. It is kept even if the rank had failed before.
    pub fn race(&self) -> Option<&Race> {
        self.race.get()
    }

    /// An id that is unique in the world.
    pub fn new_id(&self) -> Id {
        Id { rank: self.rank, number: self.next_id.fetch_add(1, Relaxed) }
    }

    /// This rank's host threads.
    pub fn host(&self) -> ClockOwner {
        ClockOwner::Host(self.rank)
    }

    /// Reports that all that `from` has seen happens before what `to` does next.
    pub fn order(&self, from: ClockOwner, to: ClockOwner) {
        self.post(Event::Order { from, to });
    }

    /// An empty snapshot, which [`order`](Self::order) can fill.
    pub fn snapshot(self: &Arc<Self>) -> Snapshot {
        Snapshot { observer: self.clone(), id: self.new_id() }
    }

    /// Whether both report to the same checker, and so belong to one world.
    pub fn shares_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Starts checking this rank's copy of a buffer in the heap.
    pub fn allocate(&self, address: u64, bytes: u64, allocation: Allocation) {
        let (space, start) = self.locate(address);
        self.post(Event::Allocate { space, range: start..start.saturating_add(bytes), allocation });
    }

    /// Starts checking foreign memory, unless it lies in the heap and so is checked already.
    pub fn adopt(&self, address: u64, bytes: u64, allocation: Allocation) {
        if !self.locate(address).0.is_heap {
            self.allocate(address, bytes, allocation);
        }
    }

    /// Reports that the application may write the buffer at `address` unobserved.
    pub fn expose(&self, address: u64) {
        let (space, offset) = self.locate(address);
        self.post(Event::Expose { space, offset });
    }

    /// The memory that an address lies in, and its offset there.
    pub(super) fn locate(&self, address: u64) -> (Space, u64) {
        let heaps = self.heaps.get().map_or(&[][..], Vec::as_slice);
        match heaps.iter().position(|heap| heap.start <= address && address < heap.end) {
            Some(rank) => (Space { rank, is_heap: true }, address - heaps[rank].start),
            None => (Space { rank: self.rank, is_heap: false }, address),
        }
    }

    pub(super) fn post(&self, event: Event) {
        self.transact(|transaction| transaction.post(event));
    }

    /// Runs `act` while no other rank can post an event, so that an atomic operation and its event are one step.
    pub(super) fn transact<T>(&self, act: impl FnOnce(&mut Transaction<'_>) -> T) -> T {
        let supervisor = || self.supervisor.get().and_then(Weak::upgrade);
        let has_failed = || supervisor().is_some_and(|device| device.has_failed());
        let mut shared = self.shared.lock();
        let Shared { checker, journal } = &mut *shared;
        let journal = journal.as_mut().filter(|_| !checker.is_stopped);
        let mut transaction = Transaction { checker, journal, race: None, journal_error: None };
        transaction.with_journal(|journal, checker| {
            // Most of the catching up happens before the lock, so that the lock is held briefly.
            journal.catch_up(checker)?;
            journal.lock(&|waited| waited < self.timeout && !has_failed())?;
            journal.catch_up(checker)
        });
        let outcome = act(&mut transaction);
        transaction.with_journal(|journal, _| journal.unlock());
        let Transaction { race, journal_error, .. } = transaction;
        drop(shared);

        if let Some(race) = race {
            if has_failed() {
                // The earlier failure is often only a symptom of the race, so the race must be seen too.
                log::error!(self.origin, Device, "{race}");
            }
            let race = self.race.get_or_init(|| race);
            supervisor().inspect(|device| device.fail(Ok(race.clone())));
        }
        if let Some(error) = journal_error {
            supervisor().inspect(|device| device.fail(Err(error)));
        }
        outcome
    }
}

impl Transaction<'_> {
    pub fn post(&mut self, event: Event) {
        self.with_journal(|journal, _| journal.append(&event));
        if let Err(race) = self.checker.apply(event) {
            self.race = Some(race);
        }
    }

    /// An error stops this process's checker, which is useless once it has missed an event.
    fn with_journal(&mut self, act: impl FnOnce(&mut Journal, &mut Checker) -> io::Result<()>) {
        if let Some(journal) = &mut self.journal
            && let Err(error) = act(journal, self.checker)
        {
            let _ = journal.unlock();
            self.checker.stop();
            (self.journal, self.journal_error) = (None, Some(error));
        }
    }
}

impl Snapshot {
    /// Names the snapshot for [`Observer::order`].
    pub fn owner(&self) -> ClockOwner {
        ClockOwner::Snapshot(self.id)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.observer.post(Event::Forget(self.id));
    }
}

/// The checker of a world whose ranks are all in this process.
fn shared_by_threads(world: u64) -> Arc<Mutex<Shared>> {
    static WORLDS: Mutex<BTreeMap<u64, Weak<Mutex<Shared>>>> = Mutex::new(BTreeMap::new());
    let mut worlds = WORLDS.lock();
    worlds.retain(|_, shared| shared.strong_count() > 0);
    let shared = worlds.get(&world).and_then(Weak::upgrade).unwrap_or_default();
    worlds.insert(world, Arc::downgrade(&shared));
    shared
}

/// Starts the thread that reads the journal while the rank posts no events.
fn follow(shared: Arc<Mutex<Shared>>) -> io::Result<Worker> {
    Worker::spawn("iris-races".into(), move |stop| {
        while stop.recv_timeout(FOLLOW_PERIOD) == Err(RecvTimeoutError::Timeout) {
            if let Shared { checker, journal: Some(journal) } = &mut *shared.lock() {
                // The rank's next event meets the same error, and reports it.
                let _ = journal.catch_up(checker).and_then(|()| journal.trim());
            }
        }
    })
}
