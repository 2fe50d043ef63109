//! How arguments travel from a launch to a kernel: as words, one for each parameter of the IR.

use std::mem::MaybeUninit;
use std::slice;

use iris_ir::ir::{BinaryOp, Scalar};

use crate::lang::{Element, Rank};
use crate::stage::{Data, Node, Recorder, with_arguments};

/// A parameter that the host passes as it is: a number, a `bool` or a rank. It holds no address.
pub trait ByValue: Copy + std::fmt::Debug {}

impl<T: Element> ByValue for T {}

impl ByValue for Rank {}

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
    pub fn push(&mut self, word: u64) {
        self.words[*self.len].write(word);
        *self.len += 1;
    }
}

#[doc(hidden)]
pub struct WordReader<'a>(slice::Iter<'a, u64>);

impl WordReader<'_> {
    pub fn next(&mut self) -> u64 {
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

impl<P> Passing<P> {
    /// Writes `value` after the first `len` of `words`, and adds its length to `len`.
    #[inline(always)]
    pub fn write(&self, value: P, words: &mut [MaybeUninit<u64>], len: &mut usize) {
        (self.write)(value, &mut WordWriter { words, len });
    }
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

    pub(crate) fn launched(words: &'a [u64]) -> Self {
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
