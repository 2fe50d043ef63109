//! Heaps on a GPU, and how ranks share them.
//!
//! The handle that a rank sends to its peers has its GPU's identity, a tag for the way of sharing, and the data for that
//! way. Ranks of one process use the owner's addresses, because two mappings of one allocation in one context are not
//! coherent while kernels run.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use iris_base::{Handle, Sharing};
use rustix::io::{FdFlags, fcntl_setfd};

use super::allocation::Allocation;
use super::link::Link;
use super::vmm::AddressRange;
use crate::error::{DeviceError, Result, system_error};
use crate::gpu::capability;
use crate::gpu::driver::{Identity, IpcHandle};
use crate::gpu::session::Session;
use crate::memory::{Chunk, Mapping, find_offered, offer};

// The tags: for a rank of this process, for a plain allocation, and for a chunk of VMM memory.
const BY_NUMBER: u8 = 0;
const BY_IPC_HANDLE: u8 = 1;
const BY_DESCRIPTOR: u8 = 2;

enum Memory {
    Plain(Allocation),
    Vmm(AddressRange),
}

/// A heap as one rank sees it: its own, or a peer's.
pub struct GpuHeap {
    session: Session,
    capacity: u64,
    /// The alignment of the addresses, if the heap uses VMM.
    vmm_alignment: Option<u64>,
    /// Set when the first chunk is mapped.
    memory: OnceLock<Arc<Memory>>,
    /// Set if the heap is a peer's.
    link: OnceLock<Link>,
}

impl GpuHeap {
    pub fn new(session: Session, capacity: u64, vmm_alignment: Option<u64>) -> Self {
        Self { session, capacity, vmm_alignment, memory: OnceLock::new(), link: OnceLock::new() }
    }

    /// The heap's memory. The first call allocates all of it, or with VMM only reserves the addresses.
    fn get_or_allocate(&self) -> Result<&Memory> {
        let Self { session, capacity, .. } = *self;
        if let Some(memory) = self.memory.get() {
            return Ok(memory);
        }
        let memory = session.allocate(capacity, |_| match self.vmm_alignment {
            Some(alignment) => AddressRange::reserve(session, capacity, alignment).map(Memory::Vmm),
            None => Allocation::new(session, capacity as usize).map(Memory::Plain),
        })?;
        Ok(self.memory.get_or_init(|| Arc::new(memory)))
    }

    /// Refuses to share a heap with another GPU unless its memory is fine-grained. That GPU could otherwise miss
    /// signals and lose updates. Every rank imports from every other, so each checks only its own GPU.
    fn check_coherence(&self, peer: usize) -> Result<()> {
        let session = self.session;
        let (why, remedy) = match self.vmm_alignment {
            Some(_) if session.driver.is_vmm_fine_grained => return Ok(()),
            Some(_) => (
                "the vmem allocator's memory may not be coherent between GPUs".into(),
                "Set IRIS_ALLOCATOR=fixed",
            ),
            None => match capability::fine_grained(session) {
                probe if probe.outcome.is_ok() => return Ok(()),
                probe => (
                    probe.to_string(),
                    "On a PCIe card set HSA_FORCE_FINE_GRAIN_PCIE=1, or name one GPU in HIP_VISIBLE_DEVICES",
                ),
            },
        };
        let cause =
            format!("{} cannot share a heap with rank {peer} on another GPU, since {why}", session.name);
        Err(session.unavailable(cause, remedy))
    }
}

impl Mapping for GpuHeap {
    fn address(&self) -> u64 {
        self.memory.get().map_or(0, |memory| match &**memory {
            Memory::Plain(allocation) => allocation.address,
            Memory::Vmm(range) => range.address,
        })
    }

    fn commit(&self, chunk: Chunk) -> Result<String> {
        let handle = match self.get_or_allocate()? {
            Memory::Plain(allocation) => allocation.address,
            Memory::Vmm(range) => self.session.allocate(chunk.length, |_| range.commit(chunk))?.0 as u64,
        };
        Ok(format!("{handle:#x}"))
    }

    fn export(&self, sharing: Sharing) -> Result<Handle> {
        let memory = self.memory.get().expect("a rank's own heap has a chunk from the start");
        let (tag, rest, descriptor) = match (sharing, &**memory) {
            (Sharing::Threads, _) => (BY_NUMBER, offer(memory.clone()), None),
            (Sharing::Processes, Memory::Plain(allocation)) => {
                let (handle, lease) = allocation.export()?;
                (BY_IPC_HANDLE, handle.into(), Some(lease))
            }
            (Sharing::Processes, Memory::Vmm(range)) => {
                let descriptor = self.session.call(|_| range.export())?;
                // A child process that inherited the descriptor would keep the memory alive.
                let closed_on_exec = descriptor.iter().try_for_each(|it| fcntl_setfd(it, FdFlags::CLOEXEC));
                closed_on_exec.map_err(system_error("share the heap"))?;
                (BY_DESCRIPTOR, Vec::new(), descriptor)
            }
        };
        Ok(Handle { bytes: [&self.session.identity[..], &[tag], &rest].concat(), descriptor })
    }

    fn import(&self, peer: usize, chunk: Chunk, Handle { bytes, descriptor }: Handle) -> Result<()> {
        let (session, is_vmm) = (self.session, self.vmm_alignment.is_some());
        let problem =
            "it is gone, or is another kind of memory. Are IRIS_DEVICE and IRIS_ALLOCATOR the same there?";
        let mismatch = || DeviceError::Import { peer, problem: problem.into() };
        let Some((identity, [tag, rest @ ..])) = bytes.split_first_chunk::<{ size_of::<Identity>() }>()
        else {
            return Err(mismatch());
        };
        let link = self.link.get().copied().map_or_else(|| Link::find(session, peer, identity), Ok)?;
        if *self.link.get_or_init(|| link) != Link::SameGpu {
            self.check_coherence(peer)?;
        }
        let imported = match (*tag, descriptor) {
            (BY_NUMBER, _) => {
                let is_same_kind = |theirs: &Arc<Memory>| matches!(**theirs, Memory::Vmm(_)) == is_vmm;
                let theirs = find_offered(rest).filter(is_same_kind).ok_or_else(mismatch)?;
                match &**self.memory.get_or_init(|| theirs) {
                    _ if link == Link::SameGpu => Ok(()),
                    Memory::Plain(theirs) => {
                        session.call(|driver| driver.enable_peer(theirs.session.primary_context))
                    }
                    Memory::Vmm(range) => session.call(|_| range.grant(session, chunk)),
                }
            }
            (BY_IPC_HANDLE, lease) if let (false, Ok(handle)) = (is_vmm, IpcHandle::try_from(rest)) => {
                session
                    .call(|_| Allocation::import(session, handle, lease))
                    .map(|allocation| _ = self.memory.set(Arc::new(Memory::Plain(allocation))))
            }
            // The descriptor stays open until access has been granted: some ROCm releases read it only then.
            (BY_DESCRIPTOR, Some(descriptor))
                if is_vmm && let Memory::Vmm(range) = self.get_or_allocate()? =>
            {
                session.allocate(chunk.length, |driver| {
                    range.map(chunk, driver.import_descriptor(descriptor.as_fd())?)
                })
            }
            _ => Err(mismatch()),
        };
        imported.map_err(|error| link.explain(session, peer, error))
    }

    fn lacks_atomics(&self) -> bool {
        matches!(self.link.get(), Some(Link::OtherGpu { has_atomics: false, .. }))
    }
}
