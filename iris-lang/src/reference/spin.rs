//! The deadline of a loop that spins, on the reference device.
//!
//! `stage/spin.rs` finds these loops in the IR. The plain function is not IR, so it finds them again by their source
//! lines.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic;

use iris_compiler::host::Stall;
use iris_ir::ir::{Cause, Location};

use super::{AnyOperand, Program};

thread_local! {
    /// The spins that this thread's program is in, the innermost last.
    static SPINS: RefCell<Vec<Spin>> = const { RefCell::new(Vec::new()) };
}

/// The source lines of one loop that spins.
pub(crate) struct SpinLines {
    repeat: Location,
    /// The reads that decide whether the loop exits.
    pub reads: Vec<Location>,
    /// The operations that take a signal, which counts as progress.
    pub takes: Vec<Location>,
}

impl SpinLines {
    pub fn new(repeat: Location) -> Self {
        Self { repeat, reads: Vec::new(), takes: Vec::new() }
    }
}

type Caller = &'static panic::Location<'static>;

struct Spin {
    /// Loops of several instantiations, or of functions that track their caller, can share a line.
    lines: Vec<&'static SpinLines>,
    /// The wrapping sum of what this iteration has read.
    digest: u64,
    stall: Stall,
    /// The latest result of each of its atomic loads, by address.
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

/// Guards one run of a `while` or a `loop`. It does nothing unless the loop spins.
pub struct SpinGuard(Option<Caller>);

impl SpinGuard {
    /// Enters the loop on the caller's line.
    #[track_caller]
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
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

    /// Starts an iteration, or faults if the loop has made no progress by its deadline.
    pub fn check(&self) {
        let Some(caller) = self.0 else { return };
        let program = Program::current();
        let may_go_on = SPINS.with_borrow_mut(|spins| {
            // SAFETY: a running program's environment points at its rank's status.
            spins.last_mut().is_none_or(|spin| unsafe {
                spin.stall.check(std::mem::take(&mut spin.digest), program.environment())
            })
        });
        if !may_go_on {
            super::exit_with_fault_at(Cause::Stalled, [0; 2], caller);
        }
    }
}

impl Drop for SpinGuard {
    fn drop(&mut self) {
        if self.0.is_some() {
            SPINS.with_borrow_mut(Vec::pop);
        }
    }
}

/// Adds the `values` that the calling operation has read to the digest of each loop that polls with it.
#[track_caller]
pub(crate) fn note_read(values: &dyn AnyOperand) {
    let caller = panic::Location::caller();
    SPINS.with_borrow_mut(|spins| {
        for spin in spins.iter_mut().filter(|spin| spin.reads_at(caller)) {
            let live = (0..values.lane_count()).filter_map(|lane| values.lane(lane));
            spin.digest = live.fold(spin.digest, |sum, bits| sum.wrapping_add(bits as u64));
            if spin.lines.iter().any(|lines| lines.takes.iter().any(|line| is_at(line, caller))) {
                spin.stall = Stall::default();
            }
        }
    });
}

/// If a loop polls with the atomic load at `caller`, calls `load` with that load's previous result at `address`.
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
