//! Atomic operations and fences.

use std::marker::PhantomData;
use std::panic::Location;
use std::sync::atomic as native;

use half::{bf16, f16};
use iris_ir::ir::{AtomicOp, Op, Ordering, Value};
use iris_macros::{builtin, primitive};
use iris_race::Effect;

use super::lanewise::output;
use super::markers::{Local, Plain};
use super::math::{greater, lesser};
use super::memory::AnyPlace;
use super::{Broadcast, Integer, Number, Operand, Place, Scope};
use crate::reference::{self, AnyOperand, History, Program, spin};
use crate::stage::{Node, Recorder, Staged, staged};

/// Atomic operations on each live lane of `place`, which may be on another rank. By default they
/// acquire and release at [`Scope::System`], which is the scope that synchronises ranks.
///
/// A release covers every earlier access of the whole program, and an acquire every later one.
///
/// Between GPUs whose link does not carry atomics, every operation but `load` and `store` faults.
#[builtin]
pub fn atomic<V: Operand<Element: AtomicNumber>, Home, Offsets: Operand<Element = usize>>(
    place: Place<V, Home, Plain, Offsets>,
) -> Atomic<V, AcqRel, Offsets> {
    let window = place.window;
    Atomic { place: place.with_window(window), scope: Scope::System, ordering: PhantomData }
}

/// The result of [`atomic()`]. Each update returns the value that was there before.
#[derive(Clone, Copy)]
#[must_use = "nothing happens until one of its operations is called"]
pub struct Atomic<V: Operand, Order = AcqRel, Offsets = usize> {
    place: Place<V, Local, Plain, Offsets>,
    scope: Scope,
    ordering: PhantomData<Order>,
}

#[builtin]
impl<V: Operand<Element: AtomicNumber>, Order: MemoryOrdering, Offsets: Operand<Element = usize>>
    Atomic<V, Order, Offsets>
{
    /// Sets the ordering: [`Relaxed`], [`Acquire`], [`Release`] or [`AcqRel`].
    pub fn ordering<New: MemoryOrdering>(self, _: New) -> Atomic<V, New, Offsets> {
        Atomic { place: self.place, scope: self.scope, ordering: PhantomData }
    }

    /// Narrows the set of programs that the operation synchronises with.
    pub fn scope(self, #[comptime] scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Adds. Integers wrap.
    pub fn fetch_add(self, value: impl Broadcast<V>) -> V {
        self.place.window.base.require_atomics("fetch_add");
        self.apply(value, value, Update::Add, Order::ORDERING)
    }

    fn apply(
        self,
        first: impl Broadcast<V>,
        second: impl Broadcast<V>,
        update: Update,
        order: Ordering,
    ) -> V {
        update_place(self.place, first, second, (update, order, self.scope))
    }
}

#[builtin]
impl Atomic<u64> {
    /// Lowers a signal from the value that was `seen` to `rest`. Returns `seen` on success.
    pub(super) fn take(self, seen: u64, rest: u64) -> u64 {
        self.apply(seen, rest, Update::Take, Ordering::AcqRel)
    }
}

macro_rules! integer_operations {
    ($($(#[$doc:meta])* $method:ident $update:ident)*) => {
        #[builtin]
        impl<V: Operand<Element: AtomicInteger>, Order: MemoryOrdering, Offsets: Operand<Element = usize>> Atomic<V, Order, Offsets> {
            /// Reads. With the default ordering it acquires.
            pub fn load(self) -> V
            where
                Order: LoadOrdering,
            {
                self.apply(V::Element::ZERO, V::Element::ZERO, Update::Load, Order::ORDERING)
            }

            /// Writes. With the default ordering it releases.
            pub fn store(self, value: impl Broadcast<V>)
            where
                Order: StoreOrdering,
            {
                self.apply(value, value, Update::Store, Order::ORDERING);
            }

            /// Writes `new` where `expected` is found, which is where the result equals `expected`.
            #[doc(alias = "cas")]
            pub fn compare_exchange(self, expected: impl Broadcast<V>, new: impl Broadcast<V>) -> V {
                self.place.window.base.require_atomics("compare_exchange");
                self.apply(expected, new, Update::CompareExchange, Order::ORDERING)
            }

            $(
                $(#[$doc])*
                pub fn $method(self, value: impl Broadcast<V>) -> V {
                    self.place.window.base.require_atomics(comptime!(stringify!($method)));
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
pub fn fence<Order: FenceOrdering>(_: Order, scope: Scope) {
    let ordering = Order::ORDERING;
    staged!(|recorder| {
        record_release(recorder, ordering);
        recorder.builder.effect(Op::Fence { ordering, scope });
    });
    check_release(ordering);
    native::fence(native::Ordering::SeqCst);
    Program::current().observer().fence(ordering, scope);
}

/// Ends a program that has faulted before it releases anything. Its peers would otherwise acquire incomplete data.
fn record_release(recorder: &mut Recorder, ordering: Ordering) {
    if ordering.releases() {
        recorder.builder.effect(Op::LeaveIfFaulted);
    }
}

/// As [`record_release`], on the reference device.
fn check_release(ordering: Ordering) {
    if ordering.releases() {
        reference::exit_if_faulted();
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
    /// A compare-and-swap that lowers a signal. On the reference device it succeeds whenever enough is left.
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

    /// The bits that replace the element `old`, or `None` if a compare-and-swap fails.
    fn apply<T: Number>(self, old: u128, first: u128, second: u128) -> Option<u128> {
        let (old_value, value) = (T::from_raw(old), T::from_raw(first));
        match self {
            Self::Load => Some(old),
            Self::Store | Self::Exchange => Some(first),
            Self::Add if T::SCALAR.is_float() => Some((old_value + value).to_raw()),
            Self::Add => Some(old.wrapping_add(first)),
            Self::Sub => Some(old.wrapping_sub(first)),
            Self::And => Some(old & first),
            Self::Or => Some(old | first),
            Self::Xor => Some(old ^ first),
            Self::Min => Some(lesser(old_value, value).to_raw()),
            Self::Max => Some(greater(old_value, value).to_raw()),
            Self::CompareExchange => (old_value == value).then_some(second),
            Self::Take => old.checked_sub(first - second),
        }
    }
}

#[primitive]
fn update_place<V: Operand<Element: Number>, Offsets: Operand>(
    place: Place<V, Local, Plain, Offsets>,
    first: impl Broadcast<V>,
    second: impl Broadcast<V>,
    operation: (Update, Ordering, Scope),
) -> V {
    output!(update_lanes(place.erased(), [&first, &second], operation, Update::apply::<V::Element>))
}

#[track_caller]
fn update_lanes(
    result: &mut dyn AnyOperand,
    place: AnyPlace<'_>,
    operands @ [first, second]: [&dyn AnyOperand; 2],
    (update, ordering, scope): (Update, Ordering, Scope),
    apply: fn(Update, u128, u128, u128) -> Option<u128>,
) {
    // The default ordering only acquires in a load, and only releases in a store.
    let ordering = match (update, ordering) {
        (Update::Load, Ordering::AcqRel) => Ordering::Acquire,
        (Update::Store, Ordering::AcqRel) => Ordering::Release,
        _ => ordering,
    };
    staged!(|recorder, place, first, second| {
        let live = recorder.intersect(&[place.mask.extent, first.extent, second.extent]);
        let (selection, base) = (place.select(recorder, live), place.address(recorder));
        let extent = recorder.loaded(selection);
        let (access, ty) = place.access(recorder, base, extent);
        record_release(recorder, ordering);
        let op = Op::Atomic { access, op: update.op(first.data, second.data), ordering, scope };
        if update == Update::Store {
            recorder.builder.effect(op);
            return Node::Known;
        }
        Staged { data: recorder.builder.value(op, ty), extent }
    });
    let selection = place.select(&operands);
    check_release(ordering);
    let effect = match update {
        Update::Load => Effect::Load,
        Update::Store => Effect::Store,
        _ => Effect::Update,
    };
    let (atomic, is_scalar) = (iris_race::Atomic { effect, ordering, scope }, !result.is_tile());
    let (program, cell_of, caller) = (Program::current(), place.cells(), Location::caller());
    if update == Update::Load && is_scalar {
        let cell = cell_of(0);
        let element = (cell.address as u64, cell.bytes as u64);
        let load = || cell.load(native::Ordering::SeqCst) as u64;
        let next = |last| program.observer().load_next(atomic, element, &load, last, caller);
        if let Some(bits) = spin::poll_with(caller, cell.address, next) {
            result.set_lane(0, Some(bits.into()));
            return spin::note_read(result);
        }
    }
    program.observer().atomic(atomic, caller, |updates| {
        result.set_lanes(|lane| {
            selection.lanes[lane].filter(|&is_selected| is_selected)?;
            let (cell, first, second) = (cell_of(lane), first.lane(lane)?, second.lane(lane)?);
            let old = match update {
                Update::Load => cell.load(native::Ordering::SeqCst),
                _ => cell.update(&|old| apply(update, old, first, second).unwrap_or(old)),
            };
            if apply(update, old, first, second).is_none() {
                updates.missed.add(cell.address, cell.bytes);
                return Some(old);
            }
            updates.made.add(cell.address, cell.bytes);
            if update == Update::Take {
                updates.took((first - second) as u64);
                return Some(first);
            }
            if is_scalar {
                updates.changed(old as u64, cell.load(native::Ordering::SeqCst) as u64);
            }
            Some(old)
        });
    });
    spin::note_read(result);
    result.edit_history(|history| *history = History::loaded(selection.edges));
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
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name;

        impl MemoryOrdering for $name {
            const ORDERING: Ordering = Ordering::$name;
        }
    )*};
}

orderings! {
    /// Atomic, but orders nothing else.
    Relaxed
    /// Later accesses see what was written before the release that this one reads from.
    Acquire
    /// Earlier accesses are seen by whoever acquires this one.
    Release
    /// Both, as far as the operation reads and writes. The default.
    AcqRel
}
