//! What is particular to AMD's HIP runtime. libamdhip64 is opened at run time.
//!
//! hip-sys gives only the types, so nothing links to the library. Its bindings are those of ROCm 5.4, and what came
//! later is declared here.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};

pub(super) use hip_sys::hiprt as sys;
use iris_compiler::{Gfx, Target};

use super::library::Library;
use super::{Call, Driver, NO_DEVICE, Ordinal, Properties, RawFunction, StartError};
use super::{check, hardware_queues, text};
use crate::error::DriverError;
use crate::kind::DeviceKind;
use sys::hipDeviceAttribute_t::*;

/// ROCm 6.0, as `hipRuntimeGetVersion` gives it.
const OLDEST_VERSION: c_int = 60_000_000;

/// ROCm 7.1. Earlier releases cannot make VMM memory uncached, and import a descriptor by its address.
const OLDEST_VMM: c_int = 70_100_000;

/// `hipErrorSharedObjectSymbolNotFound`: the result of calling a function that the library lacks.
pub(super) const NO_SUCH_FUNCTION: u32 = 302;

/// Searches the ROCm that a variable names, then the loader's path, then ROCm's usual folder, which installers often
/// leave out of that path.
static LIBRARY: LazyLock<Result<Library, String>> = LazyLock::new(|| {
    const FILES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
    let named = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let named = named.filter(|root| root.is_absolute()).map(|root| root.join("lib"));
    let folders = named.chain([PathBuf::new(), "/opt/rocm/lib".into()]);
    let files: Vec<_> = folders.flat_map(|folder| FILES.map(|file| folder.join(file))).collect();
    Library::open("hipGetErrorName", &files)
});

// An error code is an integer here, since newer releases have codes that the bindings' enum lacks.
declare! {
    LIBRARY:
    fn hipGetDevicePropertiesR0600(properties: *mut DeviceProperties, gpu: c_int) -> u32 = NO_SUCH_FUNCTION;
    fn hipGetErrorName(code: u32) -> *const c_char = c"unknown error".as_ptr();
    fn hipGetErrorString(code: u32) -> *const c_char = c"unknown error".as_ptr();
    fn hipGetLastError() -> u32 = NO_SUCH_FUNCTION;
}

/// `hipDeviceProp_tR0600`. The version in its name fixes its layout.
#[repr(C, align(8))]
pub struct DeviceProperties {
    name: [u8; 256],
    between: [u8; 904],
    architecture: [u8; 256],
    rest: [u8; 56],
}

const _: () = assert!(size_of::<DeviceProperties>() == 1472 && size_of::<constants::Shareable>() == 32);

/// HIP's values for the arguments of the calls that both vendors have.
pub(super) mod constants {
    use super::{Ordinal, sys::*};

    pub use super::sys::hipDeviceAttribute_t::hipDeviceAttributeFineGrainSupport as FINE_GRAIN_SUPPORT;
    pub use super::sys::hipDeviceP2PAttr::hipDevP2PAttrNativeAtomicSupported as NATIVE_ATOMICS;
    pub use super::sys::hipIpcMemHandle_t as IpcMemory;
    pub use super::sys::hipMemAllocationGranularity_flags::hipMemAllocationGranularityMinimum as MINIMUM;
    pub use super::sys::hipMemAllocationHandleType::hipMemHandleTypePosixFileDescriptor as POSIX_FD;

    /// `hipIpcMemLazyEnablePeerAccess`, which was still 0 when the bindings were made.
    pub const LAZY_PEER_ACCESS: u32 = 1;
    pub const FINE_GRAINED: u32 = hipDeviceMallocFinegrained;
    pub const MAPPED_HOST_MEMORY: u32 = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
    pub const NON_BLOCKING: u32 = hipStreamNonBlocking;
    pub const DISABLE_TIMING: u32 = hipEventDisableTiming;
    pub const VMM_SUPPORT: &[hipDeviceAttribute_t] =
        &[hipDeviceAttribute_t::hipDeviceAttributeVirtualMemoryManagementSupported];

    /// `hipMemAllocationProp`, with a `kind` that the bindings' enum lacks.
    #[repr(C)]
    pub struct Shareable {
        kind: u32,
        handle: hipMemAllocationHandleType,
        location: hipMemLocation,
        win32: usize,
        flags: u32,
    }

    /// Asks for memory on `gpu` that can be exported as a descriptor. It is uncached, so that the host sees what a
    /// running kernel writes.
    pub fn shareable(gpu: Ordinal) -> Shareable {
        /// `hipMemAllocationTypeUncached`.
        const UNCACHED: u32 = 0x4000_0000;
        Shareable { kind: UNCACHED, handle: POSIX_FD, location: location(gpu), win32: 0, flags: 0 }
    }

    pub fn read_write(gpu: Ordinal) -> hipMemAccessDesc {
        hipMemAccessDesc { location: location(gpu), flags: hipMemAccessFlags::hipMemAccessFlagsProtReadWrite }
    }

    fn location(gpu: Ordinal) -> hipMemLocation {
        hipMemLocation { type_: hipMemLocationType::hipMemLocationTypeDevice, id: gpu }
    }
}

pub(super) fn start() -> Result<Driver, StartError> {
    const INSTALL: &str =
        "Install ROCm 6 or later, and set ROCM_PATH if it is not in /opt/rocm, or set IRIS_DEVICE=cpu";
    const CHECK: &str = "Check that rocminfo lists a GPU, this user can open /dev/kfd and HIP_VISIBLE_DEVICES names it, \
                         or set IRIS_DEVICE=cpu";

    let not_loaded = |cause| StartError::absent(format!("libamdhip64 did not load ({cause})"), INSTALL);
    let library = LIBRARY.as_ref().map_err(not_loaded)?;
    let failed = |error: DriverError| match error.code {
        NO_DEVICE => StartError::absent(error, CHECK),
        _ => StartError::unusable(error, CHECK),
    };
    let count = hip!(hipGetDeviceCount(out)).map_err(failed)?;
    if count == 0 {
        return Err(StartError::absent("the runtime sees no GPU", CHECK));
    }
    let version = hip!(hipRuntimeGetVersion(out)).map_err(failed)?;
    let release = |version| format!("ROCm {}.{}", version / 10_000_000, version / 100_000 % 100);
    if version < OLDEST_VERSION || !library.has("hipGetDevicePropertiesR0600") {
        return Err(StartError::unusable(format!("the runtime is that of {}", release(version)), INSTALL));
    }
    Ok(Driver {
        kind: DeviceKind::Hip,
        devices: (0..count).collect(),
        too_old_for_vmm: (version < OLDEST_VMM)
            .then(|| format!("it needs {}, and this is {}", release(OLDEST_VMM), release(version))),
        // ROCm copies a code object on a queue of its own, and a new non-blocking stream waits for no other.
        loads_synchronize: false,
        // AMD marks the VMM calls as beta.
        prefers_vmm: false,
        // VMM memory comes from the coarse-grained pool, and some releases silently ignore the request to uncache it.
        is_vmm_fine_grained: false,
        queue_variable: hardware_queues::HIP,
    })
}

#[cold]
pub(super) fn describe(code: u32) -> String {
    // SAFETY: the runtime gives a static C string for any code.
    let [name, text] = [hipGetErrorName, hipGetErrorString]
        .map(|get| unsafe { CStr::from_ptr(get(code)) }.to_string_lossy());
    // HIP also stores the error for the thread. Clear it, or another library would take it for its own.
    // SAFETY: the function has no arguments.
    unsafe { hipGetLastError() };
    if name == text { text.into() } else { format!("{text} ({name})") }
}

pub(super) fn attribute(gpu: Ordinal, attribute: sys::hipDeviceAttribute_t) -> Call<u32> {
    hip!(hipDeviceGetAttribute(out, attribute, gpu)).map(|value| value as u32)
}

pub(super) fn properties(gpu: Ordinal) -> Call<Properties> {
    let mut device = DeviceProperties { name: [0; _], between: [0; _], architecture: [0; _], rest: [0; _] };
    // SAFETY: the structure has the size and alignment that this version of the call fills.
    let code = unsafe { hipGetDevicePropertiesR0600(&mut device, gpu) };
    check("hipGetDeviceProperties", code, || describe(code))?;
    let architecture = text(&device.architecture);
    Ok(Properties {
        name: text(&device.name),
        target: Gfx::for_arch_name(&architecture).map(Target::Amd).ok_or(architecture),
        multiprocessors: attribute(gpu, hipDeviceAttributeMultiprocessorCount)?,
        cooperative: attribute(gpu, hipDeviceAttributeCooperativeLaunch)? != 0,
        clock_khz: attribute(gpu, hipDeviceAttributeWallClockRate)?.into(),
    })
}

pub(super) fn load(code: &'static [u8], entry: &CStr) -> Call<RawFunction> {
    let module = hip!(hipModuleLoadData(out, code.as_ptr().cast()))?;
    hip!(hipModuleGetFunction(out, module, entry.as_ptr())).map(|raw| RawFunction(raw as _))
}

/// A function that hip-sys declares, looked up in the library at its first call.
pub(super) struct Symbol {
    name: &'static str,
    address: OnceLock<Option<unsafe extern "C" fn()>>,
}

impl Symbol {
    pub(super) const fn new(name: &'static str) -> Self {
        Self { name, address: OnceLock::new() }
    }

    /// The function, if the library has it. `binding` only gives its type: calling it would link the library.
    ///
    /// # Safety
    /// `binding` must return the declaration of the function that has this name.
    #[inline]
    pub(super) unsafe fn typed_as<F: Binding>(&self, _binding: impl FnOnce() -> F) -> Option<F::Raw> {
        // SAFETY: the address is only called with its true type, below.
        let address = self.address.get_or_init(|| unsafe { LIBRARY.as_ref().ok()?.function(self.name) });
        // SAFETY: both are pointers to functions, and C returns an enum as it does an integer.
        address.map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// The type of a function that returns `hipError_t`.
pub(super) trait Binding {
    /// The same type, returning an integer.
    type Raw: Copy;
}

/// Implements [`Binding`] for each number of parameters from one up to as many as it is given.
macro_rules! bindings {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Binding for unsafe extern "C" fn($first, $($rest),*) -> sys::hipError_t {
            type Raw = unsafe extern "C" fn($first, $($rest),*) -> u32;
        }
        bindings!($($rest)*);
    };
}

bindings!(A B C D E F G H I J K);
