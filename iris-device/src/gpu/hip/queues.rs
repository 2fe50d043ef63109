//! Modules, streams and events.

use std::ffi::{CStr, c_int};
use std::ptr;

use super::{Hip, check, sys};
use crate::gpu::contexts::Contexts;
use crate::gpu::driver::{self, Call, Queues, RawEvent, RawFunction, RawLaunch, RawStream};
use crate::gpu::hardware_queues::{self, QueueVariable};

impl Queues for Hip {
    /// ROCm copies a code object on a queue of its own, and a new non-blocking stream waits for no other.
    fn loads_synchronize(&self) -> bool {
        false
    }

    fn contexts(&self) -> Option<&dyn Contexts> {
        None
    }

    fn load(&self, code: &'static [u8], entry: &CStr, _: u32) -> Call<RawFunction> {
        let module = call!(ptr::null_mut() => hipModuleLoadData(code.as_ptr().cast()))?;
        call!(ptr::null_mut() => hipModuleGetFunction(module, entry.as_ptr()))
            .map(|raw| RawFunction(raw as _))
    }

    fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> Call<u32> {
        call!(0 => hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(function.0 as _, threads as c_int, shared_bytes as usize))
            .map(|blocks| blocks as u32)
    }

    unsafe fn launch(&self, function: RawFunction, stream: RawStream, launch: &mut RawLaunch<'_>) -> Call {
        let RawLaunch { grid: [x, y, z], threads, shared_bytes: shared, .. } = *launch;
        let (function, stream, parameters) = (function.0 as _, stream.0 as _, launch.parameters.as_mut_ptr());
        call!(hipModuleLaunchKernel(
            function,
            x,
            y,
            z,
            threads,
            1,
            1,
            shared,
            stream,
            parameters,
            ptr::null_mut()
        ))
    }

    fn create_stream(&self) -> Call<RawStream> {
        call!(ptr::null_mut() => hipStreamCreateWithFlags(sys::hipStreamNonBlocking))
            .map(|raw| RawStream(raw as _))
    }

    fn queue_variable(&self) -> QueueVariable {
        hardware_queues::HIP
    }

    fn is_capturing(&self, stream: RawStream) -> Call<bool> {
        let none = sys::hipStreamCaptureStatus::hipStreamCaptureStatusNone;
        let mut status = none;
        call!(hipStreamIsCapturing(stream.0 as _, &mut status))?;
        Ok(status != none)
    }

    fn is_idle(&self, stream: RawStream) -> Call<bool> {
        driver::readiness(code!(hipStreamQuery(stream.0 as _)), |code| check("hipStreamQuery", code))
    }

    fn synchronize(&self, stream: RawStream) -> Call {
        call!(hipStreamSynchronize(stream.0 as _))
    }

    unsafe fn read(&self, stream: RawStream, address: u64, to: &mut [u8]) -> Call {
        call!(hipMemcpyDtoHAsync(to.as_mut_ptr().cast(), address as _, to.len(), stream.0 as _))
    }

    unsafe fn write(&self, stream: RawStream, address: u64, from: &[u8]) -> Call {
        call!(hipMemcpyHtoDAsync(address as _, from.as_ptr().cast_mut().cast(), from.len(), stream.0 as _))
    }

    unsafe fn zero(&self, stream: RawStream, address: u64, bytes: usize) -> Call {
        call!(hipMemsetD8Async(address as _, 0, bytes, stream.0 as _))
    }

    fn create_event(&self, timed: bool) -> Call<RawEvent> {
        let flags = if timed { sys::hipEventDefault } else { sys::hipEventDisableTiming };
        call!(ptr::null_mut() => hipEventCreateWithFlags(flags)).map(|raw| RawEvent(raw as _))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Call {
        call!(hipEventDestroy(event.0 as _))
    }

    fn record(&self, event: RawEvent, stream: RawStream) -> Call {
        call!(hipEventRecord(event.0 as _, stream.0 as _))
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Call {
        call!(hipStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    fn is_reached(&self, event: RawEvent) -> Call<bool> {
        driver::readiness(code!(hipEventQuery(event.0 as _)), |code| check("hipEventQuery", code))
    }

    fn synchronize_event(&self, event: RawEvent) -> Call {
        call!(hipEventSynchronize(event.0 as _))
    }

    fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Call<f32> {
        call!(0.0 => hipEventElapsedTime(start.0 as _, end.0 as _))
    }
}
