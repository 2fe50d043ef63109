//! The operations.

use std::collections::HashMap;

use strum::{Display, EnumDiscriminants, EnumString};

use super::{Access, AtomicOp, Block, FaultId, Label, Live, LoadCache, Ordering, Scalar, Scope, Shape};
use super::{Constant, Dot, Matrix, Quorum, Slot, StoreCache, Until, Value};

/// What an instruction does. The types of its results are in the kernel's value table.
#[derive(Clone, Debug, PartialEq, Eq, Hash, EnumDiscriminants)]
#[strum_discriminants(
    name(Opcode),
    vis(pub(super)),
    derive(Display, EnumString),
    strum(serialize_all = "snake_case")
)]
#[allow(missing_docs)]
pub enum Op {
    /// A `u64` that is fixed for the program.
    Query(Query),
    /// The address of this rank's record ring, which its [`Environment`](crate::abi::Environment) holds.
    Ring,
    /// The address of the [`ring_counters`](crate::abi::Environment::ring_counters), in the device's memory.
    RingCounters,
    /// Reads the device's clock, a `u64`. Threads may read different times, so the result must only be stored.
    Clock,
    /// A `u64` bound for a rank check: it is greater than the operand only if that rank is on this host.
    Reach(Value),
    /// Whether the link to the operand's rank could lose an atomic update. Unspecified for a rank out of range.
    LacksAtomics(Value),
    /// Maps `address` in this rank's heap to the same offset in the heap of `rank`. Unspecified for a rank out of range.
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
    /// Compares numbers or addresses as Rust does: only `Ne` holds for a NaN.
    Compare(Comparison, Value, Value),
    /// `a * b + c`, rounded once. 16-bit floats round to `f32` first. A separate `Mul` and `Add` are never contracted.
    Fma(Value, Value, Value),
    /// Converts to the result's element type, as Rust's `as` does. A cast to a 16-bit float rounds once, and a cast
    /// to `bool` is `!= 0`. An address can only be cast to a scalar `u64`.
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
    /// The bytes of a `from`-shaped tile of numbers, row by row and little-endian, as the result's numbers and shape.
    /// Both tiles have the same size, of at most [`MAX_REPACKED_BYTES`](crate::abi::MAX_REPACKED_BYTES).
    Repack {
        tile: Value,
        from: Shape,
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
    /// A matrix product. It is pure while both its factors are tiles.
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
    /// Polls the 32- or 64-bit integer at `address` until it passes the test against `value`, then acquires and
    /// returns the integer. On an abort the program ends with the fault `timeout`. It also does at the deadline, if
    /// that fault's cause [has one](super::Cause::has_deadline).
    Wait {
        address: Value,
        until: Until,
        value: Value,
        scope: Scope,
        timeout: FaultId,
    },
    /// Reads a tile of 32- or 64-bit integers atomically, at system scope, until all its live lanes, or any, pass the
    /// test against their lanes of `value`. A lane that has passed may be read again. `ordering` is `Relaxed` or
    /// `Acquire`.
    ///
    /// The results are the tile as last read, and a scalar `bool`: whether it gave up, as a `Wait` with a deadline
    /// would have. It records no fault, so the code after it chooses the details of one.
    Poll {
        access: Access,
        quorum: Quorum,
        until: Until,
        value: Value,
        ordering: Ordering,
    },
    /// Bookkeeping that gives a deadline to the spin loop `repeated`, which only another program can end.
    Spin {
        repeated: Label,
        step: SpinStep,
    },

    /// If the scalar `failed` is true, records the fault and ends the program.
    #[strum_discriminants(strum(serialize = "stop"))]
    Check {
        failed: Value,
        fault: Fault,
    },
    /// If `failed` is true (with `lanes`: in any live lane), records the fault and continues. Only a program's
    /// first fault is kept. Lanes run in parallel, so a fault in a lane may be reordered with a nearby fault.
    Report {
        failed: Value,
        lanes: Option<(Shape, Live)>,
        fault: Fault,
    },
    /// Ends the program if any of its lanes has recorded a fault, and may end it if another program has. The front
    /// end puts one before each release, so that no peer is told that wrong data is ready.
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

    /// A group of lane-wise operations that runs as one loop over the lanes of `shape`. After fusion, every lane-wise
    /// operation on tiles is in a group. Its results are the values of `body` that are used after it.
    ///
    /// If the scalar `independent` is true, the `Barrier`s in `body` can be ignored. Otherwise the parts between
    /// them must run one after the other.
    Fused {
        shape: Shape,
        independent: Value,
        body: Block,
    },
    /// All lanes finish their earlier accesses before any lane starts a later one. Only passes insert it.
    Barrier,

    /// Runs `body` as a `Scope` does, with a queue of stages in shared memory. See [`Slot`] for its rules.
    Pipeline {
        label: Label,
        /// How many stages are filled ahead of the current one.
        lead: u32,
        slots: Vec<Slot>,
        /// Empty in the interleaved form. It has no terminator, and no branch leaves it.
        producer: Block,
        body: Block,
    },
    /// Starts to copy a tile by rows into the tail stage, with zeros in its dead lanes. It may read the memory at any
    /// time until the stage is awaited or drained.
    ///
    /// `is_whole` promises that there is no mask, and that the access keeps to
    /// [`WHOLE_FETCH_ALIGNMENT`](super::WHOLE_FETCH_ALIGNMENT) and [`WHOLE_FETCH_SPAN`](super::WHOLE_FETCH_SPAN).
    Fetch {
        slot: Slot,
        access: Access,
        cache: LoadCache,
        is_whole: bool,
    },
    /// Prepares `FetchBox`es from `matrix` into `slot`, once and before the producer's first stage. Returns whether the
    /// target can make them, which it cannot if the matrix has 2^31 or more rows or columns.
    Describe {
        slot: Slot,
        matrix: Matrix,
    },
    /// Like `Fetch`, for the tile at `row` and `col` of the matrix that was described. Lanes outside that matrix are
    /// zeros. Both operands are `u32`s below 2^31.
    FetchBox {
        slot: Slot,
        row: Value,
        col: Value,
    },
    /// Waits until the tail stage is free. Only a producer needs it, before each stage's fetches.
    Reserve,
    /// Ends the tail stage. In the interleaved form, a slot that is never read may be left out of it.
    Commit,
    /// Frees the current stage, waits for the head stage, and makes that the current one. In the interleaved form, it
    /// ends with a barrier.
    Await,
    /// Completes every fetch, committed or not, and ends with a barrier. The queue does not change.
    Drain,
    /// A tile of the current stage.
    Take(Slot),
}

/// The events of a hand-written spin loop, from which a lowering detects that the loop has stalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum SpinStep {
    /// Comes before the loop.
    Enter,
    /// The round has read this `u64`.
    Read(Value),
    /// The round has made progress, even if it read nothing new.
    Progress,
    /// Ends a round. Every so many rounds it checks for an abort, and whether the loop has read nothing new for the
    /// whole timeout. Either ends the program with this fault.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Query {
    ProgramId(u8),
    ProgramCount(u8),
    Rank,
    WorldSize,
}

/// An index of a tile: `Rows` is the row number, which grows downwards, and `Cols` the column number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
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

impl Permutation {
    /// Whether it transposes a `from`-shaped tile into one shaped `to`, and both have several rows and columns.
    pub(crate) fn transposes(self, from: Shape, to: Shape) -> bool {
        let transposing = Self { offset: 0, row_step: 1, col_step: from.cols };
        self == transposing && to == from.transposed() && from.rows.min(from.cols) > 1
    }
}

/// An operation on one operand, whose type the result has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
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
    /// `2^x` in `f32`, by the target's own instruction. Its bits differ between targets, so it is never folded.
    ApproxExp2,
}

/// An operation on two operands. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
#[strum(serialize_all = "snake_case")]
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
    /// Like Rust's `min` and `max`: a NaN loses, and either zero may win.
    Min,
    Max,
    /// Like `Min` and `Max`, but a NaN wins. They take only floats.
    Minimum,
    Maximum,
    SaturatingAdd,
    SaturatingSub,
    /// `a * 2^b` in `f32` or `f64`, rounded once. It is unspecified unless `a` is between 1/2 and 2 and `b` is a whole
    /// number no larger than one and a half times the largest exponent, or both are NaN.
    Scale,
}

impl BinaryOp {
    /// Whether the operands may change places.
    pub(crate) fn commutes(self) -> bool {
        use BinaryOp::*;
        match self {
            Add | Mul | And | Or | Xor | Min | Max | Minimum | Maximum | SaturatingAdd => true,
            Sub | Div | Rem | Shl | Shr | SaturatingSub | Scale => false,
        }
    }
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
    /// Whether the comparison holds between `left` and `right`.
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
    /// Like `Min`, for the greatest lane.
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

    /// The identity element for `scalar`, which dead lanes count as.
    #[doc(hidden)]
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
    /// Visits the operation's own operands, not those of the instructions in its blocks.
    pub fn for_each_operand_mut(&mut self, mut visit: impl FnMut(&mut Value)) {
        match self {
            Op::Query(_) | Op::Iota(_) | Op::Fence { .. } | Op::Scope { .. } | Op::Return | Op::Barrier => {}
            Op::Spin { step: SpinStep::Read(value), .. } => visit(value),
            Op::Ring | Op::RingCounters | Op::Clock | Op::Spin { .. } | Op::LeaveIfFaulted => {}
            Op::Pipeline { .. } | Op::Reserve | Op::Commit | Op::Await | Op::Drain | Op::Take(_) => {}
            Op::Describe { matrix: Matrix { base, stride, rows, cols }, .. } => {
                [base, stride, rows, cols].into_iter().for_each(visit)
            }
            Op::Unary(_, a)
            | Op::Reach(a)
            | Op::LacksAtomics(a)
            | Op::Cast(a)
            | Op::Bitcast(a)
            | Op::Permute { tile: a, .. }
            | Op::Repack { tile: a, .. }
            | Op::If { condition: a, .. }
            | Op::Fused { independent: a, .. } => visit(a),
            Op::Translate { address: a, rank: b }
            | Op::Offset { address: a, index: b, .. }
            | Op::Binary(_, a, b)
            | Op::Compare(_, a, b)
            | Op::Within { rows: a, cols: b }
            | Op::FetchBox { row: a, col: b, .. }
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
            Op::Load { access, .. } | Op::Fetch { access, .. } => access.for_each_operand_mut(&mut visit),
            Op::Store { access, value, .. } | Op::Poll { access, value, .. } => {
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

    /// The operation's own operands, not those of the instructions in its blocks.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Op::Scope { .. } | Op::Pipeline { .. } => Vec::new(),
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
            Op::Pipeline { body, producer, .. } => vec![body, producer],
            _ => Vec::new(),
        }
    }

    /// The blocks directly inside the operation.
    pub fn blocks_mut(&mut self) -> Vec<&mut Block> {
        match self {
            Op::Scope { body, .. } | Op::Loop { body, .. } | Op::Fused { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            Op::Pipeline { body, producer, .. } => vec![body, producer],
            _ => Vec::new(),
        }
    }

    /// Replaces each block directly inside the operation with what `rewrite` makes of it.
    pub(crate) fn map_blocks(&mut self, mut rewrite: impl FnMut(Block) -> Block) {
        self.blocks_mut().into_iter().for_each(|inner| *inner = rewrite(std::mem::take(inner)));
    }

    /// Replaces each of the operation's own operands that is a key of `replacements`.
    pub(crate) fn replace_operands(&mut self, replacements: &HashMap<Value, Value>) {
        self.for_each_operand_mut(|operand| *operand = *replacements.get(operand).unwrap_or(operand));
    }

    /// The parameters of a `Loop`. Other operations have none.
    pub fn params(&self) -> &[Value] {
        if let Op::Loop { params, .. } = self { params } else { &[] }
    }

    /// The label of a `Scope`, `If`, `Loop` or `Pipeline`.
    pub fn label(&self) -> Option<Label> {
        match self {
            Op::Scope { label, .. }
            | Op::If { label, .. }
            | Op::Loop { label, .. }
            | Op::Pipeline { label, .. } => Some(*label),
            _ => None,
        }
    }

    /// Whether it ends a block.
    pub fn is_terminator(&self) -> bool {
        matches!(self, Op::Break { .. } | Op::Continue { .. } | Op::Return)
    }
}
