//! The operands and options of memory operations.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use super::{Scalar, Shape, Value};

/// The memory that one operation touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The type of the elements. Addresses are aligned to its size.
    pub element: Scalar,
    /// The address of element zero.
    pub base: Value,
    /// `None` for a scalar access: the program accesses the element at `base` once.
    pub lanes: Option<Lanes>,
}

/// Where each lane of a tile access goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lanes {
    /// The tile's shape.
    pub shape: Shape,
    /// Each lane's distance from the base.
    pub addressing: Addressing,
    /// Dead lanes touch no memory, and read as some fixed, unspecified value.
    pub live: Live,
}

/// A lane's distance from the base address, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Addressing {
    /// `row * stride + column`. No two live lanes share an address, and the sum does not wrap.
    Rows { stride: Value },
    /// The lane's own `u64` in `indices`. Lanes that share an address take effect in any order.
    Indexed { indices: Value },
}

/// The lanes of a tile that count: those in its first `rows` rows and `cols` columns whose `mask` is true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Live {
    /// A `u64` scalar, at most the shape's rows.
    pub rows: Value,
    /// A `u64` scalar, at most the shape's columns.
    pub cols: Value,
    /// A `bool` tile. It is usually the constant `true`, which lets a lowering use unmasked vector accesses.
    pub mask: Value,
}

/// What an atomic operation does to each element, with its operands.
///
/// Elements are 32- and 64-bit integers. `Add` also takes floats of every width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum AtomicOp {
    Load,
    /// The only one with no result. The others return the previous value.
    Store(Value),
    Add(Value),
    Sub(Value),
    And(Value),
    Or(Value),
    Xor(Value),
    Min(Value),
    Max(Value),
    Exchange(Value),
    /// Never fails spuriously.
    CompareExchange {
        expected: Value,
        new: Value,
    },
}

/// What an atomic operation or a fence orders. A release covers every earlier access of the whole program,
/// streaming stores included, and an acquire covers every later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Ordering {
    Relaxed,
    Acquire,
    Release,
    AcqRel,
}

/// Who an atomic operation or a fence synchronises with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// This program alone.
    Program,
    /// Every program on this rank's device.
    Device,
    /// Every rank, and the host.
    #[default]
    System,
}

impl Access {
    /// The shape of the tile that is accessed, or `None` for a scalar.
    pub fn shape(&self) -> Option<Shape> {
        self.lanes.map(|lanes| lanes.shape)
    }

    pub(super) fn for_each_operand_mut(&mut self, visit: &mut impl FnMut(&mut Value)) {
        visit(&mut self.base);
        if let Some(Lanes { addressing, live, .. }) = &mut self.lanes {
            let (Addressing::Rows { stride: offsets } | Addressing::Indexed { indices: offsets }) =
                addressing;
            visit(offsets);
            live.for_each_operand_mut(visit);
        }
    }
}

impl Live {
    pub(super) fn for_each_operand_mut(&mut self, visit: &mut impl FnMut(&mut Value)) {
        [&mut self.rows, &mut self.cols, &mut self.mask].into_iter().for_each(visit);
    }
}

impl AtomicOp {
    pub(super) fn operands(mut self) -> Vec<Value> {
        let mut operands = Vec::new();
        self.for_each_operand_mut(&mut |operand| operands.push(*operand));
        operands
    }

    pub(super) fn for_each_operand_mut(&mut self, visit: &mut impl FnMut(&mut Value)) {
        use AtomicOp::*;
        match self {
            Load => {}
            Store(x) | Add(x) | Sub(x) | And(x) | Or(x) | Xor(x) | Min(x) | Max(x) | Exchange(x) => visit(x),
            CompareExchange { expected, new } => [expected, new].into_iter().for_each(visit),
        }
    }
}

impl Ordering {
    /// Whether later accesses must stay after the operation.
    pub fn acquires(self) -> bool {
        matches!(self, Self::Acquire | Self::AcqRel)
    }

    /// Whether earlier accesses must stay before the operation.
    pub fn releases(self) -> bool {
        matches!(self, Self::Release | Self::AcqRel)
    }
}
