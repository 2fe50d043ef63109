//! Signals and waits. A wait takes the signal that it waited for, so none is left over for a later launch.

use std::panic::Location;
use std::sync::atomic::Ordering;

use iris_compiler::host::Backoff;
use iris_ir::ir::{Cause, Description, Op};
use iris_macros::{builtin, primitive};

use super::check::check;
use super::lanewise::output;
use super::markers::{Plain, Readable, Translatable, Writable};
use super::memory::AnyPlace;
use super::operators::{CompareFn, holds};
use super::{
    AtomicInteger, Comparison, Element, Operand, Place, Rank, Release, Scope, Symmetric, View, atomic, put,
};
use crate::reference::{self, AnyOperand, Program, spin};
use crate::stage::{record, staged};

/// Counters in the symmetric heap that ranks raise for each other. `Context::signals` allocates them, as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Signals {
    data: Symmetric<u64>,
}

/// One of [`Signals`].
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    data: Symmetric<u64>,
}

record!([] Signals { data });
record!([] Signal { data });

/// Each signal has two cache lines to itself, so that waiting on one does not slow its neighbours.
pub const WORDS_PER_SIGNAL: usize = 16;

/// The signals in `words`, which must start as zeros on every rank.
#[inline]
pub fn signals(words: Symmetric<u64>) -> Signals {
    Signals { data: words }
}

#[builtin]
impl Signals {
    /// The number of slots.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(self) -> usize {
        self.data.len / WORDS_PER_SIGNAL
    }

    /// One slot. A slot out of range faults.
    pub fn at(self, slot: usize) -> Signal {
        check(slot >= self.len(), slot, self.len(), Cause::SignalOutOfRange);
        let data = self.data.data.offset(slot * WORDS_PER_SIGNAL, u64::SCALAR);
        Signal { data: View { data, len: 1, ..self.data } }
    }
}

/// Adds `count` to `peer`'s signal. Whoever takes it sees all that this program has written.
#[builtin]
pub fn signal_add(signal: Signal, count: u64, peer: Rank) {
    let word = signal.data.at(0).on(peer);
    word.window.base.require_atomics("signal_add");
    atomic(word).ordering(Release).fetch_add(count);
}

/// Sets `peer`'s signal, in place of anything not taken yet. Whoever takes it sees all that this program has written.
#[builtin]
pub fn signal_set(signal: Signal, value: u64, peer: Rank) {
    let word = signal.data.at(0).on(peer);
    // The owner takes a signal by compare-and-swap. Over a link without atomics, that could race with this store.
    word.window.base.require_atomics("signal_set");
    atomic(word).store(value);
}

/// [`put()`], then adds one to `peer`'s signal.
#[builtin]
pub fn put_signal<V: Operand, From>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, impl Translatable, impl Writable, impl Operand<Element = usize>>,
    signal: Signal,
    peer: Rank,
) {
    put(src, dst, peer);
    signal_add(signal, 1, peer);
}

/// Waits until this rank's signal has reached `count`, and subtracts `count` from it. Any surplus stays for a later
/// wait. Past the deadline, the program faults.
#[builtin]
pub fn wait(signal: Signal, count: u64) {
    take(signal, count, Deadline::Usual);
}

/// As [`wait`], for a signal that may take any time, such as a server's next request. There is no deadline and no
/// warning. The wait still ends if the world fails.
#[builtin]
pub fn wait_without_deadline(signal: Signal, count: u64) {
    take(signal, count, Deadline::None);
}

#[builtin]
fn take(signal: Signal, count: u64, #[comptime] deadline: Deadline) {
    let word = signal.data.at(0);
    loop {
        let seen = poll(word, count, Comparison::Ge, deadline);
        if atomic(word).take(seen, seen - count) == seen {
            break;
        }
    }
}

/// Waits until `comparison` holds between this rank's signal and `value`. Returns the signal and resets it to zero.
/// Past the deadline, the program faults.
#[builtin]
pub fn wait_until(signal: Signal, #[comptime] comparison: Comparison, value: u64) -> u64 {
    let word = signal.data.at(0);
    loop {
        let seen = watch(word, comparison, value);
        if atomic(word).compare_exchange(seen, 0) == seen {
            break seen;
        }
    }
}

/// Waits until `comparison` holds between an element and `value`, acquires, and returns the element. Past the
/// deadline, the program faults.
///
/// It does not change the element, so any number of programs can watch one flag. The kernel must tell one launch's
/// flag from the next, for example by comparing with a round number.
#[builtin]
pub fn watch<T: AtomicInteger, Home>(
    place: Place<T, Home, Plain>,
    #[comptime] comparison: Comparison,
    value: T,
) -> T {
    poll(place, value, comparison, Deadline::Usual)
}

/// As [`watch`], with no deadline and no warning. The wait still ends if the world fails.
#[builtin]
pub fn watch_without_deadline<T: AtomicInteger, Home>(
    place: Place<T, Home, Plain>,
    #[comptime] comparison: Comparison,
    value: T,
) -> T {
    poll(place, value, comparison, Deadline::None)
}

/// Whether a wait faults after `IRIS_TIMEOUT`, and with which message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Deadline {
    Usual,
    /// The usual deadline, with a message of the wait's own.
    Described(Description),
    None,
}

#[primitive]
pub(super) fn poll<T: AtomicInteger, Home>(
    place: Place<T, Home>,
    value: T,
    until: Comparison,
    deadline: Deadline,
) -> T {
    output!(poll_element(place.erased(), &value, until, deadline, holds::<T>))
}

#[track_caller]
fn poll_element(
    seen: &mut dyn AnyOperand,
    place: AnyPlace<'_>,
    value: &dyn AnyOperand,
    until: Comparison,
    deadline: Deadline,
    holds: CompareFn,
) {
    let cause = || match deadline {
        Deadline::Usual => Cause::Timeout,
        Deadline::Described(description) => Cause::DescribedTimeout(description),
        Deadline::None => Cause::WaitAborted,
    };
    staged!(|recorder, place, value| {
        let (address, timeout) = (place.address(recorder), recorder.builder.fault_site(cause()));
        let op = Op::Wait { address, until, value: value.data, scope: Scope::System, timeout };
        recorder.builder.value(op, place.element)
    });
    let (cell, value) = (place.cells()(0), value.lane(0).unwrap_or_default());
    let (program, caller) = (Program::current(), Location::caller());
    let (load, element) = (|| cell.load(Ordering::Acquire) as u64, (cell.address as u64, cell.bytes as u64));
    let satisfies = |bits: u64| holds(until, bits.into(), value);
    let is_done = || {
        let newest = load();
        let ended = satisfies(newest)
            .then(|| program.observer().end_wait(element, &load, &satisfies, caller))
            .flatten();
        seen.set_lane(0, Some(ended.unwrap_or(newest).into()));
        ended.is_some()
    };
    let backoff = Backoff::new(deadline != Deadline::None);
    // SAFETY: a running program's environment points at its rank's status.
    if !unsafe { backoff.wait_until(program.environment(), is_done) } {
        reference::exit_with_fault(cause(), [seen.lane(0).unwrap_or_default() as u64, value as u64]);
    }
    spin::note_read(seen);
}
