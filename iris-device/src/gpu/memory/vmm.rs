//! Memory from the driver's virtual memory management (VMM): reserved addresses, with chunks mapped into them.

use std::os::fd::OwnedFd;

use parking_lot::Mutex;

use crate::gpu::driver::{Call, RawMemory};
use crate::gpu::session::{Release, Session};
use crate::memory::Chunk;

/// Reserved addresses. No kernel may use them once this is dropped. The methods need the primary context to be bound.
pub struct AddressRange {
    session: Session,
    pub address: u64,
    /// The memory of each chunk, and the guards that unmap and release it. They run before `_unreserve`.
    chunks: Mutex<Vec<(RawMemory, [Release; 2])>>,
    _unreserve: Release,
}

impl AddressRange {
    pub fn reserve(session: Session, bytes: u64, alignment: u64) -> Call<Self> {
        let address = session.driver.reserve(bytes as usize, alignment as usize)?;
        // SAFETY: frees run in order, so nothing is mapped there by then.
        let _unreserve =
            session.free_on_drop(move |driver| unsafe { driver.unreserve(address, bytes as usize) });
        Ok(Self { session, address, chunks: Mutex::default(), _unreserve })
    }

    /// A range that has memory behind all of its `bytes`, which must be a multiple of `granularity`.
    pub fn allocate(session: Session, bytes: u64, granularity: u64) -> Call<Self> {
        let range = Self::reserve(session, bytes, granularity)?;
        range.commit(Chunk { offset: 0, length: bytes }).map(|_| range)
    }

    /// Allocates memory and maps it at `chunk`.
    pub fn commit(&self, chunk: Chunk) -> Call<RawMemory> {
        let memory = self.session.driver.create(self.session.ordinal, chunk.length as usize)?;
        self.map(chunk, memory).map(|()| memory)
    }

    /// Maps `memory` at `chunk`. The range takes over the handle, even if this fails.
    pub fn map(&self, chunk: Chunk, memory: RawMemory) -> Call {
        let (session, address, bytes) = (self.session, self.address + chunk.offset, chunk.length as usize);
        // SAFETY: only this range has the handle.
        let release = session.free_on_drop(move |driver| unsafe { driver.release(memory) });
        session.driver.map(address, bytes, memory)?;
        // SAFETY: it runs when access could not be granted or the range is dropped, so no kernel uses the chunk.
        let unmap = session.free_on_drop(move |driver| unsafe { driver.unmap(address, bytes) });
        self.grant(session, chunk)?;
        self.chunks.lock().push((memory, [unmap, release]));
        Ok(())
    }

    /// Lets the GPU of `session` use a chunk that is mapped.
    pub fn grant(&self, session: Session, Chunk { offset, length }: Chunk) -> Call {
        let _one_rank_at_a_time = self.chunks.lock();
        session.driver.grant(session.ordinal, self.address, offset as usize, length as usize)
    }

    /// A descriptor by which another process can map the newest chunk, if there is one.
    pub fn export(&self) -> Call<Option<OwnedFd>> {
        let newest = self.chunks.lock().last().map(|chunk| chunk.0);
        newest.map(|memory| self.session.driver.export_descriptor(memory)).transpose()
    }
}
