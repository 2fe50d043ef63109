//! Modules, streams and events.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use super::{Cuda, check, sys};
use crate::DriverError;
use crate::gpu::contexts::Contexts;
use crate::gpu::driver::{
    self, Call, Ordinal, Queues, RawContext, RawEvent, RawFunction, RawLaunch, RawStream,
};
use crate::gpu::hardware_queues::{self, QueueVariable};

impl Queues for Cuda {
    fn loads_synchronize(&self) -> bool {
        true
    }

    fn contexts(&self) -> Option<&dyn Contexts> {
        Some(self)
    }

    fn load(&self, code: &'static [u8], entry: &CStr, shared_bytes: u32) -> Call<RawFunction> {
        let ptx = [code, b"\0"].concat();
        let mut log = vec![0_u8; 4096];
        let mut options = [
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            sys::CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
            sys::CUjit_option::CU_JIT_GENERATE_LINE_INFO,
        ];
        let mut values = [
            log.as_mut_ptr().cast::<c_void>(),
            ptr::without_provenance_mut(log.len()),
            ptr::without_provenance_mut(1),
        ];
        let module = call!(
            ptr::null_mut() => cuModuleLoadDataEx(ptx.as_ptr().cast(), 3, options.as_mut_ptr(), values.as_mut_ptr())
        );
        let module = module.map_err(|error| match driver::text(&log) {
            log if log.is_empty() => error,
            log => DriverError { text: format!("{}: {log}", error.text), ..error },
        })?;
        let function = call!(ptr::null_mut() => cuModuleGetFunction(module, entry.as_ptr()))?;
        if shared_bytes > 0 {
            let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(function, most, shared_bytes as c_int))?;
        }
        // A launch that needs more local memory than any before it makes the driver wait for the GPU to be idle.
        let (local, stack) = (
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
            sys::CUlimit::CU_LIMIT_STACK_SIZE,
        );
        let needed = call!(0 => cuFuncGetAttribute(local, function))? as usize;
        if needed > call!(0 => cuCtxGetLimit(stack))? {
            call!(cuCtxSetLimit(stack, needed))?;
        }
        Ok(RawFunction(function as _))
    }

    fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> Call<u32> {
        call!(0 => cuOccupancyMaxActiveBlocksPerMultiprocessor(function.0 as _, threads as c_int, shared_bytes as usize))
            .map(|blocks| blocks as u32)
    }

    unsafe fn launch(&self, function: RawFunction, stream: RawStream, launch: &mut RawLaunch<'_>) -> Call {
        let RawLaunch { grid: [x, y, z], threads, shared_bytes: shared, .. } = *launch;
        let (function, stream, parameters) = (function.0 as _, stream.0 as _, launch.parameters.as_mut_ptr());
        call!(cuLaunchKernel(function, x, y, z, threads, 1, 1, shared, stream, parameters, ptr::null_mut()))
    }

    fn create_stream(&self) -> Call<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        call!(ptr::null_mut() => cuStreamCreate(flags)).map(|raw| RawStream(raw as _))
    }

    fn queue_variable(&self) -> QueueVariable {
        hardware_queues::CUDA
    }

    fn is_capturing(&self, stream: RawStream) -> Call<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        call!(cuStreamIsCapturing(stream.0 as _, &mut status))?;
        Ok(status != none)
    }

    fn is_idle(&self, stream: RawStream) -> Call<bool> {
        // SAFETY: the stream is alive.
        let code = unsafe { sys::cuStreamQuery(stream.0 as _) };
        driver::readiness(code as u32, |_| check("cuStreamQuery", code))
    }

    fn synchronize(&self, stream: RawStream) -> Call {
        call!(cuStreamSynchronize(stream.0 as _))
    }

    unsafe fn read(&self, stream: RawStream, address: u64, to: &mut [u8]) -> Call {
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), address, to.len(), stream.0 as _))
    }

    unsafe fn write(&self, stream: RawStream, address: u64, from: &[u8]) -> Call {
        call!(cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), stream.0 as _))
    }

    unsafe fn zero(&self, stream: RawStream, address: u64, bytes: usize) -> Call {
        call!(cuMemsetD8Async(address, 0, bytes, stream.0 as _))
    }

    fn create_event(&self, timed: bool) -> Call<RawEvent> {
        let flags = if timed { 0 } else { sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        call!(ptr::null_mut() => cuEventCreate(flags)).map(|raw| RawEvent(raw as _))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Call {
        call!(cuEventDestroy_v2(event.0 as _))
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Call {
        call!(cuEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Call {
        call!(cuStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn is_reached(&self, event: RawEvent) -> Call<bool> {
        // SAFETY: the event is alive.
        let code = unsafe { sys::cuEventQuery(event.0 as _) };
        driver::readiness(code as u32, |_| check("cuEventQuery", code))
    }

    fn synchronize_event(&self, event: RawEvent) -> Call {
        call!(cuEventSynchronize(event.0 as _))
    }

    fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Call<f32> {
        call!(0.0 => cuEventElapsedTime(start.0 as _, end.0 as _))
    }
}

impl Contexts for Cuda {
    fn create_context(&self, gpu: Ordinal) -> Call<RawContext> {
        // Every driver has this function, but cudarc's bindings for CUDA 13 leave it out.
        const NAME: &str = "cuCtxCreate_v2";
        type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
        let mut context = ptr::null_mut();
        // SAFETY: the type is that of cuda.h, and the pointer is to a live value.
        let code = unsafe {
            let create = sys::LIBRARY.as_ref().ok().and_then(|library| library.function::<Create>(NAME));
            create.map(|create| create(&mut context, 0, self.device(gpu)))
        };
        check(NAME, code.unwrap_or(sys::CUresult::CUDA_ERROR_NOT_FOUND))?;
        self.pop_context().map(|()| RawContext(context as _))
    }

    unsafe fn destroy_context(&self, context: RawContext) -> Call {
        call!(cuCtxDestroy_v2(context.0 as _))
    }

    fn push_context(&self, context: RawContext) -> Call {
        call!(cuCtxPushCurrent_v2(context.0 as _))
    }

    fn pop_context(&self) -> Call {
        call!(ptr::null_mut() => cuCtxPopCurrent_v2()).map(drop)
    }

    fn reaches(&self, address: u64) -> Call<bool> {
        let (attribute, mut mapped) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 0_u64);
        match call!(cuPointerGetAttribute((&raw mut mapped).cast(), attribute, address)) {
            Err(error) if error.code == sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32 => Ok(false),
            outcome => outcome.map(|()| mapped == address),
        }
    }
}
