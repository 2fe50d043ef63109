//! How a kernel's run-time arguments are passed: as 64-bit words, one for each parameter of the IR.

use std::mem::MaybeUninit;
use std::slice;

use iris_ir::ir::Param;

use super::{Data, Node, Recorder};
use crate::element::Element;

/// A type that a kernel can take at run time. Its words are in the order of the parameters that [`Data::materialize`]
/// declares.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take a `{Self}` at run time",
    note = "it takes numbers, `bool`, `Rank`, views, matrices, `Signals` and `Barrier`; mark anything else `#[comptime]`"
)]
pub trait Parameter: Data {
    fn write(self, words: &mut WordWriter<'_>);
    fn read(words: &mut WordReader<'_>) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Element> Parameter for T {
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

impl Recorder {
    /// If `node` is an argument that is about to be declared, the first `N` parameters that it will get.
    pub(crate) fn next_params<const N: usize>(&self, node: &Node) -> Option<[Param; N]> {
        let first = self.builder.kernel.params.len();
        matches!(node, Node::Parameter(_)).then(|| std::array::from_fn(|index| Param(first + index)))
    }
}

pub struct WordWriter<'a> {
    pub(crate) words: &'a mut [MaybeUninit<u64>],
    pub(crate) len: &'a mut usize,
}

impl WordWriter<'_> {
    #[inline]
    pub(crate) fn push(&mut self, word: u64) {
        self.words[*self.len].write(word);
        *self.len += 1;
    }
}

pub struct WordReader<'a>(pub(crate) slice::Iter<'a, u64>);

impl WordReader<'_> {
    pub(crate) fn next(&mut self) -> u64 {
        self.0.next().copied().unwrap_or_default()
    }
}

/// Lets kernels take a struct whose fields they could take one by one: `record!([GENERICS] Type { FIELDS })`. A
/// `PhantomData` field comes last, after a `;`.
///
/// The struct may have up to eight words. A number is one word, a view two and a matrix four. The host passes any type
/// that implements `Argument` for the struct, which may be the struct itself.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_record {
    ([$($generics:tt)*] $ty:ty { $($field:ident),* $(; $marker:ident)? }) => {
        const _: () = {
            use $crate::__private as __iris;

            impl<$($generics)*> __iris::Data for $ty {
                fn dummy() -> Self {
                    Self { $($field: __iris::Data::dummy(),)* $($marker: ::core::marker::PhantomData)? }
                }

                fn materialize(&self, node: &__iris::Node, recorder: &mut __iris::Recorder) -> __iris::Node {
                    let ty = ::core::option::Option::Some(__iris::type_id::<Self>());
                    recorder.materialize_fields(ty, node, &[$((stringify!($field), &self.$field)),*])
                }
            }
        };
        $crate::__iris_record!(@parameter [$($generics)*] $ty { $($field),* $(; $marker)? });
    };
    (@parameter [$($generics:tt)*] $ty:ty { $($field:ident),* $(; $marker:ident)? }) => {
        const _: () = {
            use $crate::__private as __iris;

            impl<$($generics)*> __iris::Parameter for $ty {
                #[inline(always)]
                fn write(self, words: &mut __iris::WordWriter<'_>) {
                    $(__iris::Parameter::write(self.$field, words);)*
                }

                fn read(words: &mut __iris::WordReader<'_>) -> Self {
                    Self { $($field: __iris::Parameter::read(words),)* $($marker: ::core::marker::PhantomData)? }
                }
            }
        };
    };
}
