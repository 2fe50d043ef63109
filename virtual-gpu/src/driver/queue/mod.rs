//! Streams and events, and which queued work may start.
//!
//! Work runs with as little concurrency as the vendors allow. Each stream runs in order. Streams that share a hardware
//! queue also run in the order in which their work was queued, and so do a context's cooperative launches.

pub mod context;
mod graph;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::c_int;
use std::sync::{Arc, Condvar, OnceLock};
use std::time::Instant;
use std::{ptr, slice};

use super::mock_kernel::MockKernel;
use super::{DriverResult, DriverState, NOT_READY, is_hip, state, worker};
use crate::machine::{Depth, Grid};
use crate::memory::AddressSpace;
use context::{Context, Contexts};
use graph::Graphs;

/// Signalled when queued work has finished.
static FINISHED: Condvar = Condvar::new();

#[derive(Default)]
pub struct Queues {
    streams: BTreeMap<usize, Stream>,
    events: HashMap<usize, Event>,
    pub contexts: Contexts,
    graphs: Graphs,
    /// When the current trace started, if there is one.
    traced_since: Option<Instant>,
    /// How many items of work have been queued so far.
    submitted: u64,
    /// Kernels that are at the head of their streams, with their GPUs, for the worker to take.
    pub starting: Vec<(c_int, Grid)>,
}

struct Stream {
    context: Context,
    hardware_queue: usize,
    queued: VecDeque<Queued>,
    capture: Option<usize>,
    /// The depth of its finished work in the current trace.
    depth: Depth,
}

struct Queued {
    /// Its place in the order in which all work was queued.
    number: u64,
    is_cooperative: bool,
    work: Work,
}

struct Event {
    context: Context,
    is_timed: bool,
    record: Option<Record>,
}

/// An event's latest record.
#[derive(Clone)]
enum Record {
    Queued { time: EventTime, is_behind_wait: bool },
    Captured { capture: usize },
}

/// When a stream reached an event, and at which depth. It is empty until then.
type EventTime = Arc<OnceLock<(Instant, Depth)>>;

pub enum Work {
    /// The worker takes `grid` when the kernel starts.
    Kernel {
        grid: Option<Box<Grid>>,
        can_wait: bool,
        done: Arc<OnceLock<Depth>>,
    },
    MockKernel(MockKernel),
    /// `to` and `from` are the host's addresses.
    Read {
        address: u64,
        to: usize,
        length: usize,
    },
    Write {
        address: u64,
        from: usize,
        length: usize,
    },
    Copy {
        from: u64,
        to: u64,
        length: usize,
    },
    Fill {
        address: u64,
        byte: u8,
        length: usize,
    },
    Record(EventTime),
    Wait {
        time: EventTime,
        /// Whether the event comes after a waiting kernel of another context.
        can_wait: bool,
    },
}

impl Work {
    pub fn kernel(grid: Grid) -> Self {
        Self::Kernel {
            can_wait: grid.kernel.can_sleep(),
            done: grid.done.clone(),
            grid: Some(Box::new(grid)),
        }
    }

    /// The same work, for one replay of the graph that has captured it.
    fn repeated(&self) -> Self {
        match *self {
            Self::Kernel { grid: Some(ref grid), .. } => {
                Self::kernel(Grid { done: Arc::default(), ..Grid::clone(grid) })
            }
            Self::MockKernel(ref kernel) => Self::MockKernel(kernel.repeated()),
            Self::Read { address, to, length } => Self::Read { address, to, length },
            Self::Write { address, from, length } => Self::Write { address, from, length },
            Self::Copy { from, to, length } => Self::Copy { from, to, length },
            Self::Fill { address, byte, length } => Self::Fill { address, byte, length },
            Self::Kernel { grid: None, .. } | Self::Record(_) | Self::Wait { .. } => {
                unreachable!("a capture starts no kernel and keeps no event")
            }
        }
    }

    /// Does the work, or starts it if it is a kernel. Returns whether it is done. `depth` is that of its stream.
    fn finish(
        &mut self,
        memory: &AddressSpace,
        gpu: c_int,
        depth: &mut Depth,
        traced_since: Option<Instant>,
        starting: &mut Vec<(c_int, Grid)>,
    ) -> bool {
        let copied = match *self {
            Self::Kernel { ref mut grid, ref done, .. } => {
                if let Some(mut grid) = grid.take() {
                    traced_since.inspect(|_| grid.trace_after(*depth));
                    starting.push((gpu, *grid));
                }
                return done.get().inspect(|&&end| depth.join(end)).is_some();
            }
            Self::MockKernel(ref kernel) => return kernel.finish(memory, gpu as usize),
            Self::Wait { ref time, .. } => {
                let Some(&(reached, at)) = time.get() else { return false };
                if traced_since.is_some_and(|start| reached >= start) {
                    depth.join(at);
                }
                return true;
            }
            Self::Record(ref time) => return time.set((Instant::now(), *depth)).is_ok(),
            Self::Fill { address, byte, length } => {
                let page = [byte; 4096];
                let fill = |at: usize| {
                    memory.write(gpu as usize, address + at as u64, &page[..page.len().min(length - at)])
                };
                (0..length).step_by(page.len()).try_for_each(fill)
            }
            Self::Copy { from, to, length } => {
                let mut bytes = vec![0; length];
                memory
                    .read(gpu as usize, from, &mut bytes)
                    .and_then(|()| memory.write(gpu as usize, to, &bytes))
            }
            Self::Read { length: 0, .. } | Self::Write { length: 0, .. } => Ok(()),
            Self::Read { address, to, length } => {
                // SAFETY: the caller keeps its buffer until the stream has got here.
                let to = unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(to), length) };
                memory.read(gpu as usize, address, to)
            }
            Self::Write { address, from, length } => {
                // SAFETY: as above.
                let from = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(from), length) };
                memory.write(gpu as usize, address, from)
            }
        };
        copied.unwrap_or_else(|problem| super::stop(format_args!("cannot make a copy: {problem}")));
        true
    }

    fn can_wait(&self) -> bool {
        match self {
            Self::Kernel { can_wait, .. } | Self::Wait { can_wait, .. } => *can_wait,
            Self::MockKernel(kernel) => kernel.can_wait(),
            _ => false,
        }
    }
}

impl Stream {
    fn has_waiting_kernel(&self) -> bool {
        self.queued.iter().any(|queued| queued.work.can_wait())
    }

    /// Whether earlier work of this stream keeps the first work of `other` from starting.
    fn blocks(&self, other: &Self) -> bool {
        let Some(first) = other.queued.front().filter(|_| self.context == other.context) else {
            return false;
        };
        let mut earlier = self.queued.iter().take_while(|queued| queued.number < first.number);
        match self.hardware_queue == other.hardware_queue {
            true => earlier.next().is_some(),
            false => first.is_cooperative && earlier.any(|queued| queued.is_cooperative),
        }
    }
}

impl Queues {
    fn stream(&mut self, handle: usize) -> &mut Stream {
        let stream = self.streams.get_mut(&handle).filter(|stream| stream.context == context::current());
        stream.unwrap_or_else(|| super::refuse(format_args!("the current context has no such stream")))
    }

    pub fn push(&mut self, stream: usize, work: Work) {
        self.push_launch(stream, work, false);
    }

    pub fn push_launch(&mut self, stream: usize, work: Work, is_cooperative: bool) {
        self.submitted += 1;
        let (number, stream) = (self.submitted, self.stream(stream));
        match stream.capture {
            Some(capture) => self.graphs.captures.entry(capture).or_default().push(work),
            None => stream.queued.push_back(Queued { number, is_cooperative, work }),
        }
        worker::notify();
    }

    fn time(&self, event: usize) -> EventTime {
        match &self.events[&event].record {
            Some(Record::Queued { time, .. }) => time.clone(),
            Some(Record::Captured { .. }) => super::refuse(format_args!("the event is part of a graph")),
            None => super::refuse(format_args!("it was never recorded")),
        }
    }

    /// Starts or stops tracing the kernels.
    pub fn set_tracing(&mut self, is_on: bool) {
        require!(self.are_empty(), "a stream has work left");
        self.traced_since = is_on.then(Instant::now);
        self.streams.values_mut().for_each(|stream| stream.depth = Depth::default());
    }

    pub fn check_leaks(&self) {
        require!(self.events.is_empty(), "events were not destroyed");
        self.contexts.check_leaks();
        require!(self.are_empty(), "work was left on a stream");
    }

    pub fn are_empty(&self) -> bool {
        self.streams.values().all(|stream| stream.queued.is_empty())
    }
}

impl DriverState {
    /// Finishes or starts all the work that nothing holds back.
    pub fn advance(&mut self, memory: &AddressSpace) {
        let Queues { streams, starting, traced_since, .. } = &mut self.queues;
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            let busy = streams.iter().filter(|(_, stream)| !stream.queued.is_empty());
            let busy: Vec<_> = busy.map(|(&handle, _)| handle).collect();
            for handle in &busy {
                while !busy.iter().any(|other| streams[other].blocks(&streams[handle]))
                    && let Some(Stream { queued, context, depth, .. }) = streams.get_mut(handle)
                    && queued
                        .pop_front_if(|first| {
                            first.work.finish(memory, context.gpu, depth, *traced_since, starting)
                        })
                        .is_some()
                {
                    has_moved = true;
                }
            }
            if has_moved {
                FINISHED.notify_all();
            }
        }
    }

    /// Runs queued work without the usual delay, because the host is asking about it.
    fn hurry(&mut self) {
        if !self.queues.are_empty() {
            self.advance(&self.memory.address_space());
            worker::hurry();
        }
    }

    fn is_idle(&mut self, stream: usize) -> bool {
        require!(self.queues.stream(stream).capture.is_none(), "the stream is being captured");
        self.queues.stream(stream).queued.is_empty()
    }

    /// Guards a call in which a real driver may block until the context is idle, which a waiting kernel would prevent.
    pub fn require_no_waiting_kernel(&self) {
        let mut streams = self.queues.streams.values().filter(|stream| stream.context == context::current());
        require!(!streams.any(Stream::has_waiting_kernel), "a kernel is waiting");
    }

    /// Guards a load or a new stream, for which NVIDIA's driver may wait until the context is idle. ROCm does not wait.
    pub fn require_safe_to_load(&self) {
        if !is_hip() {
            self.require_no_waiting_kernel();
        }
    }
}

fn query(is_done: impl Fn(&mut DriverState) -> bool) -> DriverResult {
    let mut state = state();
    state.hurry();
    is_done(&mut state).then_some(()).ok_or(NOT_READY)
}

fn block_until(is_done: impl Fn(&mut DriverState) -> bool) {
    let mut state = state();
    state.hurry();
    while !is_done(&mut state) {
        state = FINISHED.wait(state).unwrap();
    }
}

/// Queues a copy to or from pageable memory. A real driver blocks in such a call until the stream reaches the copy.
fn copy(stream: usize, work: Work) {
    let queues = &mut state().queues;
    let is_kernel =
        |it: &Queued| matches!(it.work, Work::Kernel { .. } | Work::MockKernel(_) | Work::Wait { .. });
    require!(!queues.stream(stream).queued.iter().any(is_kernel), "the copy would wait inside the driver");
    queues.push(stream, work);
}

export! {
    cuStreamCreate | hipStreamCreateWithFlags(stream: *mut usize, flags: u32) {
        require!(flags == 1, "the stream must not synchronise with the null stream");
        let mut state = state();
        state.require_safe_to_load();
        *stream = state.new_handle();
        let (context, hardware_queue) = (context::current(), state.queues.contexts.next_hardware_queue());
        let (queued, depth) = Default::default();
        state.queues.streams.insert(*stream, Stream { context, hardware_queue, queued, capture: None, depth });
    }
    cuStreamDestroy_v2(stream: usize) {
        let mut state = state();
        state.require_no_waiting_kernel();
        require!(state.queues.stream(stream).queued.is_empty(), "its work would outlive the memory");
        state.queues.streams.remove(&stream);
    }
    cuStreamGetCtx(stream: usize, handle: *mut usize) {
        let context = state().queues.streams.get(&stream).map(|stream| stream.context);
        *handle = match context.unwrap_or_else(|| super::refuse(format_args!("there is no such stream"))) {
            Context { gpu, handle: 0 } => super::device::primary_context(gpu),
            created => created.handle,
        };
    }
    cuStreamQuery | hipStreamQuery(stream: usize) { query(|state| state.is_idle(stream))? }
    cuStreamSynchronize | hipStreamSynchronize(stream: usize) { block_until(|state| state.is_idle(stream)) }
    cuCtxSynchronize() { state().require_no_waiting_kernel() }

    cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to: *mut u8, address: u64, length: usize, stream: usize) {
        copy(stream, Work::Read { address, to: to.expose_provenance(), length });
    }
    cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(address: u64, from: *const u8, length: usize, stream: usize) {
        copy(stream, Work::Write { address, from: from.expose_provenance(), length });
    }
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, length: usize, stream: usize) {
        state().queues.push(stream, Work::Copy { from, to, length });
    }
    cuMemsetD8Async | hipMemsetD8Async(address: u64, byte: u8, length: usize, stream: usize) {
        state().queues.push(stream, Work::Fill { address, byte, length });
    }

    cuEventCreate | hipEventCreateWithFlags(event: *mut usize, flags: u32) {
        let mut state = state();
        *event = state.new_handle();
        state.queues.events.insert(*event, Event { context: context::current(), is_timed: flags & 2 == 0, record: None });
    }
    cuEventDestroy_v2 | hipEventDestroy(event: usize) {
        require!(state().queues.events.remove(&event).is_some(), "the event is not alive");
    }
    cuEventRecord | hipEventRecord(event: usize, stream: usize) {
        let queues = &mut state().queues;
        require!(queues.events[&event].context == context::current(), "the event is another context's");
        let record = match queues.stream(stream).capture {
            Some(capture) => Record::Captured { capture },
            None => {
                let time = EventTime::default();
                queues.push(stream, Work::Record(time.clone()));
                Record::Queued { time, is_behind_wait: queues.stream(stream).has_waiting_kernel() }
            }
        };
        queues.events.get_mut(&event).unwrap().record = Some(record);
    }
    cuStreamWaitEvent | hipStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        let queues = &mut state().queues;
        let is_foreign = queues.events[&event].context != context::current();
        match queues.events[&event].record.clone() {
            None => {}
            Some(Record::Queued { time, is_behind_wait }) => {
                require!(queues.stream(stream).capture.is_none(), "a capture cannot wait for an event outside it");
                queues.push(stream, Work::Wait { time, can_wait: is_foreign && is_behind_wait });
            }
            // The stream joins the event's capture.
            Some(Record::Captured { capture }) => {
                require!(queues.graphs.captures.contains_key(&capture), "the event is part of a graph");
                require!(*queues.stream(stream).capture.get_or_insert(capture) == capture, "two captures cannot merge");
            }
        }
    }
    cuEventQuery | hipEventQuery(event: usize) { query(|state| state.queues.time(event).get().is_some())? }
    cuEventSynchronize | hipEventSynchronize(event: usize) {
        block_until(|state| state.queues.time(event).get().is_some());
    }
    cuEventElapsedTime | hipEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        let queues = &state().queues;
        require!(queues.events[&start].is_timed && queues.events[&end].is_timed, "an event is not timed");
        let [start, end] = [start, end].map(|event| queues.time(event).get().map(|it| it.0).ok_or(NOT_READY));
        *milliseconds = (end? - start?).as_secs_f32() * 1e3;
    }
}
