//! Heaps on a GPU: one allocation shared by IPC handle, or reserved addresses with chunks shared by descriptor.
//!
//! A key holds the GPU's identity, a tag, and what the tag needs. Ranks of one process need no export: they find
//! the owner's memory by its number, and keep it alive. They also use the owner's addresses, since two mappings of one
//! allocation in one context are not coherent while kernels run.

mod link;

use std::any::Any;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::{Identity, IpcHandle, RawMemory};
use super::session::Session;
use super::{Gpu, capability};
use crate::error::Result;
use crate::region::{Chunk, Key, Mapping};
use crate::{DeviceError, Probe, Sharing, lock};
use link::Link;

const BY_NUMBER: u8 = 0;
const BY_IPC_HANDLE: u8 = 1;
const BY_DESCRIPTOR: u8 = 2;

/// What this process's ranks have offered each other.
static OFFERS: Mutex<Offers> = Mutex::new(Offers { made: 0, alive: Vec::new() });

struct Offers {
    made: u64,
    alive: Vec<(u64, Weak<dyn Any + Send + Sync>)>,
}

fn key(session: Session, tag: u8, rest: &[u8], descriptor: Option<OwnedFd>) -> Key {
    Key { bytes: [&session.card.identity[..], &[tag], rest].concat(), descriptor }
}

fn offer(session: Session, memory: Arc<dyn Any + Send + Sync>) -> Key {
    let mut offers = lock(&OFFERS);
    offers.made += 1;
    let number = offers.made;
    offers.alive.retain(|(_, memory)| memory.strong_count() > 0);
    offers.alive.push((number, Arc::downgrade(&memory)));
    key(session, BY_NUMBER, &number.to_le_bytes(), None)
}

fn take_offer<T: Any + Send + Sync>(number: &[u8]) -> Option<Arc<T>> {
    let memory = lock(&OFFERS).alive.iter().find(|(made, _)| made.to_le_bytes() == number)?.1.upgrade()?;
    memory.downcast().ok()
}

/// Gives the link to the GPU that `key` is from, the tag and the rest. `known` keeps the link for later chunks.
fn open_key<'k>(
    session: Session,
    peer: usize,
    key: &'k [u8],
    known: &OnceLock<Link>,
) -> Result<(Link, u8, &'k [u8])> {
    let Some((identity, [tag, rest @ ..])) = key.split_first_chunk::<{ size_of::<Identity>() }>() else {
        return Err(mismatch(peer));
    };
    let link = known.get().copied().map_or_else(|| Link::find(session, peer, identity), Ok)?;
    Ok((*known.get_or_init(|| link), *tag, rest))
}

/// Memory that is not fine-grained is coherent only within one GPU, so other GPUs could miss signals and lose updates.
fn not_coherent(session: Session, peer: usize, why: &str, remedy: &'static str) -> DeviceError {
    let cause =
        format!("{} cannot share a heap with rank {peer} on another GPU, since {why}", session.card.name());
    DeviceError::Unavailable { device: session.card.driver.kind(), cause, remedy }
}

fn mismatch(peer: usize) -> DeviceError {
    let problem =
        "it is gone, or is another kind of memory. Are IRIS_DEVICE and IRIS_ALLOCATOR the same there?";
    DeviceError::Import { peer, problem: problem.into() }
}

fn nothing_to_export() -> DeviceError {
    DeviceError::system("share the heap")(io::Error::other("it has no memory of its own"))
}

/// One allocation, this rank's or a peer's.
pub(super) struct Whole {
    gpu: Arc<Gpu>,
    memory: OnceLock<Arc<Allocation>>,
    /// Set if it is a peer's.
    link: OnceLock<Link>,
}

struct Allocation {
    session: Session,
    address: u64,
    holders: Holders,
}

/// Memory must not be freed while another process has it open, and a rank that leaves does not wait. So each IPC
/// handle goes with the writing end of a pipe, which the importer closes after the handle, or by dying.
enum Holders {
    Owner { importers: Mutex<Vec<PipeReader>> },
    Importer { lease: Option<OwnedFd> },
}

impl Whole {
    pub(super) fn new(gpu: Arc<Gpu>) -> Self {
        Self { gpu, memory: OnceLock::new(), link: OnceLock::new() }
    }
}

impl Mapping for Whole {
    fn address(&self) -> u64 {
        self.memory.get().map_or(0, |memory| memory.address)
    }

    fn commit(&self, chunk: Chunk) -> Result<String> {
        let session = self.gpu.session;
        let address = session.allocate(chunk.length, |driver| {
            if driver.has_fine_grained_memory(session.card.ordinal)? {
                driver.allocate(chunk.length as usize)
            } else {
                // It does for ranks on one GPU, and `import` refuses any other.
                driver.allocate_private(chunk.length as usize)
            }
        })?;
        let holders = Holders::Owner { importers: Mutex::default() };
        self.memory.get_or_init(|| Arc::new(Allocation { session, address, holders }));
        Ok(format!("{address:#x}"))
    }

    fn export(&self, sharing: Sharing) -> Result<Key> {
        let memory = self.memory.get().ok_or_else(nothing_to_export)?;
        let Holders::Owner { importers } = &memory.holders else { return Err(nothing_to_export()) };
        if sharing == Sharing::Threads {
            return Ok(offer(memory.session, memory.clone()));
        }
        let handle = memory.session.call(|driver| driver.export_ipc(memory.address))?;
        let (watch, lease) = io::pipe().map_err(DeviceError::system("share the heap"))?;
        lock(importers).push(watch);
        Ok(key(memory.session, BY_IPC_HANDLE, &handle, Some(lease.into())))
    }

    fn import(&self, peer: usize, _: Chunk, key: Key) -> Result<()> {
        let session = self.gpu.session;
        let (link, tag, rest) = open_key(session, peer, &key.bytes, &self.link)?;
        // Every rank imports from every other, so each need only check its own GPU.
        let fine_grained = Probe::new(capability::FINE_GRAINED, capability::fine_grained(session));
        if link != Link::SameGpu && fine_grained.outcome.is_err() {
            let remedy =
                "On a PCIe card set HSA_FORCE_FINE_GRAIN_PCIE=1, or name one GPU in HIP_VISIBLE_DEVICES";
            return Err(not_coherent(session, peer, &fine_grained.to_string(), remedy));
        }
        let memory = match tag {
            BY_NUMBER => {
                let memory = take_offer::<Allocation>(rest).ok_or_else(|| mismatch(peer))?;
                if link != Link::SameGpu {
                    session.call(|driver| driver.enable_peer(memory.session.card.context))?;
                }
                memory
            }
            BY_IPC_HANDLE if let Ok(handle) = IpcHandle::try_from(rest) => {
                let address = session
                    .call(|driver| driver.open_ipc(handle))
                    .map_err(|error| link.explain(session, peer, error))?;
                Arc::new(Allocation {
                    session,
                    address,
                    holders: Holders::Importer { lease: key.descriptor },
                })
            }
            _ => return Err(mismatch(peer)),
        };
        self.memory.get_or_init(|| memory);
        Ok(())
    }

    fn lacks_atomics(&self) -> bool {
        self.link.get().is_some_and(|link| link.lacks_atomics())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let address = self.address;
        match &mut self.holders {
            Holders::Owner { importers } => {
                let importers = std::mem::take(&mut *lock(importers));
                // SAFETY: no rank of this process holds it, and by then no other process does.
                self.session.free_when(
                    move || importers.iter().all(has_hung_up),
                    move |driver| unsafe { driver.free(address) },
                );
            }
            Holders::Importer { lease } => {
                let lease = lease.take();
                self.session.free(move |driver| {
                    // SAFETY: its region is gone, so no kernel uses it.
                    let closed = unsafe { driver.close_ipc(address) };
                    drop(lease);
                    closed
                });
            }
        }
    }
}

fn has_hung_up(pipe: &PipeReader) -> bool {
    let mut watched = [PollFd::new(pipe, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(PollFlags::HUP)
}

/// A heap in reserved addresses, this rank's or a peer's.
pub(super) struct Reserved {
    gpu: Arc<Gpu>,
    capacity: u64,
    granularity: u64,
    /// Made for the first chunk, unless the owner is in this process and has one.
    range: OnceLock<Arc<Range>>,
    /// Set if it is a peer's.
    link: OnceLock<Link>,
}

/// Reserved addresses, and the chunks that are mapped into them.
struct Range {
    session: Session,
    address: u64,
    capacity: usize,
    chunks: Mutex<Vec<(Chunk, Physical)>>,
}

/// The driver frees the memory once every process has unmapped and released it.
struct Physical {
    session: Session,
    raw: RawMemory,
}

impl Reserved {
    pub(super) fn new(gpu: Arc<Gpu>, capacity: u64, granularity: u64) -> Result<Self> {
        Ok(Self { gpu, capacity, granularity, range: OnceLock::new(), link: OnceLock::new() })
    }

    fn range(&self) -> Result<&Range> {
        if let Some(range) = self.range.get() {
            return Ok(range);
        }
        let (session, capacity) = (self.gpu.session, self.capacity as usize);
        let address =
            session.allocate(self.capacity, |driver| driver.reserve(capacity, self.granularity as usize))?;
        let range = Arc::new(Range { session, address, capacity, chunks: Mutex::default() });
        Ok(self.range.get_or_init(|| range))
    }
}

impl Range {
    fn map(&self, chunk: Chunk, memory: Physical) -> Result<()> {
        let (session, address, bytes) = (self.session, self.address + chunk.offset, chunk.length as usize);
        session.allocate(chunk.length, |driver| driver.map(address, bytes, memory.raw))?;
        self.grant(session, chunk).inspect_err(
            // SAFETY: nothing could access it.
            |_| session.free(move |driver| unsafe { driver.unmap(address, bytes) }),
        )?;
        lock(&self.chunks).push((chunk, memory));
        Ok(())
    }

    /// Lets the GPU of `session` use a chunk that is mapped.
    fn grant(&self, session: Session, Chunk { offset, length }: Chunk) -> Result<()> {
        let _one_rank_at_a_time = lock(&self.chunks);
        session
            .call(|driver| driver.grant(session.card.ordinal, self.address, offset as usize, length as usize))
    }
}

impl Mapping for Reserved {
    fn address(&self) -> u64 {
        self.range.get().map_or(0, |range| range.address)
    }

    fn commit(&self, chunk: Chunk) -> Result<String> {
        let (session, range) = (self.gpu.session, self.range()?);
        let raw = session
            .allocate(chunk.length, |driver| driver.create(session.card.ordinal, chunk.length as usize))?;
        range.map(chunk, Physical { session, raw })?;
        Ok(format!("{:#x}", raw.0))
    }

    fn export(&self, sharing: Sharing) -> Result<Key> {
        let (session, range) = (self.gpu.session, self.range.get().ok_or_else(nothing_to_export)?);
        if sharing == Sharing::Threads {
            return Ok(offer(session, range.clone()));
        }
        let newest = lock(&range.chunks).last().ok_or_else(nothing_to_export)?.1.raw;
        let descriptor = session.call(|driver| driver.export_descriptor(newest))?;
        // A child process that inherited it would keep the memory.
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map_err(DeviceError::system("share the heap"))?;
        Ok(key(session, BY_DESCRIPTOR, &[], Some(descriptor)))
    }

    /// The descriptor stays open until access has been granted: some ROCm releases read it only then.
    fn import(&self, peer: usize, chunk: Chunk, key: Key) -> Result<()> {
        let session = self.gpu.session;
        let (link, tag, rest) = open_key(session, peer, &key.bytes, &self.link)?;
        if link != Link::SameGpu && !session.card.driver.is_vmm_fine_grained() {
            let why = "the vmem allocator's memory may not be coherent between GPUs";
            return Err(not_coherent(session, peer, why, "Set IRIS_ALLOCATOR=fixed"));
        }
        match (tag, &key.descriptor) {
            (BY_NUMBER, _) => {
                let owners = take_offer::<Range>(rest).ok_or_else(|| mismatch(peer))?;
                let range = self.range.get_or_init(|| owners);
                if link == Link::SameGpu { Ok(()) } else { range.grant(session, chunk) }
            }
            (BY_DESCRIPTOR, Some(descriptor)) => {
                let range = self.range()?;
                session
                    .call(|driver| driver.import_descriptor(descriptor.as_fd()))
                    .and_then(|raw| range.map(chunk, Physical { session, raw }))
                    .map_err(|error| link.explain(session, peer, error))
            }
            _ => Err(mismatch(peer)),
        }
    }

    fn lacks_atomics(&self) -> bool {
        self.link.get().is_some_and(|link| link.lacks_atomics())
    }
}

impl Drop for Range {
    /// Unmap, release, then free the addresses. A chunk can only be unmapped whole.
    fn drop(&mut self) {
        let Self { session, address, capacity, .. } = *self;
        for (Chunk { offset, length }, memory) in std::mem::take(&mut *lock(&self.chunks)).into_iter().rev() {
            // SAFETY: every region that held the range is gone, so no kernel uses it.
            session.free(move |driver| unsafe { driver.unmap(address + offset, length as usize) });
            drop(memory);
        }
        // SAFETY: frees run in order, so nothing is mapped there by then.
        session.free(move |driver| unsafe { driver.unreserve(address, capacity) });
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: this was the last use of the handle. Mappings that remain hold the memory by themselves.
        self.session.free(move |driver| unsafe { driver.release(raw) });
    }
}
