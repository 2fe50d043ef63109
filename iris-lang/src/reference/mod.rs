//! What a kernel's plain function needs when the reference device runs it: its program, and a way to fault.

mod cell;
mod history;
mod operand;
pub(crate) mod spin;
mod update;

use std::any::Any;
use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};

pub(crate) use cell::Cell;
pub(crate) use history::{Axes, History, Marks, Trace, TraceMut, max_each, min_each};
use iris_ir::abi::Environment;
use iris_ir::ir::{self, Cause, Location};
use iris_race::ProgramObserver;
pub(crate) use operand::AnyOperand;
pub(crate) use update::TileSlots;

thread_local! {
    static PROGRAM: std::cell::Cell<Option<Program>> = const { std::cell::Cell::new(None) };
    /// The first fault of this thread's program.
    static FAULT: RefCell<Option<ReferenceFault>> = const { RefCell::new(None) };
}

/// A fault on the reference device. Unlike a compiled kernel's it has no site in the IR, since Rust's panics fault too.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct ReferenceFault {
    pub cause: Cause,
    pub details: [u64; 2],
    pub location: Location,
}

/// The program that this thread runs.
#[derive(Clone, Copy)]
pub(crate) struct Program {
    pub environment: *const Environment,
    pub observer: *const ProgramObserver<'static>,
    /// Identifies the call of `Launch::run_reference`. It is never zero.
    pub run: u64,
    pub kernel: &'static ir::Kernel,
    pub spins: &'static [spin::SpinLines],
    pub id: [u32; 3],
    pub grid: [u32; 3],
}

impl Program {
    pub fn running() -> Option<Self> {
        PROGRAM.get()
    }

    #[track_caller]
    pub fn current() -> Self {
        PROGRAM.get().expect("this function works only inside a kernel, and not in `comptime!`")
    }

    pub fn environment(&self) -> &Environment {
        // SAFETY: it is valid while the program runs, as `run` requires, and nothing keeps a `Program` for longer.
        unsafe { &*self.environment }
    }

    /// The program's connection to the race checker.
    pub fn observer(&self) -> ProgramObserver<'_> {
        // SAFETY: as for the environment.
        unsafe { *self.observer }
    }

    /// Calls `function` as this program.
    ///
    /// # Safety
    /// `environment` and `observer` must be valid during the call.
    pub unsafe fn run(self, function: impl FnOnce()) -> Result<(), ReferenceFault> {
        PROGRAM.set(Some(self));
        let outcome = panic::catch_unwind(AssertUnwindSafe(function));
        PROGRAM.set(None);
        FAULT.take().map_or(Ok(()), Err)?;
        outcome.map(|()| self.observer().finish()).map_err(|payload| {
            self.observer().fault();
            // The payload has no line, so this names the kernel's. The panic hook has printed the exact one.
            let (cause, location) =
                (Cause::Assertion(panic_message(&*payload)), self.kernel.locations[0].clone());
            ReferenceFault { cause, details: [0; 2], location }
        })
    }
}

/// Records a fault at `caller`, unless there is one already. The program continues. Outside a kernel it panics.
pub(crate) fn report(cause: Cause, details: [u64; 2], caller: &panic::Location<'_>) {
    assert!(PROGRAM.get().is_some(), "{} at {caller}", cause.describe(details));
    let location = Location { file: caller.file().into(), line: caller.line() };
    FAULT.with_borrow_mut(|fault| {
        if fault.is_none() {
            Program::current().observer().fault();
            *fault = Some(ReferenceFault { cause, details, location });
        }
    });
}

/// Records a fault at the caller's line, and ends the program.
#[track_caller]
pub(crate) fn exit_with_fault(cause: Cause, details: [u64; 2]) -> ! {
    exit_with_fault_at(cause, details, panic::Location::caller())
}

fn exit_with_fault_at(cause: Cause, details: [u64; 2], caller: &panic::Location<'_>) -> ! {
    let message = cause.describe(details);
    report(cause, details, caller);
    unwind(message)
}

/// Ends the program if one of its lanes has faulted.
pub(crate) fn exit_if_faulted() {
    if let Some(ReferenceFault { cause, details, .. }) = FAULT.with_borrow(Clone::clone) {
        unwind(cause.describe(details));
    }
}

/// Unwinds a twin or a plain function to the `catch_unwind` around it, without printing a panic.
pub(crate) fn unwind(cause: String) -> ! {
    if cfg!(panic = "abort") {
        panic!("{cause}");
    }
    panic::resume_unwind(Box::new(cause))
}

pub(crate) fn panic_message(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic").into()
}
