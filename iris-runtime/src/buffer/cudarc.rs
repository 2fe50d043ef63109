//! Memory that cudarc allocated, as an argument of a kernel.

use ::cudarc::driver::{CudaSlice, DevicePtrMut};

use crate::{Context, ForeignBuffer, Result};
use iris_device::{DeviceError, DeviceKind, cudarc_error};
use iris_lang::lang::Element;

impl Context {
    /// As [`foreign`](Self::foreign), for a cudarc slice. It waits for the work that cudarc has queued on the slice.
    ///
    /// # Safety
    /// The slice must be on this rank's GPU, and in its primary context, as those of `CudaContext::new` are. Every
    /// launch that is given the result must have finished before cudarc uses or frees the slice.
    pub unsafe fn foreign_cuda<T: Element>(&self, slice: &mut CudaSlice<T>) -> Result<ForeignBuffer<T>> {
        if self.device() != DeviceKind::Cuda {
            let (device, cause) = (self.device(), "it cannot reach a cudarc slice".into());
            return Err(DeviceError::Unavailable { device, cause, remedy: "Set IRIS_DEVICE=cuda" }.into());
        }
        let (stream, len) = (slice.stream().clone(), slice.len());
        // This makes the slice's own stream wait for its uses on the others.
        let (address, _use) = slice.device_ptr_mut(&stream);
        stream.synchronize().map_err(|error| cudarc_error("cuStreamSynchronize", error))?;
        // SAFETY: the slice has `len` aligned elements there, and the caller vouches for the rest.
        Ok(unsafe { self.foreign(std::ptr::with_exposed_provenance_mut(address as usize), len) })
    }
}
