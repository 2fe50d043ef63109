//! Buffers events on their way from the threads that record them to the trace file.
//!
//! Each thread has its own buffer. A background thread flushes all buffers ten times a second, so a rank that is killed
//! loses little. A thread that fills its buffer flushes it too, so memory is bounded.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::RecvTimeoutError::Timeout;
use std::time::Duration;
use std::{io, mem, thread};

use iris_base::Worker;
use iris_ir::instrument::Sample;
use parking_lot::Mutex;

use super::annotation::Annotation;
use super::arrows;
use super::export::Exporter;
use super::file::TraceFile;
use crate::log::{self, Level, Module, Origin};

const MAX_BUFFERED_EVENTS: usize = 16_384;
const FLUSH_PERIOD: Duration = Duration::from_millis(100);

/// Times are those of [`iris_base::monotonic_ns`], which all processes of a host share.
pub(crate) enum Event {
    Begin { at: u64, annotation: Annotation },
    End { at: u64 },
    Mark { at: u64, name: &'static str, key: &'static str, value: serde_json::Value },
    Kernel(KernelEvent),
}

/// A remote operation or a wait inside a kernel.
pub(crate) struct KernelEvent {
    pub sample: Sample<'static>,
    pub kernel: &'static str,
    pub program: [u32; 3],
    /// The rank whose heap was accessed, and the offset in that heap.
    pub target: Option<(usize, u64)>,
}

pub(super) struct ThreadBuffer {
    /// Threads are numbered from one within the process.
    pub id: u32,
    pub name: String,
    events: Mutex<Vec<(Origin, Event)>>,
}

struct Output {
    /// The last file is the current one. The others stay open, so that a later world can add to them.
    files: Vec<(TraceFile, Exporter)>,
    /// Whether events go to the current file.
    is_active: bool,
    /// Whether any world traced at annotation level 1, so that the files may need arrows.
    was_detailed: bool,
    /// An empty vector to swap with a thread's, so that recording seldom allocates.
    spare: Vec<(Origin, Event)>,
}

static BUFFERS: Mutex<Vec<Arc<ThreadBuffer>>> = Mutex::new(Vec::new());
static OUTPUT: Mutex<Output> =
    Mutex::new(Output { files: Vec::new(), is_active: false, was_detailed: false, spare: Vec::new() });

thread_local! {
    static BUFFER: Arc<ThreadBuffer> = {
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        let name = thread::current().name().unwrap_or("host").into();
        let buffer = ThreadBuffer { id: NEXT_ID.fetch_add(1, Relaxed), name, events: Mutex::default() };
        BUFFERS.lock().push_mut(buffer.into()).clone()
    };
}

pub(crate) fn record(origin: Origin, event: Event) {
    let is_full = BUFFER.try_with(|buffer| {
        let mut events = buffer.events.lock();
        events.push((origin, event));
        events.len() >= MAX_BUFFERED_EVENTS
    });
    if is_full == Ok(true) {
        flush();
    }
}

/// Writes what this process has recorded to the trace file, which is then complete JSON.
///
/// Iris does this ten times a second, after an error, when a context is dropped and when the process exits.
pub fn flush() {
    let outcome = OUTPUT.lock().flush();
    if let Err(error) = outcome {
        log::warn!(Origin::UNKNOWN, Timeline, "the timeline ends here: {error}");
    }
}

/// Sends later events to the file at `path`, or discards them if there is none.
pub(super) fn set_file(path: Option<&Path>, is_detailed: bool) -> Result<(), log::Error> {
    flush();
    let mut output = OUTPUT.lock();
    if let Some(path) = path {
        let file = match output.files.iter().position(|(file, _)| file.is_at(path)) {
            Some(known) => output.files.remove(known),
            None => {
                let file = TraceFile::open(path)?;
                if output.files.is_empty() {
                    start_flushing().map_err(log::Error::unwritable("IRIS_TRACE", path))?;
                }
                (file, Exporter::default())
            }
        };
        output.files.push(file);
        output.was_detailed |= is_detailed;
    }
    output.is_active = path.is_some();
    Ok(())
}

/// Names this process's host in the trace, and adds `offset` to later events' times to match the first host's clock.
pub fn set_host(name: &str, offset: i64) {
    if let Some((_, exporter)) = OUTPUT.lock().files.last_mut() {
        exporter.host = Some((name.into(), offset));
    }
}

/// Appends whole lines of another host's trace.
pub fn append(lines: &[u8]) -> Result<(), log::Error> {
    let output = OUTPUT.lock();
    output.files.last().filter(|_| output.is_active).map_or(Ok(()), |(file, _)| file.append(lines))
}

impl Output {
    /// Empties every buffer. After a failed write, all later events are discarded.
    fn flush(&mut self) -> Result<(), log::Error> {
        let buffers: Vec<_> = {
            let mut buffers = BUFFERS.lock();
            // A buffer that only the list holds belongs to a thread that has ended, so this is its last flush.
            let ended: Vec<_> = buffers.extract_if(.., |buffer| Arc::strong_count(buffer) == 1).collect();
            buffers.iter().cloned().chain(ended).collect()
        };
        let mut outcome = Ok(());
        for buffer in buffers {
            mem::swap(&mut *buffer.events.lock(), &mut self.spare);
            if let Some((file, exporter)) =
                self.files.last_mut().filter(|_| self.is_active && !self.spare.is_empty())
            {
                outcome = file.append(exporter.lines(&buffer, &self.spare));
                self.is_active = outcome.is_ok();
            }
            self.spare.clear();
        }
        outcome
    }
}

/// Starts the background thread, and has the process finish its files when it exits.
fn start_flushing() -> io::Result<()> {
    let flusher: Worker = Worker::spawn("iris-timeline".into(), |stop| {
        while stop.recv_timeout(FLUSH_PERIOD) == Err(Timeout) {
            flush();
        }
    })?;
    // The thread runs until the process exits, because the files stay open that long.
    mem::forget(flusher);
    // SAFETY: the function takes no arguments, and uses only statics.
    unsafe { libc::atexit(finish) };
    Ok(())
}

/// Flushes, and leaves the job of each file. A job's last process adds the arrows.
extern "C" fn finish() {
    let mut output = OUTPUT.lock();
    let mut outcome = output.flush();
    for (file, _) in &output.files {
        // An empty append repairs a file that a killed rank left in the middle of a write.
        let repaired = file.append(&[]);
        let needs_arrows = file.leave().map(|was_last| was_last && output.was_detailed);
        let left = needs_arrows.and_then(|needs| if needs { arrows::add_to(file) } else { Ok(()) });
        // An inactive output may have failed before, and that failure has been reported.
        if output.is_active {
            outcome = outcome.and(left).and(repaired);
        }
    }
    // The background thread must not start a write that the exit would cut short.
    output.is_active = false;
    if let Err(error) = outcome {
        // Not `log::warn!`: a subscriber may need thread-local values, which are gone by now.
        let message = format_args!("the timeline is incomplete: {error}");
        log::write(Level::WARN, Module::Timeline, Origin::UNKNOWN, message);
    }
}
