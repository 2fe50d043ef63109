//! Converts between a kernel's typed arguments and the words of a launch.

use std::mem::MaybeUninit;

use crate::lang::{Element, Rank};
use crate::stage::{AnyData, Node, Parameter, WordReader, WordWriter, with_recorder};

/// A parameter that the host passes unchanged: a number, a `bool` or a rank. It holds no address.
pub trait ByValue: Copy + std::fmt::Debug {}

impl<T: Element> ByValue for T {}

impl ByValue for Rank {}

/// The methods of a [`Parameter`] as pointers. Their users need no trait bound, so a wrong type gives only one error.
pub struct ParameterFns<P> {
    dummy: fn() -> P,
    erase: fn(&P) -> &dyn AnyData,
    write: fn(P, &mut WordWriter<'_>),
    read: fn(&mut WordReader<'_>) -> P,
}

/// The only place that requires `P` to be a parameter type.
#[inline(always)]
pub fn parameter_fns<P: Parameter>() -> ParameterFns<P> {
    ParameterFns { dummy: P::dummy, erase: |value| value, write: P::write, read: P::read }
}

impl<P> ParameterFns<P> {
    /// Writes `value` after the first `len` of `words`, and adds its length to `len`.
    #[inline(always)]
    pub fn write(&self, value: P, words: &mut [MaybeUninit<u64>], len: &mut usize) {
        (self.write)(value, &mut WordWriter { words, len });
    }
}

/// Supplies the arguments of a kernel's function: from the words of a launch, or else dummies for staging.
pub struct ArgumentSource<'a>(pub(super) Option<WordReader<'a>>);

impl<'a> ArgumentSource<'a> {
    pub(super) fn words(words: &'a [u64]) -> Self {
        Self(Some(WordReader(words.iter())))
    }

    /// The argument for the next run-time parameter.
    #[inline(never)]
    pub fn next<P>(&mut self, fns: ParameterFns<P>, name: &str) -> P {
        if let Some(words) = &mut self.0 {
            return (fns.read)(words);
        }
        let dummy = (fns.dummy)();
        declare(Some(((fns.erase)(&dummy), name)));
        dummy
    }

    /// Passes `value` on as the argument for the next parameter, which is comptime.
    pub fn comptime<T>(&mut self, value: T) -> T {
        if self.0.is_none() {
            declare(None);
        }
        value
    }
}

/// Adds an argument to the kernel that is being staged: a run-time one with its dummy and name, or a comptime one.
fn declare(parameter: Option<(&dyn AnyData, &str)>) {
    with_recorder(|recorder| {
        let node =
            parameter.map(|(dummy, name)| dummy.materialize_any(&Node::Parameter(name.into()), recorder));
        recorder.arguments.get_or_insert_default().push(node.unwrap_or_default());
    });
}
