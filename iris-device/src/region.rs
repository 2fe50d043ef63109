//! The addresses and memory behind a heap, and how ranks hand them to each other.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

pub use iris_base::{Handle, Sharing};
use iris_ir::abi::Peer;

use super::error::Result;
use super::{Allocator, Backend, Device, DeviceError, lock};
use crate::log;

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
    backend: Arc<dyn Backend>,
}

/// A device's half of a [`Region`]: a range of addresses, and the chunks mapped into it.
pub(crate) trait Mapping: Send + Sync {
    /// The device's address of the first byte. It is known once there is a chunk.
    fn address(&self) -> u64;

    /// Puts new memory behind `chunk`, and returns the handle's name for the log.
    fn commit(&self, chunk: Chunk) -> Result<String>;

    /// What a peer needs to map the chunk that was committed last.
    fn export(&self, sharing: Sharing) -> Result<Key>;

    /// Puts the peer's memory behind `chunk`.
    fn import(&self, peer: usize, chunk: Chunk, key: Key) -> Result<()>;

    /// Whether this is a peer's memory, behind a link that could lose an atomic update.
    fn lacks_atomics(&self) -> bool {
        false
    }

    /// Makes the first accesses to a committed range as fast as later ones.
    fn warm(&self, _range: Chunk) {}
}

/// A range of a region, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chunk {
    pub offset: u64,
    pub length: u64,
}

impl Chunk {
    pub fn end(self) -> u64 {
        self.offset + self.length
    }
}

/// The device's own part of a [`Handle`].
#[derive(Debug, Default)]
pub struct Key {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

/// The least that a `vmem` region commits at once: each chunk costs a round among all ranks.
const LEAST_CHUNK: u64 = 2 << 20;

/// Chunks double the committed memory until they are this long.
const LONGEST_SPARE: u64 = 256 << 20;

/// Half of the addresses that x86-64 gives a process. It keeps sums of offsets from overflowing.
const MAX_CAPACITY: u64 = 1 << 46;

impl Region {
    pub(super) fn create(backend: &Arc<dyn Backend>, allocator: Allocator, capacity: u64) -> Result<Self> {
        let region = Self::reserve(backend, backend.monitor().rank(), allocator, capacity)?;
        region.grow(if allocator == Allocator::Fixed { region.capacity } else { 1 })?;
        Ok(region)
    }

    pub(super) fn import(backend: &Arc<dyn Backend>, peer: usize, handle: Handle) -> Result<Self> {
        let (header, key) = Header::split(peer, handle)?;
        let region = Self::reserve(backend, peer, header.allocator, header.capacity)?;
        region.map(header, key)?;
        Ok(region)
    }

    fn reserve(
        backend: &Arc<dyn Backend>,
        owner: usize,
        allocator: Allocator,
        capacity: u64,
    ) -> Result<Self> {
        if capacity > MAX_CAPACITY {
            let cause = format!("a heap is at most {}", bytesize::ByteSize(MAX_CAPACITY));
            return Err(DeviceError::OutOfMemory {
                device: backend.monitor().kind(),
                bytes: capacity,
                cause,
            });
        }
        let granularity = backend.granularity(allocator)?;
        let capacity = capacity.max(1).next_multiple_of(granularity);
        let mapping = backend.clone().reserve(allocator, capacity)?;
        let (newest, backend) = (Mutex::default(), backend.clone());
        Ok(Self { mapping, allocator, owner, capacity, granularity, newest, backend })
    }

    /// The device's address of the first byte, aligned to at least 256.
    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// The bytes that have memory behind them.
    pub fn committed(&self) -> u64 {
        lock(&self.newest).end()
    }

    /// Commits one more chunk of this rank's own region, so that at least `total` bytes are committed. It does
    /// nothing if they already are. Ranks that make the same calls get the same chunks.
    pub fn grow(&self, total: u64) -> Result<()> {
        let monitor = self.backend.monitor();
        if total > self.capacity {
            let cause = format!("the heap reserved {}", bytesize::ByteSize(self.capacity));
            return Err(DeviceError::OutOfMemory { device: monitor.kind(), bytes: total, cause });
        }
        let mut newest = lock(&self.newest);
        let offset = newest.end();
        if total > offset {
            let length = (total - offset).max(offset.clamp(LEAST_CHUNK, LONGEST_SPARE));
            let length = length.next_multiple_of(self.granularity).min(self.capacity - offset);
            let chunk = Chunk { offset, length };
            let handle = self.mapping.commit(chunk)?;
            monitor.log_allocation("heap", self.address() + offset, length, &handle);
            *newest = chunk;
        }
        Ok(())
    }

    /// What a peer needs to map the newest chunk. The region must live until the peer has done so.
    pub fn export(&self, sharing: Sharing) -> Result<Handle> {
        let header =
            Header { allocator: self.allocator, capacity: self.capacity, chunk: *lock(&self.newest) };
        let key = self.mapping.export(sharing)?;
        let Chunk { offset, length } = header.chunk;
        let descriptor =
            key.descriptor.as_ref().map_or("none".into(), |descriptor| descriptor.as_raw_fd().to_string());
        log::debug!(
            self.backend.monitor(),
            Device,
            "exported the heap: offset {offset}, length {length}, descriptor {descriptor}"
        );
        Ok(header.join(key))
    }

    /// Maps the chunk by which the peer's region has grown.
    pub fn extend(&self, handle: Handle) -> Result<()> {
        let (header, key) = Header::split(self.owner, handle)?;
        self.map(header, key)
    }

    fn map(&self, Header { chunk, .. }: Header, key: Key) -> Result<()> {
        let mut newest = lock(&self.newest);
        if chunk.offset != newest.end() || chunk.length > self.capacity - chunk.offset {
            let problem =
                format!("it sent {chunk:?}, but {} of {} bytes are mapped", newest.end(), self.capacity);
            return Err(DeviceError::Import { peer: self.owner, problem });
        }
        self.mapping.import(self.owner, chunk, key)?;
        let (monitor, peer, address) = (self.backend.monitor(), self.owner, self.address() + chunk.offset);
        log::debug!(
            monitor,
            Device,
            "mapped the heap of rank {peer}: address {address:#x}, length {}",
            chunk.length
        );
        *newest = chunk;
        Ok(())
    }

    /// Takes the page faults of a new block now, so that its first transfer runs at full speed. Call it on the
    /// owner's region first.
    pub fn warm(&self, offset: u64, length: u64) {
        let length = length.min(self.committed().saturating_sub(offset));
        if length > 0 {
            self.mapping.warm(Chunk { offset, length });
        }
    }
}

/// The heaps of a host's ranks, as one rank's kernels address them. Dropping it waits for those kernels.
pub struct Heaps {
    device: Device,
    /// Indexed by rank. A rank of another host has none.
    regions: Vec<Option<Region>>,
}

impl Heaps {
    /// Tells kernels where each rank's heap is, and which of them take no atomic updates from this rank.
    ///
    /// # Safety
    /// No kernel may be queued or running, and none that uses a region may be launched once this has been dropped.
    pub unsafe fn install(device: &Device, regions: Vec<Option<Region>>) -> Result<Self> {
        let bases: Vec<_> = regions.iter().map(|region| region.as_ref().map(Region::address)).collect();
        device.monitor().ring().set_heap_bases(&bases);
        let own = bases[device.monitor().rank()].unwrap_or_default();
        let peer = |region: &Region| {
            let peer = Peer::at(region.address().wrapping_sub(own));
            if region.mapping.lacks_atomics() { peer.without_atomics() } else { peer }
        };
        let peers: Vec<_> =
            regions.iter().map(|region| region.as_ref().map(peer).unwrap_or_default()).collect();
        // SAFETY: the caller's promise is the same, and no world is larger than the table.
        unsafe { device.0.backend.set_peers(&peers) }?;
        Ok(Self { device: device.clone(), regions })
    }

    /// The heap of `rank`, which must be on this host.
    pub fn of(&self, rank: usize) -> &Region {
        self.regions[rank].as_ref().expect("the rank is on this host")
    }
}

impl Drop for Heaps {
    fn drop(&mut self) {
        // Nobody is left to end a wait, and no kernel may outlive the regions.
        self.device.interrupt_waits("the rank dropped its heap".into());
        let _ = self.device.finish();
    }
}

/// The part of a [`Handle`] that all devices share.
#[derive(Clone, Copy)]
struct Header {
    allocator: Allocator,
    capacity: u64,
    chunk: Chunk,
}

impl Header {
    fn join(self, key: Key) -> Handle {
        let words = [self.allocator as u64, self.capacity, self.chunk.offset, self.chunk.length];
        let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).chain(key.bytes).collect();
        debug_assert!(bytes.len() <= Handle::MAX_BYTES);
        Handle { bytes, descriptor: key.descriptor }
    }

    fn split(peer: usize, handle: Handle) -> Result<(Self, Key)> {
        let malformed = || DeviceError::Import { peer, problem: "its handle is malformed".into() };
        let (head, rest) = handle.bytes.split_first_chunk::<32>().ok_or_else(malformed)?;
        let [allocator, capacity, offset, length] =
            std::array::from_fn(|i| u64::from_le_bytes(head.as_chunks().0[i]));
        let allocator = *Allocator::ALL.get(allocator as usize).ok_or_else(malformed)?;
        let header = Self { allocator, capacity, chunk: Chunk { offset, length } };
        Ok((header, Key { bytes: rest.to_vec(), descriptor: handle.descriptor }))
    }
}
