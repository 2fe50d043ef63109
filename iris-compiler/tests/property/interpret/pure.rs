//! The operations that only compute.

use iris_compiler::ir::{Axis, BinaryOp, Constant, Op, Query, Reduction, Scalar, Shape, Type};

use super::lane::{Known, Lane};
use super::{Interpreted, Interpreter, number};
use crate::case::{RANK, RESULTS_AT, WORLD_SIZE, heap_offset};

impl Interpreter<'_> {
    pub(super) fn pure(&self, op: &Op, ty: Type) -> Interpreted<Vec<Lane>> {
        let Op::Reduce { reduction, along, tile, shape, live } = *op else {
            let shape = ty.shape.unwrap_or(Shape::line(1));
            return Ok((0..shape.lanes()).map(|index| self.compute(op, ty.scalar, shape, index)).collect());
        };
        let live = self.live(shape, live)?;
        let Shape { rows, cols } = shape;
        // The number of results, the lanes that each combines, and the strides between results and between lanes.
        let (results, length, result_step, step) = match along {
            None => (1, shape.lanes(), 0, 1),
            Some(Axis::Cols) => (rows, cols, cols, 1),
            Some(Axis::Rows) => (cols, rows, 1, cols),
        };
        let reduce_one = |result| {
            let lanes = (0..length).map(|index| result * result_step + index * step);
            reduce(reduction, ty.scalar, lanes.map(|at| (live[at as usize], self.lane(tile, at))))
        };
        Ok((0..results).map(reduce_one).collect())
    }

    fn compute(&self, op: &Op, scalar: Scalar, shape: Shape, index: u32) -> Lane {
        let (row, col) = (index / shape.cols, index % shape.cols);
        let lane = |value| self.lane(value, index);
        let bits = |value| lane(value).bits;
        let type_of = |value| self.kernel.type_of(value).scalar;
        let result = match *op {
            Op::Binary(op, a, b) => return Lane::binary(op, scalar, lane(a), lane(b)),
            Op::Bitcast(a) => return lane(a).unless(lane(a).known == Known::Nan),
            Op::Select { condition, then, otherwise } => {
                return lane(if bits(condition) != 0 { then } else { otherwise })
                    .unless(lane(condition).known == Known::Not);
            }
            Op::Permute { tile, from, by } => {
                let source = by.offset + row * by.row_step + col * by.col_step;
                return if source < from.lanes() {
                    self.lane(tile, source)
                } else {
                    Lane::unspecified(scalar)
                };
            }
            Op::Repack { tile, .. } => {
                let (size, from) = (scalar.bytes(), type_of(tile).bytes());
                return (index * size..(index + 1) * size).rev().fold(Lane::exactly(0_u8), |high, byte| {
                    let source = self.lane(tile, byte / from);
                    let bits = high.bits << 8 | source.bits >> (byte % from * 8) & 0xff;
                    Lane { bits, ..high }.unless(source.known != Known::Exactly)
                });
            }
            Op::Query(Query::ProgramId(axis)) => self.program[usize::from(axis)].into(),
            Op::Query(Query::ProgramCount(axis)) => self.grid[usize::from(axis)].into(),
            Op::Query(Query::Rank) => RANK.into(),
            Op::Query(Query::WorldSize) => WORLD_SIZE.into(),
            Op::Ring => RESULTS_AT.into(),
            Op::Translate { address, rank } => bits(address) + u128::from(heap_offset(bits(rank) as u64)),
            Op::Offset { address, element, index } => {
                bits(address) + bits(index) * u128::from(element.bytes())
            }
            Op::Disjoint([(a, a_bytes), (b, b_bytes)]) => {
                (bits(a) + bits(a_bytes) <= bits(b) || bits(b) + bits(b_bytes) <= bits(a)).into()
            }
            Op::Unary(op, a) => number::unary(op, scalar, bits(a)),
            Op::Compare(comparison, a, b) => number::compare(comparison, type_of(a), bits(a), bits(b)).into(),
            Op::Fma(a, b, c) => number::fma(scalar, bits(a), bits(b), bits(c)),
            Op::Cast(a) => number::cast(type_of(a), scalar, bits(a)),
            Op::Iota(axis) => if axis == Axis::Rows { row } else { col }.into(),
            Op::Within { rows, cols } => {
                (u128::from(row) < bits(rows) && u128::from(col) < bits(cols)).into()
            }
            _ => unreachable!("{op:?} is not lane by lane"),
        };
        Lane::computed(scalar, result, &op.operands().into_iter().map(lane).collect::<Vec<_>>())
    }
}

/// Each item is whether a lane is live, and its value.
fn reduce(reduction: Reduction, scalar: Scalar, lanes: impl Iterator<Item = (Lane, Lane)>) -> Lane {
    let [least, greatest] = number::extremes(scalar);
    let (op, identity) = match reduction {
        Reduction::Sum => (BinaryOp::Add, if scalar.is_float() { number::from_f64(scalar, -0.0) } else { 0 }),
        Reduction::Min if scalar.is_float() => (BinaryOp::Minimum, greatest),
        Reduction::Max if scalar.is_float() => (BinaryOp::Maximum, least),
        Reduction::Min => (BinaryOp::Min, greatest),
        Reduction::Max => (BinaryOp::Max, least),
        other => panic!("the interpreter lacks {other:?}"),
    };
    let identity = Lane::exactly(Constant::new(scalar, identity).bits);
    let counted = |(live, lane): (Lane, Lane)| {
        if live.bits != 0 { lane } else { identity }.unless(live.known == Known::Not)
    };
    let mut lanes: Vec<_> = lanes.map(counted).collect();
    lanes.resize(lanes.len().next_power_of_two(), identity);
    while lanes.len() > 1 {
        let (lower, upper) = lanes.split_at(lanes.len() / 2);
        lanes = lower.iter().zip(upper).map(|(a, b)| Lane::binary(op, scalar, *a, *b)).collect();
    }
    Lane::binary(op, scalar, lanes[0], identity)
}
