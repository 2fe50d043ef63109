//! Signals and waits. A wait takes the signal that it waited for, so none is left over for a later launch.

use std::panic::Location;
use std::sync::atomic::Ordering;

use iris_compiler::host::Backoff;
use iris_ir::ir::{Cause, Description, Op};
use iris_macros::{iris_fn, primitive};

use super::check::check;
use super::markers::{Plain, Readable, Translatable, Writable};
use super::memory::{Address, note_read};
use super::operators::holds;
use super::{AtomicInteger, Comparison, Operand, Place, Rank, Release, Scope, Symmetric, View, atomic, put};
use crate::reference::{self, Program};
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

impl Signals {
    /// Each slot has two cache lines to itself, so that waiting on one does not slow its neighbours.
    pub const WORDS_PER_SLOT: usize = 16;

    /// `words` must start as zeros on every rank.
    pub fn new(words: Symmetric<u64>) -> Self {
        Self { data: words }
    }
}

#[iris_fn]
impl Signals {
    /// The number of slots.
    #[track_caller]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(self) -> usize {
        self.data.len / Self::WORDS_PER_SLOT
    }

    /// One slot. A slot out of range faults.
    #[track_caller]
    pub fn at(self, slot: usize) -> Signal {
        check(slot >= self.len(), slot, self.len(), Cause::SignalOutOfRange);
        Signal {
            data: View {
                data: self.data.data.offset::<u64>(slot * Self::WORDS_PER_SLOT),
                len: 1,
                ..self.data
            },
        }
    }
}

/// Adds `count` to `peer`'s signal. Whoever takes it sees all that this program has written.
#[iris_fn]
#[track_caller]
pub fn signal_add(signal: Signal, count: u64, peer: Rank) {
    let word = signal.data.at(0).on(peer);
    word.site.require_atomics("signal_add");
    atomic(word).ordering(Release).fetch_add(count);
}

/// Sets `peer`'s signal, in place of anything not taken yet. Whoever takes it sees all that this program has written.
#[iris_fn]
#[track_caller]
pub fn signal_set(signal: Signal, value: u64, peer: Rank) {
    let word = signal.data.at(0).on(peer);
    // The owner takes a signal by compare-and-swap, which such a link does not make atomic with this store.
    word.site.require_atomics("signal_set");
    atomic(word).store(value);
}

/// [`put()`], then adds one to `peer`'s signal.
#[iris_fn]
#[track_caller]
pub fn put_signal<V: Operand, From>(
    src: Place<V, From, impl Readable, impl Operand<Element = usize>>,
    dst: Place<V, impl Translatable, impl Writable, impl Operand<Element = usize>>,
    signal: Signal,
    peer: Rank,
) {
    put(src, dst, peer);
    signal_add(signal, 1, peer);
}

/// Waits until this rank's signal has reached `count`, and takes that much from it. What has come early for a later
/// wait stays. Past the deadline, the program faults.
#[iris_fn]
#[track_caller]
pub fn wait(signal: Signal, count: u64) {
    take(signal, count, Deadline::Usual);
}

/// As [`wait`], for a signal that may take any time, such as a server's next request. There is no deadline and no
/// warning. The wait still ends if the world fails.
#[iris_fn]
#[track_caller]
pub fn wait_without_deadline(signal: Signal, count: u64) {
    take(signal, count, Deadline::None);
}

#[iris_fn]
#[track_caller]
fn take(signal: Signal, count: u64, #[comptime] deadline: Deadline) {
    let word = signal.data.at(0);
    loop {
        let seen = poll(word.site.address(), count, Comparison::Ge, deadline);
        if atomic(word).take(seen, seen - count) == seen {
            break;
        }
    }
}

/// Waits until this rank's signal compares so with `value`. Takes and gives all of it, which leaves zero. Past the
/// deadline, the program faults.
#[iris_fn]
#[track_caller]
pub fn wait_until(signal: Signal, #[comptime] comparison: Comparison, value: u64) -> u64 {
    let word = signal.data.at(0);
    loop {
        let seen = watch(word, comparison, value);
        if atomic(word).compare_exchange(seen, 0) == seen {
            break seen;
        }
    }
}

/// Waits until an element compares so with `value`, acquires, and gives what it saw. Past the deadline, the program
/// faults.
///
/// It takes nothing, so any number of programs can watch one flag, and telling one launch's flag from the next is
/// up to the kernel: compare with a round number.
#[iris_fn]
#[track_caller]
pub fn watch<T: AtomicInteger, Home>(
    place: Place<T, Home, Plain>,
    #[comptime] comparison: Comparison,
    value: T,
) -> T {
    poll(place.site.address(), value, comparison, Deadline::Usual)
}

/// As [`watch`], with no deadline and no warning. The wait still ends if the world fails.
#[iris_fn]
#[track_caller]
pub fn watch_without_deadline<T: AtomicInteger, Home>(
    place: Place<T, Home, Plain>,
    #[comptime] comparison: Comparison,
    value: T,
) -> T {
    poll(place.site.address(), value, comparison, Deadline::None)
}

/// Whether a wait gives up at `IRIS_TIMEOUT`, and what it then says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Deadline {
    Usual,
    /// The usual deadline, with a message of the wait's own.
    Described(Description),
    None,
}

impl Deadline {
    fn cause(self) -> Cause {
        match self {
            Self::Usual => Cause::Timeout,
            Self::Described(description) => Cause::DescribedTimeout(description),
            Self::None => Cause::WaitAborted,
        }
    }
}

#[primitive]
#[track_caller]
pub(super) fn poll<T: AtomicInteger>(address: Address, value: T, until: Comparison, deadline: Deadline) -> T {
    staged!(|recorder, address, value| {
        let timeout = recorder.builder.fault_site(deadline.cause());
        let op = Op::Wait { address: address.data, until, value: value.data, scope: Scope::System, timeout };
        recorder.builder.value(op, T::SCALAR)
    });
    let (cell, mut seen) = (address.mapped().of_lane::<T, bool, usize>(&0, 0), value);
    let (program, caller) = (Program::current(), Location::caller());
    let load = || cell.load(Ordering::Acquire) as u64;
    let satisfies = |raw: u64| holds(until, T::from_raw(raw.into()), value);
    let is_done = || {
        seen = T::from_raw(load().into());
        let element = (cell.address as u64, cell.bytes as u64);
        let ended =
            holds(until, seen, value).then(|| program.actor().end_wait(element, &load, &satisfies, caller));
        ended.flatten().map(|raw| seen = T::from_raw(raw.into())).is_some()
    };
    let backoff = Backoff::new(deadline != Deadline::None);
    // SAFETY: a running program's environment points at its rank's status.
    if !unsafe { backoff.wait_until(program.environment(), is_done) } {
        reference::leave(deadline.cause(), [seen, value].map(|word| word.to_raw() as u64));
    }
    note_read(&seen);
    seen
}
