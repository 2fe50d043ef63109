//! Modules, streams and events, and the kernels that are acted out.

use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::abi::{Environment, LONG_WAIT_NS, Status};
use crate::device::MULTIPROCESSORS;
use crate::memory::Memory;
use crate::{NOT_READY, State, bound, is_hip, setting, state};

const BLOCKS_PER_MULTIPROCESSOR: c_int = 4;

#[derive(Default)]
pub struct Queues {
    /// The GPU, and the text if it is PTX.
    modules: HashMap<usize, (c_int, Option<String>)>,
    functions: HashMap<usize, Function>,
    streams: HashMap<usize, Stream>,
    events: HashMap<usize, Event>,
}

struct Function {
    gpu: c_int,
    name: String,
    parameter_sizes: Vec<usize>,
    threads: Option<u32>,
    /// For code that leaves its shared memory to the launch, the most that one may ask for.
    dynamic_shared: Option<u32>,
}

struct Stream {
    gpu: c_int,
    queued: VecDeque<Work>,
    captured: Option<Vec<Work>>,
}

struct Event {
    gpu: c_int,
    is_timed: bool,
    reached: Option<Moment>,
}

type Moment = Arc<OnceLock<Instant>>;

enum Work {
    Kernel { name: String, arguments: Vec<u64>, launched: Instant },
    Read { address: u64, to: *mut u8, length: usize },
    Write { address: u64, from: *const u8, length: usize },
    Fill { address: u64, byte: u8, length: usize },
    Record(Moment),
    Wait(Moment),
}

impl Work {
    /// Does it, unless it has to wait.
    fn finish(&self, memory: &Memory, gpu: c_int) -> bool {
        match *self {
            Self::Kernel { ref name, ref arguments, launched } => return act_out(name, arguments, launched, memory, gpu),
            Self::Wait(ref moment) => return moment.get().is_some(),
            Self::Record(ref moment) => moment.set(Instant::now()).unwrap(),
            Self::Fill { address, byte, length } => {
                memory.pieces(gpu, address, length, |_, piece| piece.fill(byte))
            }
            Self::Read { address, to, length } => memory.pieces(gpu, address, length, |at, piece| unsafe {
                to.add(at).copy_from(piece.as_ptr(), piece.len());
            }),
            Self::Write { address, from, length } => {
                memory.pieces(gpu, address, length, |at, piece| unsafe {
                    from.add(at).copy_to(piece.as_mut_ptr(), piece.len());
                })
            }
        }
        true
    }
}

/// What the tests' kernels of these names do. A view is an address and a length.
fn act_out(name: &str, arguments: &[u64], launched: Instant, memory: &Memory, gpu: c_int) -> bool {
    let environment = memory.at::<Environment>(gpu, arguments[0]);
    let status = memory.at::<Status>(gpu, environment.status);
    let translate = |address: u64, rank: u64| address.wrapping_add(environment.peers[rank as usize].heap_offset());
    let write = |address, bytes: &[u8]| {
        memory.pieces(gpu, address, bytes.len(), |at, piece| {
            piece.copy_from_slice(&bytes[at..][..piece.len()])
        });
    };
    match (name, &arguments[1..]) {
        ("put", &[from, words, to, _, peer]) => {
            let mut bytes = Vec::new();
            memory.pieces(gpu, from, words as usize * 4, |_, piece| bytes.extend_from_slice(piece));
            write(translate(to, peer), &bytes);
        }
        ("signal", &[flag, _, peer]) => memory.at::<AtomicU32>(gpu, translate(flag, peer)).store(1, SeqCst),
        ("wait", &[flag, _]) => {
            if launched.elapsed() >= Duration::from_nanos(LONG_WAIT_NS) {
                status.long_wait.store(1, SeqCst);
            }
            return memory.at::<AtomicU32>(gpu, flag).load(SeqCst) == 1 || status.abort.load(SeqCst) != 0;
        }
        ("scalars", &[out, _, ref scalars @ ..]) => {
            let words =
                scalars.iter().chain([&environment.rank, &environment.world_size, &environment.clock_khz]);
            write(out, &words.flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
        }
        ("product", _) => {}
        ("fault", &[_, length, index, fingerprint]) => {
            status.kernel.store(fingerprint, SeqCst);
            status.details[0].store(index, SeqCst);
            status.details[1].store(length, SeqCst);
            status.fault.store(1, SeqCst);
        }
        _ => crate::broken(format_args!("`{name}` with {arguments:x?} is not a kernel that is acted out")),
    }
    true
}

impl Function {
    fn new(gpu: c_int, entry: &str, ptx: Option<&str>) -> Self {
        let name =
            entry.split_once("mock_").map_or(entry, |(_, name)| name.split('_').next().unwrap()).to_owned();
        let Some(ptx) = ptx else {
            // A code object keeps these in its notes, which the compiler's own tests check.
            let rest: &[usize] = match &*name {
                "put" => &[8, 8, 8],
                "signal" => &[8],
                "scalars" => &[1, 2, 4, 1, 8],
                "fault" => &[8, 8],
                _ => &[],
            };
            return Self { gpu, name, parameter_sizes: [&[8, 8, 8], rest].concat(), threads: None, dynamic_shared: None };
        };
        let Some((_, rest)) = ptx.split_once(&format!(".entry {entry}(")) else {
            crate::broken(format_args!("the module has no entry `{entry}`"))
        };
        let (parameters, rest) = rest.split_once(')').unwrap();
        let bytes =
            |parameter: &str| parameter.split_whitespace().nth(1).unwrap()[2..].parse::<usize>().unwrap() / 8;
        let threads = number_after(rest, ".reqntid ").or(number_after(rest, ".maxntid "));
        let dynamic_shared = ptx.contains(".extern .shared").then_some(48 << 10);
        Self { gpu, name, parameter_sizes: parameters.split(',').map(bytes).collect(), threads, dynamic_shared }
    }
}

fn number_after(text: &str, label: &str) -> Option<u32> {
    text.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

impl Queues {
    fn stream(&mut self, handle: usize) -> &mut Stream {
        let stream = self.streams.get_mut(&handle).filter(|stream| stream.gpu == bound());
        stream.unwrap_or_else(|| crate::broken(format_args!("the current context has no such stream")))
    }

    fn push(&mut self, stream: usize, work: Work) {
        let stream = self.stream(stream);
        match &mut stream.captured {
            Some(graph) => graph.push(work),
            None => stream.queued.push_back(work),
        }
    }

    fn moment(&self, event: usize) -> Moment {
        self.events[&event]
            .reached
            .clone()
            .unwrap_or_else(|| crate::broken(format_args!("it was never recorded")))
    }

    pub fn check_leaks(&self) {
        require!(self.events.is_empty(), "events were not destroyed");
        require!(self.streams.values().all(|stream| stream.queued.is_empty()), "work was left on a stream");
    }
}

impl State {
    fn advance(&mut self) {
        for _ in 0..self.queues.streams.len() {
            for stream in self.queues.streams.values_mut() {
                while stream.queued.pop_front_if(|work| work.finish(&self.memory, stream.gpu)).is_some() {}
            }
        }
    }

    fn is_idle(&mut self, stream: usize) -> bool {
        require!(self.queues.stream(stream).captured.is_none(), "the stream is being captured");
        self.advance();
        self.queues.stream(stream).queued.is_empty()
    }

    /// A real driver may block here until the context is idle.
    pub fn require_no_waiting_kernel(&self) {
        let mut queued =
            self.queues.streams.values().filter(|stream| stream.gpu == bound()).flat_map(|it| &it.queued);
        require!(
            !queued.any(|work| matches!(work, Work::Kernel { name, .. } if name == "wait")),
            "a kernel is waiting"
        );
    }
}

fn block_until(is_done: impl Fn(&mut State) -> bool) {
    let start = Instant::now();
    while !is_done(&mut state()) {
        require!(start.elapsed() < Duration::from_secs(60), "it would never return");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn load(ptx: Option<String>) -> usize {
    let mut state = state();
    state.require_no_waiting_kernel();
    let handle = state.new_handle();
    state.queues.modules.insert(handle, (bound(), ptx));
    handle
}

unsafe fn launch(
    function: usize,
    grid: [u32; 3],
    block: [u32; 3],
    shared: u32,
    stream: usize,
    parameters: *const *const u8,
) {
    let queues = &mut state().queues;
    let Function { gpu, name, parameter_sizes, threads, dynamic_shared } = &queues.functions[&function];
    require!(*gpu == bound(), "the function is another context's");
    require!(
        grid.iter().zip(crate::abi::MAX_GRID).all(|(size, most)| (1..=most).contains(size)),
        "bad grid {grid:?}"
    );
    require!(!is_hip() || grid[0].checked_mul(block[0]).is_some(), "the grid has 2^32 threads");
    require!(block == [threads.unwrap_or(block[0]), 1, 1], "the block is not the kernel's");
    let fits = dynamic_shared.map_or(shared == 0, |most| (1..=most).contains(&shared));
    require!(fits, "{shared} bytes of shared memory are not what the kernel takes");
    let read = |(index, &size): (usize, &usize)| {
        let mut word = [0; 8];
        unsafe { (*parameters.add(index)).copy_to(word.as_mut_ptr(), size) };
        u64::from_le_bytes(word)
    };
    let work = Work::Kernel {
        launched: Instant::now(),
        name: name.clone(),
        arguments: parameter_sizes.iter().enumerate().map(read).collect(),
    };
    queues.push(stream, work);
}

/// A copy of pageable memory holds the driver until the stream gets to it.
fn copy(stream: usize, work: Work) {
    let queues = &mut state().queues;
    let is_kernel = |work: &Work| matches!(work, Work::Kernel { .. } | Work::Wait(_));
    require!(!queues.stream(stream).queued.iter().any(is_kernel), "the copy would wait inside the driver");
    queues.push(stream, work);
}

export! {
    cuModuleLoadDataEx(module: *mut usize, image: *const c_char, count: u32, options: &[u32; 3], values: &[usize; 3]) {
        require!(count == 3 && *options == [5, 6, 13], "only the error log and line tables are known");
        let ptx = CStr::from_ptr(image).to_str().unwrap();
        require!(number_after(ptx, ".target sm_") <= Some(setting("MOCK_CAPABILITY", 90) as u32), "the PTX is too new");
        if setting("MOCK_PTX", 1) == 0 {
            let log = c"ptxas fatal: the assembler's log";
            require!(values[1] > log.count_bytes(), "the log has no room");
            log.as_ptr().copy_to(values[0] as *mut c_char, log.count_bytes() + 1);
            return Err(218);
        }
        *module = load(Some(ptx.into()));
    }
    hipModuleLoadData(module: *mut usize, image: &[u8; 20]) {
        require!(image.starts_with(b"\x7fELF") && image[18] == 224, "it is not an AMD code object");
        *module = load(None);
    }
    cuModuleGetFunction | hipModuleGetFunction(function: *mut usize, module: usize, entry: *const c_char) {
        let mut state = state();
        state.require_no_waiting_kernel();
        *function = state.new_handle();
        let (gpu, ptx) = &state.queues.modules[&module];
        let loaded = Function::new(*gpu, CStr::from_ptr(entry).to_str().unwrap(), ptx.as_deref());
        state.queues.functions.insert(*function, loaded);
    }
    cuFuncSetAttribute(function: usize, attribute: u32, value: u32) {
        require!(attribute == 8, "only the most dynamic shared memory is known");
        state().queues.functions.get_mut(&function).unwrap().dynamic_shared = Some(value);
    }
    cuOccupancyMaxActiveBlocksPerMultiprocessor
    | hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int, function: usize, threads: u32, _shared: usize
    ) {
        require!(state().queues.functions[&function].threads.is_none_or(|own| own == threads), "another block size");
        *blocks = BLOCKS_PER_MULTIPROCESSOR;
    }
    cuLaunchKernel | hipModuleLaunchKernel(
        function: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize,
        parameters: *const *const u8, extra: usize
    ) {
        require!(extra == 0, "parameters are given twice");
        launch(function, [x, y, z], [bx, by, bz], shared, stream, parameters);
    }
    cuLaunchCooperativeKernel | hipModuleLaunchCooperativeKernel(
        function: usize, x: u32, y: u32, z: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: usize,
        parameters: *const *const u8
    ) {
        require!(x * y * z <= (BLOCKS_PER_MULTIPROCESSOR * MULTIPROCESSORS) as u32, "the blocks do not fit at once");
        launch(function, [x, y, z], [bx, by, bz], shared, stream, parameters);
    }

    cuStreamCreate | hipStreamCreateWithFlags(stream: *mut usize, flags: u32) {
        require!(flags == 1, "the stream must not synchronise with the null stream");
        let mut state = state();
        state.require_no_waiting_kernel();
        *stream = state.new_handle();
        state.queues.streams.insert(*stream, Stream { gpu: bound(), queued: VecDeque::new(), captured: None });
    }
    cuStreamDestroy_v2(stream: usize) {
        let mut state = state();
        state.require_no_waiting_kernel();
        require!(state.queues.stream(stream).queued.is_empty(), "its work would outlive the memory");
        state.queues.streams.remove(&stream);
    }
    cuStreamQuery | hipStreamQuery(stream: usize) { state().is_idle(stream).then_some(()).ok_or(NOT_READY)? }
    cuStreamSynchronize | hipStreamSynchronize(stream: usize) { block_until(|state| state.is_idle(stream)) }
    cuCtxSynchronize() { state().require_no_waiting_kernel() }
    cuStreamIsCapturing | hipStreamIsCapturing(stream: usize, status: *mut u32) {
        *status = state().queues.stream(stream).captured.is_some().into();
    }
    cuStreamBeginCapture_v2(stream: usize, _mode: u32) { state().queues.stream(stream).captured = Some(Vec::new()) }
    cuStreamEndCapture(stream: usize, graph: *mut *mut Vec<Work>) {
        *graph = Box::into_raw(Box::new(state().queues.stream(stream).captured.take().unwrap()));
    }
    cuGraphLaunch(graph: *mut Vec<Work>, stream: usize) {
        state().queues.stream(stream).queued.extend(*Box::from_raw(graph));
    }

    cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to: *mut u8, address: u64, length: usize, stream: usize) {
        copy(stream, Work::Read { address, to, length });
    }
    cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(address: u64, from: *const u8, length: usize, stream: usize) {
        copy(stream, Work::Write { address, from, length });
    }
    cuMemsetD8Async | hipMemsetD8Async(address: u64, byte: u8, length: usize, stream: usize) {
        state().queues.push(stream, Work::Fill { address, byte, length });
    }

    cuEventCreate | hipEventCreateWithFlags(event: *mut usize, flags: u32) {
        let mut state = state();
        *event = state.new_handle();
        state.queues.events.insert(*event, Event { gpu: bound(), is_timed: flags & 2 == 0, reached: None });
    }
    cuEventDestroy_v2 | hipEventDestroy(event: usize) {
        require!(state().queues.events.remove(&event).is_some(), "the event is not alive");
    }
    cuEventRecord | hipEventRecord(event: usize, stream: usize) {
        let (queues, moment) = (&mut state().queues, Moment::default());
        require!(queues.stream(stream).captured.is_none(), "the event would become part of the graph");
        require!(queues.events[&event].gpu == bound(), "the event is another context's");
        queues.events.get_mut(&event).unwrap().reached = Some(moment.clone());
        queues.push(stream, Work::Record(moment));
    }
    cuStreamWaitEvent | hipStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require!(flags == 0, "the flags must be 0");
        let queues = &mut state().queues;
        if let Some(moment) = queues.events[&event].reached.clone() {
            queues.push(stream, Work::Wait(moment));
        }
    }
    cuEventQuery | hipEventQuery(event: usize) {
        let mut state = state();
        state.advance();
        state.queues.moment(event).get().ok_or(NOT_READY)?;
    }
    cuEventSynchronize | hipEventSynchronize(event: usize) {
        block_until(|state| {
            state.advance();
            state.queues.moment(event).get().is_some()
        });
    }
    cuEventElapsedTime | hipEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        let queues = &state().queues;
        require!(queues.events[&start].is_timed && queues.events[&end].is_timed, "an event is not timed");
        let [start, end] = [start, end].map(|event| queues.moment(event).get().copied().ok_or(NOT_READY));
        *milliseconds = (end? - start?).as_secs_f32() * 1e3;
    }
}
