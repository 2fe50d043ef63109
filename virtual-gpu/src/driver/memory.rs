//! Device memory: allocations at addresses that the host cannot dereference, and which GPUs may access each.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use super::device::{can_reach, gpu_at, may_open};
use super::{DriverState, OUT_OF_MEMORY, current_gpu, is_hip, setting, settings, state};
use crate::memory::{self, AddressSpace, Owner, Pages};

/// This is larger than the usual 2 MiB, so that code which assumes that size fails.
const GRANULARITY: usize = 4 << 20;

const POSIX_DESCRIPTOR: u32 = 1;
const INVALID_VALUE: u32 = 1;

/// The word of an IPC handle that says whether the memory is coarse-grained.
const IS_COARSE: usize = 14;

#[derive(Default)]
pub struct Memory {
    used_addresses: u64,
    mappings: BTreeMap<u64, Mapping>,
    reservations: BTreeMap<u64, usize>,
    handles: HashMap<usize, Arc<Pages>>,
    /// The AMD allocations that are not fine-grained. Another GPU would miss writes to them, so only the owner gets
    /// access.
    coarse: HashSet<u64>,
    pub enabled_peers: HashSet<(c_int, c_int)>,
}

struct Mapping {
    pages: Arc<Pages>,
    kind: MappingKind,
}

#[derive(Debug, PartialEq)]
enum MappingKind {
    Allocated { exported: bool },
    Opened { by: c_int },
    Mapped { granted: HashSet<c_int> },
    Host,
}

fn create(length: usize, owner: Owner) -> Result<Arc<Pages>, u32> {
    require!(length > 0, "the size is 0");
    if length > settings::max_allocation(current_gpu()) {
        return Err(OUT_OF_MEMORY);
    }
    Pages::create(length, owner).map_err(|_| OUT_OF_MEMORY)
}

fn create_on_gpu(length: usize) -> Result<Arc<Pages>, u32> {
    create(length, Owner::Gpu(current_gpu() as usize))
}

fn open(file: File) -> Arc<Pages> {
    Pages::open(file).unwrap_or_else(|error| super::refuse(format_args!("{error}")))
}

/// The GPU that owns `pages`, which must not be host memory.
fn gpu_of(pages: &Pages) -> c_int {
    let Owner::Gpu(gpu) = pages.owner else { super::refuse(format_args!("it is host memory")) };
    gpu as c_int
}

impl Memory {
    fn new_addresses(&mut self, length: usize) -> u64 {
        // Give each process its own range of addresses, so that using another process's address faults.
        let address = (1 << 60) + self.used_addresses + (u64::from(std::process::id()) << 36);
        self.used_addresses += (length + 1).next_multiple_of(GRANULARITY) as u64;
        address
    }

    fn add(&mut self, pages: Arc<Pages>, kind: MappingKind) -> u64 {
        let address = self.new_addresses(pages.len());
        self.mappings.insert(address, Mapping { pages, kind });
        address
    }

    /// Whether `gpu` reaches `pages` at an address other than `address`.
    fn has_alias(&self, gpu: c_int, pages: &Pages, address: u64) -> bool {
        self.mappings.iter().any(|(&start, other)| {
            let is_granted = matches!(&other.kind, MappingKind::Mapped { granted } if granted.contains(&gpu));
            start != address && is_granted && other.pages.identity == pages.identity
        })
    }

    /// Whether `address` is in memory that belongs to one context. VMM memory and pinned memory belong to none.
    pub fn belongs_to_a_context(&self, address: u64) -> bool {
        self.mappings.range(..=address).next_back().is_some_and(|(start, Mapping { pages, kind })| {
            address - start < pages.len() as u64
                && matches!(kind, MappingKind::Allocated { .. } | MappingKind::Opened { .. })
        })
    }

    /// What kernels and copies can reach now.
    pub fn address_space(&self) -> AddressSpace {
        let gpus = setting("GPUS", 1);
        let mapping = |(&start, Mapping { pages, kind }): (&u64, &Mapping)| {
            let can_access = |gpu: &c_int| match kind {
                MappingKind::Allocated { .. } => {
                    let is_shared = self.enabled_peers.contains(&(*gpu, gpu_of(pages)));
                    *gpu == gpu_of(pages) || is_shared && !self.coarse.contains(&start)
                }
                MappingKind::Opened { by } => gpu == by,
                MappingKind::Mapped { granted } => granted.contains(gpu),
                MappingKind::Host => true,
            };
            let reachable_from = (0..gpus).filter(can_access).map(|gpu| 1 << gpu).sum();
            memory::Mapping { start, pages: pages.clone(), reachable_from }
        };
        AddressSpace {
            mappings: self.mappings.iter().map(mapping).collect(),
            lacks_peer_atomics: setting("ATOMICS", 1) == 0,
        }
    }

    pub fn check_leaks(&self) {
        // Memory that another process may have open is left for the exit to free.
        let kinds = self.mappings.values().map(|mapping| &mapping.kind);
        let kinds: Vec<_> =
            kinds.filter(|kind| **kind != MappingKind::Allocated { exported: true }).collect();
        require!(kinds.is_empty(), "{kinds:?} were not freed");
        require!(
            self.handles.is_empty() && self.reservations.is_empty(),
            "handles or addresses were not freed"
        );
    }
}

fn free(state: &mut DriverState, address: u64) -> Mapping {
    state.require_no_waiting_kernel();
    state
        .memory
        .mappings
        .remove(&address)
        .unwrap_or_else(|| super::refuse(format_args!("nothing starts there")))
}

fn allocate(length: usize, is_coarse: bool) -> Result<u64, u32> {
    let (pages, memory) = (create_on_gpu(length)?, &mut state().memory);
    let address = memory.add(pages, MappingKind::Allocated { exported: false });
    memory.coarse.extend(is_coarse.then_some(address));
    Ok(address)
}

/// Opens another process's allocation.
fn import(file: File) -> Result<Arc<Pages>, u32> {
    Some(open(file)).filter(|pages| may_open(gpu_of(pages))).ok_or(INVALID_VALUE)
}

#[repr(C)]
struct AllocationProperties {
    kind: u32,
    handles: u32,
    location: [c_int; 2],
    win32: usize,
    flags: u32,
}

impl AllocationProperties {
    fn check(&self) {
        require!(setting("VMM", 1) == 1, "the GPU has no VMM");
        require!(
            self.kind == if is_hip() { 0x4000_0000 } else { 1 },
            "the memory must be pinned, on AMD uncached"
        );
        require!(
            self.handles == POSIX_DESCRIPTOR && self.win32 == 0 && self.flags == 0,
            "it must be shareable"
        );
        require!(
            self.location[0] == 1 && gpu_at(self.location[1]) == current_gpu(),
            "it must be on the current GPU"
        );
    }
}

#[repr(C)]
struct IpcHandle([u32; 16]);

export! {
    cuMemAlloc_v2 | hipMalloc(address: *mut u64, length: usize) { *address = allocate(length, is_hip())? }
    hipExtMallocWithFlags(address: *mut u64, length: usize, flags: u32) {
        require!(flags == 1, "the memory must be fine-grained");
        // From ROCm 6.3, a GPU that has no such memory gives other memory and no error.
        *address = allocate(length, setting("FINE_GRAINED", 1) == 0)?;
    }
    cuMemFree_v2 | hipFree(address: u64) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(matches!(kind, MappingKind::Allocated { .. }), "it is {kind:?}");
        require!(pages.file.try_lock().is_ok(), "another process still has it open");
    }

    cuIpcGetMemHandle | hipIpcGetMemHandle(handle: *mut IpcHandle, address: u64) {
        let mut state = state();
        let mapping = state.memory.mappings.get_mut(&address);
        let Some(Mapping { pages, kind: MappingKind::Allocated { exported } }) = mapping else {
            super::refuse(format_args!("it is not the start of an allocation"))
        };
        require!(gpu_of(pages) == current_gpu(), "it is another context's");
        *exported = true;
        (*handle).0 = [std::process::id(); 16];
        (*handle).0[15] = pages.file.as_raw_fd() as u32;
        (*handle).0[IS_COARSE] = state.memory.coarse.contains(&address).into();
    }
    cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(address: *mut u64, handle: IpcHandle, flags: u32) {
        require!(flags == 1, "the flag for lazy peer access is required");
        require!(handle.0[0] != std::process::id(), "a process cannot open its own handle");
        let path = format!("/proc/{}/fd/{}", handle.0[0], handle.0[15]);
        let pages = import(File::options().read(true).write(true).open(path).unwrap())?;
        let is_coherent = handle.0[IS_COARSE] == 0 || gpu_of(&pages) == current_gpu();
        require!(is_coherent, "coarse-grained memory is not coherent between GPUs");
        require!(can_reach(current_gpu(), gpu_of(&pages)), "the GPUs are not peers");
        pages.file.lock_shared().unwrap();
        *address = state().memory.add(pages, MappingKind::Opened { by: current_gpu() });
    }
    cuIpcCloseMemHandle | hipIpcCloseMemHandle(address: u64) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(kind == MappingKind::Opened { by: current_gpu() }, "it is {kind:?}");
        pages.file.unlock().unwrap();
    }

    cuMemHostAlloc | hipHostMalloc(host: *mut *mut u8, length: usize, flags: u32) {
        require!(flags == if is_hip() { 0x4000_0003 } else { 3 }, "it must be portable, mapped and coherent");
        let pages = create(length, Owner::Host)?;
        *host = pages.data();
        state().memory.mappings.insert(pages.data() as u64, Mapping { pages, kind: MappingKind::Host });
    }
    cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(address: *mut u64, host: u64, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        let is_pinned = |it: memory::Location<'_>| it.pages.owner == Owner::Host;
        require!(state().memory.address_space().locate(0, host, 1).is_ok_and(is_pinned), "it is not pinned memory");
        *address = host;
    }
    cuMemFreeHost | hipHostFree(host: u64) {
        require!(free(&mut state(), host).kind == MappingKind::Host, "it is not host memory");
    }

    cuMemGetAllocationGranularity | hipMemGetAllocationGranularity(
        out: *mut usize, properties: &AllocationProperties, _option: u32
    ) {
        properties.check();
        *out = GRANULARITY;
    }
    cuMemAddressReserve | hipMemAddressReserve(
        address: *mut u64, length: usize, alignment: usize, _hint: u64, flags: u64
    ) {
        require!(
            length.is_multiple_of(GRANULARITY) && alignment.count_ones() <= 1 && flags == 0,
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
    cuMemCreate | hipMemCreate(handle: *mut usize, length: usize, properties: &AllocationProperties, flags: u64) {
        properties.check();
        require!(length.is_multiple_of(GRANULARITY) && flags == 0, "bad size or flags");
        let (pages, mut state) = (create_on_gpu(length)?, state());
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
        let pages = import(file.into())?;
        *handle = state.new_handle();
        state.memory.handles.insert(*handle, pages);
    }
    cuMemMap | hipMemMap(address: u64, length: usize, offset: usize, handle: usize, flags: u64) {
        let memory = &mut state().memory;
        let (pages, end) = (memory.handles[&handle].clone(), address + length as u64);
        require!(address.is_multiple_of(GRANULARITY as u64) && length == pages.len(), "bad address or size");
        require!(offset == 0 && flags == 0, "the offset and the flags must be 0");
        let reservation = memory.reservations.range(..=address).next_back();
        require!(reservation.is_some_and(|(start, &room)| end <= start + room as u64), "the range is not reserved");
        let before = memory.mappings.range(..end).next_back();
        require!(before.is_none_or(|(start, it)| start + it.pages.len() as u64 <= address), "the range is mapped");
        memory.mappings.insert(address, Mapping { pages, kind: MappingKind::Mapped { granted: HashSet::new() } });
    }
    cuMemSetAccess | hipMemSetAccess(address: u64, length: usize, access: &[c_int; 3], count: usize) {
        let (memory, [location, gpu, flags]) = (&mut state().memory, *access);
        require!(count == 1 && location == 1 && flags == 3, "one GPU must get to read and write");
        require!(!is_hip() || memory.reservations.contains_key(&address), "ROCm 7.2 measures from the first chunk");
        let (gpu, mut next) = (gpu_at(gpu), address);
        while next < address + length as u64 {
            let Some(Mapping { pages, kind: MappingKind::Mapped { granted } }) = memory.mappings.get_mut(&next) else {
                super::refuse(format_args!("the range is not fully mapped"))
            };
            require!(can_reach(gpu, gpu_of(pages)), "the GPUs are not peers");
            require!(!is_hip() || gpu == gpu_of(pages), "ROCm's VMM memory is coarse-grained, so not coherent between GPUs");
            granted.insert(gpu);
            let (pages, start) = (pages.clone(), next);
            require!(!memory.has_alias(gpu, &pages, start), "two addresses of one allocation are not coherent in a context");
            next += pages.len() as u64;
        }
        require!(next == address + length as u64, "the range ends inside a chunk");
    }
    cuMemUnmap | hipMemUnmap(address: u64, length: usize) {
        let Mapping { pages, kind } = free(&mut state(), address);
        require!(matches!(kind, MappingKind::Mapped { .. }) && pages.len() == length, "it is not one whole mapping");
    }
}
