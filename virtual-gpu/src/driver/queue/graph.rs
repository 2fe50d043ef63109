//! Captures streams into a graph. A graph is just its work in the order of capture, which respects every dependency.

use std::collections::HashMap;
use std::sync::Arc;

use super::Work;
use super::context::{self, Context};
use crate::driver::{refuse, state};

#[derive(Default)]
pub struct Graphs {
    /// The work of each capture that has not ended.
    pub captures: HashMap<usize, Vec<Work>>,
    graphs: HashMap<usize, Graph>,
    executables: HashMap<usize, Graph>,
}

#[derive(Clone)]
struct Graph {
    context: Context,
    work: Arc<[Work]>,
}

export! {
    cuStreamIsCapturing | hipStreamIsCapturing(stream: usize, status: *mut u32) {
        *status = state().queues.stream(stream).capture.is_some().into();
    }
    cuStreamBeginCapture_v2(stream: usize, _mode: u32) {
        let mut state = state();
        let capture = state.new_handle();
        require!(state.queues.stream(stream).capture.replace(capture).is_none(), "it is being captured already");
        state.queues.graphs.captures.insert(capture, Vec::new());
    }
    cuStreamEndCapture(stream: usize, graph: *mut usize) {
        let queues = &mut state().queues;
        let capture = queues.stream(stream).capture;
        let ended = capture.and_then(|capture| queues.graphs.captures.remove_entry(&capture));
        let (handle, work) = ended.unwrap_or_else(|| refuse(format_args!("it is not being captured")));
        queues.streams.values_mut().for_each(|stream| _ = stream.capture.take_if(|own| *own == handle));
        queues.graphs.graphs.insert(handle, Graph { context: context::current(), work: work.into() });
        *graph = handle;
    }
    cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) {
        require!(flags == 0, "the flags {flags:#x} are not supported");
        let mut state = state();
        let graph = state.queues.graphs.graphs.get(&graph).cloned();
        *executable = state.new_handle();
        let graph = graph.unwrap_or_else(|| refuse(format_args!("the graph is not alive")));
        state.queues.graphs.executables.insert(*executable, graph);
    }
    cuGraphLaunch(executable: usize, stream: usize) {
        let queues = &mut state().queues;
        let graph = queues.graphs.executables.get(&executable).cloned();
        let graph = graph.unwrap_or_else(|| refuse(format_args!("the executable graph is not alive")));
        require!(graph.context == context::current(), "the graph is another context's");
        require!(queues.stream(stream).capture.is_none(), "the stream is being captured");
        graph.work.iter().for_each(|work| queues.push(stream, work.repeated()));
    }
    cuGraphDestroy(graph: usize) {
        require!(state().queues.graphs.graphs.remove(&graph).is_some(), "the graph is not alive");
    }
    cuGraphExecDestroy(executable: usize) {
        require!(state().queues.graphs.executables.remove(&executable).is_some(), "the executable graph is not alive");
    }
}
