//! NVIDIA's driver API, through cudarc. libcuda is opened at run time.

mod nvml;
mod sys;

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use iris_compiler::{Sm, Target};
use iris_ir::abi::MAX_GRID;

use super::driver::{
    self, Call, Driver, Identity, IpcHandle, Ordinal, Properties, RawContext, RawMemory, StartError,
};
use crate::{DeviceKind, DriverError};
use sys::{CUdevice_attribute as Attribute, CUresult};

/// CUDA 12.0: the oldest that takes Iris's PTX, and has every function below. cudarc panics at a missing one.
const OLDEST_VERSION: c_int = 12_000;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Calls the driver. In the second form it passes `&mut out` first, and gives what was written there.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: the arguments are those that cuda.h asks for: pointers to live values of the right size, and
        // handles and addresses for which `Driver`'s caller answers.
        let code = unsafe { sys::$function($($argument),*) };
        check(stringify!($function), code)
    }};
    ($out:expr => $function:ident($($argument:expr),*)) => {{
        let mut out = $out;
        call!($function(&mut out $(, $argument)*)).map(|()| out)
    }};
}

// After the macros, which it uses.
mod queues;

#[inline]
fn check(call: &'static str, code: CUresult) -> Call {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(call, code)) }
}

#[cold]
fn describe(call: &'static str, code: CUresult) -> DriverError {
    let [name, text] = [sys::cuGetErrorName, sys::cuGetErrorString].map(|get| {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static C string, or leaves the pointer null.
        unsafe {
            let _ = get(code, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    });
    DriverError { call, code: code as u32, text: format!("{text} ({name})") }
}

struct Cuda {
    /// The `CUdevice` of each ordinal.
    devices: Vec<sys::CUdevice>,
}

pub(super) fn driver() -> Result<&'static dyn Driver, StartError> {
    static DRIVER: LazyLock<Result<Cuda, StartError>> = LazyLock::new(start);
    DRIVER.as_ref().map(|cuda| cuda as _).map_err(Clone::clone)
}

fn start() -> Result<Cuda, StartError> {
    const INSTALL: &str = "Install NVIDIA's driver (in a container, pass --gpus), or set IRIS_DEVICE=cpu";
    const CHECK: &str =
        "Check that nvidia-smi lists a GPU and CUDA_VISIBLE_DEVICES names it, or set IRIS_DEVICE=cpu";
    const REPAIR: &str = "Reload or reinstall NVIDIA's driver until nvidia-smi works, or set IRIS_DEVICE=cpu";
    const STUB: &str =
        "Install NVIDIA's driver and take the toolkit's stubs out of LD_LIBRARY_PATH, or set IRIS_DEVICE=cpu";

    if let Err(cause) = &*sys::LIBRARY {
        return Err(StartError::absent(format!("libcuda.so.1 did not load ({cause})"), INSTALL));
    }
    let failed = |error: DriverError| match error.code {
        driver::NO_DEVICE => StartError::absent(error, CHECK),
        code if code == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 => StartError::absent(error, STUB),
        _ => StartError::unusable(error, REPAIR),
    };
    call!(cuInit(0)).map_err(failed)?;
    let count = call!(0 => cuDeviceGetCount()).map_err(failed)?;
    if count == 0 {
        return Err(StartError::absent("the driver sees no GPU", CHECK));
    }
    let version = call!(0 => cuDriverGetVersion()).map_err(failed)?;
    if version < OLDEST_VERSION {
        let cause = format!("the driver is for CUDA {}.{}", version / 1000, version % 1000 / 10);
        return Err(StartError::unusable(
            cause,
            "Install a driver for CUDA 12.0 or later, or set IRIS_DEVICE=cpu",
        ));
    }
    let devices = (0..count).map(|gpu| call!(0 => cuDeviceGet(gpu))).collect::<Call<_>>().map_err(failed)?;
    Ok(Cuda { devices })
}

impl Cuda {
    fn device(&self, gpu: Ordinal) -> sys::CUdevice {
        self.devices[gpu as usize]
    }

    fn attribute(&self, gpu: Ordinal, attribute: Attribute) -> Call<u32> {
        let device = self.device(gpu);
        call!(0 => cuDeviceGetAttribute(attribute, device)).map(|value| value as u32)
    }
}

fn shareable(gpu: Ordinal) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: DESCRIPTOR,
        location: sys::device_location(gpu),
        win32HandleMetaData: ptr::null_mut(),
        // SAFETY: these are integers, and the reserved ones must be zero.
        allocFlags: unsafe { std::mem::zeroed() },
    }
}

impl Driver for Cuda {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Cuda
    }

    fn count(&self) -> Ordinal {
        self.devices.len() as Ordinal
    }

    fn identity(&self, gpu: Ordinal) -> Call<Identity> {
        let (device, mut identity) = (self.device(gpu), Identity::default());
        call!(cuDeviceGetUuid_v2(identity.as_mut_ptr().cast(), device))?;
        call!(cuDeviceGetPCIBusId(identity[16..].as_mut_ptr().cast(), 16, device))?;
        Ok(identity)
    }

    fn properties(&self, gpu: Ordinal) -> Call<Properties> {
        let mut name = [0_u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 256, self.device(gpu)))?;
        let major = self.attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Properties {
            name: driver::text(&name),
            target: Sm::for_capability(major, minor).map(Target::Nvidia).ok_or(format!("sm_{major}{minor}")),
            multiprocessors: self.attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            cooperative: self.attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            clock_khz: 1_000_000,
        })
    }

    fn max_programs(&self, _threads: u32) -> u32 {
        MAX_GRID[0]
    }

    fn retain_context(&self, gpu: Ordinal) -> Call<RawContext> {
        call!(ptr::null_mut() => cuDevicePrimaryCtxRetain(self.device(gpu))).map(|raw| RawContext(raw as _))
    }

    fn bind(&self, context: RawContext) -> Call {
        if call!(ptr::null_mut() => cuCtxGetCurrent())? == context.0 as _ {
            return Ok(());
        }
        call!(cuCtxSetCurrent(context.0 as _))
    }

    fn can_access(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        Ok(call!(0 => cuDeviceCanAccessPeer(self.device(gpu), self.device(peer)))? != 0)
    }

    fn has_peer_atomics(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        let native = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        Ok(call!(0 => cuDeviceGetP2PAttribute(native, self.device(gpu), self.device(peer)))? != 0)
    }

    fn has_hidden_peer_atomics(&self, gpu: &Identity, peer: &Identity) -> Result<bool, String> {
        nvml::has_atomics(&driver::pci_address(gpu), &driver::pci_address(peer))
    }

    fn enable_peer(&self, peer: RawContext) -> Call {
        driver::allow_enabled(call!(cuCtxEnablePeerAccess(peer.0 as _, 0)))
    }

    fn has_fine_grained_memory(&self, _: Ordinal) -> Call<bool> {
        Ok(true)
    }

    fn allocate(&self, bytes: usize) -> Call<u64> {
        call!(0 => cuMemAlloc_v2(bytes))
    }

    fn allocate_private(&self, bytes: usize) -> Call<u64> {
        self.allocate(bytes)
    }

    unsafe fn free(&self, address: u64) -> Call {
        call!(cuMemFree_v2(address))
    }

    fn export_ipc(&self, address: u64) -> Call<IpcHandle> {
        let handle = call!(sys::CUipcMemHandle { reserved: [0; 64] } => cuIpcGetMemHandle(address))?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn open_ipc(&self, handle: IpcHandle) -> Call<u64> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        call!(0 => cuIpcOpenMemHandle_v2(handle, flags))
    }

    unsafe fn close_ipc(&self, address: u64) -> Call {
        call!(cuIpcCloseMemHandle(address))
    }

    fn allocate_host(&self, bytes: usize) -> Call<NonNull<u8>> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let host = call!(ptr::null_mut() => cuMemHostAlloc(bytes, flags))?;
        NonNull::new(host.cast())
            .ok_or_else(|| describe("cuMemHostAlloc", CUresult::CUDA_ERROR_OUT_OF_MEMORY))
    }

    fn device_address(&self, host: NonNull<u8>) -> Call<u64> {
        call!(0 => cuMemHostGetDevicePointer_v2(host.as_ptr().cast(), 0))
    }

    unsafe fn free_host(&self, host: NonNull<u8>) -> Call {
        call!(cuMemFreeHost(host.as_ptr().cast()))
    }

    fn lacks_vmm(&self, gpu: Ordinal) -> Call<Option<String>> {
        for needed in [
            Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
            Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
        ] {
            if self.attribute(gpu, needed)? == 0 {
                return Ok(Some(format!("{needed:?} is 0")));
            }
        }
        Ok(None)
    }

    /// Such memory lives until its last user lets go, and sharing it needs no /dev/shm.
    fn prefers_vmm(&self) -> bool {
        true
    }

    fn is_vmm_fine_grained(&self) -> bool {
        true
    }

    fn granularity(&self, gpu: Ordinal) -> Call<usize> {
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        call!(0 => cuMemGetAllocationGranularity(&shareable(gpu), least))
    }

    fn reserve(&self, bytes: usize, alignment: usize) -> Call<u64> {
        call!(0 => cuMemAddressReserve(bytes, alignment, 0, 0))
    }

    unsafe fn unreserve(&self, address: u64, bytes: usize) -> Call {
        call!(cuMemAddressFree(address, bytes))
    }

    fn create(&self, gpu: Ordinal, bytes: usize) -> Call<RawMemory> {
        call!(0 => cuMemCreate(bytes, &shareable(gpu), 0)).map(|raw| RawMemory(raw as _))
    }

    unsafe fn release(&self, memory: RawMemory) -> Call {
        call!(cuMemRelease(memory.0 as _))
    }

    fn export_descriptor(&self, memory: RawMemory) -> Call<OwnedFd> {
        let mut descriptor: c_int = -1;
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory.0 as _, DESCRIPTOR, 0))?;
        // SAFETY: each export makes a new descriptor, which the caller must close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn import_descriptor(&self, descriptor: BorrowedFd<'_>) -> Call<RawMemory> {
        // The number itself, not its address.
        let number = ptr::without_provenance_mut::<c_void>(descriptor.as_raw_fd() as usize);
        call!(0 => cuMemImportFromShareableHandle(number, DESCRIPTOR)).map(|raw| RawMemory(raw as _))
    }

    fn map(&self, address: u64, bytes: usize, memory: RawMemory) -> Call {
        call!(cuMemMap(address, bytes, 0, memory.0 as _, 0))
    }

    fn grant(&self, gpu: Ordinal, base: u64, offset: usize, bytes: usize) -> Call {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: sys::device_location(gpu), flags };
        call!(cuMemSetAccess(base + offset as u64, bytes, &access, 1))
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Call {
        call!(cuMemUnmap(address, bytes))
    }
}
