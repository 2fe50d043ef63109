//! The calls that load kernels and queue work.

use std::ffi::{CStr, c_void};

use super::{Call, RawEvent, RawFunction, RawStream};
use crate::gpu::contexts::Contexts;
use crate::gpu::hardware_queues::QueueVariable;

pub(in crate::gpu) struct RawLaunch<'a> {
    pub grid: [u32; 3],
    pub threads: u32,
    /// The shared memory that the code does not declare.
    pub shared_bytes: u32,
    /// The address of each argument.
    pub parameters: &'a mut [*mut c_void],
}

/// The half of a [`Driver`](super::Driver) that handles modules, streams and events, under the same rules.
pub(in crate::gpu) trait Queues {
    /// Whether [`load`](Self::load) and [`create_stream`](Self::create_stream) may wait for the context's kernels.
    fn loads_synchronize(&self) -> bool;
    /// The calls for more contexts on one GPU, if the driver has any.
    fn contexts(&self) -> Option<&dyn Contexts>;

    /// Loads a module for the life of the context. It does at once all that the driver would leave to the first launch
    /// and that could wait for other kernels then.
    fn load(&self, code: &'static [u8], entry: &CStr, shared_bytes: u32) -> Call<RawFunction>;
    /// The blocks that one multiprocessor holds at once.
    fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> Call<u32>;
    unsafe fn launch(&self, function: RawFunction, stream: RawStream, launch: &mut RawLaunch<'_>) -> Call;

    /// A stream that does not synchronise with the null stream.
    fn create_stream(&self) -> Call<RawStream>;
    fn queue_variable(&self) -> QueueVariable;
    fn is_capturing(&self, stream: RawStream) -> Call<bool>;
    fn is_idle(&self, stream: RawStream) -> Call<bool>;
    fn synchronize(&self, stream: RawStream) -> Call;
    /// `to` is in use until the stream has been synchronised.
    unsafe fn read(&self, stream: RawStream, address: u64, to: &mut [u8]) -> Call;
    /// `from` is in use until the stream has been synchronised.
    unsafe fn write(&self, stream: RawStream, address: u64, from: &[u8]) -> Call;
    unsafe fn zero(&self, stream: RawStream, address: u64, bytes: usize) -> Call;

    fn create_event(&self, timed: bool) -> Call<RawEvent>;
    unsafe fn destroy_event(&self, event: RawEvent) -> Call;
    fn record(&self, event: RawEvent, stream: RawStream) -> Call;
    fn wait(&self, stream: RawStream, event: RawEvent) -> Call;
    fn is_reached(&self, event: RawEvent) -> Call<bool>;
    fn synchronize_event(&self, event: RawEvent) -> Call;
    fn elapsed_ms(&self, start: RawEvent, end: RawEvent) -> Call<f32>;
}
