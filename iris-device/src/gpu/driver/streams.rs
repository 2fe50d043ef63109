//! The driver's calls for kernels, streams and events.

use std::ffi::CStr;
use std::ptr::null_mut;

use super::{Call, Driver, NOT_READY, RawEvent, RawFunction, RawLaunch, RawStream};

impl Driver {
    /// Loads a kernel, which stays for the life of the context.
    pub fn load(&self, code: &'static [u8], entry: &CStr, shared_bytes: u32) -> Call<RawFunction> {
        by_vendor!(self, cuda::load(code, entry, shared_bytes), hip::load(code, entry))
    }

    /// The number of blocks that one multiprocessor holds at once.
    pub fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> Call<u32> {
        let (raw, threads, shared) = (function.0, threads as i32, shared_bytes as usize);
        call!(
            self,
            cuOccupancyMaxActiveBlocksPerMultiprocessor
                | hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(out, raw as _, threads, shared)
        )
    }

    /// Queues a kernel. The driver copies the parameters before it returns.
    #[inline]
    pub unsafe fn launch(&self, function: RawFunction, stream: RawStream, launch: &RawLaunch<'_>) -> Call {
        let RawLaunch { grid: [x, y, z], threads, shared_bytes, parameters } = *launch;
        call!(
            self,
            cuLaunchKernel
                | hipModuleLaunchKernel(
                    function.0 as _,
                    x,
                    y,
                    z,
                    threads,
                    1,
                    1,
                    shared_bytes,
                    stream.0 as _,
                    parameters.as_ptr().cast_mut(),
                    null_mut()
                )
        )
    }

    /// Creates a stream that does not synchronise with the null stream.
    pub fn create_stream(&self) -> Call<RawStream> {
        call!(self, cuStreamCreate | hipStreamCreateWithFlags(out, NON_BLOCKING)).map(RawStream)
    }

    pub fn is_capturing(&self, stream: RawStream) -> Call<bool> {
        // Both vendors' enums have 0 for "not capturing".
        let mut status: u32 = 0;
        call!(self, cuStreamIsCapturing | hipStreamIsCapturing(stream.0 as _, (&raw mut status).cast()))?;
        Ok(status != 0)
    }

    pub fn is_idle(&self, stream: RawStream) -> Call<bool> {
        is_ready(call!(self, cuStreamQuery | hipStreamQuery(stream.0 as _)))
    }

    pub fn synchronize(&self, stream: RawStream) -> Call {
        call!(self, cuStreamSynchronize | hipStreamSynchronize(stream.0 as _))
    }

    /// Queues a copy from the GPU. `to` is in use until the stream has been synchronised.
    pub unsafe fn read(&self, stream: RawStream, address: u64, to: &mut [u8]) -> Call {
        let (bytes, to) = (to.len(), to.as_mut_ptr().cast());
        call!(self, cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to, address as _, bytes, stream.0 as _))
    }

    /// Queues a copy to the GPU. `from` is in use until the stream has been synchronised.
    pub unsafe fn write(&self, stream: RawStream, address: u64, from: &[u8]) -> Call {
        let (bytes, from) = (from.len(), from.as_ptr());
        call!(self, cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(address as _, from as _, bytes, stream.0 as _))
    }

    pub unsafe fn zero(&self, stream: RawStream, address: u64, bytes: usize) -> Call {
        call!(self, cuMemsetD8Async | hipMemsetD8Async(address as _, 0, bytes, stream.0 as _))
    }

    pub fn create_event(&self, timed: bool) -> Call<RawEvent> {
        call!(self, cuEventCreate | hipEventCreateWithFlags(out, if timed { 0 } else { DISABLE_TIMING }))
            .map(RawEvent)
    }

    /// Destroys an event. The call never blocks: the driver keeps the event until its stream has reached it.
    pub unsafe fn destroy_event(&self, event: RawEvent) -> Call {
        call!(self, cuEventDestroy_v2 | hipEventDestroy(event.0 as _))
    }

    pub fn record(&self, event: RawEvent, stream: RawStream) -> Call {
        call!(self, cuEventRecord | hipEventRecord(event.0 as _, stream.0 as _))
    }

    /// Makes later work on `stream` wait for `event`.
    pub fn wait(&self, stream: RawStream, event: RawEvent) -> Call {
        call!(self, cuStreamWaitEvent | hipStreamWaitEvent(stream.0 as _, event.0 as _, 0))
    }

    pub fn is_reached(&self, event: RawEvent) -> Call<bool> {
        is_ready(call!(self, cuEventQuery | hipEventQuery(event.0 as _)))
    }

    pub fn synchronize_event(&self, event: RawEvent) -> Call {
        call!(self, cuEventSynchronize | hipEventSynchronize(event.0 as _))
    }

    pub fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Call<f32> {
        call!(self, cuEventElapsedTime | hipEventElapsedTime(out, start.0 as _, end.0 as _))
    }
}

/// Turns the outcome of a query into its answer. The drivers say "no" with the error "not ready".
fn is_ready(query: Call) -> Call<bool> {
    match query {
        Err(error) if error.code == NOT_READY => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
