//! Captures a stream's work in a CUDA graph, as an application does.

use std::ptr;

use iris::device::cudarc::driver::sys;
use iris::{Result, Stream};

pub struct Graph<'a> {
    stream: &'a Stream,
    executable: sys::CUgraphExec,
}

impl<'a> Graph<'a> {
    /// Captures what `work` queues on `stream`.
    pub fn capture(stream: &'a Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (raw, mut graph, mut executable) = (raw(stream), ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamBeginCapture_v2(raw, mode) }.result().unwrap();
        let queued = work();
        // SAFETY: as above, and each call writes one handle. The executable graph is a copy of the first.
        unsafe {
            sys::cuStreamEndCapture(raw, &mut graph).result().unwrap();
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
            sys::cuGraphDestroy(graph).result().unwrap();
        }
        queued.and(Ok(Self { stream, executable }))
    }

    /// Queues the work again, on the stream that it was captured from.
    pub fn replay(&self) {
        // SAFETY: the graph is alive, and the callers keep its buffers.
        unsafe { sys::cuGraphLaunch(self.executable, raw(self.stream)) }.result().unwrap();
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and the driver lets a replay that is queued finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

fn raw(stream: &Stream) -> sys::CUstream {
    stream.as_raw().expect("the stream is a GPU's").cast()
}
