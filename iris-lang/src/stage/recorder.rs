//! The state of the kernel that this thread is staging.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe, Location};

use iris_ir::ir::{self, Builder, Value, ViewParams};

use super::Node;
use super::control::Construct;
use super::for_loop::CountedLoop;
use super::frame::{Activation, Call};
use super::origin::Origin;
use crate::reference::panic_message;
use crate::reference::spin::SpinLines;
pub(crate) use crate::reference::unwind as refuse;

/// The most values, constructs and calls that staging one kernel may record.
const MAX_KERNEL_SIZE: usize = 250_000;

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
    /// False inside `comptime!`, too. It has no destructor, so exit handlers can still read it.
    static IS_STAGING: Cell<bool> = const { Cell::new(false) };
}

/// Builds the IR of one kernel. The other files of this module add its methods, one kind of construct each.
pub struct Recorder {
    pub(crate) builder: Builder,
    /// Which log lines and probes the kernel gets.
    pub(crate) log_variant: u32,
    /// Whether the kernel's programs wait for each other.
    pub(crate) needs_cooperation: bool,
    /// The kernel's own arguments, until its twin takes them.
    pub(crate) arguments: Option<Vec<Node>>,
    /// The views and matrices among those arguments.
    pub(crate) views: Vec<ViewParams>,
    /// The twins that are running, the innermost last.
    pub(super) activations: Vec<Activation>,
    /// The calls that have been announced and not made yet, the next one last.
    pub(super) calls: Vec<&'static Call>,
    /// The open scopes, branches and loops, the innermost last.
    pub(super) constructs: Vec<Construct>,
    pub(super) counted_loops: Vec<CountedLoop>,
    pub(crate) spins: Vec<SpinLines>,
    /// How many twins have been entered.
    pub(super) entries: u32,
    /// The latest version that any variable was given.
    pub(super) versions: u64,
    pub(super) origin_lists: Vec<Vec<Origin>>,
    /// The operands of each minimum of two lane counts, by its result.
    pub(super) minima: HashMap<Value, [Value; 2]>,
    /// The accumulator of each `dot`, by its result.
    pub(crate) accumulators: HashMap<Value, Value>,
    /// The `usize` values that cannot have wrapped below zero.
    pub(super) non_negative: HashSet<Value>,
}

impl Recorder {
    /// Refuses a kernel that has grown too large. Every call and construct checks, since they are what can multiply
    /// code.
    pub(super) fn check_size(&self) {
        let kernel = &self.builder.kernel;
        if kernel.values.len() + kernel.labels as usize + self.entries as usize > MAX_KERNEL_SIZE {
            refuse(format!(
                "the kernel has more than {MAX_KERNEL_SIZE} operations, with its calls inlined and its \
                 `comptime!` loops unrolled; write a plain loop, which is compiled once"
            ));
        }
    }
}

/// Records what `call_kernel` does. An error has the last line that was reached, and the cause.
pub(crate) fn record_kernel(
    builder: Builder,
    log_variant: u32,
    call_kernel: impl FnOnce(),
) -> Result<Recorder, (ir::Location, String)> {
    RECORDER.set(Some(Recorder {
        builder,
        log_variant,
        needs_cooperation: false,
        arguments: Some(Vec::new()),
        views: Vec::new(),
        activations: Vec::new(),
        calls: Vec::new(),
        constructs: Vec::new(),
        counted_loops: Vec::new(),
        spins: Vec::new(),
        entries: 0,
        versions: 0,
        origin_lists: Vec::new(),
        minima: HashMap::new(),
        accumulators: HashMap::new(),
        non_negative: HashSet::new(),
    }));
    let _staging = StagingGuard(IS_STAGING.replace(true));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        call_kernel();
        with_recorder(|recorder| recorder.builder.kernel.check_bounds())
            .unwrap_or_else(|cause| refuse(cause));
    }));
    let recorder = RECORDER.take().expect("nothing else removes the recorder");
    let location = recorder.builder.kernel.locations[recorder.builder.location.index()].clone();
    outcome.map(|()| recorder).map_err(|payload| (location, panic_message(&*payload)))
}

#[inline]
pub(crate) fn is_staging() -> bool {
    IS_STAGING.get()
}

/// Runs `work` on the recorder. What it records is attributed to the line that was recorded last.
pub(crate) fn with_recorder<T>(work: impl FnOnce(&mut Recorder) -> T) -> T {
    RECORDER.with_borrow_mut(|recorder| {
        work(recorder.as_mut().filter(|_| is_staging()).expect("only a twin that is being staged calls this"))
    })
}

/// Runs `work` on the recorder. What it records is attributed to the caller's line.
#[track_caller]
pub(crate) fn record_at_caller<T>(work: impl FnOnce(&mut Recorder) -> T) -> T {
    let caller = Location::caller();
    with_recorder(|recorder| {
        recorder.builder.locate(caller.file(), caller.line());
        work(recorder)
    })
}

/// What `comptime!` expands to. Any device function that `work` calls runs as plain Rust.
pub fn on_host<T>(work: impl FnOnce() -> T) -> T {
    let _paused = StagingGuard::pause();
    work()
}

/// Restores [`IS_STAGING`] when dropped.
struct StagingGuard(bool);

impl StagingGuard {
    #[inline(never)]
    fn pause() -> Self {
        Self(IS_STAGING.replace(false))
    }
}

impl Drop for StagingGuard {
    #[inline(never)]
    fn drop(&mut self) {
        IS_STAGING.set(self.0);
    }
}
