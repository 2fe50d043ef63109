//! How arguments travel from a launch to a kernel: as words, one for each parameter of the IR.

use std::fmt::Debug;
use std::mem::MaybeUninit;
use std::panic::Location;
use std::slice;

use iris_ir::ir::{BinaryOp, Scalar};

use super::grid::Extents;
use super::{Kernel, KernelError, Launch, Queue};
use crate::Result;
use crate::lang::{Element, Rank};
use crate::stage::{Data, Node, Recorder, with_arguments};
use crate::stream::Sequence;

/// The most words of one parameter, which only a [`record!`](super::record) can reach.
const MOST_WORDS: usize = 8;

/// What the host can pass for a kernel parameter of type `P`: a number or a rank for itself, and a reference to a
/// buffer for a view or a matrix.
///
/// Implement it to pass a [`record!`](super::record): bind each of its views from a buffer that `self` borrows.
///
/// # Safety
/// A view is valid only for the launch that it was bound for. So [`bind`](Self::bind) must give `queue` to every
/// `bind` that it calls, and must keep neither their results nor the [`Binding`].
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be passed for a kernel parameter of type `{P}`")]
pub unsafe trait Argument<P>: Debug {
    /// The parameter's value for a launch on `queue`.
    fn bind(&self, queue: &impl Queue, binding: Binding) -> Result<P>;
}

/// Leave to call [`Argument::bind`]. Only a launch can make one, so safe host code never holds a view.
#[derive(Clone, Copy, Debug)]
pub struct Binding(pub(crate) ());

// SAFETY: it holds no view.
#[diagnostic::do_not_recommend]
unsafe impl<T: Element> Argument<T> for T {
    #[inline]
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<T> {
        Ok(*self)
    }
}

// SAFETY: it holds no view.
unsafe impl Argument<Rank> for Rank {
    #[inline]
    fn bind(&self, _: &impl Queue, _: Binding) -> Result<Rank> {
        Ok(*self)
    }
}

/// A type that a kernel can take at run time.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take a `{Self}` at run time",
    note = "it takes numbers, `bool`, `Rank`, views, matrices, `Signals` and `Barrier`; mark anything else `#[comptime]`"
)]
pub trait Parameter: Data {
    fn declare(&self, name: &str, recorder: &mut Recorder) -> Node;
    fn write(self, words: &mut WordWriter<'_>);
    fn read(words: &mut WordReader<'_>) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Parameter for T {
    fn declare(&self, name: &str, recorder: &mut Recorder) -> Node {
        let builder = &mut recorder.builder;
        if size_of::<T>() <= 8 {
            return builder.param(name, T::SCALAR).into();
        }
        let [low, high] = ["low", "high"].map(|half| builder.param(&format!("{name}.{half}"), Scalar::U64));
        let width = builder.constant(64);
        let [low, high, width] = [low, high, width].map(|value| builder.cast(value, T::SCALAR));
        let high = builder.binary(BinaryOp::Shl, high, width);
        builder.binary(BinaryOp::Or, high, low).into()
    }

    #[inline]
    fn write(self, words: &mut WordWriter<'_>) {
        words.push(self.to_raw() as u64);
        if size_of::<T>() > 8 {
            words.push((self.to_raw() >> 64) as u64);
        }
    }

    fn read(words: &mut WordReader<'_>) -> Self {
        let low = u128::from(words.next());
        Self::from_raw(if size_of::<T>() > 8 { u128::from(words.next()) << 64 | low } else { low })
    }
}

#[doc(hidden)]
pub struct WordWriter<'a> {
    words: &'a mut [MaybeUninit<u64>],
    len: &'a mut usize,
}

impl WordWriter<'_> {
    #[inline]
    pub(crate) fn push(&mut self, word: u64) {
        self.words[*self.len].write(word);
        *self.len += 1;
    }
}

#[doc(hidden)]
pub struct WordReader<'a>(slice::Iter<'a, u64>);

impl WordReader<'_> {
    pub(crate) fn next(&mut self) -> u64 {
        self.0.next().copied().unwrap_or_default()
    }
}

/// The methods of a [`Parameter`], so that a type that is not one fails in a single place.
#[doc(hidden)]
pub struct Passing<P> {
    dummy: fn() -> P,
    declare: fn(&P, &str, &mut Recorder) -> Node,
    write: fn(P, &mut WordWriter<'_>),
    read: fn(&mut WordReader<'_>) -> P,
}

#[doc(hidden)]
#[inline(always)]
pub fn passing<P: Parameter>() -> Passing<P> {
    Passing { dummy: P::dummy, declare: P::declare, write: P::write, read: P::read }
}

/// Gives a kernel's function its arguments: those of a launch, or dummies while it is staged.
#[doc(hidden)]
pub struct Supply<'a>(Option<WordReader<'a>>);

impl<'a> Supply<'a> {
    pub(super) const DUMMIES: Self = Self(None);

    pub(super) fn launched(words: &'a [u64]) -> Self {
        Self(Some(WordReader(words.iter())))
    }

    pub fn next<P>(&mut self, passing: Passing<P>, name: &str) -> P {
        if let Some(words) = &mut self.0 {
            return (passing.read)(words);
        }
        let dummy = (passing.dummy)();
        with_arguments(&|recorder| (passing.declare)(&dummy, name, recorder));
        dummy
    }

    pub fn comptime<T>(&mut self, value: T) -> T {
        if self.0.is_none() {
            with_arguments(&|_| Node::Known);
        }
        value
    }
}

/// The arguments of one launch, on the stack.
#[doc(hidden)]
pub struct Words<const PARAMETERS: usize> {
    words: [[MaybeUninit<u64>; MOST_WORDS]; PARAMETERS],
    len: usize,
}

impl<const PARAMETERS: usize> Words<PARAMETERS> {
    pub const EMPTY: Self = Self { words: [[MaybeUninit::uninit(); MOST_WORDS]; PARAMETERS], len: 0 };

    #[inline(always)]
    pub fn push<P>(
        &mut self,
        passing: Passing<P>,
        queue: &impl Queue,
        argument: &impl Argument<P>,
    ) -> Result<()> {
        let value = argument.bind(queue, Binding(())).inspect_err(|_| drop(Sequence::take_joined()))?;
        (passing.write)(value, &mut WordWriter { words: self.words.as_flattened_mut(), len: &mut self.len });
        Ok(())
    }

    /// # Safety
    /// The words must be those of `kernel`'s parameters, in order, bound for `queue`.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn launch(&self, queue: &impl Queue, kernel: &'static Kernel, grid: Extents) -> Result<()> {
        if kernel.needs_cooperation && !grid.is_cooperative && grid.programs().iter().any(|count| *count > 1)
        {
            drop(Sequence::take_joined());
            return Err(KernelError::NotCooperative { kernel: kernel.ir.name.clone() }.into());
        }
        // SAFETY: `WordWriter::push` has written every word below `len`.
        let args = unsafe { self.words.as_flattened()[..self.len].assume_init_ref() };
        let (cooperative, caller) = (grid.is_cooperative, Location::caller());
        Sequence::submit(queue, Launch { kernel, grid: grid.programs(), cooperative, args, caller })
    }
}
