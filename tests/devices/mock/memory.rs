//! Device memory: memfds behind addresses that the host cannot follow.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use crate::device::can_reach;
use crate::{State, bound, is_hip, setting, state};

/// Larger than the usual 2 MiB, so that nothing is right by luck.
const GRANULARITY: usize = 4 << 20;

/// What one allocation can have on GPU 0. Each GPU after it has half as much.
const TOTAL: usize = 1 << 30;

const POSIX_DESCRIPTOR: u32 = 1;

unsafe extern "C" {
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    fn mmap(address: usize, length: usize, access: c_int, flags: c_int, file: c_int, offset: i64) -> *mut u8;
}

#[derive(Default)]
pub struct Memory {
    used_addresses: u64,
    mappings: BTreeMap<u64, Mapping>,
    reservations: BTreeMap<u64, usize>,
    handles: HashMap<usize, Rc<Pages>>,
    pub enabled_peers: HashSet<(c_int, c_int)>,
}

struct Mapping {
    pages: Rc<Pages>,
    kind: Kind,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Allocated { exported: bool },
    Opened { by: c_int },
    Mapped { granted: HashSet<c_int> },
    Host,
}

/// The file's last byte is the number of the GPU.
struct Pages {
    file: File,
    host: *mut u8,
    length: usize,
    gpu: c_int,
}

impl Pages {
    fn create(length: usize, gpu: c_int) -> Result<Rc<Self>, u32> {
        require!(length > 0, "the size is 0");
        if length > TOTAL >> gpu {
            return Err(2);
        }
        let file = unsafe { File::from_raw_fd(memfd_create(c"mock".as_ptr(), 1)) };
        file.write_all_at(&[gpu as u8], length as u64).unwrap();
        // New memory is not zero.
        file.write_all_at(&vec![0xa5; length.min(1 << 20)], 0).unwrap();
        Ok(Self::open(file))
    }

    fn open(file: File) -> Rc<Self> {
        let length = file.metadata().unwrap().len() as usize - 1;
        let host = unsafe { mmap(0, length + 1, 3, 1, file.as_raw_fd(), 0) };
        Rc::new(Self { file, host, length, gpu: unsafe { *host.add(length) }.into() })
    }
}

impl Memory {
    fn new_addresses(&mut self, length: usize) -> u64 {
        let address = (1 << 60) + self.used_addresses + (u64::from(std::process::id()) << 36);
        self.used_addresses += (length + 1).next_multiple_of(GRANULARITY) as u64;
        address
    }

    fn add(&mut self, pages: Rc<Pages>, kind: Kind) -> u64 {
        let address = self.new_addresses(pages.length);
        self.mappings.insert(address, Mapping { pages, kind });
        address
    }

    /// Where the host has the byte that `gpu` sees at `address`, and how many follow it there.
    fn find(&self, gpu: c_int, address: u64) -> (*mut u8, usize) {
        let mapping = self.mappings.range(..=address).next_back();
        let mapping = mapping.filter(|(start, mapping)| address - **start < mapping.pages.length as u64);
        let Some((start, Mapping { pages, kind })) = mapping else {
            crate::broken(format_args!("nothing is mapped at {address:#x}"))
        };
        let is_reachable = match kind {
            Kind::Allocated { .. } => gpu == pages.gpu || self.enabled_peers.contains(&(gpu, pages.gpu)),
            Kind::Opened { by } => gpu == *by,
            Kind::Mapped { granted } => granted.contains(&gpu),
            Kind::Host => true,
        };
        require!(is_reachable, "GPU {gpu} has no access to {address:#x}");
        let offset = (address - start) as usize;
        (pages.host.wrapping_add(offset), pages.length - offset)
    }

    /// The host's pieces of a range, with the offset of each.
    pub fn pieces(&self, gpu: c_int, address: u64, length: usize, mut visit: impl FnMut(usize, &mut [u8])) {
        let mut done = 0;
        while done < length {
            let (host, room) = self.find(gpu, address + done as u64);
            let piece = unsafe { std::slice::from_raw_parts_mut(host, room.min(length - done)) };
            visit(done, piece);
            done += piece.len();
        }
    }

    pub fn at<T>(&self, gpu: c_int, address: u64) -> &T {
        let (host, room) = self.find(gpu, address);
        require!(
            room >= size_of::<T>() && host.cast::<T>().is_aligned(),
            "no whole value is at {address:#x}"
        );
        unsafe { &*host.cast() }
    }

    pub fn check_leaks(&self) {
        // Memory that another process may have open is left for the exit to free.
        let kinds = self.mappings.values().map(|mapping| &mapping.kind);
        let kinds: Vec<_> = kinds.filter(|kind| **kind != Kind::Allocated { exported: true }).collect();
        require!(kinds.is_empty(), "{kinds:?} were not freed");
        require!(
            self.handles.is_empty() && self.reservations.is_empty(),
            "handles or addresses were not freed"
        );
    }
}

fn free(state: &mut State, address: u64) -> Mapping {
    state.require_no_waiting_kernel();
    state
        .memory
        .mappings
        .remove(&address)
        .unwrap_or_else(|| crate::broken(format_args!("nothing starts there")))
}

fn allocate(length: usize) -> Result<u64, u32> {
    Ok(state().memory.add(Pages::create(length, bound())?, Kind::Allocated { exported: false }))
}

#[repr(C)]
struct Properties {
    kind: u32,
    handles: u32,
    location: [c_int; 2],
    win32: usize,
    flags: u32,
}

impl Properties {
    fn check(&self) {
        require!(setting("MOCK_VMM", 1) == 1, "the GPU has no VMM");
        require!(
            self.kind == if is_hip() { 0x4000_0000 } else { 1 },
            "the memory must be pinned, on AMD uncached"
        );
        require!(
            self.handles == POSIX_DESCRIPTOR && self.win32 == 0 && self.flags == 0,
            "it must be shareable"
        );
        require!(self.location == [1, bound()], "it must be on the current GPU");
    }
}

#[repr(C)]
struct IpcHandle([u32; 16]);

export! {
    cuMemAlloc_v2 | hipMalloc(address: *mut u64, length: usize) { *address = allocate(length)? }
    hipExtMallocWithFlags(address: *mut u64, length: usize, flags: u32) {
        require!(flags == 1, "the memory must be fine-grained");
        *address = allocate(length)?;
    }
    cuMemFree_v2 | hipFree(address: u64) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(matches!(kind, Kind::Allocated { .. }), "it is {kind:?}");
        require!(pages.file.try_lock().is_ok(), "another process still has it open");
    }

    cuIpcGetMemHandle | hipIpcGetMemHandle(handle: *mut IpcHandle, address: u64) {
        let mut state = state();
        let Some(Mapping { pages, kind: Kind::Allocated { exported } }) = state.memory.mappings.get_mut(&address) else {
            crate::broken(format_args!("it is not the start of an allocation"))
        };
        require!(pages.gpu == bound(), "it is another context's");
        *exported = true;
        (*handle).0 = [std::process::id(); 16];
        (*handle).0[15] = pages.file.as_raw_fd() as u32;
    }
    cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(address: *mut u64, handle: IpcHandle, flags: u32) {
        require!(flags == 1, "the flag for lazy peer access is required");
        require!(handle.0[0] != std::process::id(), "a process cannot open its own handle");
        let path = format!("/proc/{}/fd/{}", handle.0[0], handle.0[15]);
        let pages = Pages::open(File::options().read(true).write(true).open(path).unwrap());
        require!(can_reach(bound(), pages.gpu), "the GPUs are not peers");
        pages.file.lock_shared().unwrap();
        *address = state().memory.add(pages, Kind::Opened { by: bound() });
    }
    cuIpcCloseMemHandle | hipIpcCloseMemHandle(address: u64) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(kind == Kind::Opened { by: bound() }, "it is {kind:?}");
        pages.file.unlock().unwrap();
    }

    cuMemHostAlloc | hipHostMalloc(host: *mut *mut u8, length: usize, flags: u32) {
        require!(flags == if is_hip() { 0x4000_0003 } else { 3 }, "it must be portable, mapped and coherent");
        let pages = Pages::create(length, bound())?;
        *host = pages.host;
        state().memory.mappings.insert(pages.host as u64, Mapping { pages, kind: Kind::Host });
    }
    cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(address: *mut u64, host: u64, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        state().memory.at::<u8>(bound(), host);
        *address = host;
    }
    cuMemFreeHost | hipHostFree(host: u64) {
        require!(free(&mut state(), host).kind == Kind::Host, "it is not host memory");
    }

    cuMemGetAllocationGranularity | hipMemGetAllocationGranularity(
        out: *mut usize, properties: &Properties, _option: u32
    ) {
        properties.check();
        *out = GRANULARITY;
    }
    cuMemAddressReserve | hipMemAddressReserve(
        address: *mut u64, length: usize, alignment: usize, _hint: u64, flags: u64
    ) {
        require!(
            length % GRANULARITY == 0 && alignment.count_ones() <= 1 && flags == 0,
            "bad size, alignment or flags"
        );
        let memory = &mut state().memory;
        *address = memory.new_addresses(length);
        memory.reservations.insert(*address, length);
    }
    cuMemAddressFree | hipMemAddressFree(address: u64, length: usize) {
        let memory = &mut state().memory;
        require!(memory.reservations.remove(&address) == Some(length), "it is not a whole reservation");
        require!(memory.mappings.range(address..address + length as u64).count() == 0, "something is still mapped");
    }
    cuMemCreate | hipMemCreate(handle: *mut usize, length: usize, properties: &Properties, flags: u64) {
        properties.check();
        require!(length % GRANULARITY == 0 && flags == 0, "bad size or flags");
        let (pages, mut state) = (Pages::create(length, bound())?, state());
        *handle = state.new_handle();
        state.memory.handles.insert(*handle, pages);
    }
    cuMemRelease | hipMemRelease(handle: usize) {
        let mut state = state();
        state.require_no_waiting_kernel();
        require!(state.memory.handles.remove(&handle).is_some(), "the handle is not alive");
    }
    cuMemExportToShareableHandle | hipMemExportToShareableHandle(
        out: *mut c_int, handle: usize, kind: u32, flags: u64
    ) {
        require!(kind == POSIX_DESCRIPTOR && flags == 0, "bad type or flags");
        *out = state().memory.handles[&handle].file.try_clone().unwrap().into_raw_fd();
    }
    cuMemImportFromShareableHandle | hipMemImportFromShareableHandle(handle: *mut usize, number: usize, kind: u32) {
        require!(kind == POSIX_DESCRIPTOR && number < 1 << 20, "it takes the descriptor itself");
        let (file, mut state) = (BorrowedFd::borrow_raw(number as c_int).try_clone_to_owned().unwrap(), state());
        *handle = state.new_handle();
        state.memory.handles.insert(*handle, Pages::open(file.into()));
    }
    cuMemMap | hipMemMap(address: u64, length: usize, offset: usize, handle: usize, flags: u64) {
        let memory = &mut state().memory;
        let (pages, end) = (memory.handles[&handle].clone(), address + length as u64);
        require!(address % GRANULARITY as u64 == 0 && length == pages.length, "bad address or size");
        require!(offset == 0 && flags == 0, "the offset and the flags must be 0");
        let reservation = memory.reservations.range(..=address).next_back();
        require!(reservation.is_some_and(|(start, &room)| end <= start + room as u64), "the range is not reserved");
        let before = memory.mappings.range(..end).next_back();
        require!(before.is_none_or(|(start, it)| start + it.pages.length as u64 <= address), "the range is mapped");
        memory.mappings.insert(address, Mapping { pages, kind: Kind::Mapped { granted: HashSet::new() } });
    }
    cuMemSetAccess | hipMemSetAccess(address: u64, length: usize, access: &[c_int; 3], count: usize) {
        let (memory, [location, gpu, flags]) = (&mut state().memory, *access);
        require!(count == 1 && location == 1 && flags == 3, "one GPU must get to read and write");
        require!(!is_hip() || memory.reservations.contains_key(&address), "ROCm 7.2 measures from the first chunk");
        let mut next = address;
        while next < address + length as u64 {
            let Some(Mapping { pages, kind: Kind::Mapped { granted } }) = memory.mappings.get_mut(&next) else {
                crate::broken(format_args!("the range is not fully mapped"))
            };
            require!(can_reach(gpu, pages.gpu), "the GPUs are not peers");
            granted.insert(gpu);
            next += pages.length as u64;
        }
        require!(next == address + length as u64, "the range ends inside a chunk");
    }
    cuMemUnmap | hipMemUnmap(address: u64, length: usize) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(matches!(kind, Kind::Mapped { .. }) && pages.length == length, "it is not one whole mapping");
    }
}
