//! The types whose values can vary at run time.

use iris_ir::ir::{Constant, Scalar};

use super::{Assignment, Node, Recorder, refuse_changed_type};
use crate::lang::Element;

#[diagnostic::on_unimplemented(
    message = "a value of type `{Self}` cannot change or be chosen while a kernel runs",
    note = "numbers, `bool`, ranks, tiles, views and tuples of them can; make anything else `#[comptime]`"
)]
pub trait Data: Copy {
    /// A harmless value for a twin to compute with.
    fn dummy() -> Self;

    /// Turns whatever is still `Known` in `node` into IR constants.
    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node;

    /// In plain Rust, follows an assignment of `self` to a variable that held `old`. Only tiles have work to do.
    fn assigned(&mut self, _old: Option<&Self>, _: &mut Assignment<'_>) {}
}

/// [`Data`] behind a pointer. rustc compiles generic code again for each type and tile size in each program, so the
/// recorder's own work is not generic.
pub(crate) trait Settle {
    fn settled(&self, node: Node, recorder: &mut Recorder) -> Node;
}

impl<T: Data> Settle for T {
    fn settled(&self, node: Node, recorder: &mut Recorder) -> Node {
        self.settle(node, recorder)
    }
}

/// What operators take and give.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot compute with a run-time `{Self}`",
    note = "operators take numbers, `bool`, ranks and tiles; anything else must be `#[comptime]`"
)]
pub trait Computed: Data {
    const ELEMENT: Scalar;

    /// The bits, if this is a scalar.
    fn bits(&self) -> Option<u128> {
        None
    }

    /// Makes a scalar one, so that dividing by it cannot panic.
    fn defuse(&mut self) {}
}

#[diagnostic::do_not_recommend]
impl<T: Element> Data for T {
    fn dummy() -> Self {
        Self::default()
    }

    fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
        match node {
            Node::Known => Node::Leaf(recorder.builder.constant(Constant::new(T::SCALAR, self.to_raw()))),
            Node::Leaf(value) if recorder.builder.kernel.type_of(value) == T::SCALAR.into() => node,
            _ => refuse_changed_type(),
        }
    }
}

#[diagnostic::do_not_recommend]
impl<T: Element> Computed for T {
    const ELEMENT: Scalar = T::SCALAR;

    fn bits(&self) -> Option<u128> {
        Some(Constant::new(T::SCALAR, self.to_raw()).bits)
    }

    fn defuse(&mut self) {
        *self = true.cast();
    }
}

macro_rules! tuples {
    ($(($($field:tt $ty:ident)*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($ty: Data),*> Data for ($($ty,)*) {
            fn dummy() -> Self {
                ($($ty::dummy(),)*)
            }

            fn settle(&self, node: Node, recorder: &mut Recorder) -> Node {
                Node::Record(vec![$((stringify!($field), self.$field.settle(node.field(stringify!($field)), recorder))),*])
            }

            fn assigned(&mut self, old: Option<&Self>, assignment: &mut Assignment<'_>) {
                $(self.$field.assigned(old.map(|old| &old.$field), assignment);)*
            }
        }
    )*};
}

tuples! {
    () (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F)
    (0 A 1 B 2 C 3 D 4 E 5 F 6 G) (0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H)
}

/// Lets kernels take a struct, whose fields they could take one by one: `record!([GENERICS] Type { FIELDS })`. A
/// `PhantomData` field comes last, after a `;`.
///
/// The struct may have eight words. A number is one, a view two and a matrix four. The host passes the struct itself
/// if it implements [`Argument`](crate::kernel::Argument) for it, or else whatever does.
#[doc(hidden)]
#[macro_export]
macro_rules! __iris_record {
    ([$($generics:tt)*] $ty:ty { $($field:ident),* $(; $marker:ident)? }) => {
        impl<$($generics)*> $crate::stage::Data for $ty {
            fn dummy() -> Self {
                Self { $($field: $crate::stage::Data::dummy(),)* $($marker: std::marker::PhantomData)? }
            }

            fn settle(&self, node: $crate::stage::Node, recorder: &mut $crate::stage::Recorder) -> $crate::stage::Node {
                node.expect::<Self>();
                $crate::stage::Node::Record(vec![
                    $((stringify!($field), self.$field.settle(node.field(stringify!($field)), recorder))),*
                ])
                .typed::<Self>()
            }
        }

        impl<$($generics)*> $crate::kernel::Parameter for $ty {
            fn declare(&self, name: &str, recorder: &mut $crate::stage::Recorder) -> $crate::stage::Node {
                $crate::stage::Node::Record(vec![
                    $((stringify!($field), self.$field.declare(&format!("{name}.{}", stringify!($field)), recorder))),*
                ])
                .typed::<Self>()
            }

            #[inline]
            fn write(self, words: &mut $crate::kernel::WordWriter<'_>) {
                $(self.$field.write(words);)*
            }

            fn read(words: &mut $crate::kernel::WordReader<'_>) -> Self {
                Self { $($field: $crate::kernel::Parameter::read(words),)* $($marker: std::marker::PhantomData)? }
            }
        }
    };
}
