//! Tile IR: what one program of a kernel does, in SSA form with structured control flow.
//!
//! * A value is a scalar or a tile. Wherever a tile is expected, a scalar of the same element type may stand
//!   for the tile that holds it in every lane.
//! * Scalars are the same for the whole program, so all control flow is uniform.
//! * Tiles are plain data. Operations that must ignore dead lanes take a [`Live`] operand.
//! * Pure operations are total: they never trap, so passes may move them anywhere their operands reach.
//!   Faults are separate operations.
//! * Operations with effects complete in order, for the whole tile, and any two addresses may alias.

mod builder;
mod cache;
mod dot;
mod fault;
mod memory;
mod op;
mod print;
mod types;
mod verify;

pub use builder::Builder;
pub use cache::{LoadCache, ParseCacheError, StoreCache};
pub use dot::{Dot, Factor, Source};
pub use fault::{Cause, Description, FaultSite};
pub use memory::{Access, Addressing, AtomicOp, Lanes, Live, Ordering, Scope};
pub use op::{Axis, BinaryOp, Comparison, Fault, Op, Permutation, Query, Reduction, SpinStep, UnaryOp};
pub use types::{Constant, Scalar, Shape, Type};
pub use verify::{VerifyError, verify, verify_lowerable};

/// One instantiation of a kernel function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The function's name.
    pub name: String,
    /// The name and value of each generic argument and comptime parameter.
    pub specialization: Vec<(String, String)>,
    /// Scalars of at most 64 bits.
    pub params: Vec<Value>,
    /// What each program runs.
    pub body: Block,
    /// Indexed by [`Value`].
    pub values: Vec<ValueInfo>,
    /// Indexed by [`LocationId`]. The first is the kernel's own.
    pub locations: Vec<Location>,
    /// Indexed by [`FaultId`].
    pub faults: Vec<FaultSite>,
    /// How many [`Label`]s have been handed out.
    pub labels: u32,
}

/// Instructions in order. The last, and only the last, is a terminator, except in a fused body, which has none.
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

/// What is known of a value apart from its definition.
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
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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
    /// The name of a control-flow construct, for the branches inside it.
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

    /// The constant that `value` is, if it is one.
    pub fn constant_of(&self, value: Value) -> Option<Constant> {
        self.values[value.index()].constant
    }

    /// A fresh value, for the caller to define.
    pub fn new_value(&mut self, ty: Type) -> Value {
        self.values.push(ValueInfo { ty, name: None, constant: None });
        Value(self.values.len() as u32 - 1)
    }

    /// The one value that stands for `constant`.
    pub fn constant(&mut self, constant: Constant) -> Value {
        let known = self.values.iter().position(|info| info.constant == Some(constant));
        known.map(|index| Value(index as u32)).unwrap_or_else(|| self.new_constant(constant))
    }

    fn new_constant(&mut self, constant: Constant) -> Value {
        let value = self.new_value(constant.scalar.into());
        self.values[value.index()].constant = Some(constant);
        value
    }

    /// The shape that `inst` works on lane by lane, if it is a tile operation that fusion puts in a group.
    pub fn lanewise_shape(&self, inst: &Inst) -> Option<Shape> {
        match &inst.op {
            Op::Load { access, .. } | Op::Store { access, .. } => access.lanes.map(|lanes| lanes.shape),
            Op::Report { lanes, .. } => lanes.map(|(shape, _)| shape),
            op if op.is_arithmetic() => self.type_of(*inst.results.first()?).shape,
            _ => None,
        }
    }

    /// A fresh label.
    pub fn new_label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    /// Its name with its specialization: `send<T=f32, BLOCK=1024>`.
    pub fn title(&self) -> String {
        let arguments: Vec<_> =
            self.specialization.iter().map(|(name, value)| format!("{name}={value}")).collect();
        if arguments.is_empty() {
            self.name.clone()
        } else {
            format!("{}<{}>", self.name, arguments.join(", "))
        }
    }

    /// Tells this kernel from others in a fault record. Taken before any pass runs.
    pub fn fingerprint(&self) -> u64 {
        use std::hash::BuildHasher;
        std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default().hash_one(self)
    }
}

/// Visits every instruction of `block` and of the blocks inside it, each before those that it holds.
pub fn walk<'a>(block: &'a [Inst], visit: &mut impl FnMut(&'a Inst)) {
    for inst in block {
        visit(inst);
        for inner in inst.op.blocks() {
            walk(inner, visit);
        }
    }
}
