//! What is particular to NVIDIA's driver. The bindings are cudarc's, and libcuda is opened at run time.

use std::ffi::{CStr, c_int};
use std::ptr;

use iris_compiler::{Sm, Target, ptx_for_driver};

use super::{Call, Driver, NO_DEVICE, Ordinal, Properties, RawContext, RawFunction, StartError};
use super::{hardware_queues, text};
use crate::error::DriverError;
use crate::kind::DeviceKind;
use sys::{CUdevice_attribute::*, CUfunction_attribute::*, CUjit_option::*, CUresult};

/// CUDA 12.0: the oldest driver that takes Iris's PTX and has every function that Iris calls. cudarc panics if a
/// function is missing.
const OLDEST_VERSION: c_int = 12_000;

/// cudarc's bindings, made the same for every CUDA version and way of linking.
///
/// Cargo builds one cudarc for the whole program, so other crates choose the version and the linking. Iris must
/// compile with any choice.
pub(super) mod sys {
    use std::sync::LazyLock;

    pub use cudarc::driver::sys::*;

    use crate::gpu::driver::library::Library;
    use CUresult::CUDA_ERROR_NOT_FOUND as NOT_FOUND;

    /// The files are in the order in which cudarc tries them, so that both get the same library.
    pub(super) static LIBRARY: LazyLock<Result<Library, String>> =
        LazyLock::new(|| Library::open("cuGetErrorName", &["libcuda.so".into(), "libcuda.so.1".into()]));

    // Every driver has these, but the bindings for CUDA 13 have only later versions, which older drivers lack.
    declare! {
        LIBRARY:
        fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> CUresult = NOT_FOUND;
        fn cuCtxCreate_v2(context: *mut CUcontext, flags: u32, device: CUdevice) -> CUresult = NOT_FOUND;
    }
}

/// CUDA's values for the arguments of the calls that both vendors have.
pub(super) mod constants {
    use super::{Ordinal, sys::*};

    pub use super::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED as NATIVE_ATOMICS;
    pub use super::sys::CUipcMemHandle as IpcMemory;
    pub use super::sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as MINIMUM;

    pub const POSIX_FD: CUmemAllocationHandleType =
        CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    pub const LAZY_PEER_ACCESS: u32 = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    pub const MAPPED_HOST_MEMORY: u32 = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
    pub const NON_BLOCKING: u32 = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    pub const DISABLE_TIMING: u32 = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    pub const VMM_SUPPORT: &[CUdevice_attribute] = &[
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
        CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    ];

    /// Asks for memory on `gpu` that can be exported as a descriptor.
    pub fn shareable(gpu: Ordinal) -> CUmemAllocationProp {
        CUmemAllocationProp {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: POSIX_FD,
            location: location(gpu),
            win32HandleMetaData: std::ptr::null_mut(),
            // SAFETY: these are integers, and the reserved ones must be zero.
            allocFlags: unsafe { std::mem::zeroed() },
        }
    }

    pub fn read_write(gpu: Ordinal) -> CUmemAccessDesc {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        CUmemAccessDesc { location: location(gpu), flags }
    }

    /// From CUDA 13.2 the bindings keep the GPU's number in a union, at the same offset.
    fn location(gpu: Ordinal) -> CUmemLocation {
        // SAFETY: in every version the structure is the type and then the number, four bytes each.
        unsafe { std::mem::transmute([CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu]) }
    }
}

pub(super) fn start() -> Result<Driver, StartError> {
    const INSTALL: &str = "Install NVIDIA's driver (in a container, pass --gpus), or set IRIS_DEVICE=cpu";
    const CHECK: &str =
        "Check that nvidia-smi lists a GPU and CUDA_VISIBLE_DEVICES names it, or set IRIS_DEVICE=cpu";
    const REPAIR: &str = "Reload or reinstall NVIDIA's driver until nvidia-smi works, or set IRIS_DEVICE=cpu";
    const STUB: &str =
        "Install NVIDIA's driver and take the toolkit's stubs out of LD_LIBRARY_PATH, or set IRIS_DEVICE=cpu";
    const UPGRADE: &str = "Install a driver for CUDA 12.0 or later, or set IRIS_DEVICE=cpu";

    if let Err(cause) = &*sys::LIBRARY {
        return Err(StartError::absent(format!("libcuda.so.1 did not load ({cause})"), INSTALL));
    }
    let failed = |error: DriverError| match error.code {
        NO_DEVICE => StartError::absent(error, CHECK),
        code if code == CUresult::CUDA_ERROR_STUB_LIBRARY as u32 => StartError::absent(error, STUB),
        _ => StartError::unusable(error, REPAIR),
    };
    cuda!(cuInit(0)).map_err(failed)?;
    let count = cuda!(cuDeviceGetCount(out)).map_err(failed)?;
    if count == 0 {
        return Err(StartError::absent("the driver sees no GPU", CHECK));
    }
    let version = cuda!(cuDriverGetVersion(out)).map_err(failed)?;
    if version < OLDEST_VERSION {
        let cause = format!("the driver is for CUDA {}.{}", version / 1000, version % 1000 / 10);
        return Err(StartError::unusable(cause, UPGRADE));
    }
    Ok(Driver {
        kind: DeviceKind::Cuda,
        devices: (0..count).map(|gpu| cuda!(cuDeviceGet(out, gpu))).collect::<Call<_>>().map_err(failed)?,
        too_old_for_vmm: None,
        loads_synchronize: true,
        // VMM memory lives until its last user releases it, and sharing it needs no /dev/shm.
        prefers_vmm: true,
        is_vmm_fine_grained: true,
        queue_variable: hardware_queues::CUDA,
    })
}

#[cold]
pub(super) fn describe(code: CUresult) -> String {
    let [name, text] = [sys::cuGetErrorName, sys::cuGetErrorString].map(|get| {
        let mut text = ptr::null();
        // SAFETY: the driver gives a static C string, or leaves the pointer null.
        unsafe {
            let _ = get(code, &mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    });
    format!("{text} ({name})")
}

pub(super) fn attribute(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> Call<u32> {
    cuda!(cuDeviceGetAttribute(out, attribute, device)).map(|value| value as u32)
}

pub(super) fn properties(device: sys::CUdevice) -> Call<Properties> {
    let mut name = [0_u8; 256];
    cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 256, device))?;
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Properties {
        name: text(&name),
        target: Sm::for_capability(major, minor).map(Target::Nvidia).ok_or(format!("sm_{major}{minor}")),
        multiprocessors: attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        cooperative: attribute(device, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
        clock_khz: 1_000_000,
    })
}

/// Compiles PTX in the bound context, and prepares the kernel so that its first launch cannot block.
pub(super) fn load(code: &[u8], entry: &CStr, shared_bytes: u32) -> Call<RawFunction> {
    let code = ptx_for_driver(code, cuda!(cuDriverGetVersion(out))?);
    let (ptx, mut log) = ([&*code, b"\0"].concat(), vec![0_u8; 4096]);
    let mut names = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_GENERATE_LINE_INFO];
    let mut values = [log.as_mut_ptr().cast(), log.len() as _, ptr::without_provenance_mut(1)];
    let module =
        cuda!(cuModuleLoadDataEx(out, ptx.as_ptr().cast(), 3, names.as_mut_ptr(), values.as_mut_ptr()));
    let module = module.map_err(|error| match text(&log) {
        log if log.is_empty() => error,
        log => DriverError { text: format!("{}: {log}", error.text), ..error },
    })?;
    let function = cuda!(cuModuleGetFunction(out, module, entry.as_ptr()))?;
    if shared_bytes > 0 {
        let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        cuda!(cuFuncSetAttribute(function, limit, shared_bytes as c_int))?;
    }
    // A launch that needs more local memory than any before it makes the driver wait until the GPU is idle. That
    // could be never, so reserve the memory now.
    let needed = cuda!(cuFuncGetAttribute(out, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function))? as usize;
    if needed > cuda!(cuCtxGetLimit(out, sys::CUlimit::CU_LIMIT_STACK_SIZE))? {
        cuda!(cuCtxSetLimit(sys::CUlimit::CU_LIMIT_STACK_SIZE, needed))?;
    }
    Ok(RawFunction(function as _))
}

/// Creates a context beside the primary one, and does not bind it.
pub fn create_context(driver: &Driver, gpu: Ordinal) -> Call<RawContext> {
    let context = cuda!(cuCtxCreate_v2(out, 0, driver.device(gpu)))?;
    cuda!(cuCtxPopCurrent_v2(out)).map(|_| RawContext(context as _))
}

/// # Safety
/// Nothing may use the context, its streams or its kernels afterwards.
pub unsafe fn destroy_context(context: RawContext) -> Call {
    cuda!(cuCtxDestroy_v2(context.0 as _))
}

/// Makes `calls` in a context from [`create_context`], and then binds the thread's previous context again.
pub fn in_context<T>(context: RawContext, calls: impl FnOnce() -> Call<T>) -> Call<T> {
    cuda!(cuCtxPushCurrent_v2(context.0 as _))?;
    let outcome = calls();
    cuda!(cuCtxPopCurrent_v2(out)).and(outcome)
}

/// Whether kernels of the bound context can use `address`, which may be any number.
pub fn is_accessible(address: u64) -> Call<bool> {
    let (attribute, mut mapped) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 0_u64);
    match cuda!(cuPointerGetAttribute((&raw mut mapped).cast(), attribute, address)) {
        Err(error) if error.code == CUresult::CUDA_ERROR_INVALID_VALUE as u32 => Ok(false),
        outcome => outcome.map(|()| mapped == address),
    }
}
