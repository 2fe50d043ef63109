//! The shared memory through which the ranks of one host talk. Every access to it is atomic.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;

use iris_base::check_file_size;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

use super::operation::MAX_ENCODED;
use super::process::{self, Condition};
use super::statement::Statements;
use super::{WorldError, group_calls, stream_barriers};

/// The most bytes of payload in one post.
pub(super) const POST_PAYLOAD: usize = 4096;

/// The most bytes of a serialised failure.
const FAILURE_BYTES: usize = 4096;

/// One mapping of a world's control block.
#[derive(Debug)]
pub(super) struct Control {
    memory: NonNull<Header>,
    /// This process's only descriptor of the block: closing another would release its [lock](process).
    file: OwnedFd,
    /// The world's ranks that have a slot, ascending.
    ranks: Box<[usize]>,
    /// The slot of each of them, indexed by rank.
    places: Box<[usize]>,
}

// SAFETY: the mapping holds only atomics, and lives until the `Control` is dropped.
unsafe impl Send for Control {}
// SAFETY: as above.
unsafe impl Sync for Control {}

/// The start of the block. One [`Slot`] for each rank follows it.
#[repr(C, align(128))]
struct Header {
    /// One more than the rank whose slot holds the world's first failure, or zero.
    first_failure: AtomicU32,
    /// One more than the first rank to leave, or zero.
    first_to_leave: AtomicU32,
    /// The futex that waiting ranks sleep on.
    bell: AtomicU32,
    sleepers: AtomicU32,
}

/// What one rank writes and the others read.
#[repr(C, align(128))]
struct Slot {
    /// Used in turn. A rank cannot finish call n + 1 before every peer has finished reading call n.
    posts: [Post; 2],
    has_left: AtomicU32,
    /// Set once it has left and its kernels have ended.
    has_finished: AtomicU32,
    /// When its watcher last found its host held up by a long wait in a kernel, or zero if it has since found not.
    stuck_at: AtomicU64,
    /// When its watcher last found a long wait in a kernel, or zero.
    long_wait_at: AtomicU64,
    /// One more than the rank of another host for which it has been waiting for a while, or zero.
    awaited: AtomicUsize,
    /// Set once its process holds its [lock](process). A rank that is a thread has none.
    has_lock: AtomicU32,
    statements: Statements,
    failure: Bytes<{ FAILURE_BYTES / 8 }>,
    /// Whether `failure` began with a wait that passed its deadline.
    timed_out: AtomicU32,
    stream_barriers: stream_barriers::Counts,
    group_calls: group_calls::Table,
}

/// A rank's arrival at one collective call. A barrier touches only its first cache line.
#[repr(C, align(128))]
pub(super) struct Post {
    /// The number of the call, stored last.
    pub(super) sequence: AtomicU64,
    /// The length of the rank's whole payload, which may take several posts.
    pub(super) total: AtomicUsize,
    pub(super) operation: Bytes<{ MAX_ENCODED / 8 }>,
    pub(super) payload: Bytes<{ POST_PAYLOAD / 8 }>,
}

/// Up to `WORDS` words of bytes. Another word publishes them.
#[repr(C)]
pub(super) struct Bytes<const WORDS: usize> {
    len: AtomicUsize,
    words: [AtomicU64; WORDS],
}

impl Control {
    pub(super) fn create(ranks: &[usize]) -> Result<Self, WorldError> {
        const ACTION: &str = "create the ranks' shared memory";
        let failed = WorldError::system(ACTION);
        check_file_size(Self::bytes(ranks) as u64).map_err(WorldError::system(ACTION))?;
        let descriptor = memfd_create("iris-control", MemfdFlags::CLOEXEC).map_err(&failed)?;
        ftruncate(&descriptor, Self::bytes(ranks) as u64).map_err(&failed)?;
        Self::map(descriptor, ranks)
    }

    pub(super) fn map(descriptor: OwnedFd, ranks: &[usize]) -> Result<Self, WorldError> {
        let failed = WorldError::system("map the ranks' shared memory");
        let bytes = Self::bytes(ranks);
        if fstat(&descriptor).map_err(&failed)?.st_size as usize != bytes {
            return Err(failed(rustix::io::Errno::INVAL));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let memory = unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &descriptor, 0) };
        let memory = NonNull::new(memory.map_err(&failed)?.cast()).expect("mmap never picks address zero");
        let mut places = vec![usize::MAX; ranks.last().map_or(0, |last| last + 1)];
        ranks.iter().enumerate().for_each(|(place, &rank)| places[rank] = place);
        Ok(Self { memory, file: descriptor, ranks: ranks.into(), places: places.into() })
    }

    /// By which other processes map the block.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn bytes(ranks: &[usize]) -> usize {
        size_of::<Header>() + ranks.len() * size_of::<Slot>()
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, is page-aligned, and any bits are valid atomics.
        unsafe { self.memory.as_ref() }
    }

    fn slots(&self) -> &[Slot] {
        // SAFETY: a slot for each rank follows the header, which has their alignment.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().add(1).cast(), self.ranks.len()) }
    }

    #[inline]
    fn slot(&self, rank: usize) -> &Slot {
        &self.slots()[self.places[rank]]
    }

    /// Where `rank` posts call number `sequence`.
    pub(super) fn post(&self, rank: usize, sequence: u64) -> &Post {
        &self.slot(rank).posts[sequence as usize % 2]
    }

    /// The number of `rank`'s latest post.
    pub(super) fn last_posted(&self, rank: usize) -> u64 {
        let [even, odd] = &self.slot(rank).posts;
        even.sequence.load(SeqCst).max(odd.sequence.load(SeqCst))
    }

    /// This host's ranks, ascending. No other may be given to a method.
    pub(super) fn ranks(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.ranks.iter().copied()
    }

    /// Where `rank` is among this host's, if it is.
    #[inline]
    pub(super) fn place(&self, rank: usize) -> Option<usize> {
        self.places.get(rank).copied().filter(|&place| place != usize::MAX)
    }

    pub(super) fn set_awaited(&self, rank: usize, peer: Option<usize>) {
        self.slot(rank).awaited.store(peer.map_or(0, |peer| peer + 1), Relaxed);
    }

    /// The rank of another host for which `rank` waits.
    pub(super) fn awaited(&self, rank: usize) -> Option<usize> {
        self.slot(rank).awaited.load(Relaxed).checked_sub(1)
    }

    /// Lets the peers see what becomes of this process, which is `rank`.
    pub(super) fn register_process(&self, rank: usize) {
        self.slot(rank).has_lock.store(process::hold(self.descriptor(), rank).into(), Release);
    }

    /// Of the process of `rank`, as the rank `observer` finds it. One that has finished may be gone too.
    pub(super) fn condition(&self, rank: usize, observer: usize) -> Condition {
        match rank != observer && self.slot(rank).has_lock.load(Acquire) != 0 {
            true => process::condition(self.descriptor(), rank),
            false => Condition::Running,
        }
    }

    pub(super) fn statements(&self, rank: usize) -> &Statements {
        &self.slot(rank).statements
    }

    pub(super) fn set_stuck_at(&self, rank: usize, time: Option<u64>) {
        self.slot(rank).stuck_at.store(time.unwrap_or(0), Relaxed);
    }

    pub(super) fn stuck_at(&self, rank: usize) -> Option<u64> {
        Some(self.slot(rank).stuck_at.load(Relaxed)).filter(|&time| time != 0)
    }

    pub(super) fn set_long_wait_at(&self, rank: usize, time: u64) {
        self.slot(rank).long_wait_at.store(time, Relaxed);
    }

    pub(super) fn long_wait_at(&self, rank: usize) -> Option<u64> {
        Some(self.slot(rank).long_wait_at.load(Relaxed)).filter(|&time| time != 0)
    }

    /// Where `rank` counts its calls on groups.
    #[inline]
    pub(super) fn group_calls(&self, rank: usize) -> &group_calls::Table {
        &self.slot(rank).group_calls
    }

    pub(super) fn stream_barriers(&self, rank: usize) -> &stream_barriers::Counts {
        &self.slot(rank).stream_barriers
    }

    /// Offers `failure` as the world's first, and says whether it was. At most one call for each rank.
    ///
    /// The text is written before the claim, so a rank that is killed in between leaves nothing half done.
    pub(super) fn publish_failure(&self, rank: usize, failure: &WorldError, timed_out: bool) -> bool {
        self.slot(rank).timed_out.store(timed_out.into(), Relaxed);
        let encoded = postcard::to_stdvec(failure).unwrap_or_default();
        self.slot(rank).failure.store(&encoded);
        let first = self.header().first_failure.compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst).is_ok();
        self.wake_sleepers();
        first
    }

    /// The world's first failure, and the rank that published it.
    pub(super) fn first_failure(&self) -> Option<(usize, WorldError)> {
        let rank = self.header().first_failure.load(SeqCst).checked_sub(1)? as usize;
        let failure =
            postcard::from_bytes(&self.slots()[self.place(rank)?].failure.to_vec()).unwrap_or_else(|_| {
                WorldError::Failed { rank, cause: "its message was too long to pass".into() }
            });
        Some((rank, failure))
    }

    /// Whether the world's first failure is a timeout.
    pub(super) fn has_timed_out(&self) -> bool {
        let first = self.header().first_failure.load(SeqCst).checked_sub(1);
        first
            .and_then(|rank| self.place(rank as usize))
            .is_some_and(|place| self.slots()[place].timed_out.load(Relaxed) != 0)
    }

    /// Says that `rank`, which has left, will write nothing more.
    pub(super) fn finish(&self, rank: usize) {
        self.slot(rank).has_finished.store(1, SeqCst);
    }

    pub(super) fn has_finished(&self, rank: usize) -> bool {
        self.slot(rank).has_finished.load(SeqCst) != 0
    }

    /// Says that `rank` will make no more calls.
    pub(super) fn leave(&self, rank: usize) {
        self.slot(rank).has_left.store(1, SeqCst);
        // Only the first is kept.
        let _ = self.header().first_to_leave.compare_exchange(0, rank as u32 + 1, Release, Relaxed);
        self.wake_sleepers();
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        self.slot(rank).has_left.load(SeqCst) != 0
    }

    pub(super) fn first_to_leave(&self) -> Option<usize> {
        Some(self.header().first_to_leave.load(Acquire).checked_sub(1)? as usize)
    }

    /// Sleeps for at most `limit`, unless `has_news`. Whoever makes news with a sequentially consistent store
    /// and then calls [`wake_sleepers`](Self::wake_sleepers) ends the sleep.
    pub(super) fn sleep(&self, limit: Duration, has_news: impl FnOnce() -> bool) {
        let Header { bell, sleepers, .. } = self.header();
        let rung = bell.load(SeqCst);
        sleepers.fetch_add(1, SeqCst);
        if !has_news() {
            // The caller looks again however the sleep ends.
            let _ = futex::wait(bell, futex::Flags::empty(), rung, limit.try_into().ok().as_ref());
        }
        sleepers.fetch_sub(1, SeqCst);
    }

    pub(super) fn wake_sleepers(&self) {
        let Header { bell, sleepers, .. } = self.header();
        if sleepers.load(SeqCst) != 0 {
            bell.fetch_add(1, SeqCst);
            // It can fail only for a bad address.
            let _ = futex::wake(bell, futex::Flags::empty(), i32::MAX as u32);
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every reference into it borrows `self`.
        let _ = unsafe { munmap(self.memory.as_ptr().cast(), Self::bytes(&self.ranks)) };
    }
}

impl<const WORDS: usize> Bytes<WORDS> {
    /// Keeps as much of `bytes` as fits.
    pub(super) fn store(&self, bytes: &[u8]) {
        self.len.store(bytes.len(), Relaxed);
        for (word, value) in self.words.iter().zip(words(bytes)) {
            word.store(value, Relaxed);
        }
    }

    pub(super) fn equals(&self, bytes: &[u8]) -> bool {
        self.len.load(Relaxed) == bytes.len()
            && self.words.iter().zip(words(bytes)).all(|(word, value)| word.load(Relaxed) == value)
    }

    pub(super) fn append_to(&self, out: &mut Vec<u8>) {
        let len = self.len.load(Relaxed);
        out.extend(self.words.iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).take(len));
    }

    pub(super) fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

/// `bytes` as little-endian words, the last padded with zeros.
fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, tail) = bytes.as_chunks();
    let tail =
        (!tail.is_empty()).then(|| tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    whole.iter().map(|&word| u64::from_le_bytes(word)).chain(tail)
}
