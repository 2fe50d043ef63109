//! Runs a kernel's function as rustc compiled it.

pub(crate) mod history;
pub(crate) mod spin;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use iris_ir::abi::Environment;
use iris_ir::ir::{Cause, Location};

use self::spin::SpinLines;
use crate::kernel::{Launch, Supply, panic_message, unwind};
use crate::race::{Actor, Running};

thread_local! {
    static PROGRAM: Cell<Option<Program>> = const { Cell::new(None) };
    static FAULT: RefCell<Option<ReferenceFault>> = const { RefCell::new(None) };
}

/// A fault on the reference device. It has no site in the IR, because Rust's own panics are faults too.
#[derive(Clone, Debug)]
pub struct ReferenceFault {
    pub cause: Cause,
    pub details: [u64; 2],
    pub location: Location,
}

/// The program that this thread runs.
#[derive(Clone, Copy)]
pub(crate) struct Program {
    environment: *const Environment,
    actor: *const Actor<'static>,
    /// Tells this call of [`Launch::run_reference`] from every other. It is never zero.
    pub run: u64,
    pub kernel: &'static str,
    pub spins: &'static [SpinLines],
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
        // SAFETY: `run_reference` borrows it for as long as the program is current, and a `Program` is never kept.
        unsafe { &*self.environment }
    }

    /// What tells the race checker of the program's accesses.
    pub fn actor(&self) -> Actor<'_> {
        // SAFETY: as for the environment.
        unsafe { *self.actor }
    }
}

impl Launch<'_> {
    /// Runs `programs` of the grid as rustc compiled the function, up to the first that faults.
    ///
    /// # Safety
    /// The arguments' memory must be mapped in this process, and `environment` must describe it. The thread needs
    /// [`STACK_BYTES`](crate::kernel::STACK_BYTES) of stack.
    pub unsafe fn run_reference(
        &self,
        environment: &Environment,
        running: &Running<'_>,
        mut programs: Range<u64>,
    ) -> Result<(), ReferenceFault> {
        static RUNS: AtomicU64 = AtomicU64::new(1);
        let (Self { kernel, grid, args, .. }, run) = (*self, RUNS.fetch_add(1, Relaxed));
        let [width, height, _] = grid.map(u64::from);
        programs.try_for_each(|number| {
            let id =
                [number % width, number / width % height, number / width / height].map(|index| index as u32);
            let actor = running.actor(number);
            let actor = std::ptr::from_ref(&actor).cast();
            PROGRAM.set(Some(Program {
                environment,
                actor,
                run,
                kernel: &kernel.ir.name,
                spins: &kernel.spins,
                id,
                grid,
            }));
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                (kernel.definition.function)(&mut Supply::launched(args))
            }));
            PROGRAM.set(None);
            if let Some(fault) = FAULT.take() {
                return Err(fault);
            }
            // The panic hook has printed the exact line; the payload does not hold it.
            outcome.map(|()| running.actor(number).finish()).map_err(|payload| {
                running.actor(number).fault();
                ReferenceFault {
                    cause: Cause::Assertion(panic_message(&*payload)),
                    details: [0; 2],
                    location: kernel.ir.locations[0].clone(),
                }
            })
        })
    }
}

/// Records a fault at `caller`, unless there is one already, and carries on. Outside a kernel it panics.
pub fn report(cause: Cause, details: [u64; 2], caller: &panic::Location<'_>) {
    assert!(PROGRAM.get().is_some(), "{} at {caller}", cause.describe(details));
    let location = Location { file: caller.file().into(), line: caller.line() };
    FAULT.with_borrow_mut(|fault| {
        if fault.is_none() {
            Program::current().actor().fault();
            *fault = Some(ReferenceFault { cause, details, location });
        }
    });
}

/// Records a fault at the caller's line, and ends the program.
#[track_caller]
pub fn leave(cause: Cause, details: [u64; 2]) -> ! {
    leave_from(cause, details, panic::Location::caller())
}

/// As [`leave`], at the line of `caller`.
pub(crate) fn leave_from(cause: Cause, details: [u64; 2], caller: &panic::Location<'_>) -> ! {
    let message = cause.describe(details);
    report(cause, details, caller);
    unwind(message)
}

/// Ends the program if one of its lanes has faulted.
pub(crate) fn leave_if_faulted() {
    if let Some(message) =
        FAULT.with_borrow(|fault| fault.as_ref().map(|fault| fault.cause.describe(fault.details)))
    {
        unwind(message);
    }
}
