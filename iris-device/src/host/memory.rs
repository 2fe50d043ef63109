//! Heaps in shared memory.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iris_base::check_file_size;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::error::Result;
use crate::region::{Chunk, Key, Mapping};
use crate::{DeviceError, DeviceKind, Sharing, lock};

/// Regions and their chunks start on this boundary, so that the kernel can give them huge pages.
pub(super) const HUGE_PAGE: u64 = 2 << 20;

/// Small blocks are warmed this many bytes at once. It is what one read fault maps.
const WARM_STEP: u64 = 64 << 10;

/// Private pages, zero until written.
pub(super) struct Pages {
    start: NonNull<c_void>,
    length: usize,
}

// SAFETY: a mapping belongs to no thread, and this type makes no access through the pointer.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(super) fn new(length: usize, access: ProtFlags) -> rustix::io::Result<Self> {
        // SAFETY: the system picks the address, so nothing is replaced.
        let start = unsafe {
            mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE | MapFlags::NORESERVE)
        }?;
        Ok(Self { start: NonNull::new(start).ok_or(rustix::io::Errno::NOMEM)?, length })
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start.cast()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and its users have finished with it. That leaves no way to fail.
        let _ = unsafe { munmap(self.start.as_ptr(), self.length) };
    }
}

/// Reserved addresses with a memfd over each chunk. A memfd has no name to leave behind, and is not limited by
/// the size of /dev/shm.
pub(super) struct SharedMemory {
    kind: DeviceKind,
    reserved: Pages,
    newest: Mutex<Option<OwnedFd>>,
    /// The end of the last range that was warmed. A heap fills from its low end.
    warmed: AtomicU64,
}

impl SharedMemory {
    pub(super) fn reserve(kind: DeviceKind, capacity: u64) -> Result<Self> {
        let reserved = Pages::new((capacity + HUGE_PAGE) as usize, ProtFlags::empty()).map_err(|cause| {
            DeviceError::OutOfMemory { device: kind, bytes: capacity, cause: cause.to_string() }
        })?;
        Ok(Self { kind, reserved, newest: Mutex::default(), warmed: AtomicU64::new(0) })
    }

    fn pointer(&self, offset: u64) -> *mut c_void {
        ptr::with_exposed_provenance_mut((self.address() + offset) as usize)
    }

    fn map(&self, chunk: Chunk, file: &OwnedFd) -> Result<()> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: `Region` keeps chunks inside the reservation and clear of each other, so this replaces only
        // addresses that nothing could access.
        unsafe { mmap(self.pointer(chunk.offset), chunk.length as usize, access, flags, file, 0) }
            // It takes no memory and no new addresses, so what can run out is the number of mappings.
            .map_err(DeviceError::system("map a heap (vm.max_map_count limits a process's mappings)"))?;
        // SAFETY: the advice changes no byte. It takes effect only where the system's `shmem_enabled` is `advise`.
        let _ = unsafe { madvise(self.pointer(chunk.offset), chunk.length as usize, Advice::LinuxHugepage) };
        Ok(())
    }
}

impl Mapping for SharedMemory {
    fn address(&self) -> u64 {
        (self.reserved.start().as_ptr().expose_provenance() as u64).next_multiple_of(HUGE_PAGE)
    }

    fn commit(&self, chunk: Chunk) -> Result<String> {
        // The system does not count a memfd's pages until they are touched, and then it kills instead of refusing.
        let system = rustix::system::sysinfo();
        let total = (system.totalram + system.totalswap) * u64::from(system.mem_unit);
        if chunk.end() > total {
            let cause = format!("this machine has {}", bytesize::ByteSize(total));
            return Err(DeviceError::OutOfMemory { device: self.kind, bytes: chunk.end(), cause });
        }
        check_file_size(chunk.length).map_err(|cause| DeviceError::OutOfMemory {
            device: self.kind,
            bytes: chunk.end(),
            cause: cause.to_string(),
        })?;
        let file =
            memfd_create("iris-heap", MemfdFlags::CLOEXEC).map_err(DeviceError::system("create the heap"))?;
        ftruncate(&file, chunk.length).map_err(DeviceError::system("size the heap"))?;
        self.map(chunk, &file)?;
        let name = format!("memfd {}", file.as_raw_fd());
        *lock(&self.newest) = Some(file);
        Ok(name)
    }

    /// Threads map the memfd again, as processes do: each rank then owns its view, and may leave first.
    fn export(&self, _: Sharing) -> Result<Key> {
        let descriptor = lock(&self.newest).as_ref().map(OwnedFd::try_clone).transpose();
        Ok(Key { bytes: Vec::new(), descriptor: descriptor.map_err(DeviceError::system("share the heap"))? })
    }

    fn import(&self, peer: usize, chunk: Chunk, key: Key) -> Result<()> {
        // An access past the end of a mapped file is a SIGBUS.
        let fits = |file: &OwnedFd| fstat(file).is_ok_and(|stat| stat.st_size as u64 >= chunk.length);
        let problem =
            || format!("it sent no shared memory of {} bytes. Is IRIS_DEVICE the same there?", chunk.length);
        let file =
            key.descriptor.filter(fits).ok_or_else(|| DeviceError::Import { peer, problem: problem() })?;
        self.map(chunk, &file)
    }

    /// A read makes shared memory writable too, and maps a peer's pages twice as fast as a write does.
    fn warm(&self, range: Chunk) {
        let end = range.end().next_multiple_of(WARM_STEP);
        let start = self.warmed.fetch_max(end, Relaxed).max(range.offset - range.offset % WARM_STEP);
        if start < end {
            // SAFETY: chunks are whole steps, so the range is mapped, and populating it changes no byte. Before
            // Linux 5.14 the call fails, and the faults are taken at first use.
            let _ =
                unsafe { madvise(self.pointer(start), (end - start) as usize, Advice::LinuxPopulateRead) };
        }
    }
}
