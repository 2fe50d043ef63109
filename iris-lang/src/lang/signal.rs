//! Signals and waits. A wait takes the signal that it waited for, so none is left over for a later launch.

use iris_ir::ir::{Cause, Quorum, Until};
use iris_macros::builtin;

use super::check::check;
use super::markers::{LoadOrdering, Plain, Readable, Translatable, Writable};
use super::poll::{Deadline, Wait, poll};
use super::{
    AtomicInteger, Broadcast, Comparison, Element, Operand, Place, Rank, Release, Symmetric, Tile, View,
    atomic, put,
};
use crate::stage::record;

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
        let seen = poll(word, count, comptime!(Wait { deadline, ..Wait::new(Comparison::Ge) }));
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
    poll(place, value, comptime!(Wait::new(comparison)))
}

/// As [`watch`], with no deadline and no warning. The wait still ends if the world fails.
#[builtin]
pub fn watch_without_deadline<T: AtomicInteger, Home>(
    place: Place<T, Home, Plain>,
    #[comptime] comparison: Comparison,
    value: T,
) -> T {
    poll(place, value, comptime!(Wait { deadline: Deadline::None, ..Wait::new(comparison) }))
}

/// Waits until an element, or each live lane of a tile, passes the test `until` against `value`, and returns what it
/// read. With [`Acquire`](super::Acquire) it acquires, once for all the lanes. With [`Relaxed`](super::Relaxed) it orders
/// no other memory. Past the deadline, the program faults.
///
/// All the lanes are polled at once, so waiting for many flags takes no longer than for one. A lane may be read again
/// after it has passed, so it must keep passing until the wait is over.
#[builtin]
pub fn watch_all<V: Operand<Element: AtomicInteger>, Home, Order: LoadOrdering>(
    place: Place<V, Home, Plain, impl Operand<Element = usize>>,
    #[comptime] until: Until,
    value: impl Broadcast<V>,
    _: Order,
) -> V {
    poll(place, value, comptime!(Wait::new(until).ordered(Order::ORDERING)))
}

/// As [`watch_all`], but one live lane that passes is enough. Test the result to learn which lanes did. Only those have
/// been acquired.
#[builtin]
pub fn watch_any<T: AtomicInteger, const R: usize, const C: usize, Home, Order: LoadOrdering>(
    place: Place<Tile<T, R, C>, Home, Plain, impl Operand<Element = usize>>,
    #[comptime] until: Until,
    value: impl Broadcast<Tile<T, R, C>>,
    _: Order,
) -> Tile<T, R, C> {
    poll(place, value, comptime!(Wait { quorum: Quorum::Any, ..Wait::new(until).ordered(Order::ORDERING) }))
}
