//! The operations.

use super::{Access, AtomicOp, Block, FaultId, Label, Live, LoadCache, Ordering, Scalar, Scope, Shape};
use super::{Constant, Dot, StoreCache, Value};

/// What an instruction does. Its results' types are in the kernel's value table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Op {
    /// A `u64` that is fixed for the program.
    Query(Query),
    /// The address of this rank's record ring, which its [`Environment`](crate::abi::Environment) holds.
    Ring,
    /// The address of the [`ring_counters`](crate::abi::Environment::ring_counters), in the device's memory.
    RingCounters,
    /// The device's clock, a `u64`. An effect. It may differ between threads, so it must only be stored.
    Clock,
    /// A `u64` that is greater than this rank only if the rank is on this host.
    Reach(Value),
    /// Whether the link to this rank's heap could lose an atomic update. For a rank out of range, some `bool`.
    LacksAtomics(Value),
    /// The address on `rank` of what `address` is in this rank's heap. For a rank out of range, some address.
    Translate {
        address: Value,
        rank: Value,
    },
    /// `address` plus `index` elements, wrapping. The result need not lie in any allocation.
    Offset {
        address: Value,
        element: Scalar,
        index: Value,
    },
    /// Whether two ranges, each an address and a `u64` count of bytes, share no byte.
    Disjoint([(Value, Value); 2]),

    Unary(UnaryOp, Value),
    /// Both operands and the result have one element type.
    Binary(BinaryOp, Value, Value),
    /// As Rust compares: only `Ne` holds for a NaN. Addresses compare too.
    Compare(Comparison, Value, Value),
    /// `a * b + c`, rounded once (16-bit floats: in `f32`, then to their own width). Nothing else is contracted.
    Fma(Value, Value, Value),
    /// As Rust's `as`, to the result's element type. A cast to a 16-bit float rounds once.
    /// To `bool` it is `!= 0`. An address becomes a scalar `u64` and nothing else.
    Cast(Value),
    /// The same bits as another number type of the same size.
    Bitcast(Value),
    Select {
        condition: Value,
        then: Value,
        otherwise: Value,
    },
    /// Each lane's row or column number, wrapped to the result's integer type.
    Iota(Axis),
    /// True in the lanes of the first `rows` rows and `cols` columns.
    Within {
        rows: Value,
        cols: Value,
    },

    /// Moves the lanes of a `from`-shaped tile into the result's shape: a broadcast, a transpose or a slice.
    Permute {
        tile: Value,
        from: Shape,
        by: Permutation,
    },
    /// Combines live lanes: all into a scalar, or those along an axis into a 1-D tile. Along `Axis::Cols`
    /// the result has a lane for each row. Elements are numbers other than 16-bit floats.
    Reduce {
        reduction: Reduction,
        along: Option<Axis>,
        tile: Value,
        shape: Shape,
        live: Live,
    },
    /// A matrix product. It is pure until a pass lets it load its own factors.
    Dot(Dot),

    Load {
        access: Access,
        cache: LoadCache,
    },
    Store {
        access: Access,
        value: Value,
        cache: StoreCache,
    },
    Atomic {
        access: Access,
        op: AtomicOp,
        ordering: Ordering,
        scope: Scope,
    },
    Fence {
        ordering: Ordering,
        scope: Scope,
    },
    /// Polls the 32- or 64-bit integer at `address`, of `value`'s type, until it compares so with `value`, then
    /// acquires and gives what it saw. The program leaves with `timeout` on an abort, and at the deadline if
    /// that fault's cause [has one](super::Cause::has_deadline).
    Wait {
        address: Value,
        until: Comparison,
        value: Value,
        scope: Scope,
        timeout: FaultId,
    },
    /// A step in watching the loop `repeated`, which only another program can end.
    Spin {
        repeated: Label,
        step: SpinStep,
    },

    /// If the scalar `failed` is true, records the fault and ends the program.
    Check {
        failed: Value,
        fault: Fault,
    },
    /// If `failed` is true (with `lanes`: in any live lane), records the fault and carries on. Only a program's
    /// first fault is kept, but lanes run side by side: a fault over lanes may swap places with one near it.
    Report {
        failed: Value,
        lanes: Option<(Shape, Live)>,
        fault: Fault,
    },
    /// Ends the program if it has recorded a fault, in any lane; it may also if another program has. It comes
    /// before each release, so that no peer is told that wrong data is ready.
    LeaveIfFaulted,

    /// Runs `body`. The results are what a `Break` to `label` passes, as for `If` and `Loop`.
    Scope {
        label: Label,
        body: Block,
    },
    If {
        label: Label,
        condition: Value,
        then: Block,
        otherwise: Block,
    },
    /// Runs `body` with `params` set to `inits`, and again for each `Continue` to `label`.
    Loop {
        label: Label,
        params: Vec<Value>,
        inits: Vec<Value>,
        body: Block,
    },
    /// Leaves an enclosing construct. A terminator.
    Break {
        label: Label,
        values: Vec<Value>,
    },
    /// Starts an enclosing loop's next round, setting all its parameters at once. A terminator.
    Continue {
        label: Label,
        values: Vec<Value>,
    },
    /// Ends the program. A terminator.
    Return,

    /// One pass over the lanes of `shape`. Only fusion makes it, and after fusion it holds every lane-wise
    /// operation on tiles: the pure ones, `Load`, `Store` and `Report`. Its results are the values of `body` that
    /// are used after it. Where the scalar `independent` is false, the stretches between the `Barrier`s in `body`
    /// must run one after the other; where it is true, the barriers can be ignored.
    Fused {
        shape: Shape,
        independent: Value,
        body: Block,
    },
    /// Every lane finishes the accesses before this, before any lane starts those after it. Only passes make it.
    Barrier,
}

/// What gives a hand-written spin the deadline of a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SpinStep {
    /// Comes before the loop.
    Enter,
    /// The round has read this `u64`.
    Read(Value),
    /// The round has got somewhere, whatever it reads.
    Progress,
    /// Ends a round. Now and then it ends the program with this fault: on an abort, or if the rounds have read
    /// nothing new until the deadline.
    Repeat(FaultId),
}

/// A fault to record, with its two `u64` details. In a `Report` over lanes, they are those of a failed lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Fault {
    pub site: FaultId,
    pub details: [Value; 2],
}

/// What a program can ask about its launch. Grid axes are 0, 1 and 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Query {
    ProgramId(u8),
    ProgramCount(u8),
    Rank,
    WorldSize,
}

/// An index of a tile: `Rows` is the row number, which grows downwards, and `Cols` the column number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Axis {
    Rows,
    Cols,
}

/// The result's lane at `(row, col)` is the source's lane number `offset + row * row_step + col * col_step`.
/// A number past the source's last lane gives an unspecified value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Permutation {
    pub offset: u32,
    pub row_step: u32,
    pub col_step: u32,
}

/// An operation on one operand, whose type the result has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum UnaryOp {
    /// Wraps on integers, as `Abs` does.
    Neg,
    Abs,
    /// On integers and `bool`.
    Not,
    CountOnes,
    LeadingZeros,
    TrailingZeros,
    Floor,
    Ceil,
    Trunc,
    /// Correctly rounded.
    Sqrt,
    /// `Exp`, `Log` and `Tanh` are Iris's own, and give the same bits on every target.
    Exp,
    Log,
    Tanh,
}

/// An operation on two operands. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Where Rust's integer division would panic, `Div` and `Rem` give an unspecified value.
    Div,
    /// Exact on floats, with the sign of the left operand.
    Rem,
    /// `And`, `Or` and `Xor` take integers and `bool`.
    And,
    Or,
    Xor,
    /// The amount is taken modulo the width. `Shr` keeps the sign of signed types.
    Shl,
    Shr,
    /// As Rust's `min` and `max`: a NaN loses, and either zero may win.
    Min,
    Max,
    /// As `Min` and `Max`, for floats alone, but a NaN wins.
    Minimum,
    Maximum,
    SaturatingAdd,
    SaturatingSub,
    /// `a * 2^b` in `f32` or `f64`, rounded once. It is unspecified unless `a` is between 1/2 and 2 and `b` is a whole
    /// number no larger than one and a half times the largest exponent, or both are NaN.
    Scale,
}

/// How two values are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Comparison {
    /// `==`
    Eq,
    /// `!=`
    Ne,
    /// `<`
    Lt,
    /// `<=`
    Le,
    /// `>`
    Gt,
    /// `>=`
    Ge,
}

impl Comparison {
    /// Whether `left` compares so with `right`.
    pub fn holds<T: PartialOrd>(self, left: T, right: T) -> bool {
        match self {
            Self::Eq => left == right,
            Self::Ne => left != right,
            Self::Lt => left < right,
            Self::Le => left <= right,
            Self::Gt => left > right,
            Self::Ge => left >= right,
        }
    }
}

/// How a reduction combines lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Dead lanes count as zero (-0.0 for floats), and so does padding up to a power of two. The upper half is
    /// then added to the lower half, lane by lane, until one lane is left: the same bits on every target.
    Sum,
    /// The least of the live lanes and of the type's greatest value (infinity for floats). If a live lane is a
    /// NaN, so is the result.
    Min,
    /// The mirror image of `Min`.
    Max,
}

impl Reduction {
    /// The operation that combines two lanes of type `scalar`.
    #[doc(hidden)]
    pub fn operation(self, scalar: Scalar) -> BinaryOp {
        match (self, scalar.is_float()) {
            (Self::Sum, _) => BinaryOp::Add,
            (Self::Min, true) => BinaryOp::Minimum,
            (Self::Max, true) => BinaryOp::Maximum,
            (Self::Min, false) => BinaryOp::Min,
            (Self::Max, false) => BinaryOp::Max,
        }
    }

    /// What a dead lane of type `scalar` counts as.
    pub fn identity(self, scalar: Scalar) -> Constant {
        let [least, greatest] = Constant::extremes(scalar);
        match self {
            Self::Sum if scalar.is_float() => Constant::rounded(scalar, -0.0),
            Self::Sum => Constant::new(scalar, 0),
            Self::Min => greatest,
            Self::Max => least,
        }
    }
}

impl Op {
    /// Visits the values that the operation reads itself, not those that its blocks read.
    pub fn for_each_operand_mut(&mut self, mut visit: impl FnMut(&mut Value)) {
        match self {
            Op::Query(_) | Op::Iota(_) | Op::Fence { .. } | Op::Scope { .. } | Op::Return | Op::Barrier => {}
            Op::Spin { step: SpinStep::Read(value), .. } => visit(value),
            Op::Ring | Op::RingCounters | Op::Clock | Op::Spin { .. } | Op::LeaveIfFaulted => {}
            Op::Unary(_, a)
            | Op::Reach(a)
            | Op::LacksAtomics(a)
            | Op::Cast(a)
            | Op::Bitcast(a)
            | Op::Permute { tile: a, .. }
            | Op::If { condition: a, .. }
            | Op::Fused { independent: a, .. } => visit(a),
            Op::Translate { address: a, rank: b }
            | Op::Offset { address: a, index: b, .. }
            | Op::Binary(_, a, b)
            | Op::Compare(_, a, b)
            | Op::Within { rows: a, cols: b }
            | Op::Wait { address: a, value: b, .. } => [a, b].into_iter().for_each(visit),
            Op::Fma(a, b, c) | Op::Select { condition: a, then: b, otherwise: c } => {
                [a, b, c].into_iter().for_each(visit)
            }
            Op::Disjoint([(a, b), (c, d)]) => [a, b, c, d].into_iter().for_each(visit),
            Op::Reduce { tile, live, .. } => {
                visit(tile);
                live.for_each_operand_mut(&mut visit);
            }
            Op::Dot(dot) => dot.for_each_operand_mut(&mut visit),
            Op::Load { access, .. } => access.for_each_operand_mut(&mut visit),
            Op::Store { access, value, .. } => {
                access.for_each_operand_mut(&mut visit);
                visit(value);
            }
            Op::Atomic { access, op, .. } => {
                access.for_each_operand_mut(&mut visit);
                op.for_each_operand_mut(&mut visit);
            }
            Op::Check { failed, fault } => [failed].into_iter().chain(&mut fault.details).for_each(visit),
            Op::Report { failed, lanes, fault } => {
                if let Some((_, live)) = lanes {
                    live.for_each_operand_mut(&mut visit);
                }
                [failed].into_iter().chain(&mut fault.details).for_each(visit);
            }
            Op::Loop { inits: values, .. } | Op::Break { values, .. } | Op::Continue { values, .. } => {
                values.iter_mut().for_each(visit)
            }
        }
    }

    /// The values that the operation reads itself, not those that its blocks read.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Op::Scope { .. } => Vec::new(),
            Op::If { condition: operand, .. } | Op::Fused { independent: operand, .. } => vec![*operand],
            Op::Loop { inits, .. } => inits.clone(),
            flat => {
                let mut operands = Vec::new();
                flat.clone().for_each_operand_mut(|operand| operands.push(*operand));
                operands
            }
        }
    }

    /// The blocks directly inside the operation.
    pub fn blocks(&self) -> Vec<&Block> {
        match self {
            Op::Scope { body, .. } | Op::Loop { body, .. } | Op::Fused { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The blocks directly inside the operation.
    pub fn blocks_mut(&mut self) -> Vec<&mut Block> {
        match self {
            Op::Scope { body, .. } | Op::Loop { body, .. } | Op::Fused { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// Whether it is pure, and each lane of its result depends on that lane of its operands alone.
    pub fn is_arithmetic(&self) -> bool {
        use Op::*;
        matches!(self, Unary(..) | Binary(..) | Compare(..) | Fma(..) | Cast(_) | Bitcast(_) | Select { .. })
            || matches!(self, Iota(_) | Within { .. })
    }

    /// Whether its result depends on its operands alone, and it does nothing else.
    pub fn is_pure(&self) -> bool {
        use Op::*;
        self.is_arithmetic()
            || matches!(self, Query(_) | Ring | RingCounters | Reach(_) | LacksAtomics(_))
            || matches!(self, Translate { .. } | Offset { .. } | Disjoint(_))
            || matches!(self, Permute { .. } | Reduce { .. })
            || matches!(self, Dot(dot) if !dot.reads_memory())
    }

    /// The label of a `Scope`, `If` or `Loop`.
    pub fn label(&self) -> Option<Label> {
        match self {
            Op::Scope { label, .. } | Op::If { label, .. } | Op::Loop { label, .. } => Some(*label),
            _ => None,
        }
    }

    /// Whether it ends a block.
    pub fn is_terminator(&self) -> bool {
        matches!(self, Op::Break { .. } | Op::Continue { .. } | Op::Return)
    }
}
