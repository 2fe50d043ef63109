//! The state of the kernel that this thread is staging.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe, Location};

use iris_ir::ir::{self, Builder, Value};

use super::control::Construct;
use super::for_loop::Counting;
use super::frame::{Activation, Call};
use super::node::Node;
use super::origin::Origin;
use crate::kernel::{panic_message, unwind};
use crate::reference::spin::SpinLines;

/// The most values, constructs and calls that staging one kernel may record.
const MAX_KERNEL_SIZE: usize = 250_000;

thread_local! {
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

pub struct Recorder {
    pub(crate) builder: Builder,
    /// The [`log::variant`](crate::log::variant) that is being staged.
    pub(crate) log_variant: u32,
    /// Whether the kernel's programs wait for each other.
    pub(crate) needs_cooperation: bool,
    /// The kernel's own arguments, until its twin takes them.
    pub(super) arguments: Option<Vec<Node>>,
    pub(super) activations: Vec<Activation>,
    /// The calls that have been announced and not made yet, the next one last.
    pub(super) calls: Vec<&'static Call>,
    pub(super) constructs: Vec<Construct>,
    pub(super) countings: Vec<Counting>,
    pub(super) spins: Vec<SpinLines>,
    /// How many twins have been entered.
    pub(super) entries: u32,
    /// How many versions of variables there have been.
    pub(super) versions: u64,
    pub(super) origin_lists: Vec<Vec<Origin>>,
    /// The operands of each minimum of two counts of lanes.
    pub(super) minima: HashMap<Value, [Value; 2]>,
    /// The accumulator of each `dot`, by its result.
    pub(crate) accumulators: HashMap<Value, Value>,
    /// The numbers that cannot have wrapped below zero.
    pub(super) counts: HashSet<Value>,
}

impl Recorder {
    /// Only calls and unrolled loops let a kernel outgrow its source, so each of them comes here.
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

pub(crate) struct Staged {
    pub ir: ir::Kernel,
    pub needs_cooperation: bool,
    pub spins: Vec<SpinLines>,
}

/// Records what `call_kernel` does. An error gives the last line that was reached, and the cause.
pub(crate) fn record_kernel(
    builder: Builder,
    log_variant: u32,
    call_kernel: impl FnOnce(),
) -> Result<Staged, (ir::Location, String)> {
    RECORDER.set(Some(Recorder {
        builder,
        log_variant,
        needs_cooperation: false,
        arguments: Some(Vec::new()),
        activations: Vec::new(),
        calls: Vec::new(),
        constructs: Vec::new(),
        countings: Vec::new(),
        spins: Vec::new(),
        entries: 0,
        versions: 0,
        origin_lists: Vec::new(),
        minima: HashMap::new(),
        accumulators: HashMap::new(),
        counts: HashSet::new(),
    }));
    let outcome = panic::catch_unwind(AssertUnwindSafe(call_kernel));
    let Recorder { builder, needs_cooperation, spins, .. } =
        RECORDER.take().expect("`on_host` puts the recorder back");
    match outcome {
        Ok(()) => Ok(Staged { ir: builder.finish(), needs_cooperation, spins }),
        Err(payload) => {
            Err((builder.kernel.locations[builder.location.index()].clone(), panic_message(&*payload)))
        }
    }
}

/// Ends the staging with an error.
pub(crate) fn refuse(cause: String) -> ! {
    unwind(cause)
}

pub(crate) fn is_staging() -> bool {
    RECORDER.with_borrow(Option::is_some)
}

/// Runs `work` on the recorder, if the thread is staging.
pub(crate) fn try_recorder<T>(work: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
    // Handlers that run at exit use ranks too, after the thread's variables are gone.
    RECORDER.try_with(|recorder| recorder.borrow_mut().as_mut().map(work)).ok()?
}

/// Runs `work` on the recorder. What it records is attributed to the caller's line.
#[track_caller]
pub(crate) fn with_recorder<T>(work: impl FnOnce(&mut Recorder) -> T) -> T {
    let caller = Location::caller();
    quietly(|recorder| {
        recorder.builder.locate(caller.file(), caller.line());
        work(recorder)
    })
}

/// As [`with_recorder`], for bookkeeping that has no line of its own.
pub(super) fn quietly<T>(work: impl FnOnce(&mut Recorder) -> T) -> T {
    try_recorder(work).expect("only a twin calls this, and only while a kernel is staged")
}

/// `comptime!(…)`: any device function that `work` calls runs as plain Rust.
pub fn on_host<T>(work: impl FnOnce() -> T) -> T {
    let _pause = Pause::new();
    work()
}

/// Holds the thread's recorder aside until it is dropped.
struct Pause(Option<Recorder>);

impl Pause {
    fn new() -> Self {
        Self(RECORDER.take())
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        RECORDER.set(self.0.take());
    }
}

/// Adds what `declare` gives to the kernel's own arguments.
pub(crate) fn with_arguments(declare: &dyn Fn(&mut Recorder) -> Node) {
    quietly(|recorder| {
        let node = declare(recorder);
        recorder.arguments.get_or_insert_default().push(node);
    });
}
