//! Describes to the IR the memory that a load, a store or an atomic touches.

use iris_ir::ir::{self, Access, Addressing, Axis, BinaryOp, Op, Scalar, Type};

use crate::stage::{Extent, Lanes, Recorder};

impl Recorder {
    /// The lanes that are live and true in `selection`.
    pub(crate) fn selected(&mut self, selection: Lanes) -> Option<Extent> {
        selection.extent.map(|extent| Extent { mask: self.and(extent.mask, selection.data), ..extent })
    }

    /// The access to the lanes of `extent`, or to one element, and the type of what it reads. `offsets` is a tile
    /// of indices, or the stride between rows.
    pub(crate) fn access(
        &mut self,
        element: Scalar,
        base: Lanes,
        offsets: Lanes,
        extent: Option<Extent>,
    ) -> (Access, Type) {
        let lanes = extent.map(|extent| {
            let addressing = match offsets.extent {
                Some(_) => Addressing::Indexed { indices: offsets.data },
                None if extent.shape.cols > 1 || self.is(offsets.data, 1) => {
                    Addressing::Rows { stride: offsets.data }
                }
                // A column of a matrix is a row to the IR, but its lanes are not neighbours.
                None => {
                    let rows =
                        self.builder.value(Op::Iota(extent.ir_axis(Axis::Rows)), extent.ir_type(Scalar::U64));
                    Addressing::Indexed { indices: self.builder.binary(BinaryOp::Mul, rows, offsets.data) }
                }
            };
            ir::Lanes { shape: extent.ir_shape(), addressing, live: extent.ir_live() }
        });
        let ty = Type { scalar: element, shape: lanes.map(|lanes| lanes.shape) };
        (Access { element, base: base.data, lanes }, ty)
    }
}
