//! cudarc's bindings, made the same for every CUDA version and way of linking.
//!
//! Cargo builds one cudarc for the whole program, so other crates choose both. Iris must compile with any choice, and
//! call only what a driver for CUDA 12.0 has.

use std::sync::LazyLock;

pub(super) use cudarc::driver::sys::*;

use crate::gpu::driver::Library;

/// In the order in which cudarc tries the files, so that both get the same one.
pub(super) static LIBRARY: LazyLock<Result<Library, String>> =
    LazyLock::new(|| Library::open("cuGetErrorName", &["libcuda.so".into(), "libcuda.so.1".into()]));

/// The bindings for CUDA 13 have only `cuEventElapsedTime_v2`, which older drivers lack. Every driver has this one.
///
/// # Safety
/// Both events must be alive, and `milliseconds` writable.
#[expect(non_snake_case)]
pub(super) unsafe fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> CUresult {
    type Function = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
    static FUNCTION: LazyLock<Option<Function>> = LazyLock::new(|| {
        // SAFETY: the type is that of cuda.h.
        unsafe { LIBRARY.as_ref().ok()?.function("cuEventElapsedTime") }
    });
    // SAFETY: the caller's promise is the same.
    FUNCTION.map_or(CUresult::CUDA_ERROR_NOT_FOUND, |function| unsafe { function(milliseconds, start, end) })
}

/// The location of a GPU's memory. From CUDA 13.2 the bindings keep the number in a union, at the same offset.
pub(super) fn device_location(gpu: i32) -> CUmemLocation {
    // SAFETY: in every version the structure is the type and then the number, four bytes each.
    unsafe { std::mem::transmute([CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu]) }
}
