//! A staged scalar or tile, and the bookkeeping of which lanes are live.

use iris_compiler::ir::{
    Axis, BinaryOp, Cause, Comparison, Constant, Live, Op, Scalar, Shape, Type, UnaryOp, Value,
};

use super::data::Settle;
use super::{Node, Recorder, Source, refuse};

/// A staged scalar, or a staged tile with its live lanes.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    pub data: Value,
    pub extent: Option<Extent>,
}

/// A tile's shape and live lanes, as the language sees them: a 1-D tile is a column.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub shape: Shape,
    pub rows: Value,
    pub cols: Value,
    pub mask: Value,
}

/// The IR lays a column out as a row, which numbers the lanes alike.
pub(crate) fn ir_shape(shape: Shape) -> Shape {
    shape.laid_out()
}

impl Extent {
    pub fn ir_shape(self) -> Shape {
        ir_shape(self.shape)
    }

    pub fn ir_type(self, scalar: Scalar) -> Type {
        Type { scalar, shape: Some(self.ir_shape()) }
    }

    pub fn ir_axis(self, axis: Axis) -> Axis {
        match (self.shape.cols, axis) {
            (1, Axis::Rows) => Axis::Cols,
            (1, Axis::Cols) => Axis::Rows,
            _ => axis,
        }
    }

    pub fn ir_live(self) -> Live {
        let Self { rows, cols, mask, .. } = self;
        if self.shape.cols == 1 { Live { rows: cols, cols: rows, mask } } else { Live { rows, cols, mask } }
    }

    pub fn with(self, data: Value) -> Lanes {
        Lanes { data, extent: Some(self) }
    }
}

impl Lanes {
    /// The extent of what the types say is a tile.
    pub fn tile(self) -> Extent {
        self.extent.unwrap_or_else(|| refuse("a tile came from a host function".into()))
    }
}

impl From<Value> for Lanes {
    fn from(data: Value) -> Self {
        Self { data, extent: None }
    }
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        Self::scalar(value)
    }
}

impl From<Lanes> for Node {
    fn from(Lanes { data, extent }: Lanes) -> Self {
        let Some(Extent { shape, rows, cols, mask }) = extent else { return Self::scalar(data) };
        let [data, mask] = [data, mask].map(|tile| Self::Leaf(tile, Some(shape)));
        Self::Record(vec![("data", data), ("rows", rows.into()), ("cols", cols.into()), ("mask", mask)])
    }
}

fn data_of<const N: usize>(operands: [Lanes; N]) -> [Value; N] {
    operands.map(|operand| operand.data)
}

impl Recorder {
    /// What `dummy`, a scalar or a tile, stands for.
    pub(crate) fn lanes_of(&mut self, dummy: &dyn Settle, node: Node) -> Lanes {
        let node = dummy.settled(node, self);
        match (node.field("data"), &node.leaves()[..]) {
            (_, &[data]) => data.into(),
            (Node::Leaf(_, Some(shape)), &[data, rows, cols, mask]) => {
                Extent { shape, rows, cols, mask }.with(data)
            }
            _ => refuse("an operand came from a host function".into()),
        }
    }

    pub(crate) fn lanes_at(&mut self, dummy: &dyn Settle, source: &Source) -> Lanes {
        let node = self.node(source);
        self.lanes_of(dummy, node)
    }

    /// Every lane of `shape` is live.
    pub(crate) fn whole(&mut self, shape: Shape) -> Extent {
        let [rows, cols] = [shape.rows, shape.cols].map(|count| self.builder.constant(u64::from(count)));
        Extent { shape, rows, cols, mask: self.builder.constant(true) }
    }

    /// The lanes that are live in all `operands`, if one of them is a tile.
    pub(crate) fn intersect(&mut self, operands: &[Lanes]) -> Option<Extent> {
        operands.iter().filter_map(|operand| operand.extent).reduce(|left, right| Extent {
            shape: left.shape,
            rows: self.fewer(left.rows, right.rows, left.shape.rows),
            cols: self.fewer(left.cols, right.cols, left.shape.cols),
            mask: self.and(left.mask, right.mask),
        })
    }

    /// Applies `op` to the operands' data, lane by lane.
    pub(crate) fn zip<const N: usize>(
        &mut self,
        operands: [Lanes; N],
        op: impl FnOnce(&mut Self, [Value; N]) -> Value,
    ) -> Lanes {
        Lanes { extent: self.intersect(&operands), data: op(self, data_of(operands)) }
    }

    /// The lesser of two counts that are both at most `limit`.
    fn fewer(&mut self, left: Value, right: Value, limit: u32) -> Value {
        match () {
            () if left == right || self.is(right, limit.into()) => left,
            () if self.is(left, limit.into()) => right,
            () => self.builder.binary(BinaryOp::Min, left, right),
        }
    }

    /// Keeps a mask the constant true where it is, which other code looks for.
    pub(crate) fn and(&mut self, left: Value, right: Value) -> Value {
        match () {
            () if left == right || self.is(right, 1) => left,
            () if self.is(left, 1) => right,
            () => self.builder.binary(BinaryOp::And, left, right),
        }
    }

    pub(crate) fn not(&mut self, value: Value) -> Value {
        self.builder.unary(UnaryOp::Not, value)
    }

    /// Whether `value` is the constant with these bits.
    pub(crate) fn is(&self, value: Value, bits: u128) -> bool {
        self.builder.kernel.constant_of(value).is_some_and(|constant| constant.bits == bits)
    }

    /// `number`, in the element type of `like`.
    pub(crate) fn number_like(&mut self, like: Value, number: i8) -> Value {
        let scalar = self.builder.scalar_of(like);
        let written_as = if scalar.is_float() { Scalar::I8 } else { scalar };
        let constant = self.builder.constant(Constant::new(written_as, number as u128));
        self.builder.cast(constant, scalar)
    }

    pub(crate) fn compare_with(&mut self, comparison: Comparison, value: Value, number: i8) -> Value {
        let number = self.number_like(value, number);
        self.builder.compare(comparison, value, number)
    }

    /// True in the live lanes, and false in the others.
    pub(crate) fn liveness(&mut self, extent: Extent) -> Value {
        let Live { rows, cols, mask } = extent.ir_live();
        let within = self.builder.value(Op::Within { rows, cols }, extent.ir_type(Scalar::Bool));
        self.and(within, mask)
    }

    /// `tile`, with `value` in the lanes that were dead.
    pub(crate) fn fill(&mut self, tile: Lanes, value: Value) -> Lanes {
        let is_live = self.liveness(tile.tile());
        let data = self.builder.select(is_live, tile.data, value);
        self.whole(tile.tile().shape).with(data)
    }

    /// Ends the program with a fault if `failed`.
    pub(crate) fn check(&mut self, failed: Value, cause: Cause, details: Option<[Value; 2]>) {
        let details = details.unwrap_or([self.builder.constant(0); 2]);
        let fault = self.builder.fault(cause, details);
        self.builder.effect(Op::Check { failed, fault });
    }

    /// Ends the program with a fault, if it gets here.
    pub(crate) fn always_fault(&mut self, cause: Cause) {
        let always = self.builder.constant(true);
        self.check(always, cause, None);
    }

    /// Records a fault if `failed`, in any live lane if it is a tile, and carries on.
    pub(crate) fn report(&mut self, failed: Lanes, cause: Cause, details: Option<[Value; 2]>) {
        let details = details.unwrap_or([self.builder.constant(0); 2]);
        let fault = self.builder.fault(cause, details);
        let lanes = failed.extent.map(|extent| (extent.ir_shape(), extent.ir_live()));
        self.builder.effect(Op::Report { failed: failed.data, lanes, fault });
    }

    /// Faults where `failed`. That ends a scalar's program. It kills a tile's lanes, and the rest are given.
    pub(crate) fn guard(
        &mut self,
        failed: Lanes,
        cause: Cause,
        details: Option<[Value; 2]>,
    ) -> Option<Extent> {
        let Some(extent) = failed.extent else {
            self.check(failed.data, cause, details);
            return None;
        };
        self.report(failed, cause, details);
        Some(if self.builder.kernel.type_of(failed.data).shape.is_some() {
            let passed = self.not(failed.data);
            Extent { mask: self.and(extent.mask, passed), ..extent }
        } else {
            // All lanes fail together, and a mask that stays constant keeps accesses wide.
            let none = self.builder.constant(0);
            Extent { rows: self.builder.select(failed.data, none, extent.rows), ..extent }
        })
    }
}
