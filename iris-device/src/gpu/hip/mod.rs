//! AMD's HIP runtime. libamdhip64 is opened at run time.
//!
//! The types come from hip-sys, whose bindings are ROCm 5.4's. What came later is declared here.

mod library;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use hip_sys::hiprt::{self as sys, hipDeviceAttribute_t as Attribute};
use iris_compiler::{Gfx, Target};
use iris_ir::abi::MAX_GRID;

use super::driver::{
    self, Call, Driver, Identity, IpcHandle, Ordinal, Properties, RawContext, RawMemory, StartError, kfd,
};
use crate::{DeviceKind, DriverError};
use library::LIBRARY;

/// ROCm 6.0 as `hipRuntimeGetVersion` gives it.
const OLDEST_VERSION: c_int = 60_000_000;

/// `hipErrorSharedObjectSymbolNotFound`, which stands for a function that the library lacks.
const NO_SUCH_FUNCTION: u32 = 302;

/// ROCm 7.1. Before it, VMM memory cannot be asked to be uncached, and an import
/// takes the descriptor's address.
const OLDEST_VMM: c_int = 70_100_000;

const DESCRIPTOR: sys::hipMemAllocationHandleType =
    sys::hipMemAllocationHandleType::hipMemHandleTypePosixFileDescriptor;

/// `hipDeviceProp_tR0600`, whose layout its versioned name fixes.
#[repr(C, align(8))]
struct DeviceProperties {
    name: [u8; 256],
    between: [u8; 904],
    architecture: [u8; 256],
    rest: [u8; 56],
}

/// `hipMemAllocationProp`, with a type that the bindings' enum lacks.
#[repr(C)]
struct AllocationProperties {
    kind: c_uint,
    handle: sys::hipMemAllocationHandleType,
    location: sys::hipMemLocation,
    win32: *mut c_void,
    flags: u32,
}

const _: () = assert!(size_of::<DeviceProperties>() == 1472 && size_of::<AllocationProperties>() == 32);

/// `hipMemAllocationTypeUncached`.
const UNCACHED: c_uint = 0x4000_0000;

type GetProperties = unsafe extern "C" fn(*mut DeviceProperties, c_int) -> u32;

/// The type of an argument, left for rustc to find.
macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

/// Calls the runtime, and gives its error code. The function has the type that hip-sys declares for it.
macro_rules! code {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::gpu::hip::{NO_SUCH_FUNCTION, library::Symbol};
        static SYMBOL: Symbol = Symbol::new(stringify!($function));
        let binding = || -> unsafe extern "C" fn($(inferred!($argument)),*) -> _ { sys::$function };
        // SAFETY: the binding has the symbol's name. The arguments are those that hip_runtime_api.h asks for: pointers
        // to live values of the right size, and handles and addresses for which `Driver`'s caller answers.
        let code = unsafe {
            match SYMBOL.typed_as(binding) {
                Some(function) => function($($argument),*),
                None => NO_SUCH_FUNCTION,
            }
        };
        code
    }};
}

/// In the second form it passes `&mut out` first, and gives what was written there.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), code!($function($($argument),*)))
    };
    ($out:expr => $function:ident($($argument:expr),*)) => {{
        let mut out = $out;
        call!($function(&mut out $(, $argument)*)).map(|()| out)
    }};
}

// After the macros, which it uses.
mod queues;

#[inline]
fn check(call: &'static str, code: u32) -> Call {
    if code == 0 { Ok(()) } else { Err(describe(call, code)) }
}

#[cold]
fn describe(call: &'static str, code: u32) -> DriverError {
    type Describe = unsafe extern "C" fn(u32) -> *const c_char;
    let [name, text] = ["hipGetErrorName", "hipGetErrorString"].map(|function| {
        // SAFETY: C passes the enum as it does an integer, and the runtime gives a static C string for any code.
        let text = unsafe {
            let get = LIBRARY.as_ref().ok().and_then(|library| library.function::<Describe>(function));
            get.map_or(c"unknown error", |get| CStr::from_ptr(get(code)))
        };
        text.to_string_lossy()
    });
    // HIP also keeps the error for the thread, where another library would take it for its own.
    let _ = code!(hipGetLastError());
    DriverError { call, code, text: if name == text { text.into() } else { format!("{text} ({name})") } }
}

struct Hip {
    count: Ordinal,
    version: c_int,
    get_properties: GetProperties,
}

pub(super) fn driver() -> Result<&'static dyn Driver, StartError> {
    static DRIVER: LazyLock<Result<Hip, StartError>> = LazyLock::new(start);
    DRIVER.as_ref().map(|hip| hip as _).map_err(Clone::clone)
}

fn start() -> Result<Hip, StartError> {
    const INSTALL: &str =
        "Install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm, or set IRIS_DEVICE=cpu";
    const CHECK: &str = "Check that rocminfo lists a GPU, this user can open /dev/kfd and HIP_VISIBLE_DEVICES names it, \
                         or set IRIS_DEVICE=cpu";

    let library = LIBRARY
        .clone()
        .map_err(|cause| StartError::absent(format!("libamdhip64 did not load ({cause})"), INSTALL))?;
    let failed = |error: DriverError| match error.code {
        driver::NO_DEVICE => StartError::absent(error, CHECK),
        _ => StartError::unusable(error, CHECK),
    };
    let count = call!(0 => hipGetDeviceCount()).map_err(failed)?;
    if count == 0 {
        return Err(StartError::absent("the runtime sees no GPU", CHECK));
    }
    let version = call!(0 => hipRuntimeGetVersion()).map_err(failed)?;
    // SAFETY: the type is the header's.
    match unsafe { library.function("hipGetDevicePropertiesR0600") } {
        Some(get_properties) if version >= OLDEST_VERSION => Ok(Hip { count, version, get_properties }),
        _ => Err(StartError::unusable(format!("the runtime is that of {}", release(version)), INSTALL)),
    }
}

fn release(version: c_int) -> String {
    format!("ROCm {}.{}", version / 10_000_000, version / 100_000 % 100)
}

fn attribute(gpu: Ordinal, attribute: Attribute) -> Call<u32> {
    call!(0 => hipDeviceGetAttribute(attribute, gpu)).map(|value| value as u32)
}

fn location(gpu: Ordinal) -> sys::hipMemLocation {
    sys::hipMemLocation { type_: sys::hipMemLocationType::hipMemLocationTypeDevice, id: gpu }
}

/// Asks for uncached memory, on which the host sees what a running kernel writes.
fn shareable(gpu: Ordinal) -> AllocationProperties {
    AllocationProperties {
        kind: UNCACHED,
        handle: DESCRIPTOR,
        location: location(gpu),
        win32: ptr::null_mut(),
        flags: 0,
    }
}

impl Driver for Hip {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Hip
    }

    fn count(&self) -> Ordinal {
        self.count
    }

    fn identity(&self, gpu: Ordinal) -> Call<Identity> {
        let mut identity = Identity::default();
        call!(hipDeviceGetUuid(identity.as_mut_ptr().cast(), gpu))?;
        call!(hipDeviceGetPCIBusId(identity[16..].as_mut_ptr().cast(), 16, gpu))?;
        Ok(identity)
    }

    fn properties(&self, gpu: Ordinal) -> Call<Properties> {
        let mut device =
            DeviceProperties { name: [0; _], between: [0; _], architecture: [0; _], rest: [0; _] };
        // SAFETY: the structure has the size and alignment that this version of the call fills.
        check("hipGetDeviceProperties", unsafe { (self.get_properties)(&mut device, gpu) })?;
        let architecture = driver::text(&device.architecture);
        Ok(Properties {
            name: driver::text(&device.name),
            target: Gfx::for_arch_name(&architecture).map(Target::Amd).ok_or(architecture),
            multiprocessors: attribute(gpu, Attribute::hipDeviceAttributeMultiprocessorCount)?,
            cooperative: attribute(gpu, Attribute::hipDeviceAttributeCooperativeLaunch)? != 0,
            clock_khz: attribute(gpu, Attribute::hipDeviceAttributeWallClockRate)?.into(),
        })
    }

    /// A dispatch counts threads, not blocks, in 32 bits.
    fn max_programs(&self, threads: u32) -> u32 {
        MAX_GRID[0].min(u32::MAX / threads)
    }

    fn retain_context(&self, gpu: Ordinal) -> Call<RawContext> {
        Ok(RawContext(gpu as usize))
    }

    fn bind(&self, context: RawContext) -> Call {
        call!(hipSetDevice(context.0 as Ordinal))
    }

    fn can_access(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        Ok(call!(0 => hipDeviceCanAccessPeer(gpu, peer))? != 0)
    }

    fn has_peer_atomics(&self, gpu: Ordinal, peer: Ordinal) -> Call<bool> {
        let native = sys::hipDeviceP2PAttr::hipDevP2PAttrNativeAtomicSupported;
        Ok(call!(0 => hipDeviceGetP2PAttribute(native, gpu, peer))? != 0)
    }

    fn has_hidden_peer_atomics(&self, gpu: &Identity, peer: &Identity) -> Result<bool, String> {
        kfd::has_atomics(Path::new("/"), &driver::pci_address(gpu), &driver::pci_address(peer))
            .ok_or_else(|| "/sys/class/kfd does not list it".into())
    }

    fn enable_peer(&self, peer: RawContext) -> Call {
        driver::allow_enabled(call!(hipDeviceEnablePeerAccess(peer.0 as Ordinal, 0)))
    }

    fn has_fine_grained_memory(&self, gpu: Ordinal) -> Call<bool> {
        Ok(attribute(gpu, Attribute::hipDeviceAttributeFineGrainSupport)? != 0)
    }

    fn allocate(&self, bytes: usize) -> Call<u64> {
        call!(ptr::null_mut() => hipExtMallocWithFlags(bytes, sys::hipDeviceMallocFinegrained))
            .map(|raw| raw as u64)
    }

    fn allocate_private(&self, bytes: usize) -> Call<u64> {
        call!(ptr::null_mut() => hipMalloc(bytes)).map(|raw| raw as u64)
    }

    unsafe fn free(&self, address: u64) -> Call {
        call!(hipFree(address as _))
    }

    fn export_ipc(&self, address: u64) -> Call<IpcHandle> {
        let handle = call!(sys::hipIpcMemHandle_t { reserved: [0; 64] } => hipIpcGetMemHandle(address as _))?;
        Ok(handle.reserved.map(|byte| byte as u8))
    }

    fn open_ipc(&self, handle: IpcHandle) -> Call<u64> {
        // `hipIpcMemLazyEnablePeerAccess`. It was 0 when the bindings were made.
        const LAZY_PEER_ACCESS: c_uint = 1;
        let handle = sys::hipIpcMemHandle_t { reserved: handle.map(|byte| byte as _) };
        call!(ptr::null_mut() => hipIpcOpenMemHandle(handle, LAZY_PEER_ACCESS)).map(|raw| raw as u64)
    }

    unsafe fn close_ipc(&self, address: u64) -> Call {
        call!(hipIpcCloseMemHandle(address as _))
    }

    fn allocate_host(&self, bytes: usize) -> Call<NonNull<u8>> {
        let flags = sys::hipHostMallocPortable | sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
        let host = call!(ptr::null_mut() => hipHostMalloc(bytes, flags))?;
        NonNull::new(host.cast()).ok_or_else(|| describe("hipHostMalloc", driver::OUT_OF_MEMORY))
    }

    fn device_address(&self, host: NonNull<u8>) -> Call<u64> {
        call!(ptr::null_mut() => hipHostGetDevicePointer(host.as_ptr().cast(), 0)).map(|raw| raw as u64)
    }

    unsafe fn free_host(&self, host: NonNull<u8>) -> Call {
        call!(hipHostFree(host.as_ptr().cast()))
    }

    fn lacks_vmm(&self, gpu: Ordinal) -> Call<Option<String>> {
        if self.version < OLDEST_VMM {
            return Ok(Some(format!(
                "it needs {}, and this is {}",
                release(OLDEST_VMM),
                release(self.version)
            )));
        }
        let needed = Attribute::hipDeviceAttributeVirtualMemoryManagementSupported;
        Ok((attribute(gpu, needed)? == 0).then(|| format!("{needed:?} is 0")))
    }

    /// AMD marks those calls as beta.
    fn prefers_vmm(&self) -> bool {
        false
    }

    /// The runtime takes it from the coarse-grained pool, and some releases drop the request that it be uncached. No
    /// call tells which.
    fn is_vmm_fine_grained(&self) -> bool {
        false
    }

    fn granularity(&self, gpu: Ordinal) -> Call<usize> {
        let least = sys::hipMemAllocationGranularity_flags::hipMemAllocationGranularityMinimum;
        let properties = shareable(gpu);
        call!(0 => hipMemGetAllocationGranularity((&raw const properties).cast(), least))
    }

    fn reserve(&self, bytes: usize, alignment: usize) -> Call<u64> {
        call!(ptr::null_mut() => hipMemAddressReserve(bytes, alignment, ptr::null_mut(), 0))
            .map(|raw| raw as u64)
    }

    unsafe fn unreserve(&self, address: u64, bytes: usize) -> Call {
        call!(hipMemAddressFree(address as _, bytes))
    }

    fn create(&self, gpu: Ordinal, bytes: usize) -> Call<RawMemory> {
        let properties = shareable(gpu);
        call!(ptr::null_mut() => hipMemCreate(bytes, (&raw const properties).cast(), 0))
            .map(|raw| RawMemory(raw as _))
    }

    unsafe fn release(&self, memory: RawMemory) -> Call {
        call!(hipMemRelease(memory.0 as _))
    }

    /// The descriptor is a DMA-BUF.
    fn export_descriptor(&self, memory: RawMemory) -> Call<OwnedFd> {
        let mut descriptor: c_int = -1;
        call!(hipMemExportToShareableHandle((&raw mut descriptor).cast(), memory.0 as _, DESCRIPTOR, 0))?;
        // SAFETY: each export makes a new descriptor, which the caller must close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn import_descriptor(&self, descriptor: BorrowedFd<'_>) -> Call<RawMemory> {
        let number = ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        call!(ptr::null_mut() => hipMemImportFromShareableHandle(number, DESCRIPTOR))
            .map(|raw| RawMemory(raw as _))
    }

    fn map(&self, address: u64, bytes: usize, memory: RawMemory) -> Call {
        call!(hipMemMap(address as _, bytes, 0, memory.0 as _, 0))
    }

    /// It covers all that is mapped: ROCm 7.2 measures the range from the reservation's first chunk, and refuses a
    /// later one alone.
    fn grant(&self, gpu: Ordinal, base: u64, offset: usize, bytes: usize) -> Call {
        let flags = sys::hipMemAccessFlags::hipMemAccessFlagsProtReadWrite;
        let access = sys::hipMemAccessDesc { location: location(gpu), flags };
        call!(hipMemSetAccess(base as _, offset + bytes, &access, 1))
    }

    unsafe fn unmap(&self, address: u64, bytes: usize) -> Call {
        call!(hipMemUnmap(address as _, bytes))
    }
}
