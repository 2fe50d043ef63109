//! The journal: one shared file with the events of all ranks that are processes. Each process reads all of it.
//!
//! The file is in memory. It has a header with each rank's read position, and then the events. The part that all ranks
//! have read is freed. A rank appends under a POSIX lock, which is released if the rank dies.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use iris_base::{Pace, check_file_size, memory_file};
use iris_ir::abi::MAX_RANKS;
use rustix::fs::{FallocateFlags, FlockOperation, fallocate, fcntl_lock, fstat};
use rustix::io::Errno;

use super::checker::Checker;
use super::event::Event;

const HEADER: u64 = (MAX_RANKS * size_of::<u64>()) as u64;

/// The most bytes that are read at once. No event is this large.
const MAX_READ: u64 = 4 << 20;

/// The lock is held for microseconds, unless its holder has lost its core.
const LOCK_PACE: Pace =
    Pace { yield_for: Duration::from_millis(2), ..Pace::sleeping(Duration::from_micros(200)) };

pub(super) struct Journal {
    file: File,
    /// This rank's index on its host.
    local_rank: usize,
    local_size: usize,
    /// The end of the events that this rank has applied.
    position: u64,
    /// The position that this rank last wrote to the header.
    published: u64,
}

impl Journal {
    pub fn create() -> io::Result<OwnedFd> {
        Ok(memory_file("iris-races", HEADER)?.into())
    }

    /// The process must keep no other descriptor of the file, because closing one would release its lock.
    pub fn open(file: OwnedFd, local_rank: usize, local_size: usize) -> Self {
        Self { file: file.into(), local_rank, local_size, position: HEADER, published: HEADER }
    }

    fn try_lock(&self) -> io::Result<bool> {
        match fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS | Errno::INTR) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Waits for the right to append. Once the wait has begun to sleep, it lasts only while `may_wait` allows.
    pub fn lock(&self, may_wait: &dyn Fn(Duration) -> bool) -> io::Result<()> {
        let poll = || self.try_lock().map(|is_locked| is_locked.then_some(())).transpose();
        let timed_out = || io::Error::new(io::ErrorKind::TimedOut, "another rank has stopped inside it");
        let check = |age| (age < LOCK_PACE.yield_for || may_wait(age)).then_some(()).ok_or_else(timed_out);
        LOCK_PACE.wait(poll, check)?
    }

    pub fn unlock(&self) -> io::Result<()> {
        Ok(fcntl_lock(&self.file, FlockOperation::NonBlockingUnlock)?)
    }

    /// Applies the other ranks' new events. Without the lock, there may be more by the time this returns.
    pub fn catch_up(&mut self, checker: &mut Checker) -> io::Result<()> {
        let end = fstat(&self.file)?.st_size as u64;
        while self.position < end {
            let mut bytes = vec![0; (end - self.position).min(MAX_READ) as usize];
            self.file.read_exact_at(&mut bytes, self.position)?;
            let mut rest = &bytes[..];
            while let Ok((event, after)) = postcard::take_from_bytes(rest) {
                // A race is reported by the rank that made its second access.
                let _ = checker.apply(event);
                rest = after;
            }
            if rest.len() == bytes.len() {
                // The next event is still being written.
                break;
            }
            self.position += (bytes.len() - rest.len()) as u64;
        }
        Ok(())
    }

    /// The caller must hold the lock, and must have caught up since taking it.
    pub fn append(&mut self, event: &Event) -> io::Result<()> {
        let bytes = postcard::to_stdvec(event).map_err(io::Error::other)?;
        check_file_size(self.position + bytes.len() as u64)?;
        self.file.write_all_at(&bytes, self.position)?;
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// Publishes how far this rank has read, and frees what all ranks have read. It does not wait for the lock.
    pub fn trim(&mut self) -> io::Result<()> {
        if self.position == self.published || !self.try_lock()? {
            return Ok(());
        }
        let mut positions = vec![0; self.local_size * size_of::<u64>()];
        let outcome = self.publish(self.position).and_then(|()| self.file.read_exact_at(&mut positions, 0));
        self.unlock()?;
        outcome?;
        let least = positions.as_chunks().0.iter().map(|position| u64::from_le_bytes(*position)).min();
        if let Some(length @ 1..) = least.and_then(|least| least.checked_sub(HEADER)) {
            fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, HEADER, length)?;
        }
        Ok(())
    }

    fn publish(&mut self, position: u64) -> io::Result<()> {
        self.published = position;
        self.file.write_all_at(&position.to_le_bytes(), (self.local_rank * size_of::<u64>()) as u64)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // If this fails, the other ranks only keep more of the file than they need.
        let _ = self.publish(u64::MAX);
    }
}
