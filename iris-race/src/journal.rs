//! The events of ranks that are processes, in one shared file that each reads from start to end.
//!
//! The file is a memfd: a header with each rank's position, and then the events. What all have read is given back
//! to the system. A rank appends under a POSIX lock, which its death releases.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use iris_base::check_file_size;
use iris_ir::abi::MAX_RANKS;
use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags, fallocate, fcntl_lock, fstat, memfd_create};
use rustix::io::Errno;

use super::event::Event;
use iris_base::Stopwatch;

const HEADER: u64 = (MAX_RANKS * size_of::<u64>()) as u64;

/// The most bytes read at once. It is more than any event takes.
const MAX_READ: u64 = 4 << 20;

/// A lock is held for microseconds, unless its holder has lost its core.
const YIELD_FOR: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(200);

pub(super) struct Journal {
    file: File,
    rank: usize,
    world_size: usize,
    /// The end of what this rank has applied.
    position: u64,
    /// What the header says of that.
    published: u64,
}

impl Journal {
    pub fn create() -> io::Result<OwnedFd> {
        let file = File::from(memfd_create("iris-races", MemfdFlags::CLOEXEC)?);
        check_file_size(HEADER)?;
        file.set_len(HEADER)?;
        Ok(file.into())
    }

    /// The process must keep no other descriptor of the file: closing one would release its lock.
    pub fn open(file: OwnedFd, rank: usize, world_size: usize) -> Self {
        Self { file: file.into(), rank, world_size, position: HEADER, published: HEADER }
    }

    fn try_lock(&self) -> io::Result<bool> {
        match fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS | Errno::INTR) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Waits for the right to append, for as long as `may_wait` allows.
    pub fn lock(&self, may_wait: &dyn Fn(Duration) -> bool) -> io::Result<()> {
        let start = Stopwatch::start();
        while !self.try_lock()? {
            match start.elapsed() {
                waited if waited < YIELD_FOR => thread::yield_now(),
                waited if may_wait(waited) => thread::sleep(NAP),
                _ => {
                    return Err(io::Error::new(
                        io::ErrorKind::TimedOut,
                        "another rank has stopped inside it",
                    ));
                }
            }
        }
        Ok(())
    }

    pub fn unlock(&self) -> io::Result<()> {
        Ok(fcntl_lock(&self.file, FlockOperation::NonBlockingUnlock)?)
    }

    /// Gives `apply` the other ranks' new events. Without the lock, there may be more by the time it returns.
    pub fn read(&mut self, mut apply: impl FnMut(Event)) -> io::Result<()> {
        let end = fstat(&self.file)?.st_size as u64;
        while self.position < end {
            let mut bytes = vec![0; (end - self.position).min(MAX_READ) as usize];
            self.file.read_exact_at(&mut bytes, self.position)?;
            let mut rest = &bytes[..];
            while let Ok((event, after)) = postcard::take_from_bytes(rest) {
                apply(event);
                rest = after;
            }
            if rest.len() == bytes.len() {
                // Its writer has not finished.
                break;
            }
            self.position += (bytes.len() - rest.len()) as u64;
        }
        Ok(())
    }

    /// It needs the lock, and a [`read`](Self::read) since that was taken.
    pub fn append(&mut self, event: &Event) -> io::Result<()> {
        let bytes = postcard::to_stdvec(event).map_err(io::Error::other)?;
        check_file_size(self.position + bytes.len() as u64)?;
        self.file.write_all_at(&bytes, self.position)?;
        self.position += bytes.len() as u64;
        Ok(())
    }

    /// Says how far this rank has read, and frees what all have. It does not wait.
    pub fn trim(&mut self) -> io::Result<()> {
        if self.position == self.published || !self.try_lock()? {
            return Ok(());
        }
        let mut positions = vec![0; self.world_size * size_of::<u64>()];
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
        self.file.write_all_at(&position.to_le_bytes(), (self.rank * size_of::<u64>()) as u64)
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // If it fails, the others only keep more than they need.
        let _ = self.publish(u64::MAX);
    }
}
