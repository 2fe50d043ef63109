//! The types whose values can vary at run time, and how their dummies become IR values.

use std::any::TypeId;

use iris_ir::ir::{BinaryOp, Constant, Scalar, Type, Value};

use super::{Node, Recorder, Source, Staged, refuse, refuse_changed_type};
use crate::element::Element;
use crate::reference::{AnyOperand, TileSlots};

/// A type whose value can vary at run time.
#[diagnostic::on_unimplemented(
    message = "a value of type `{Self}` cannot change or be chosen while a kernel runs",
    note = "numbers, `bool`, ranks, tiles, views and tuples of them can; make anything else `#[comptime]`"
)]
pub trait Data: Copy {
    /// A harmless value for a twin to compute with.
    fn dummy() -> Self;

    /// Returns `node` with an IR value for every part. Parts that are `Known` become constants, read from `self`.
    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node;

    /// On the reference device, finishes assigning `self` to a variable that held `old`. Only tiles have work to do.
    fn assigned(&mut self, _old: Option<&Self>, _: &mut TileSlots) {}
}

/// [`Data`] with its type erased, so that the recorder is compiled once and not for each type in a user's program.
pub trait AnyData {
    fn materialize_any(&self, node: &Node, recorder: &mut Recorder) -> Node;
}

impl<T: Data> AnyData for T {
    fn materialize_any(&self, node: &Node, recorder: &mut Recorder) -> Node {
        self.materialize(node, recorder)
    }
}

/// A type that operators take and return: an element, a rank or a tile.
///
/// # Safety
/// All-zero bytes must be a valid value.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot compute with a run-time `{Self}`",
    note = "operators take numbers, `bool`, ranks and tiles; anything else must be `#[comptime]`"
)]
pub unsafe trait Computed: AnyOperand + Copy {}

// SAFETY: `Element` is sealed, and zero is valid for each of its types.
#[diagnostic::do_not_recommend]
unsafe impl<T: Element> Computed for T {}

#[diagnostic::do_not_recommend]
impl<T: Computed> Data for T {
    fn dummy() -> Self {
        // One `memset`. LLVM spends seconds unrolling an array expression for a large tile.
        // SAFETY: `Computed` promises that zero is valid.
        unsafe { std::mem::zeroed() }
    }

    fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
        recorder.materialize_operand(self, node)
    }

    fn assigned(&mut self, old: Option<&Self>, slots: &mut TileSlots) {
        slots.assign(if let Some(old) = old { Some(old) } else { None }, self);
    }
}

macro_rules! tuples {
    ($(($($field:tt $ty:ident)*))*) => {$(
        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($ty: Data),*> Data for ($($ty,)*) {
            fn dummy() -> Self {
                ($($ty::dummy(),)*)
            }

            fn materialize(&self, node: &Node, recorder: &mut Recorder) -> Node {
                recorder.materialize_fields(None, node, &[$((stringify!($field), &self.$field)),*])
            }

            fn assigned(&mut self, old: Option<&Self>, slots: &mut TileSlots) {
                $(self.$field.assigned(old.map(|old| &old.$field), slots);)*
            }
        }
    )*};
}

tuples! {
    () (0 A) (0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F)
    (0 A 1 B 2 C 3 D 4 E 5 F 6 G) (0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H)
}

/// A dummy that a primitive can turn into the IR values that it stands for.
pub(crate) trait Stage {
    type Staged;

    fn stage(&self, node: &Node, recorder: &mut Recorder) -> Self::Staged;
}

impl<T: Data> Stage for T {
    type Staged = Staged;

    fn stage(&self, node: &Node, recorder: &mut Recorder) -> Staged {
        let node = self.materialize(node, recorder);
        recorder.unpack(node)
    }
}

impl Stage for dyn AnyOperand {
    type Staged = Staged;

    fn stage(&self, node: &Node, recorder: &mut Recorder) -> Staged {
        let node = recorder.materialize_operand(self, node);
        recorder.unpack(node)
    }
}

impl Recorder {
    /// The scalar or tile at `source`, whose dummy is `dummy`.
    pub(super) fn operand(&mut self, dummy: &dyn AnyOperand, source: &Source) -> Staged {
        dummy.stage(&self.node(source), self)
    }

    /// [`Data::materialize`] for a scalar or a tile.
    fn materialize_operand(&mut self, dummy: &dyn AnyOperand, node: &Node) -> Node {
        let ty @ Type { scalar, shape } = dummy.erased_type();
        let mut constant = || self.builder.constant(Constant::new(scalar, dummy.lane(0).unwrap_or(0)));
        match (node, shape) {
            (Node::Known, None) => Node::Scalar(constant()),
            // A tile with no live lane is a dummy, which only code that never runs can see without a node.
            (Node::Known, Some(shape)) if (0..dummy.lane_count()).all(|lane| dummy.lane(lane).is_none()) => {
                let zero = constant();
                let tile = self.whole(shape).with(zero);
                self.pack(tile)
            }
            (Node::Known, Some(_)) => refuse("a tile cannot be a comptime value".into()),
            (Node::Parameter(name), None) => Node::Scalar(self.parameter(name, scalar)),
            (Node::Scalar(value), None) if self.builder.kernel.type_of(*value) == ty => node.clone(),
            (Node::Tile(tile), Some(shape))
                if self.builder.scalar_of(tile.data) == scalar && tile.extent.shape == shape =>
            {
                node.clone()
            }
            _ => refuse_changed_type(),
        }
    }

    /// Declares a parameter of the kernel. A 128-bit integer is passed as two words.
    fn parameter(&mut self, name: &str, scalar: Scalar) -> Value {
        let builder = &mut self.builder;
        if scalar.bytes() <= 8 {
            return builder.param(name, scalar);
        }
        let [low, high] = ["low", "high"].map(|half| builder.param(&format!("{name}.{half}"), Scalar::U64));
        let [low, high, width] = [low, high, builder.constant(64)].map(|value| builder.cast(value, scalar));
        let high = builder.binary(BinaryOp::Shl, high, width);
        builder.binary(BinaryOp::Or, high, low)
    }

    /// [`Data::materialize`] for a tuple, or for a struct of type `ty`.
    pub fn materialize_fields(
        &mut self,
        ty: Option<TypeId>,
        node: &Node,
        fields: &[(&'static str, &dyn AnyData)],
    ) -> Node {
        ty.inspect(|&ty| node.expect_type(ty));
        let fields =
            fields.iter().map(|&(name, field)| (name, field.materialize_any(&node.field(name), self)));
        Node::Record(ty, fields.collect())
    }
}
