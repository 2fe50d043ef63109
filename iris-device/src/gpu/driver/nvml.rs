//! NVIDIA's management library, which comes with the driver. Unlike CUDA, it sees the GPUs that
//! `CUDA_VISIBLE_DEVICES` hides.

use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;

use super::library::Library;

/// `NVML_P2P_CAPS_INDEX_ATOMICS`.
const ATOMICS: u32 = 3;

/// `NVML_P2P_STATUS_OK`.
const SUPPORTED: u32 = 0;

/// The result of calling a function that the library lacks. No release has this code.
const MISSING: u32 = u32::MAX;

/// `nvmlDevice_t`.
type Device = *mut c_void;

static LIBRARY: LazyLock<Result<Library, String>> =
    LazyLock::new(|| Library::open("nvmlInit_v2", &["libnvidia-ml.so.1".into()]));

declare! {
    LIBRARY:
    fn nvmlInit_v2() -> u32 = MISSING;
    fn nvmlDeviceGetHandleByPciBusId_v2(address: *const c_char, device: *mut Device) -> u32 = MISSING;
    fn nvmlDeviceGetP2PStatus(from: Device, to: Device, capability: u32, status: *mut u32) -> u32 = MISSING;
}

macro_rules! nvml {
    ($function:ident $arguments:tt) => {
        // SAFETY: each pointer is to a live value, and each device is one that the library gave.
        match unsafe { $function $arguments } {
            0 => Ok(()),
            MISSING => Err(format!("NVML has no {}", stringify!($function))),
            code => Err(format!("{} failed with error {code}", stringify!($function))),
        }
    };
}

/// Whether the link between the GPUs at two PCI addresses carries atomics, or why NVML cannot say.
pub(super) fn has_atomics(from: &str, to: &str) -> Result<bool, String> {
    static STARTED: LazyLock<Result<(), String>> =
        LazyLock::new(|| LIBRARY.clone().and_then(|_| nvml!(nvmlInit_v2())));
    STARTED.clone()?;
    let device = |address: &str| {
        let (address, mut device) = (CString::new(address).unwrap_or_default(), Device::default());
        nvml!(nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr(), &mut device)).map(|()| device)
    };
    let (from, to, mut status) = (device(from)?, device(to)?, !SUPPORTED);
    nvml!(nvmlDeviceGetP2PStatus(from, to, ATOMICS, &mut status)).map(|()| status == SUPPORTED)
}
