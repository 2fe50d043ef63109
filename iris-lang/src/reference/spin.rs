//! Loops that spin, on the reference device. Staging has found their lines, and they end as on the other devices.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic;

use iris_compiler::host::Stall;
use iris_ir::ir::{Cause, Location};

use crate::reference::{self, Program};

thread_local! {
    /// The spins that this thread's program is in, the innermost last.
    static SPINS: RefCell<Vec<Spin>> = const { RefCell::new(Vec::new()) };
}

/// Where one loop that spins is written.
pub(crate) struct SpinLines {
    repeat: Location,
    /// The reads that decide whether it goes on.
    pub reads: Vec<Location>,
    /// Where it takes a signal, which is progress.
    pub takes: Vec<Location>,
}

impl SpinLines {
    pub fn of_loop(repeat: Location) -> Self {
        Self { repeat, reads: Vec::new(), takes: Vec::new() }
    }
}

type Caller = &'static panic::Location<'static>;

struct Spin {
    /// Loops of several instantiations, or of functions that track their caller, can share a line.
    lines: Vec<&'static SpinLines>,
    digest: u64,
    stall: Stall,
    /// What its atomic loads last gave, by address.
    loaded: HashMap<usize, u64>,
}

impl Spin {
    fn reads_at(&self, caller: Caller) -> bool {
        self.lines.iter().any(|lines| lines.reads.iter().any(|line| is_at(line, caller)))
    }
}

fn is_at(line: &Location, caller: Caller) -> bool {
    line.line == caller.line() && line.file == caller.file()
}

/// One run of a `while` or a `loop`. It does nothing unless that spins.
#[doc(hidden)]
pub struct Rounds(Option<Caller>);

impl Rounds {
    #[track_caller]
    pub fn begin() -> Self {
        let (caller, spins) = (panic::Location::caller(), Program::running().map(|program| program.spins));
        let lines: Vec<_> =
            spins.into_iter().flatten().filter(|lines| is_at(&lines.repeat, caller)).collect();
        if lines.is_empty() {
            return Self(None);
        }
        let spin = Spin { lines, digest: 0, stall: Stall::default(), loaded: HashMap::new() };
        SPINS.with_borrow_mut(|spins| spins.push(spin));
        Self(Some(caller))
    }

    /// Starts a round.
    #[inline]
    pub fn count(&self) {
        let Some(caller) = self.0 else { return };
        let program = Program::current();
        let may_go_on = SPINS.with_borrow_mut(|spins| {
            // SAFETY: a running program's environment points at its rank's status.
            spins.last_mut().is_none_or(|spin| unsafe {
                spin.stall.check(std::mem::take(&mut spin.digest), program.environment())
            })
        });
        if !may_go_on {
            reference::leave_from(Cause::Stalled, [0; 2], caller);
        }
    }
}

impl Drop for Rounds {
    fn drop(&mut self) {
        if self.0.is_some() {
            SPINS.with_borrow_mut(Vec::pop);
        }
    }
}

/// An operation at `caller` has read values, whose wrapping sum `digest` gives.
pub(crate) fn note_read(caller: Caller, digest: &dyn Fn() -> u64) {
    SPINS.with_borrow_mut(|spins| {
        for spin in spins.iter_mut().filter(|spin| spin.reads_at(caller)) {
            spin.digest = spin.digest.wrapping_add(digest());
            if spin.lines.iter().any(|lines| lines.takes.iter().any(|line| is_at(line, caller))) {
                spin.stall = Stall::default();
            }
        }
    });
}

/// If a spin polls with the atomic load at `caller`, makes it with `load`, which takes what it last found at `address`.
pub(crate) fn poll_with(
    caller: Caller,
    address: usize,
    load: impl FnOnce(Option<u64>) -> u64,
) -> Option<u64> {
    SPINS.with_borrow_mut(|spins| {
        let loaded = &mut spins.iter_mut().find(|spin| spin.reads_at(caller))?.loaded;
        let value = load(loaded.get(&address).copied());
        loaded.insert(address, value);
        Some(value)
    })
}
