//! One rank's end of the checker.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::checker::Checker;
use super::event::{Allocation, Event, Holder, Id, Space};
use super::journal::Journal;
use super::report::Race;
use iris_observe::log::{self, Origin};

/// How often a process that is busy with other things reads the journal, so that it can be freed.
const FOLLOW_PERIOD: Duration = Duration::from_millis(50);

/// Tells the checker what one rank does.
pub struct Observer {
    origin: Origin,
    pub(super) rank: usize,
    timeout: Duration,
    shared: Arc<Mutex<Shared>>,
    /// Where this rank has mapped each rank's heap.
    heaps: OnceLock<Vec<Range<u64>>>,
    ids: AtomicU64,
    supervisor: OnceLock<Weak<dyn Supervisor>>,
    /// The race whose second access was this rank's.
    race: OnceLock<Race>,
    follower: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// The device that a race makes fail.
pub trait Supervisor: Send + Sync {
    /// The checker has found a race, or cannot reach the journal that the ranks share.
    fn fail(&self, finding: io::Result<Race>);

    fn has_failed(&self) -> bool;
}

/// What the ranks of one process share.
#[derive(Default)]
struct Shared {
    checker: Checker,
    journal: Option<Journal>,
}

/// The checker while no other rank or thread can reach it.
pub(super) struct Session<'a> {
    pub checker: &'a mut Checker,
    journal: Option<&'a mut Journal>,
    race: Option<Race>,
    trouble: Option<io::Error>,
}

/// A clock that is kept for later. It is forgotten when this is dropped.
pub struct Mark {
    pub observer: Arc<Observer>,
    id: Id,
}

impl Observer {
    /// A new journal. One process of a host makes it, and gives it to the others.
    pub fn create_journal() -> io::Result<OwnedFd> {
        Journal::create()
    }

    /// For the rank at `place` among the `size` of its host. Ranks that are processes need the host's `journal`.
    /// Ranks of different hosts share no memory, so each host has a checker of its own.
    pub fn new(
        origin: Origin,
        place: usize,
        size: usize,
        journal: Option<OwnedFd>,
        timeout: Duration,
    ) -> io::Result<Arc<Self>> {
        let rank = origin.rank().unwrap_or_default();
        let (shared, follower) = match journal {
            None => (shared_by_threads(origin.world), None),
            Some(file) => {
                let journal = Some(Journal::open(file, place, size));
                let shared = Arc::new(Mutex::new(Shared { checker: Checker::default(), journal }));
                (shared.clone(), Some(follow(shared)?))
            }
        };
        let (heaps, ids, supervisor) = (OnceLock::new(), AtomicU64::new(0), OnceLock::new());
        Ok(Arc::new(Self {
            origin,
            rank,
            timeout,
            shared,
            heaps,
            ids,
            supervisor,
            race: OnceLock::new(),
            follower,
        }))
    }

    pub fn set_supervisor(&self, supervisor: Weak<dyn Supervisor>) {
        self.supervisor.get_or_init(|| supervisor);
    }

    pub fn set_heaps(&self, heaps: impl Iterator<Item = Range<u64>>) {
        self.heaps.get_or_init(|| heaps.collect());
    }

    /// The race that this rank ran into, even if something else had failed before.
    pub fn race(&self) -> Option<&Race> {
        self.race.get()
    }

    pub fn new_id(&self) -> Id {
        Id { rank: self.rank, number: self.ids.fetch_add(1, Relaxed) }
    }

    pub fn host(&self) -> Holder {
        Holder::Host(self.rank)
    }

    /// All that `from` has seen happens before what `to` does next.
    pub fn order(&self, from: Holder, to: Holder) {
        self.post(Event::Order { from, to });
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark { observer: self.clone(), id: self.new_id() }
    }

    /// Whether both are of one world.
    pub fn shares_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Starts to check this rank's copy of a buffer in the heap.
    pub fn allocate(&self, address: u64, bytes: u64, allocation: Allocation) {
        let (space, start) = self.locate(address);
        self.post(Event::Allocate { space, range: start..start.saturating_add(bytes), allocation });
    }

    /// As [`allocate`](Self::allocate), for memory that may be anywhere. In the heap it is checked already.
    pub fn adopt(&self, address: u64, bytes: u64, allocation: Allocation) {
        if !self.locate(address).0.is_heap {
            self.allocate(address, bytes, allocation);
        }
    }

    /// The application may write the buffer at `address` unseen.
    pub fn expose(&self, address: u64) {
        let (space, offset) = self.locate(address);
        self.post(Event::Expose { space, offset });
    }

    /// Whose memory an address is, and its offset there.
    pub(super) fn locate(&self, address: u64) -> (Space, u64) {
        for (rank, heap) in self.heaps.get().into_iter().flatten().enumerate() {
            if heap.start <= address && address < heap.end {
                return (Space { rank, is_heap: true }, address - heap.start);
            }
        }
        (Space { rank: self.rank, is_heap: false }, address)
    }

    pub(super) fn post(&self, event: Event) {
        self.session(|session| session.post(event));
    }

    /// Runs `act` between two events of the world, so that an atomic operation and its event are one step.
    pub(super) fn session<T>(&self, act: impl FnOnce(&mut Session<'_>) -> T) -> T {
        let mut shared = lock(&self.shared);
        let Shared { checker, journal } = &mut *shared;
        let journal = journal.as_mut().filter(|_| !checker.is_stopped());
        let mut session = Session { checker, journal, race: None, trouble: None };
        session.with_journal(|journal, checker| {
            catch_up(journal, checker)?;
            journal.lock(&|waited| waited < self.timeout && !self.has_failed())?;
            catch_up(journal, checker)
        });
        let outcome = act(&mut session);
        session.with_journal(|journal, _| journal.unlock());
        let Session { race, trouble, .. } = session;
        drop(shared);

        if let Some(race) = race {
            if self.has_failed() {
                // The first failure is often what the race did to somebody's data.
                log::error!(self.origin, Device, "{race}");
            }
            self.fail(Ok(self.race.get_or_init(|| race).clone()));
        }
        if let Some(trouble) = trouble {
            self.fail(Err(trouble));
        }
        outcome
    }

    fn has_failed(&self) -> bool {
        self.supervisor.get().and_then(Weak::upgrade).is_some_and(|device| device.has_failed())
    }

    fn fail(&self, finding: io::Result<Race>) {
        if let Some(device) = self.supervisor.get().and_then(Weak::upgrade) {
            device.fail(finding);
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.follower.take() {
            drop(stop);
            // A panic in it has been printed already.
            let _ = thread.join();
        }
    }
}

impl Session<'_> {
    pub fn post(&mut self, event: Event) {
        self.with_journal(|journal, _| journal.append(&event));
        if let Err(race) = self.checker.apply(event) {
            self.race = Some(race);
        }
    }

    /// A copy of the checker that has missed an event is of no use.
    fn with_journal(&mut self, act: impl FnOnce(&mut Journal, &mut Checker) -> io::Result<()>) {
        if let Some(journal) = &mut self.journal
            && let Err(error) = act(journal, self.checker)
        {
            let _ = journal.unlock();
            self.checker.stop();
            (self.journal, self.trouble) = (None, Some(error));
        }
    }
}

impl Mark {
    pub fn holder(&self) -> Holder {
        Holder::Mark(self.id)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.observer.post(Event::Forget(self.id));
    }
}

/// The checker of a world whose ranks are all in this process.
fn shared_by_threads(world: u64) -> Arc<Mutex<Shared>> {
    static WORLDS: Mutex<BTreeMap<u64, Weak<Mutex<Shared>>>> = Mutex::new(BTreeMap::new());
    let mut worlds = lock(&WORLDS);
    worlds.retain(|_, shared| shared.strong_count() > 0);
    let shared = worlds.get(&world).and_then(Weak::upgrade).unwrap_or_default();
    worlds.insert(world, Arc::downgrade(&shared));
    shared
}

/// A race among other ranks' events is reported by the rank that made the second access.
fn catch_up(journal: &mut Journal, checker: &mut Checker) -> io::Result<()> {
    journal.read(|event| drop(checker.apply(event)))
}

fn follow(shared: Arc<Mutex<Shared>>) -> io::Result<(mpsc::Sender<()>, JoinHandle<()>)> {
    let (stop, stopped) = mpsc::channel();
    let thread = thread::Builder::new().name("iris-races".into()).spawn(move || {
        while stopped.recv_timeout(FOLLOW_PERIOD) == Err(RecvTimeoutError::Timeout) {
            if let Shared { checker, journal: Some(journal) } = &mut *lock(&shared) {
                // The rank's next event meets the same trouble, and reports it.
                let _ = catch_up(journal, checker).and_then(|()| journal.trim());
            }
        }
    })?;
    Ok((stop, thread))
}

/// Nothing under these locks panics half way through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
