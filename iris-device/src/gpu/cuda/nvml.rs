//! NVIDIA's management library, which comes with the driver. Unlike CUDA, it sees the GPUs that
//! `CUDA_VISIBLE_DEVICES` hides.

use std::ffi::{CString, c_char, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use crate::gpu::driver::Library;

/// `NVML_P2P_CAPS_INDEX_ATOMICS`.
const ATOMICS: c_uint = 3;

/// `NVML_P2P_STATUS_OK`.
const SUPPORTED: c_uint = 0;

/// `nvmlDevice_t`.
type Device = *mut c_void;

/// Calls a function, given its parameters' types.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($function);
        // SAFETY: the types are those of nvml.h, and each pointer is to a live value.
        let code = unsafe {
            $library.function::<unsafe extern "C" fn($($type),*) -> c_uint>(name).map(|call| call($($argument),*))
        };
        match code {
            Some(0) => Ok(()),
            Some(code) => Err(format!("{name} failed with error {code}")),
            None => Err(format!("NVML has no {name}")),
        }
    }};
}

static NVML: LazyLock<Result<Library, String>> = LazyLock::new(|| {
    let library = Library::open("nvmlInit_v2", &["libnvidia-ml.so.1".into()])?;
    call!(library, nvmlInit_v2()).map(|()| library)
});

/// Whether the link between the GPUs at two PCI addresses carries atomics, or why NVML cannot say.
pub(super) fn has_atomics(from: &str, to: &str) -> Result<bool, String> {
    let library = NVML.clone()?;
    let device = |address: &str| {
        let (address, mut device) = (CString::new(address).unwrap_or_default(), ptr::null_mut());
        call!(library, nvmlDeviceGetHandleByPciBusId_v2(address.as_ptr() => *const c_char, &mut device => *mut Device))
            .map(|()| device)
    };
    let (from, to, mut status) = (device(from)?, device(to)?, !SUPPORTED);
    call!(library, nvmlDeviceGetP2PStatus(from => Device, to => Device, ATOMICS => c_uint, &mut status => *mut c_uint))?;
    Ok(status == SUPPORTED)
}
