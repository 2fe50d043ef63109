//! A staged scalar or tile, and the bookkeeping of which lanes are live.

use iris_ir::ir::{Axis, Cause, Comparison, Live, Op, Scalar, Shape, Type, Value};

use super::data::Settle;
use super::origin::Origins;
use super::{Node, Recorder, Source, refuse};

/// A staged scalar, or a staged tile with its live lanes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lanes {
    pub data: Value,
    pub extent: Option<Extent>,
}

/// A tile's shape and live lanes, as the language sees them: a 1-D tile is a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    pub shape: Shape,
    pub rows: Value,
    pub cols: Value,
    pub mask: Value,
    /// These three are as in [`History`](crate::reference::history::History).
    pub reached: [Value; 2],
    pub gaps: Value,
    pub is_patterned: Value,
    pub origins: Origins,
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

    /// The rows and the columns.
    pub fn edges(self) -> [Value; 2] {
        [self.rows, self.cols]
    }

    pub fn with_edges(self, [rows, cols]: [Value; 2]) -> Self {
        Self { rows, cols, ..self }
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
        Self::Leaf(value)
    }
}

fn data_of<const N: usize>(operands: [Lanes; N]) -> [Value; N] {
    operands.map(|operand| operand.data)
}

impl Recorder {
    /// What `dummy`, a scalar or a tile, stands for.
    pub(crate) fn lanes_of(&mut self, dummy: &dyn Settle, node: Node) -> Lanes {
        match dummy.settled(node, self) {
            Node::Leaf(data) => data.into(),
            Node::Tile(tile) => self.unpack(*tile),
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
        let (mask, reached) = (self.builder.constant(true), [self.builder.constant(0_u64); 2]);
        let no = self.builder.constant(false);
        Extent { shape, rows, cols, mask, reached, gaps: no, is_patterned: no, origins: Origins::NONE }
    }

    /// Every lane of `shape` is live, and they may differ, though none came from memory.
    pub(crate) fn patterned(&mut self, shape: Shape) -> Extent {
        Extent { is_patterned: self.builder.constant(true), ..self.whole(shape) }
    }

    /// The lanes of a tile that is read from memory, where `selection` is live and true.
    pub(crate) fn loaded(&mut self, selection: Lanes) -> Option<Extent> {
        let Extent { shape, rows, cols, mask, .. } = self.selected(selection)?;
        Some(Extent { rows, cols, mask, reached: [rows, cols], ..self.whole(shape) })
    }

    /// The lanes that are live in all `operands`, if one of them is a tile.
    pub(crate) fn intersect(&mut self, operands: &[Lanes]) -> Option<Extent> {
        operands.iter().filter_map(|operand| operand.extent).reduce(|left, right| Extent {
            shape: left.shape,
            rows: self.fewer(left.rows, right.rows, left.shape.rows),
            cols: self.fewer(left.cols, right.cols, left.shape.cols),
            mask: self.and(left.mask, right.mask),
            reached: self.farther(left.reached, right.reached),
            gaps: self.or(left.gaps, right.gaps),
            is_patterned: self.or(left.is_patterned, right.is_patterned),
            origins: self.join_origins(left, right),
        })
    }

    /// `extent` without its padding: the lanes that count in a reduction.
    pub(crate) fn counted(&mut self, extent: Extent) -> Extent {
        let is_no_gap = self.not(extent.gaps);
        let extent = Extent { mask: self.and(extent.mask, is_no_gap), ..extent };
        extent.with_edges([0, 1].map(|axis| {
            let (edge, reached) = (extent.edges()[axis], extent.reached[axis]);
            if [extent.shape.rows, extent.shape.cols][axis] == 1
                || self.is(reached, 0)
                || self.is_at_most(edge, reached)
            {
                return edge;
            }
            let (is_unreached, clipped) =
                (self.compare_with(Comparison::Eq, reached, 0), self.lesser(edge, reached));
            self.choose(is_unreached, edge, clipped)
        }))
    }

    /// Applies `op` to the operands' data, lane by lane.
    pub(crate) fn zip<const N: usize>(
        &mut self,
        operands: [Lanes; N],
        op: impl FnOnce(&mut Self, [Value; N]) -> Value,
    ) -> Lanes {
        Lanes { extent: self.intersect(&operands), data: op(self, data_of(operands)) }
    }

    /// True in the live lanes, and false in the others.
    pub(crate) fn liveness(&mut self, extent: Extent) -> Value {
        let Live { rows, cols, mask } = extent.ir_live();
        if self.is(extent.rows, extent.shape.rows.into()) && self.is(extent.cols, extent.shape.cols.into()) {
            return mask;
        }
        let within = self.builder.value(Op::Within { rows, cols }, extent.ir_type(Scalar::Bool));
        self.and(within, mask)
    }

    /// As [`Recorder::liveness`], where only the lanes inside `edges` matter.
    pub(crate) fn liveness_inside(&mut self, extent: Extent, edges: [Value; 2]) -> Value {
        let covers = self.is_at_most(edges[0], extent.rows) && self.is_at_most(edges[1], extent.cols);
        if covers { extent.mask } else { self.liveness(extent) }
    }

    /// `tile`, with `value` in the lanes that were dead.
    pub(crate) fn fill(&mut self, tile: Lanes, value: Value) -> Lanes {
        let (from, whole) = (tile.tile(), self.whole(tile.tile().shape));
        let is_live = self.liveness(from);
        let data = self.builder.select(is_live, tile.data, value);
        // The filled lanes count as data.
        let filled = [0, 1].map(|axis| {
            let (edge, size) = (from.edges()[axis], whole.edges()[axis]);
            if edge == from.reached[axis] && from.origins == Origins::NONE {
                return size;
            }
            let was_full = self.compare(Comparison::Eq, edge, size);
            self.choose(was_full, whole.reached[axis], size)
        });
        let (origins, gaps) = (self.widened(from.origins), self.and(from.gaps, is_live));
        let kept = Extent { mask: whole.mask, origins, gaps, ..from.with_edges(whole.edges()) };
        let mut result = self.with_data(kept, filled);
        result.reached =
            [0, 1].map(
                |axis| if filled[axis] == whole.edges()[axis] { filled[axis] } else { result.reached[axis] },
            );
        result.with(data)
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
        let lanes = failed.extent.map(|extent| (extent.ir_shape(), self.counted(extent).ir_live()));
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
