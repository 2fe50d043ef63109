//! Holds events between the threads that make them and the trace file.
//!
//! Each thread has a buffer of its own. A background thread empties them ten times a second, so a rank that is
//! killed loses little, and a thread that fills its buffer empties it itself, so memory is bounded.

use std::ffi::c_int;
use std::mem;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use iris_ir::instrument::Operation;
use iris_ir::ir::Location;

use super::annotation::Annotation;
use super::export::Exporter;
use super::file::TraceFile;
use super::{AnnotationLevel, arrows};
use crate::log::{self, Level, Module, Origin};

const BUFFER_EVENTS: usize = 16_384;
const EXPORT_PERIOD: Duration = Duration::from_millis(100);

/// Times are those of [`now`].
pub enum Event {
    Begin { at: u64, annotation: Annotation },
    End { at: u64 },
    Error { at: u64, message: String },
    Dropped { at: u64, count: u64 },
    Device(DeviceEvent),
}

/// A remote operation or a wait inside a kernel.
pub struct DeviceEvent {
    pub start: u64,
    pub end: u64,
    pub operation: Operation,
    pub kernel: &'static str,
    pub location: &'static Location,
    pub program: [u32; 3],
    /// The rank whose heap was accessed, and the offset in it.
    pub place: Option<(usize, u64)>,
    pub bytes: u64,
    /// What a signal left in its slot, or what a wait saw there.
    pub value: Option<u64>,
}

/// Nanoseconds on the one clock that all processes of a host share.
pub fn now() -> u64 {
    iris_base::monotonic_ns()
}

pub(super) struct Buffer {
    /// Counted from one within the process.
    pub thread: u32,
    pub thread_name: Option<String>,
    events: Mutex<Vec<(Origin, Event)>>,
}

struct Output {
    /// The last is the one in use. The others stay open, so that a later world adds to them.
    files: Vec<(TraceFile, Exporter)>,
    active: bool,
    was_detailed: bool,
    spare: Vec<(Origin, Event)>,
}

static BUFFERS: Mutex<Vec<Arc<Buffer>>> = Mutex::new(Vec::new());
static OUTPUT: Mutex<Output> =
    Mutex::new(Output { files: Vec::new(), active: false, was_detailed: false, spare: Vec::new() });

thread_local! {
    static BUFFER: Arc<Buffer> = {
        static THREADS: AtomicU32 = AtomicU32::new(1);
        let buffer = Arc::new(Buffer {
            thread: THREADS.fetch_add(1, Relaxed),
            thread_name: thread::current().name().map(Into::into),
            events: Mutex::default(),
        });
        lock(&BUFFERS).push(Arc::clone(&buffer));
        buffer
    };
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn record(origin: Origin, event: Event) {
    let full = BUFFER.try_with(|buffer| {
        let mut events = lock(&buffer.events);
        events.push((origin, event));
        events.len() >= BUFFER_EVENTS
    });
    if full == Ok(true) {
        flush();
    }
}

/// Writes what this process has recorded to the trace file, which is then complete JSON.
///
/// Iris does this ten times a second, after an error, when a context is dropped and when the process exits.
pub fn flush() {
    let failure = lock(&OUTPUT).flush().err();
    if let Some(error) = failure {
        log::warn!(Origin::UNKNOWN, Timeline, "the timeline ends here: {error}");
    }
}

/// Sends events to `path` from now on, or nowhere.
pub(super) fn direct_to(path: Option<&Path>, level: AnnotationLevel) -> Result<(), log::Error> {
    flush();
    let mut output = lock(&OUTPUT);
    let Some(path) = path else {
        output.active = false;
        return Ok(());
    };
    let unwritable = log::Error::unwritable("IRIS_TRACE", path);
    let file = match output.files.iter().position(|(file, _)| file.is_at(path)) {
        Some(known) => output.files.remove(known),
        None => {
            let file = TraceFile::open(path)?;
            if output.files.is_empty() {
                keep_flushing().map_err(&unwritable)?;
            }
            (file, Exporter::default())
        }
    };
    output.files.push(file);
    output.active = true;
    output.was_detailed |= level == AnnotationLevel::Detailed;
    Ok(())
}

/// Puts this process's later events in the time of another host, whose clock is `offset` ahead.
pub fn set_host(name: &str, offset: i64) {
    if let Some((_, exporter)) = lock(&OUTPUT).files.last_mut() {
        exporter.host = Some((name.into(), offset));
    }
}

/// Adds whole lines of another host's trace.
pub fn append(lines: &[u8]) -> Result<(), log::Error> {
    let output = lock(&OUTPUT);
    let Some((file, _)) = output.files.last().filter(|_| output.active) else { return Ok(()) };
    file.append(lines).map_err(log::Error::unwritable("IRIS_TRACE", &file.path))
}

impl Output {
    fn flush(&mut self) -> Result<(), log::Error> {
        let mut target = self.files.last_mut().filter(|_| self.active);
        let mut written = Ok(());
        // A buffer that only the list holds belongs to a thread that has ended, and is emptied for the last time.
        let buffers: Vec<_> = {
            let mut buffers = lock(&BUFFERS);
            let ended: Vec<_> = buffers.extract_if(.., |buffer| Arc::strong_count(buffer) == 1).collect();
            buffers.iter().cloned().chain(ended).collect()
        };
        for buffer in buffers {
            mem::swap(&mut *lock(&buffer.events), &mut self.spare);
            if let (Some((file, exporter)), Ok(()), false) = (&mut target, &written, self.spare.is_empty()) {
                let lines = exporter.lines(&buffer, &self.spare);
                written = file.append(lines).map_err(log::Error::unwritable("IRIS_TRACE", &file.path));
            }
            self.spare.clear();
        }
        self.active &= written.is_ok();
        written
    }
}

/// Leaves the job's file. The last process to do so adds the arrows.
fn finish_file(file: &TraceFile, has_signals: bool) -> std::io::Result<()> {
    // Mends a file that a killed rank left in the middle of a write.
    let mended = file.append(&[]);
    if file.leave()? && has_signals {
        arrows::add_to(file)?;
    }
    mended
}

fn keep_flushing() -> std::io::Result<()> {
    unsafe extern "C" {
        safe fn atexit(callback: extern "C" fn()) -> c_int;
    }

    extern "C" fn finish() {
        let mut output = lock(&OUTPUT);
        let mut outcome = output.flush();
        for (file, _) in &output.files {
            let finished = finish_file(file, output.was_detailed);
            // A file that is no longer in use may have failed before, and that has been reported.
            if output.active {
                outcome = outcome.and(finished.map_err(log::Error::unwritable("IRIS_TRACE", &file.path)));
            }
        }
        // The background thread must not start a write that the exit would cut short.
        output.active = false;
        if let Err(error) = outcome {
            // Not `log::warn`: a subscriber may need thread-local values, which are gone by now.
            let message = format_args!("the timeline is incomplete: {error}");
            log::write(Level::WARN, Module::Timeline, Origin::UNKNOWN, message);
        }
    }

    thread::Builder::new().name("iris-timeline".into()).spawn(|| {
        loop {
            thread::sleep(EXPORT_PERIOD);
            flush();
        }
    })?;
    atexit(finish);
    Ok(())
}
