//! Tile IR: what one program of a kernel does, in SSA form with structured control flow.
//!
//! * A value is a scalar or a tile. Wherever a tile is expected, a scalar of the same element type may stand
//!   for the tile that holds it in every lane.
//! * A scalar has one value for the whole program, so all control flow is uniform.
//! * A tile does not know which of its lanes are live. Operations that must ignore dead lanes take a [`Live`] operand.
//! * Pure operations never trap, so a pass may move them to any place where their operands are defined.
//!   Faults are separate operations.
//! * Operations with [`Effects`] complete in order, for the whole tile, and any two addresses may alias.

mod bounds;
mod builder;
mod cache;
mod dot;
mod effects;
mod fact;
mod fault;
mod memory;
mod op;
mod pipeline;
mod text;
mod traverse;
mod types;
mod until;
mod verify;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use itertools::Itertools;

pub use bounds::LaunchBounds;
pub use builder::Builder;
pub use cache::{LoadCache, ParseCacheError, StoreCache};
pub use dot::{Dot, Factor, Source};
pub use effects::{Class, Cost, Effects, Region};
pub use fact::{Fact, Param, ViewParams};
pub use fault::{Cause, Description, FaultSite};
pub use memory::{Access, Addressing, AtomicOp, Lanes, Live, Ordering, Scope};
pub use op::{Axis, BinaryOp, Comparison, Fault, Op, Permutation, Query, Reduction, SpinStep, UnaryOp};
pub use pipeline::{Matrix, Slot, WHOLE_FETCH_ALIGNMENT, WHOLE_FETCH_SPAN};
pub use text::ParseError;
pub use traverse::{contains, copies, instructions, reachable, walk};
pub use types::{Constant, Scalar, Shape, Type};
pub use until::{Quorum, Until};
pub use verify::{VerifyError, verify, verify_lowerable};

/// One instantiation of a kernel function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The function's name.
    pub name: String,
    /// The name and value of each generic argument and comptime parameter.
    pub specialization: Vec<(String, String)>,
    /// Scalars of at most 64 bits.
    pub params: Vec<Value>,
    /// What the host has established about the arguments. Only a [fast variant](crate::passes::fast_variant) has any.
    pub facts: Vec<Fact>,
    /// What it asks of a GPU's blocks.
    pub bounds: LaunchBounds,
    /// What each program runs.
    pub body: Block,
    /// Indexed by [`Value`].
    pub values: Vec<ValueInfo>,
    /// Indexed by [`LocationId`]. The first is the kernel's own.
    pub locations: Vec<Location>,
    /// Indexed by [`FaultId`].
    pub faults: Vec<FaultSite>,
    /// The number of [`Label`]s that have been allocated.
    pub labels: u32,
}

/// A sequence of instructions that ends with its only terminator. The body of a fused group and the
/// producer of a pipeline have no terminator.
pub type Block = Vec<Inst>;

/// An operation, the values it defines and the source line it came from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inst {
    /// What it does.
    pub op: Op,
    /// What it defines.
    pub results: Vec<Value>,
    /// Where the user wrote it.
    pub location: LocationId,
}

/// The type and the name of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ValueInfo {
    /// Its type.
    pub ty: Type,
    /// The user's name for it, which need not be unique.
    pub name: Option<String>,
    /// Set for a constant: a scalar that no instruction defines and that is in scope everywhere.
    pub constant: Option<Constant>,
}

/// A line of the user's source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// The path, as `file!()` gives it.
    pub file: String,
    /// Counted from one.
    pub line: u32,
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub u32);

        impl $name {
            /// The position in its kernel's table.
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

handles! {
    /// A parameter, a constant or the result of an instruction.
    Value
    /// Names a `Scope`, an `If`, a `Loop` or a `Pipeline`, so that a `Break` or a `Continue` inside it can target it.
    Label
    /// An entry of [`Kernel::locations`].
    LocationId
    /// An entry of [`Kernel::faults`].
    FaultId
}

impl Kernel {
    /// The type of `value`.
    pub fn type_of(&self, value: Value) -> Type {
        self.values[value.index()].ty
    }

    /// Whether `value` is a tile, as opposed to a scalar.
    pub fn is_tile(&self, value: Value) -> bool {
        self.type_of(value).shape.is_some()
    }

    /// The constant that `value` is, if it is one.
    pub fn constant_of(&self, value: Value) -> Option<Constant> {
        self.values[value.index()].constant
    }

    /// A new value, which the caller must define.
    pub fn new_value(&mut self, ty: Type) -> Value {
        self.push_value(ValueInfo { ty, name: None, constant: None })
    }

    /// A new value with the type and the name of `value`.
    pub(crate) fn new_value_like(&mut self, value: Value) -> Value {
        self.push_value(self.values[value.index()].clone())
    }

    fn push_value(&mut self, info: ValueInfo) -> Value {
        self.values.push(info);
        Value(self.values.len() as u32 - 1)
    }

    /// A new label.
    pub fn new_label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    /// The kernel's name with its specialization: `send<T=f32, BLOCK=1024>`. That of a fast variant ends in `(fast)`.
    pub fn title(&self) -> String {
        let arguments = self.specialization.iter().map(|(name, value)| format!("{name}={value}")).join(", ");
        let name =
            if arguments.is_empty() { self.name.clone() } else { format!("{}<{arguments}>", self.name) };
        if self.facts.is_empty() { name } else { name + " (fast)" }
    }

    /// A hash that identifies the kernel in a fault record. Take it before any pass has run.
    pub fn fingerprint(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self)
    }
}
