//! Captures streams into a graph. A graph is just its work in the order of capture, which respects every dependency.

use super::Work;
use crate::driver::state;

export! {
    cuStreamIsCapturing | hipStreamIsCapturing(stream: usize, status: *mut u32) {
        *status = state().queues.stream(stream).capture.is_some().into();
    }
    cuStreamBeginCapture_v2(stream: usize, _mode: u32) {
        let mut state = state();
        let capture = state.new_handle();
        require!(state.queues.stream(stream).capture.replace(capture).is_none(), "it is being captured already");
        state.queues.captures.insert(capture, Vec::new());
    }
    cuStreamEndCapture(stream: usize, graph: *mut *mut Vec<Work>) {
        let queues = &mut state().queues;
        let capture = queues.stream(stream).capture;
        let work = capture.and_then(|capture| queues.captures.remove(&capture));
        let work = work.unwrap_or_else(|| crate::driver::refuse(format_args!("it is not being captured")));
        queues.streams.values_mut().for_each(|stream| _ = stream.capture.take_if(|own| Some(*own) == capture));
        *graph = Box::into_raw(Box::new(work));
    }
    cuGraphInstantiateWithFlags(executable: *mut *mut Vec<Work>, graph: *mut Vec<Work>, flags: u64) {
        require!(flags == 0, "the flags {flags:#x} are not supported");
        *executable = graph;
    }
    cuGraphLaunch(graph: *mut Vec<Work>, stream: usize) {
        let queues = &mut state().queues;
        Box::from_raw(graph).into_iter().for_each(|work| queues.push(stream, work));
    }
}
