//! The symmetric heap: every rank has one, maps the others of its host, and holds each block at the same offset.
//!
//! A dropped block is not free at once. Its rank records a checkpoint on its streams, and at the next allocation, which
//! is collective anyway, tells its peers which dropped blocks have passed theirs. A block is free when every rank has.

mod ledger;

use std::panic::Location;
use std::sync::Arc;

use bytesize::ByteSize;
use iris_device::{Checkpoint, Device, DeviceError, Heaps, Region};
use iris_lang::kernel::raw;
use iris_observe::log::{self, Origin, Source};
use iris_race::{Allocation, Observer};
use iris_world::{CollectiveGuard, Hosts, MAX_PAYLOAD, Operation};
use parking_lot::Mutex;

use crate::error::{Error, HeapFull, Result};
use crate::settings::Settings;
use crate::stream::{Stream, StreamBarrier};
use ledger::{ALIGNMENT, Ledger};

/// A rank maps a new block's pages in the heaps of all its peers up to this many, and otherwise only in those of its
/// two neighbours. The work then does not grow with the host's ranks, and the other pages are mapped on first use.
const MAX_PREFAULTED_PEERS: usize = 7;

/// The most blocks that a rank releases in one step.
const MAX_RELEASES: usize = MAX_PAYLOAD / size_of::<u64>();

/// The bytes at the start of each region that are Iris's own. Offsets count from their end, and the heap's size
/// leaves them out. A whole page, so that the heap starts on one.
const RESERVED: u64 = 4096;
const _: () = assert!(raw::BARRIER_WORDS * size_of::<u32>() <= RESERVED as usize);

/// One rank's view of its host's heaps. It lives as long as the context or any of its buffers.
pub(crate) struct Heap {
    origin: Origin,
    rank: usize,
    /// The device's address of this rank's heap.
    pub(crate) base: u64,
    capacity: u64,
    hosts: Arc<Hosts>,
    regions: Arc<Heaps>,
    ledger: Mutex<Ledger>,
    /// The offsets of blocks that this rank has dropped and not yet released, and what each waits for.
    dropped: Mutex<Vec<(u64, Checkpoint)>>,
    _barrier: Arc<StreamBarrier>,
    /// The default stream.
    pub(crate) stream: Stream,
}

/// How much of a rank's heap is taken, in bytes. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// In blocks. A dropped one counts until an allocation finds that every rank has finished with it.
    pub used: u64,
    /// With memory behind it: all of a `fixed` heap, and as much of a `vmem` one as it has needed.
    pub committed: u64,
    /// The most that it can hold.
    pub capacity: u64,
}

/// One allocation, shared by a buffer and its sub-views.
pub(crate) struct Block {
    pub(crate) heap: Arc<Heap>,
    offset: u64,
    bytes: u64,
}

impl Heap {
    /// Makes this rank's heap and maps every peer's. Collective.
    pub(crate) fn create(
        guard: &mut CollectiveGuard,
        device: &Device,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let world = guard.world;
        let (origin, rank, allocator) = (world.origin(), world.rank(), settings.allocator);
        let capacity = (settings.heap_size as u64).checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        let own = device.create_region(allocator, capacity.saturating_add(RESERVED))?;
        let address = own.address();
        log::info!(origin, Heap, "{allocator} heap of {} at {address:#x}", ByteSize(capacity));

        let mut regions: Vec<_> = (0..world.size()).map(|_| None).collect();
        if let peers @ 1.. = world.host_ranks().len() - 1 {
            guard.exchange(own.export(world.sharing())?, |peer, handle| {
                regions[peer] = Some(device.import_region(peer, handle)?);
                Ok(())
            })?;
            let noun = if peers == 1 { "peer" } else { "peers" };
            log::info!(origin, Heap, "mapped {peers} {noun}, {} each", ByteSize(capacity));
        }
        regions[rank] = Some(own);

        if let Some(observer) = device.observer() {
            let extent = |region: &Region| region.address()..region.address() + RESERVED + capacity;
            observer.set_heaps(regions.iter().map(|region| region.as_ref().map_or(0..0, extent)));
            let allocation = Allocation::of::<u32>("stream barrier", None, Location::caller());
            observer.allocate(address, RESERVED, allocation.written());
        }
        // SAFETY: the device is new, so nothing is queued. Only a symmetric view uses the regions, and it comes from a
        // block or from the barrier, which hold them.
        let regions = Arc::new(unsafe { Heaps::install(device, regions) }?);
        // SAFETY: blocks start after the reserved bytes.
        let (_barrier, stream) = unsafe { StreamBarrier::new(world, device, regions.clone()) }?;
        let (hosts, ledger) = (world.hosts().clone(), Mutex::new(Ledger::new(capacity, world.size())));
        Ok(Arc::new(Self {
            origin,
            rank,
            base: address + RESERVED,
            capacity,
            hosts,
            regions,
            ledger,
            dropped: Mutex::default(),
            _barrier,
            stream,
        }))
    }

    /// The address of `rank`'s heap, as this rank's device sees it.
    pub(crate) fn base_on(&self, rank: usize) -> Result<u64> {
        self.hosts.require_same_host(self.rank, rank)?;
        Ok(self.regions.of(rank).address() + RESERVED)
    }

    fn own(&self) -> &Region {
        self.regions.of(self.rank)
    }

    pub(crate) fn observer(&self) -> Option<&Observer> {
        self.stream.device.observer()
    }

    pub(crate) fn usage(&self) -> HeapUsage {
        let committed = (self.own().committed() - RESERVED).min(self.capacity);
        HeapUsage { used: self.ledger.lock().used(), committed, capacity: self.capacity }
    }

    /// Allocates a block, and returns when every rank has run `fill` on its copy. Collective: ranks must agree on
    /// `operation`, which must determine `bytes`.
    pub(crate) fn allocate(
        self: &Arc<Self>,
        guard: &mut CollectiveGuard,
        operation: Operation,
        bytes: u64,
        fill: impl FnOnce(&Arc<Block>) -> Result<()>,
    ) -> Result<Arc<Block>> {
        let world = guard.world;
        let offset = self.find_room(guard, operation, bytes)?;
        let block = Arc::new(Block { heap: self.clone(), offset, bytes });
        log::debug!(self.origin, Heap, "allocated {bytes} bytes at offset {offset:#x}");
        let start = RESERVED + offset;
        self.commit(guard, operation, start + bytes)?;
        self.own().prefault(start, bytes);
        // A rank can fail alone here, and the others must hear of it.
        fill(&block).map_err(|error| world.fail(error))?;
        guard.barrier(operation)?;
        let ranks = world.host_ranks();
        let distances = if ranks.len() <= MAX_PREFAULTED_PEERS + 1 {
            (1..ranks.len()).collect()
        } else {
            vec![1, ranks.len() - 1]
        };
        for distance in distances {
            self.regions.of(ranks[(world.local_rank() + distance) % ranks.len()]).prefault(start, bytes);
        }
        Ok(block)
    }

    fn find_room(&self, guard: &mut CollectiveGuard, operation: Operation, bytes: u64) -> Result<u64> {
        self.reclaim(guard, operation)?;
        if let Some(offset) = self.ledger.lock().allocate(bytes) {
            return Ok(offset);
        }
        // Only now is it worth waiting for kernels that still use dropped blocks.
        let dropped = std::mem::take(&mut *self.dropped.lock());
        let waited = dropped.iter().try_for_each(|(_, checkpoint)| checkpoint.wait());
        self.dropped.lock().extend(dropped);
        waited.map_err(|error| guard.world.fail(error))?;
        self.reclaim(guard, operation)?;

        let mut ledger = self.ledger.lock();
        ledger.allocate(bytes).ok_or_else(|| {
            let full = HeapFull {
                requested: bytes,
                free: self.capacity - ledger.used(),
                largest_free: ledger.largest_gap(),
                partly_dropped: ledger.partly_released(),
                capacity: self.capacity,
            };
            log::error!(self.origin, Heap, "{full}");
            Error::from(full)
        })
    }

    /// Tells every rank which blocks each has finished with.
    fn reclaim(&self, guard: &mut CollectiveGuard, operation: Operation) -> Result<()> {
        loop {
            let finished: Vec<u8> = self
                .dropped
                .lock()
                .extract_if(.., |(_, checkpoint)| checkpoint.is_reached())
                .take(MAX_RELEASES)
                .flat_map(|(offset, _)| offset.to_le_bytes())
                .collect();
            let releases = guard.all_gather(operation, &finished)?;
            let mut ledger = self.ledger.lock();
            for offset in releases.iter().flat_map(|offsets| offsets.as_chunks().0) {
                ledger.release(u64::from_le_bytes(*offset));
            }
            if releases.iter().all(|offsets| offsets.len() < MAX_PAYLOAD) {
                return Ok(());
            }
        }
    }

    /// Puts memory behind the first `end` bytes of every rank's region.
    fn commit(&self, guard: &mut CollectiveGuard, operation: Operation, end: u64) -> Result<()> {
        let (world, own) = (guard.world, self.own());
        if end <= own.committed() {
            return Ok(());
        }
        let shortage = match own.grow(end) {
            Ok(()) => None,
            Err(DeviceError::OutOfMemory { device, cause, .. }) => {
                Some(DeviceError::CannotGrow { device, bytes: end, cause })
            }
            Err(error) => return Err(world.fail(error).into()),
        };
        let are_short = guard.all_gather(operation, &[shortage.is_some().into()])?;
        match shortage {
            None => self.share_growth(guard).map_err(|error| world.fail(error).into()),
            Some(shortage) if are_short.iter().all(|is_short| is_short == &[1]) => {
                log::error!(self.origin, Heap, "{shortage}");
                Err(shortage.into())
            }
            // A heap that has grown cannot shrink, so the ranks' heaps no longer match.
            Some(shortage) => Err(world.fail(shortage).into()),
        }
    }

    fn share_growth(&self, guard: &mut CollectiveGuard) -> Result<()> {
        let own = self.own();
        log::debug!(self.origin, Heap, "grew to {}", ByteSize(own.committed()));
        if guard.world.host_ranks().len() > 1 {
            let handle = own.export(guard.world.sharing())?;
            guard.exchange(handle, |peer, handle| Ok(self.regions.of(peer).extend(handle)?))?;
        }
        Ok(())
    }
}

impl Source for Heap {
    fn origin(&self) -> Origin {
        self.origin
    }
}

impl Block {
    /// The device's address of the first byte.
    pub(crate) fn address(&self) -> u64 {
        self.heap.base + self.offset
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Self { heap, offset, bytes } = self;
        log::debug!(heap.origin, Heap, "dropped {bytes} bytes at offset {offset:#x}");
        // If the driver cannot mark the streams, nothing will ever say that the block is idle: it stays taken.
        if let Ok(checkpoint) = heap.stream.device.streams().checkpoint() {
            heap.dropped.lock().push((*offset, checkpoint));
        }
    }
}
