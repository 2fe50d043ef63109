//! Heaps in shared memory: reserved addresses, with a memfd mapped over each chunk. A memfd leaves no name behind, and
//! is not limited by the size of /dev/shm.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use iris_base::{Handle, Sharing};
use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::error::{DeviceError, Result, system_error};
use crate::kind::DeviceKind;
use crate::memory::{Chunk, HostMemory, Mapping, find_offered, offer};

/// Heaps and their chunks start on this boundary, so that Linux can give them huge pages.
pub(super) const HUGE_PAGE: u64 = 2 << 20;

/// Pages are faulted in by at least this many bytes, which is what one read fault maps.
const PREFAULT_STEP: u64 = 64 << 10;

/// Allocates private pages, which take no memory until they are written.
pub(super) fn allocate(bytes: usize) -> io::Result<HostMemory> {
    let mut pages = memmap2::MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    let start = NonNull::from(&mut *pages).cast::<u8>();
    let device_address = start.as_ptr().expose_provenance() as u64;
    Ok(HostMemory { start, device_address, _owner: Box::new(pages) })
}

/// A heap as one rank sees it: its own, or a peer's.
pub(super) struct HostHeap {
    kind: DeviceKind,
    capacity: u64,
    /// Set when the first chunk is mapped. Ranks of one process all use the range of the heap's owner.
    range: OnceLock<Arc<AddressRange>>,
    newest_chunk: Mutex<Option<File>>,
}

/// Addresses that cannot be accessed until a chunk is mapped over them. memmap2 has no such mapping.
struct AddressRange {
    start: usize,
    length: usize,
    /// The offset up to which pages have been faulted in. A heap fills from its low end.
    prefaulted: AtomicU64,
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and its users have finished with it. That leaves no way to fail.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.start), self.length) };
    }
}

impl HostHeap {
    pub(super) fn new(kind: DeviceKind, capacity: u64) -> Self {
        Self { kind, capacity, range: OnceLock::new(), newest_chunk: Mutex::default() }
    }

    fn out_of_memory(&self, bytes: u64, cause: impl ToString) -> DeviceError {
        DeviceError::OutOfMemory { device: self.kind, bytes, cause: cause.to_string() }
    }

    fn pointer(&self, offset: u64) -> *mut c_void {
        ptr::with_exposed_provenance_mut((self.address() + offset) as usize)
    }

    fn map(&self, chunk: Chunk, file: &File) -> Result<()> {
        if self.range.get().is_none() {
            let (length, flags) =
                ((self.capacity + HUGE_PAGE) as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
            // SAFETY: the system picks the address, so nothing is replaced.
            let start = unsafe { mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags) };
            let start = start.map_err(|cause| self.out_of_memory(self.capacity, cause))?.expose_provenance();
            let _ = self.range.set(Arc::new(AddressRange { start, length, prefaulted: 0.into() }));
        }
        let (start, length) = (self.pointer(chunk.offset), chunk.length as usize);
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: `Region` keeps chunks inside the range and clear of each other, so this replaces only addresses
        // that nothing could access.
        unsafe { mmap(start, length, access, flags, file, 0) }
            // The call takes no memory and no new addresses, so what can run out is the number of mappings.
            .map_err(system_error("map a heap (vm.max_map_count limits a process's mappings)"))?;
        // SAFETY: the advice changes no byte. It takes effect only where the system's `shmem_enabled` is `advise`.
        let _ = unsafe { madvise(start, length, Advice::LinuxHugepage) };
        Ok(())
    }
}

impl Mapping for HostHeap {
    fn address(&self) -> u64 {
        self.range.get().map_or(0, |range| (range.start as u64).next_multiple_of(HUGE_PAGE))
    }

    fn commit(&self, chunk: Chunk) -> Result<String> {
        // Linux does not count a memfd's pages until they are touched, and then it kills the process instead of refusing.
        let system = rustix::system::sysinfo();
        let total = (system.totalram + system.totalswap) * u64::from(system.mem_unit);
        if chunk.end() > total {
            return Err(
                self.out_of_memory(chunk.end(), format!("this machine has {}", bytesize::ByteSize(total)))
            );
        }
        let file = iris_base::memory_file("iris-heap", chunk.length).map_err(|cause| match cause.kind() {
            io::ErrorKind::FileTooLarge => self.out_of_memory(chunk.end(), cause),
            _ => system_error("create the heap")(cause),
        })?;
        self.map(chunk, &file)?;
        Ok(format!("memfd {}", self.newest_chunk.lock().insert(file).as_raw_fd()))
    }

    fn export(&self, sharing: Sharing) -> Result<Handle> {
        if let (Sharing::Threads, Some(range)) = (sharing, self.range.get()) {
            return Ok(Handle { bytes: offer(range.clone()), descriptor: None });
        }
        let file = self.newest_chunk.lock().as_ref().map(File::try_clone).transpose();
        let descriptor = file.map_err(system_error("share the heap"))?.map(Into::into);
        Ok(Handle { bytes: Vec::new(), descriptor })
    }

    fn import(&self, peer: usize, chunk: Chunk, handle: Handle) -> Result<()> {
        if let Some(owners) = find_offered(&handle.bytes) {
            self.range.get_or_init(|| owners);
            return Ok(());
        }
        // An access past the end of a mapped file would be a SIGBUS.
        let is_large_enough = |file: &File| file.metadata().is_ok_and(|file| file.len() >= chunk.length);
        let Some(file) = handle.descriptor.map(File::from).filter(is_large_enough) else {
            let problem =
                format!("it sent no shared memory of {} bytes. Is IRIS_DEVICE the same there?", chunk.length);
            return Err(DeviceError::Import { peer, problem });
        };
        self.map(chunk, &file)
    }

    /// Uses read faults. They make shared memory writable too, and map a peer's pages twice as fast as write faults.
    fn prefault(&self, block: Chunk) {
        let Some(range) = self.range.get() else { return };
        let end = block.end().next_multiple_of(PREFAULT_STEP);
        let start = range.prefaulted.fetch_max(end, Relaxed).max(block.offset - block.offset % PREFAULT_STEP);
        if start < end {
            // SAFETY: chunks are whole steps, so the range is mapped, and populating it changes no byte. Before
            // Linux 5.14 the call fails, and the faults are taken at first use.
            let _ =
                unsafe { madvise(self.pointer(start), (end - start) as usize, Advice::LinuxPopulateRead) };
        }
    }
}
