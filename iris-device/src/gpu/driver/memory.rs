//! The driver's calls for memory: plain allocations, pinned host memory, and virtual memory management (VMM).

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;

use super::{Call, Driver, IpcHandle, OUT_OF_MEMORY, Ordinal, RawMemory};
use crate::error::DriverError;

impl Driver {
    /// Whether the GPU has memory that stays coherent with other GPUs while kernels run.
    #[cfg_attr(not(feature = "hip"), expect(unused_variables))]
    pub fn has_fine_grained_memory(&self, gpu: Ordinal) -> Call<bool> {
        by_vendor!(self, Ok(true), Ok(hip::attribute(gpu, FINE_GRAIN_SUPPORT)? != 0))
    }

    /// Allocates fine-grained memory. On a GPU that has none, AMD's runtime silently gives another kind.
    pub fn allocate_fine_grained(&self, bytes: usize) -> Call<u64> {
        by_vendor!(
            self,
            self.allocate(bytes),
            hip!(hipExtMallocWithFlags(out, bytes, FINE_GRAINED)).map(|raw| raw as u64)
        )
    }

    /// Allocates memory that the GPU may cache, because only its own kernels use it.
    pub fn allocate(&self, bytes: usize) -> Call<u64> {
        call!(self, cuMemAlloc_v2 | hipMalloc(out, bytes))
    }

    pub unsafe fn free(&self, address: u64) -> Call {
        call!(self, cuMemFree_v2 | hipFree(address as _))
    }

    pub fn export_ipc(&self, address: u64) -> Call<IpcHandle> {
        let mut handle: IpcHandle = [0; _];
        call!(self, cuIpcGetMemHandle | hipIpcGetMemHandle((&raw mut handle).cast(), address as _))?;
        Ok(handle)
    }

    pub fn open_ipc(&self, handle: IpcHandle) -> Call<u64> {
        let reserved = handle.map(|byte| byte as _);
        call!(
            self,
            cuIpcOpenMemHandle_v2 | hipIpcOpenMemHandle(out, IpcMemory { reserved }, LAZY_PEER_ACCESS)
        )
    }

    pub unsafe fn close_ipc(&self, address: u64) -> Call {
        call!(self, cuIpcCloseMemHandle | hipIpcCloseMemHandle(address as _))
    }

    /// Allocates pinned host memory, in which the host and a running kernel see each other's writes.
    pub fn allocate_host(&self, bytes: usize) -> Call<NonNull<u8>> {
        let host = call!(self, cuMemHostAlloc | hipHostMalloc(out, bytes, MAPPED_HOST_MEMORY))?;
        NonNull::new(host).ok_or_else(|| DriverError {
            call: by_vendor!(self, "cuMemHostAlloc", "hipHostMalloc"),
            code: OUT_OF_MEMORY,
            text: "out of memory".into(),
        })
    }

    pub fn device_address(&self, host: NonNull<u8>) -> Call<u64> {
        call!(self, cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(out, host.as_ptr().cast(), 0))
    }

    pub unsafe fn free_host(&self, host_address: usize) -> Call {
        call!(self, cuMemFreeHost | hipHostFree(host_address as _))
    }

    /// Why the GPU has no VMM, if it has none. The methods below must then not be called.
    pub fn lacks_vmm(&self, gpu: Ordinal) -> Call<Option<String>> {
        if self.too_old_for_vmm.is_some() {
            return Ok(self.too_old_for_vmm.clone());
        }
        by_vendor!(
            self,
            first_missing(VMM_SUPPORT, |needed| cuda::attribute(self.device(gpu), needed)),
            first_missing(VMM_SUPPORT, |needed| hip::attribute(gpu, needed))
        )
    }

    /// Every size and offset of VMM memory must be a multiple of this.
    pub fn granularity(&self, gpu: Ordinal) -> Call<usize> {
        call!(
            self,
            cuMemGetAllocationGranularity
                | hipMemGetAllocationGranularity(out, std::ptr::from_ref(&shareable(gpu)).cast(), MINIMUM)
        )
    }

    pub fn reserve(&self, bytes: usize, alignment: usize) -> Call<u64> {
        call!(self, cuMemAddressReserve | hipMemAddressReserve(out, bytes, alignment, Default::default(), 0))
    }

    pub unsafe fn unreserve(&self, address: u64, bytes: usize) -> Call {
        call!(self, cuMemAddressFree | hipMemAddressFree(address as _, bytes))
    }

    pub fn create(&self, gpu: Ordinal, bytes: usize) -> Call<RawMemory> {
        call!(self, cuMemCreate | hipMemCreate(out, bytes, std::ptr::from_ref(&shareable(gpu)).cast(), 0))
            .map(RawMemory)
    }

    /// Releases the handle. The driver frees the memory once every process has unmapped and released it.
    pub unsafe fn release(&self, memory: RawMemory) -> Call {
        call!(self, cuMemRelease | hipMemRelease(memory.0 as _))
    }

    /// A file descriptor by which another process can import `memory`. On AMD it is a DMA-BUF.
    pub fn export_descriptor(&self, memory: RawMemory) -> Call<OwnedFd> {
        let mut descriptor: c_int = -1;
        let (to, raw) = ((&raw mut descriptor).cast(), memory.0);
        call!(self, cuMemExportToShareableHandle | hipMemExportToShareableHandle(to, raw as _, POSIX_FD, 0))?;
        // SAFETY: each export makes a new descriptor, which the caller must close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    pub fn import_descriptor(&self, descriptor: BorrowedFd<'_>) -> Call<RawMemory> {
        // The drivers take the number itself as a pointer, not its address.
        let number = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        call!(self, cuMemImportFromShareableHandle | hipMemImportFromShareableHandle(out, number, POSIX_FD))
            .map(RawMemory)
    }

    pub fn map(&self, address: u64, bytes: usize, memory: RawMemory) -> Call {
        call!(self, cuMemMap | hipMemMap(address as _, bytes, 0, memory.0 as _, 0))
    }

    /// Lets `gpu` read and write the newest chunk, which is at `offset` in the reservation at `base`.
    pub fn grant(&self, gpu: Ordinal, base: u64, offset: usize, bytes: usize) -> Call {
        // ROCm 7.2 measures the range from the reservation's first chunk, and refuses a later chunk by itself.
        let (start, bytes) = by_vendor!(self, (base + offset as u64, bytes), (base, offset + bytes));
        call!(self, cuMemSetAccess | hipMemSetAccess(start as _, bytes, &read_write(gpu), 1))
    }

    /// Unmaps one whole chunk. The drivers cannot unmap part of one.
    pub unsafe fn unmap(&self, address: u64, bytes: usize) -> Call {
        call!(self, cuMemUnmap | hipMemUnmap(address as _, bytes))
    }
}

/// Names the first of the `needed` attributes whose value is 0.
fn first_missing<A: Copy + std::fmt::Debug>(
    needed: &[A],
    value: impl Fn(A) -> Call<u32>,
) -> Call<Option<String>> {
    for &attribute in needed {
        if value(attribute)? == 0 {
            return Ok(Some(format!("{attribute:?} is 0")));
        }
    }
    Ok(None)
}
