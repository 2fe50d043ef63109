//! Atomic operations and fences.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::atomic as native;

use half::{bf16, f16};
use iris_ir::ir::{AtomicOp, Op, Ordering, Value};
use iris_macros::{iris_fn, primitive};

use super::markers::{Form, Plain};
use super::math::{greater, lesser};
use super::memory::{Address, live_in, note_read};
use super::operand::{edges, with_history};
use super::place::Site;
use super::sealed::Bits;
use super::{Broadcast, Integer, Number, Operand, Place, Scope};
use crate::race::{self, Effect};
use crate::reference::history::History;
use crate::reference::spin;
use crate::reference::{self, Program};
use crate::stage::{IntoNode, Lanes, Node, Recorder, staged};

/// Atomic operations on each live lane of `place`, which may be on another rank. Unless told otherwise they
/// acquire and release, at [`Scope::System`], which is right between ranks.
///
/// A release covers every earlier access of the whole program, and an acquire every later one.
///
/// Between GPUs whose link does not carry atomics, every operation but `load` and `store` faults.
#[iris_fn]
pub fn atomic<V: Operand<Element: AtomicNumber>, Home, Offsets: Operand<Element = usize>>(
    place: Place<V, Home, Plain, Offsets>,
) -> Atomic<V, AcqRel, Offsets> {
    Atomic { site: place.site, scope: Scope::System, ordering: PhantomData }
}

/// What [`atomic()`] gives. Each update returns what was there before it.
#[derive(Clone, Copy)]
#[must_use = "nothing happens until one of its operations is called"]
pub struct Atomic<V: Operand, Order = AcqRel, Offsets = usize> {
    site: Site<V, Offsets>,
    scope: Scope,
    ordering: PhantomData<Order>,
}

#[iris_fn]
impl<V: Operand<Element: AtomicNumber>, Order: MemoryOrdering, Offsets: Operand<Element = usize>>
    Atomic<V, Order, Offsets>
{
    /// Sets the ordering: [`Relaxed`], [`Acquire`], [`Release`] or [`AcqRel`].
    pub fn ordering<New: MemoryOrdering>(self, _: New) -> Atomic<V, New, Offsets> {
        Atomic { site: self.site, scope: self.scope, ordering: PhantomData }
    }

    /// Narrows whom the operation synchronises with.
    pub fn scope(self, #[comptime] scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Adds. Integers wrap.
    #[track_caller]
    pub fn fetch_add(self, value: impl Broadcast<V>) -> V {
        self.site.require_atomics("fetch_add");
        self.apply(value, value, Update::Add, Order::ORDERING)
    }

    #[track_caller]
    fn apply(
        self,
        first: impl Broadcast<V>,
        second: impl Broadcast<V>,
        update: Update,
        ordering: Ordering,
    ) -> V {
        let selection = self.site.selection(live_in(live_in(self.site.mask, first), second));
        update_lanes(
            self.site.address(),
            self.site.offsets,
            selection,
            first,
            second,
            (update, ordering, self.scope),
        )
    }
}

#[iris_fn]
impl Atomic<u64> {
    /// Lowers a signal that was `seen` to be `rest`. It gives `seen` if it did.
    #[track_caller]
    pub(super) fn take(self, seen: u64, rest: u64) -> u64 {
        self.apply(seen, rest, Update::Take, Ordering::AcqRel)
    }
}

macro_rules! integer_operations {
    ($($(#[$doc:meta])* $method:ident $update:ident)*) => {
        #[iris_fn]
        impl<V: Operand<Element: AtomicInteger>, Order: MemoryOrdering, Offsets: Operand<Element = usize>> Atomic<V, Order, Offsets> {
            /// Reads. With the default ordering it acquires.
            #[track_caller]
            pub fn load(self) -> V
            where
                Order: LoadOrdering,
            {
                self.apply(V::Element::ZERO, V::Element::ZERO, Update::Load, Order::LOAD)
            }

            /// Writes. With the default ordering it releases.
            #[track_caller]
            pub fn store(self, value: impl Broadcast<V>)
            where
                Order: StoreOrdering,
            {
                self.apply(value, value, Update::Store, Order::STORE);
            }

            /// Writes `new` where `expected` is found, which is where the result equals `expected`.
            #[doc(alias = "cas")]
            #[track_caller]
            pub fn compare_exchange(self, expected: impl Broadcast<V>, new: impl Broadcast<V>) -> V {
                self.site.require_atomics("compare_exchange");
                self.apply(expected, new, Update::CompareExchange, Order::ORDERING)
            }

            $(
                $(#[$doc])*
                #[track_caller]
                pub fn $method(self, value: impl Broadcast<V>) -> V {
                    self.site.require_atomics(comptime!(stringify!($method)));
                    self.apply(value, value, Update::$update, Order::ORDERING)
                }
            )*
        }
    };
}

integer_operations! {
    /// Subtracts, wrapping.
    fetch_sub Sub
    /// Bitwise and.
    fetch_and And
    /// Bitwise or.
    fetch_or Or
    /// Bitwise exclusive or.
    fetch_xor Xor
    /// Keeps the lesser.
    fetch_min Min
    /// Keeps the greater.
    fetch_max Max
    /// Writes.
    #[doc(alias = "exchange")]
    swap Exchange
}

/// Orders this program's accesses around its relaxed atomic operations, for everyone in `scope`.
#[primitive]
#[track_caller]
pub fn fence<Order: FenceOrdering>(_: Order, scope: Scope) {
    staged!(|recorder| {
        record_release(recorder, Order::ORDERING);
        recorder.builder.effect(Op::Fence { ordering: Order::ORDERING, scope });
    });
    check_release(Order::ORDERING);
    native::fence(native::Ordering::SeqCst);
    Program::current().actor().fence(Order::ORDERING, scope);
}

/// A program that has faulted releases nothing: whoever acquired it would take wrong data for right.
fn record_release(recorder: &mut Recorder, ordering: Ordering) {
    if ordering.releases() {
        recorder.builder.effect(Op::LeaveIfFaulted);
    }
}

/// As [`record_release`], on the reference device.
fn check_release(ordering: Ordering) {
    if ordering.releases() {
        reference::leave_if_faulted();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Update {
    Load,
    Store,
    Add,
    Sub,
    And,
    Or,
    Xor,
    Min,
    Max,
    Exchange,
    CompareExchange,
    /// A compare-and-swap that lowers a signal. The reference device needs only enough there, not the same value.
    Take,
}

impl Update {
    fn op(self, first: Value, second: Value) -> AtomicOp {
        match self {
            Self::Load => AtomicOp::Load,
            Self::Store => AtomicOp::Store(first),
            Self::Add => AtomicOp::Add(first),
            Self::Sub => AtomicOp::Sub(first),
            Self::And => AtomicOp::And(first),
            Self::Or => AtomicOp::Or(first),
            Self::Xor => AtomicOp::Xor(first),
            Self::Min => AtomicOp::Min(first),
            Self::Max => AtomicOp::Max(first),
            Self::Exchange => AtomicOp::Exchange(first),
            Self::CompareExchange | Self::Take => AtomicOp::CompareExchange { expected: first, new: second },
        }
    }

    /// The bits that take the place of `old`.
    fn result<T: Number>(self, old: T, first: T, second: T) -> u128 {
        let (old_bits, bits) = (old.to_raw(), first.to_raw());
        match self {
            Self::Load => old_bits,
            Self::Store | Self::Exchange => bits,
            Self::Add if T::SCALAR.is_float() => (old + first).to_raw(),
            Self::Add => old_bits.wrapping_add(bits),
            Self::Sub => old_bits.wrapping_sub(bits),
            Self::And => old_bits & bits,
            Self::Or => old_bits | bits,
            Self::Xor => old_bits ^ bits,
            Self::Min => lesser(old, first).to_raw(),
            Self::Max => greater(old, first).to_raw(),
            Self::CompareExchange => if old == first { second } else { old }.to_raw(),
            Self::Take => old_bits.checked_sub(bits - second.to_raw()).unwrap_or(old_bits),
        }
    }

    /// Whether it finds `old` and so writes nothing.
    fn misses<T: Number>(self, old: T, first: T, second: T) -> bool {
        match self {
            Self::CompareExchange => old != first,
            Self::Take => old.to_raw() < first.to_raw() - second.to_raw(),
            _ => false,
        }
    }

    fn effect(self) -> Effect {
        match self {
            Self::Load => Effect::Load,
            Self::Store => Effect::Store,
            _ => Effect::Update,
        }
    }
}

#[primitive]
#[track_caller]
fn update_lanes<V: Operand<Element: Number>, O: Operand<Element = usize>>(
    base: Address,
    offsets: O,
    selection: V::Mask,
    first: impl Broadcast<V>,
    second: impl Broadcast<V>,
    (update, ordering, scope): (Update, Ordering, Scope),
) -> V {
    staged!(|recorder, base, offsets, selection, first, second| {
        let extent = recorder.loaded(selection);
        let (access, ty) = recorder.access(V::ELEMENT, base, offsets, extent);
        record_release(recorder, ordering);
        let op = Op::Atomic { access, op: update.op(first.data, second.data), ordering, scope };
        match update {
            Update::Store => {
                recorder.builder.effect(op);
                Node::Known
            }
            _ => Lanes { data: recorder.builder.value(op, ty), extent }.into_node(recorder),
        }
    });
    check_release(ordering);
    let atomic = race::Atomic { effect: update.effect(), ordering, scope };
    let (program, base, caller) = (Program::current(), base.mapped(), Location::caller());
    if update == Update::Load && V::Mask::SHAPE.is_none() {
        let cell = base.of_lane::<V::Element, V::Mask, O>(&offsets, 0);
        let (element, load) =
            ((cell.address as u64, cell.bytes as u64), || cell.load(native::Ordering::SeqCst) as u64);
        let next = |last| program.actor().load_next(atomic, element, &load, last, caller);
        if let Some(raw) = spin::poll_with(caller, cell.address, next) {
            spin::note_read(caller, &|| raw);
            return V::from_lanes(|_| Some(Bits::from_raw(raw.into())));
        }
    }
    let old = program.actor().atomic(atomic, caller, |updates| {
        V::from_lanes(|lane| {
            let (first, second) =
                (first.lane(lane)?, second.lane(lane).filter(|_| selection.lane(lane) == Some(true))?);
            let cell = base.of_lane::<V::Element, V::Mask, O>(&offsets, lane);
            let old = Bits::from_raw(match update {
                Update::Load => cell.load(native::Ordering::SeqCst),
                _ => cell.update(&|old| update.result(Bits::from_raw(old), first, second)),
            });
            if update.misses(old, first, second) {
                updates.missed.add(cell.address, cell.bytes);
                return Some(old);
            }
            updates.made.add(cell.address, cell.bytes);
            if update == Update::Take {
                updates.took((first.to_raw() - second.to_raw()) as u64);
                return Some(first);
            }
            if V::Mask::SHAPE.is_none() {
                updates.changed(old.to_raw() as u64, cell.load(native::Ordering::SeqCst) as u64);
            }
            Some(old)
        })
    });
    note_read(&old);
    with_history(old, |history| *history = History::loaded(edges(&selection)))
}

/// A type with atomic addition: a 32- or 64-bit integer, or any float.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no atomic operations",
    note = "32- and 64-bit integers and floats have"
)]
pub trait AtomicNumber: Number {}

/// A type with every atomic operation: a 32- or 64-bit integer.
#[diagnostic::on_unimplemented(
    message = "this needs a 32- or 64-bit integer, not `{Self}`",
    note = "floats have only `fetch_add`"
)]
pub trait AtomicInteger: AtomicNumber + Integer {}

macro_rules! implement {
    ($($marker:ident for $($ty:ty),*;)*) => {$($(impl $marker for $ty {})*)*};
}

implement! {
    AtomicNumber for i32, i64, isize, u32, u64, usize, f16, bf16, f32, f64;
    AtomicInteger for i32, i64, isize, u32, u64, usize;
    LoadOrdering for Relaxed, Acquire, AcqRel;
    StoreOrdering for Relaxed, Release, AcqRel;
    FenceOrdering for Acquire, Release, AcqRel;
}

/// [`Relaxed`], [`Acquire`], [`Release`] or [`AcqRel`]. They are types so that a wrong one is a compile error.
pub trait MemoryOrdering: Copy {
    #[doc(hidden)]
    const ORDERING: Ordering;
    #[doc(hidden)]
    const LOAD: Ordering;
    #[doc(hidden)]
    const STORE: Ordering;
}

/// An ordering that a load can have.
#[diagnostic::on_unimplemented(message = "a load cannot release")]
pub trait LoadOrdering: MemoryOrdering {}

/// An ordering that a store can have.
#[diagnostic::on_unimplemented(message = "a store cannot acquire")]
pub trait StoreOrdering: MemoryOrdering {}

/// An ordering that a fence can have.
#[diagnostic::on_unimplemented(message = "a fence must acquire, release or both")]
pub trait FenceOrdering: MemoryOrdering {}

macro_rules! orderings {
    ($($(#[$doc:meta])* $name:ident: $load:ident, $store:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        impl MemoryOrdering for $name {
            const ORDERING: Ordering = Ordering::$name;
            const LOAD: Ordering = Ordering::$load;
            const STORE: Ordering = Ordering::$store;
        }
    )*};
}

orderings! {
    /// Atomic, but orders nothing else.
    Relaxed: Relaxed, Relaxed;
    /// Later accesses see what was written before the release that this one reads from.
    Acquire: Acquire, Relaxed;
    /// Earlier accesses are seen by whoever acquires this one.
    Release: Relaxed, Release;
    /// Both, as far as the operation reads and writes. The default.
    AcqRel: Acquire, Release;
}
