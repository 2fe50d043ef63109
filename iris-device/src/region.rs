//! The addresses and memory behind a heap, and how ranks hand them to each other.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use bytesize::ByteSize;
use iris_base::{Handle, Sharing};
use iris_observe::log;
use parking_lot::Mutex;

use crate::backend::Backend;
use crate::error::{DeviceError, Result};
use crate::kind::Allocator;
use crate::memory::{Chunk, Mapping};
use crate::monitor::Monitor;

/// The smallest chunk that a `vmem` region commits, since every chunk costs an exchange among all ranks.
const MIN_CHUNK: u64 = 2 << 20;

/// Each chunk doubles the committed memory until chunks are this long. A larger allocation gets a larger chunk.
const MAX_DOUBLING: u64 = 256 << 20;

/// Half of the addresses that x86-64 gives a process. The limit keeps sums of offsets from overflowing.
const MAX_CAPACITY: u64 = 1 << 46;

/// One rank's heap as this rank's kernels address it: its own, or a peer's. Dropping it unmaps it, so no kernel
/// that uses it may still be queued.
///
/// Memory is committed in chunks from the low end. A fixed region is one chunk.
pub struct Region {
    mapping: Box<dyn Mapping>,
    allocator: Allocator,
    /// The rank whose heap this is.
    owner: usize,
    capacity: u64,
    granularity: u64,
    newest: Mutex<Chunk>,
    monitor: Arc<Monitor>,
}

impl Region {
    pub(crate) fn create(backend: &dyn Backend, allocator: Allocator, capacity: u64) -> Result<Self> {
        let region = Self::empty(backend, backend.monitor().rank(), allocator, capacity)?;
        region.grow(if allocator == Allocator::Fixed { region.capacity } else { 1 })?;
        Ok(region)
    }

    pub(crate) fn import(backend: &dyn Backend, peer: usize, handle: Handle) -> Result<Self> {
        let (allocator, capacity, _) = read_header(peer, &handle)?;
        let region = Self::empty(backend, peer, allocator, capacity)?;
        region.extend(handle).map(|()| region)
    }

    fn empty(backend: &dyn Backend, owner: usize, allocator: Allocator, capacity: u64) -> Result<Self> {
        let monitor = backend.monitor().clone();
        if capacity > MAX_CAPACITY {
            let cause = format!("a heap is at most {}", ByteSize(MAX_CAPACITY));
            return Err(DeviceError::OutOfMemory { device: monitor.kind, bytes: capacity, cause });
        }
        let granularity = backend.granularity(allocator)?;
        let capacity = capacity.max(1).next_multiple_of(granularity);
        let mapping = backend.new_mapping(allocator, capacity)?;
        Ok(Self { mapping, allocator, owner, capacity, granularity, newest: Mutex::default(), monitor })
    }

    /// The device's address of the first byte, aligned to at least 256.
    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// How many bytes have memory behind them.
    pub fn committed(&self) -> u64 {
        self.newest.lock().end()
    }

    pub(crate) fn lacks_atomics(&self) -> bool {
        self.mapping.lacks_atomics()
    }

    /// Commits one more chunk of this rank's own region, unless `total` bytes are committed already. Ranks that make
    /// the same calls get the same chunks.
    pub fn grow(&self, total: u64) -> Result<()> {
        if total > self.capacity {
            let cause = format!("the heap reserved {}", ByteSize(self.capacity));
            return Err(DeviceError::OutOfMemory { device: self.monitor.kind, bytes: total, cause });
        }
        let mut newest = self.newest.lock();
        let offset = newest.end();
        if total > offset {
            let length = (total - offset).max(offset.clamp(MIN_CHUNK, MAX_DOUBLING));
            let length = length.next_multiple_of(self.granularity).min(self.capacity - offset);
            let handle = self.mapping.commit(Chunk { offset, length })?;
            self.monitor.log_allocation("heap", self.address() + offset, length, &handle);
            *newest = Chunk { offset, length };
        }
        Ok(())
    }

    /// What a peer needs to map the newest chunk: a header, then the device's own bytes. The region must live until the
    /// peer has mapped the chunk.
    pub fn export(&self, sharing: Sharing) -> Result<Handle> {
        let Chunk { offset, length } = *self.newest.lock();
        let mut handle = self.mapping.export(sharing)?;
        let header: Header = [self.allocator as u64, self.capacity, offset, length].map(u64::to_le_bytes);
        handle.bytes = [header.as_flattened(), &handle.bytes].concat();
        debug_assert!(handle.bytes.len() <= Handle::MAX_BYTES);
        let fd = handle.descriptor.as_ref().map_or("none".into(), |it| it.as_raw_fd().to_string());
        log::debug!(
            self.monitor,
            Device,
            "exported the heap: offset {offset}, length {length}, descriptor {fd}"
        );
        Ok(handle)
    }

    /// Maps the chunk by which the peer's region has grown.
    pub fn extend(&self, mut handle: Handle) -> Result<()> {
        let (peer, mut newest) = (self.owner, self.newest.lock());
        let (_, _, chunk) = read_header(peer, &handle)?;
        if chunk.offset != newest.end() || chunk.length > self.capacity - chunk.offset {
            let problem =
                format!("it sent {chunk:?}, but {} of {} bytes are mapped", newest.end(), self.capacity);
            return Err(DeviceError::Import { peer, problem });
        }
        handle.bytes.drain(..size_of::<Header>());
        self.mapping.import(peer, chunk, handle)?;
        let (address, length) = (self.address() + chunk.offset, chunk.length);
        log::debug!(
            self.monitor,
            Device,
            "mapped the heap of rank {peer}: address {address:#x}, length {length}"
        );
        *newest = chunk;
        Ok(())
    }

    /// Takes the page faults of a new block now, so that its first transfer runs at full speed. Call it on the
    /// owner's region first.
    pub fn prefault(&self, offset: u64, length: u64) {
        let length = length.min(self.committed().saturating_sub(offset));
        if length > 0 {
            self.mapping.prefault(Chunk { offset, length });
        }
    }
}

/// The start of every handle's bytes: the allocator, the capacity, and the chunk's offset and length.
type Header = [[u8; 8]; 4];

fn read_header(peer: usize, handle: &Handle) -> Result<(Allocator, u64, Chunk)> {
    let malformed = || DeviceError::Import { peer, problem: "its handle is malformed".into() };
    let header: &Header = handle.bytes.as_chunks().0.first_chunk().ok_or_else(malformed)?;
    let [allocator, capacity, offset, length] = header.map(u64::from_le_bytes);
    Ok((*Allocator::ALL.get(allocator as usize).ok_or_else(malformed)?, capacity, Chunk { offset, length }))
}
