//! The control block: the shared memory through which the ranks of one host talk. Every access to it is atomic.
//!
//! The block is a [`Header`] and three arrays, each with an element for every rank: [`Status`], pairs of [`Post`]s,
//! and [`Details`]. Like lies next to like, so reading the status of all ranks touches few pages.

mod calls;
mod cells;
mod process;
mod step;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::{io, slice};

use memmap2::MmapRaw;

pub use calls::Peers;
pub(crate) use calls::{CallCounts, MAX_GROUPS};
use cells::{AtomicOption, Bytes, DoubleBuffer};
pub(crate) use step::{MAX_POST_PAYLOAD, Step, StepCounter};
use step::{Post, StepWords};

use crate::error::WorldError;

/// The most bytes of a serialised failure.
const MAX_FAILURE: usize = 4096;

/// The most bytes of a serialised statement, in which a rank tells the report of a hang what it was doing.
pub(crate) const MAX_STATEMENT: usize = 2048;

/// One mapping of a host's control block. A method's `rank` is a rank of the world, and must be on this host.
#[derive(Debug)]
pub(crate) struct Control {
    memory: MmapRaw,
    /// This process's only descriptor of the block: closing another would release its [lock](process).
    file: File,
    ranks: Box<[usize]>,
    /// For each rank of the world, its index in `ranks`.
    local_ranks: Box<[Option<usize>]>,
}

#[repr(C, align(128))]
struct Header {
    /// The rank whose [`Details`] hold the world's first failure.
    first_to_fail: AtomicOption,
    first_to_leave: AtomicOption,
    /// How many ranks have a [`Status::stuck_at`]. While none has, no watcher looks for a deadlock.
    stuck_ranks: AtomicU32,
    steps: StepWords,
}

/// What a rank publishes of its progress and its waits. Only that rank writes it.
#[repr(C, align(128))]
pub(crate) struct Status {
    /// The number of the latest [`Step`] at which it has arrived.
    step: AtomicU64,
    /// The rank of another host whose message it has been awaiting for some milliseconds.
    pub remote_peer: AtomicOption,
    /// When its watcher last saw a kernel in a long wait.
    pub long_wait_at: AtomicOption,
    /// As `long_wait_at`, if the rank's host thread is blocked behind that kernel. It is cleared when that ends.
    stuck_at: AtomicOption,
    /// It will make no more calls.
    has_left: AtomicBool,
    /// It has left, and its kernels have ended.
    has_finished: AtomicBool,
    /// Its process holds its [lock](process). A rank that is a thread has none.
    has_lock: AtomicBool,
}

/// What a rank's peers read only after a failure, or during a long wait.
#[repr(C, align(128))]
struct Details {
    failure: Bytes<{ MAX_FAILURE / 8 }>,
    /// Whether `failure` began with a wait that passed its deadline.
    timed_out: AtomicBool,
    statement: DoubleBuffer<{ MAX_STATEMENT / 8 }>,
    calls: CallCounts,
}

/// Where each array starts after the header, and where the block ends, in bytes for each rank.
const POSTS_START: usize = size_of::<Status>();
const DETAILS_START: usize = POSTS_START + size_of::<[Post; 2]>();
const END: usize = DETAILS_START + size_of::<Details>();

fn offset(bytes_per_rank: usize, ranks: &[usize]) -> usize {
    size_of::<Header>() + ranks.len() * bytes_per_rank
}

impl Control {
    /// Creates the block of a host that has `ranks`, which must ascend.
    pub fn create(ranks: &[usize]) -> Result<Self, WorldError> {
        let file = iris_base::memory_file("iris-control", offset(END, ranks) as u64);
        Self::map(file.map_err(WorldError::system("create the ranks' shared memory"))?, ranks)
    }

    /// Maps a block that another process has created.
    pub fn map(file: File, ranks: &[usize]) -> Result<Self, WorldError> {
        let failed = WorldError::system::<io::Error>("map the ranks' shared memory");
        let memory = MmapRaw::map_raw(&file).map_err(&failed)?;
        if memory.len() != offset(END, ranks) {
            return Err(failed(rustix::io::Errno::INVAL.into()));
        }
        let mut local_ranks = vec![None; ranks.last().map_or(0, |last| last + 1)];
        ranks.iter().enumerate().for_each(|(local, &rank)| local_ranks[rank] = Some(local));
        Ok(Self { memory, file, ranks: ranks.into(), local_ranks: local_ranks.into() })
    }

    /// The descriptor by which other processes map the block.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// This host's ranks, ascending.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The index of `rank` among this host's ranks, or `None` for a rank of another host.
    #[inline]
    pub fn local_rank(&self, rank: usize) -> Option<usize> {
        *self.local_ranks.get(rank)?
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and starts with a header, which holds only atomics that start as zero.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// # Safety
    /// `start` must be where the array of `T` starts.
    #[inline]
    unsafe fn element<T>(&self, start: usize, rank: usize) -> &T {
        // SAFETY: `map` checked the length. All parts have the same alignment, and hold only atomics.
        let array = unsafe {
            slice::from_raw_parts(
                self.memory.as_ptr().add(offset(start, &self.ranks)).cast(),
                self.ranks.len(),
            )
        };
        &array[self.local_rank(rank).expect("the rank is on this host")]
    }

    pub fn status(&self, rank: usize) -> &Status {
        // SAFETY: the statuses come first.
        unsafe { self.element(0, rank) }
    }

    fn post(&self, rank: usize, step: u64) -> &Post {
        // SAFETY: the pairs of posts start there.
        let posts: &[Post; 2] = unsafe { self.element(POSTS_START, rank) };
        &posts[step as usize % 2]
    }

    #[inline]
    fn details(&self, rank: usize) -> &Details {
        // SAFETY: the details start there.
        unsafe { self.element(DETAILS_START, rank) }
    }

    #[inline]
    pub fn calls(&self, rank: usize) -> &CallCounts {
        &self.details(rank).calls
    }

    pub fn statement(&self, rank: usize) -> &DoubleBuffer<{ MAX_STATEMENT / 8 }> {
        &self.details(rank).statement
    }

    /// Lets the peers see what becomes of this process, which is `rank`.
    pub fn register_process(&self, rank: usize) {
        self.status(rank).has_lock.store(process::lock(self.descriptor(), rank), Release);
    }

    /// Whether the process of `peer` has ended, well or not. `peer` must not be the calling rank.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.status(peer).has_lock.load(Acquire) && process::is_gone(self.descriptor(), peer)
    }

    /// Whether a signal or a debugger has stopped the process of `rank`.
    pub fn is_stopped(&self, rank: usize) -> bool {
        process::is_stopped(self.descriptor(), rank)
    }

    pub fn set_stuck_at(&self, rank: usize, time: Option<u64>) {
        match (self.status(rank).stuck_at.replace(time), time) {
            (None, Some(_)) => _ = self.header().stuck_ranks.fetch_add(1, Relaxed),
            (Some(_), None) => _ = self.header().stuck_ranks.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    pub fn has_stuck_rank(&self) -> bool {
        self.header().stuck_ranks.load(Relaxed) != 0
    }

    /// Offers `failure` as the world's first, and returns whether it was. Each rank may call this once.
    ///
    /// The text is written before the claim, so a rank that is killed in between leaves nothing half done.
    pub fn publish_failure(&self, rank: usize, failure: &WorldError, timed_out: bool) -> bool {
        self.details(rank).timed_out.store(timed_out, Relaxed);
        self.details(rank).failure.store(&postcard::to_stdvec(failure).unwrap_or_default());
        let is_first = self.header().first_to_fail.set_if_none(rank as u64);
        self.header().steps.wake_sleepers();
        is_first
    }

    pub fn first_to_fail(&self) -> Option<usize> {
        Some(self.header().first_to_fail.get()? as usize)
    }

    pub fn first_failure(&self) -> Option<WorldError> {
        let rank = self.first_to_fail()?;
        let too_long = |_| WorldError::Failed { rank, cause: "its message was too long to pass".into() };
        Some(postcard::from_bytes(&self.details(rank).failure.to_vec()).unwrap_or_else(too_long))
    }

    /// Whether the world's first failure is a timeout.
    pub fn has_timed_out(&self) -> bool {
        self.first_to_fail().is_some_and(|rank| self.details(rank).timed_out.load(Relaxed))
    }

    /// Publishes that `rank` will make no more calls.
    pub fn leave(&self, rank: usize) {
        self.status(rank).has_left.store(true, SeqCst);
        self.header().first_to_leave.set_if_none(rank as u64);
        self.header().steps.wake_sleepers();
    }

    pub fn first_to_leave(&self) -> Option<usize> {
        Some(self.header().first_to_leave.get()? as usize)
    }
}

impl Status {
    pub fn step(&self) -> u64 {
        self.step.load(Acquire)
    }

    pub fn stuck_at(&self) -> Option<u64> {
        self.stuck_at.get()
    }

    pub fn has_left(&self) -> bool {
        self.has_left.load(SeqCst)
    }

    /// Publishes that the rank, which has left, will write nothing more.
    pub fn finish(&self) {
        self.has_finished.store(true, SeqCst);
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished.load(SeqCst)
    }
}
