//! A staged scalar or tile, and the IR values that say which lanes of a tile are live.

use iris_ir::ir::{Axis, BinaryOp, Cause, Comparison, Live, Op, Scalar, Shape, Type, Value};

use super::origin::Origins;
use super::{Recorder, refuse};

/// A staged scalar, or a staged tile with its live lanes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Staged {
    pub data: Value,
    pub extent: Option<Extent>,
}

/// A tile's shape and live lanes. A lane is live if it is within `rows` and `cols` and true in `mask`.
///
/// In the language a 1-D tile is a column, and in the IR it is a row. The `ir_` methods convert.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extent {
    pub shape: Shape,
    pub rows: Value,
    pub cols: Value,
    pub mask: Value,
    /// The remaining fields are the staged form of a [`History`](crate::reference::History).
    pub reached: [Value; 2],
    pub gaps: Value,
    pub is_patterned: Value,
    pub origins: Origins,
}

impl Extent {
    pub fn ir_shape(self) -> Shape {
        self.shape.laid_out()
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

    pub fn edges(self) -> [Value; 2] {
        [self.rows, self.cols]
    }

    pub fn with_edges(self, [rows, cols]: [Value; 2]) -> Self {
        Self { rows, cols, ..self }
    }

    pub fn with(self, data: Value) -> Staged {
        Staged { data, extent: Some(self) }
    }
}

impl Staged {
    /// The extent of an operand whose type is a tile.
    pub fn tile(self) -> Extent {
        self.extent.unwrap_or_else(|| refuse("a tile came from a host function".into()))
    }
}

impl From<Value> for Staged {
    fn from(data: Value) -> Self {
        Self { data, extent: None }
    }
}

impl Recorder {
    /// The extent of a tile whose lanes are all live.
    pub(crate) fn whole(&mut self, shape: Shape) -> Extent {
        let [rows, cols] = [shape.rows, shape.cols].map(|count| self.builder.constant(u64::from(count)));
        let (mask, reached) = (self.builder.constant(true), [self.builder.constant(0_u64); 2]);
        let no = self.builder.constant(false);
        Extent { shape, rows, cols, mask, reached, gaps: no, is_patterned: no, origins: Origins::NONE }
    }

    /// As [`Recorder::whole`], for a tile whose lanes may differ though none came from memory.
    pub(crate) fn patterned(&mut self, shape: Shape) -> Extent {
        Extent { is_patterned: self.builder.constant(true), ..self.whole(shape) }
    }

    /// The lanes in which a tile of `bool` is live and true.
    pub(crate) fn true_lanes(&mut self, selection: Staged) -> Option<Extent> {
        selection.extent.map(|extent| Extent { mask: self.and(extent.mask, selection.data), ..extent })
    }

    /// The number of lanes within the edges.
    pub(crate) fn area(&mut self, extent: Extent) -> Value {
        self.builder.binary(BinaryOp::Mul, extent.rows, extent.cols)
    }

    /// The address `index` elements after `address`.
    pub(crate) fn offset(&mut self, address: Value, index: Value, element: Scalar) -> Value {
        self.builder.value(Op::Offset { address, element, index }, Scalar::Ptr)
    }

    /// The extent of a tile that is read from memory, where `selection` is live and true.
    pub(crate) fn loaded(&mut self, selection: Staged) -> Option<Extent> {
        let Extent { shape, rows, cols, mask, .. } = self.true_lanes(selection)?;
        Some(Extent { rows, cols, mask, reached: [rows, cols], ..self.whole(shape) })
    }

    /// The lanes that are live in all `extents`. `None` stands for a scalar.
    pub(crate) fn intersect(&mut self, extents: &[Option<Extent>]) -> Option<Extent> {
        extents.iter().flatten().copied().reduce(|left, right| Extent {
            shape: left.shape,
            rows: self.min_within(left.rows, right.rows, left.shape.rows),
            cols: self.min_within(left.cols, right.cols, left.shape.cols),
            mask: self.and(left.mask, right.mask),
            reached: self.max_each(left.reached, right.reached),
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
            let size = [extent.shape.rows, extent.shape.cols][axis];
            if size == 1 || self.is_constant(reached, 0) || self.is_at_most(edge, reached) {
                return edge;
            }
            let (is_unreached, clipped) =
                (self.compare_with(Comparison::Eq, reached, 0), self.min(edge, reached));
            self.select(is_unreached, edge, clipped)
        }))
    }

    /// Applies `op` to the operands' data, lane by lane.
    pub(crate) fn zip<const N: usize>(
        &mut self,
        operands: [Staged; N],
        op: impl FnOnce(&mut Self, [Value; N]) -> Value,
    ) -> Staged {
        let extent = self.intersect(&operands.map(|operand| operand.extent));
        Staged { extent, data: op(self, operands.map(|operand| operand.data)) }
    }

    /// True in the live lanes, and false in the others.
    pub(crate) fn liveness(&mut self, extent: Extent) -> Value {
        let Live { rows, cols, mask } = extent.ir_live();
        if self.is_constant(extent.rows, extent.shape.rows.into())
            && self.is_constant(extent.cols, extent.shape.cols.into())
        {
            return mask;
        }
        let within = self.builder.value(Op::Within { rows, cols }, extent.ir_type(Scalar::Bool));
        self.and(within, mask)
    }

    /// As [`Recorder::liveness`], for a caller that ignores the lanes past `edges`.
    pub(crate) fn liveness_inside(&mut self, extent: Extent, edges: [Value; 2]) -> Value {
        let covers = self.is_at_most(edges[0], extent.rows) && self.is_at_most(edges[1], extent.cols);
        if covers { extent.mask } else { self.liveness(extent) }
    }

    /// `tile`, with `value` in the lanes that were dead.
    pub(crate) fn fill(&mut self, tile: Staged, value: Value) -> Staged {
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
            self.select(was_full, whole.reached[axis], size)
        });
        let (origins, gaps) = (self.widened(from.origins), self.and(from.gaps, is_live));
        let kept = Extent { mask: whole.mask, origins, gaps, ..from.with_edges(whole.edges()) };
        let mut result = self.with_data(kept, filled);
        for axis in (0..2).filter(|&axis| filled[axis] == whole.edges()[axis]) {
            result.reached[axis] = filled[axis];
        }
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

    /// Records a fault if `failed` is true, in any live lane if it is a tile. The program continues.
    pub(crate) fn report(&mut self, failed: Staged, cause: Cause, details: Option<[Value; 2]>) {
        let details = details.unwrap_or([self.builder.constant(0); 2]);
        let fault = self.builder.fault(cause, details);
        let lanes = failed.extent.map(|extent| (extent.ir_shape(), self.counted(extent).ir_live()));
        self.builder.effect(Op::Report { failed: failed.data, lanes, fault });
    }

    /// Faults where `failed` is true. For a scalar that ends the program. For a tile it returns the lanes that passed.
    pub(crate) fn guard(
        &mut self,
        failed: Staged,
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
            // All lanes fail together. Setting the rows to zero keeps the mask constant, which allows wide accesses.
            let none = self.builder.constant(0);
            Extent { rows: self.builder.select(failed.data, none, extent.rows), ..extent }
        })
    }
}
