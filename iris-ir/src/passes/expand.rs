//! Rewrites the operations that a lowering does not implement, such as `exp`, and on the CPU reductions along an axis.

use super::Model;
use crate::ir::{Axis, BinaryOp, Block, Builder, Inst, Kernel, Live, Op, Permutation, Reduction};
use crate::ir::{Scalar, Shape, Type, UnaryOp, Value};
use crate::math;

pub(super) fn run(kernel: Kernel, model: Model) -> Kernel {
    let (mut builder, body) = Builder::reopen(kernel);
    expand_block(&mut builder, body, model);
    builder.finish()
}

fn expand_block(builder: &mut Builder, block: Block, model: Model) {
    for mut inst in block {
        inst.op.map_blocks(|inner| builder.block(|builder| expand_block(builder, inner, model)));
        builder.location = inst.location;
        let expansion = match inst.op {
            Op::Unary(UnaryOp::ApproxExp2, _) if model == Model::Threads => None,
            Op::Unary(function, x) => math::emit(builder, function, x),
            Op::Reduce { reduction, along: Some(axis), tile, shape, live } if model == Model::Loops => {
                Some(reduce_along(builder, reduction, axis, tile, shape, live))
            }
            Op::Reduce { reduction: Reduction::Sum, along: None, tile, shape, live }
                if model == Model::Threads =>
            {
                sum_as_one_row(builder, tile, shape, live)
            }
            _ => None,
        };
        match expansion {
            Some(value) => define_as(builder, inst, value),
            None => builder.kernel.body.push(inst),
        }
    }
}

/// Defines the result of `original` as `value`: by renaming the last instruction's result if it can, or else by a cast.
fn define_as(builder: &mut Builder, original: Inst, value: Value) {
    let is_same_type = builder.kernel.type_of(value) == builder.kernel.type_of(original.results[0]);
    match builder.kernel.body.last_mut() {
        Some(last) if is_same_type && last.results == [value] => last.results = original.results,
        _ => builder.push(Op::Cast(value), original.results),
    }
}

/// A sum of floats pairs lanes by their numbers, and threads pair them by their rows and columns. The two agree only if
/// the tile is one row or its width is a power of two, so any other tile first becomes one row.
fn sum_as_one_row(builder: &mut Builder, tile: Value, from: Shape, live: Live) -> Option<Value> {
    let (scalar, reduction, shape) = (builder.scalar_of(tile), Reduction::Sum, Shape::line(from.lanes()));
    if !scalar.is_float() || from.rows == 1 || from.cols.is_power_of_two() {
        return None;
    }
    let tile = fill_dead(builder, reduction, tile, from, live);
    let by = Permutation { offset: 0, row_step: 0, col_step: 1 };
    let tile = builder.value(Op::Permute { tile, from, by }, Type { scalar, shape: Some(shape) });
    let [rows, cols] = [shape.rows, shape.cols].map(|count| builder.constant(u64::from(count)));
    let live = Live { rows, cols, mask: builder.constant(true) };
    Some(builder.value(Op::Reduce { reduction, along: None, tile, shape, live }, scalar))
}

/// `tile`, with the reduction's identity in its dead lanes.
fn fill_dead(builder: &mut Builder, reduction: Reduction, tile: Value, shape: Shape, live: Live) -> Value {
    let identity = builder.constant(reduction.identity(builder.scalar_of(tile)));
    let inside = within(builder, shape, live.rows, live.cols);
    let is_live = builder.binary(BinaryOp::And, inside, live.mask);
    builder.select(is_live, tile, identity)
}

/// Halves the tile along `axis` until each row or column is one lane, in the order that [`Reduction::Sum`] specifies.
fn reduce_along(
    builder: &mut Builder,
    reduction: Reduction,
    axis: Axis,
    tile: Value,
    shape: Shape,
    live: Live,
) -> Value {
    let scalar = builder.scalar_of(tile);
    let (mut length, kept) =
        if axis == Axis::Cols { (shape.cols, shape.rows) } else { (shape.rows, shape.cols) };
    if kept == 1 {
        return builder.value(Op::Reduce { reduction, along: None, tile, shape, live }, scalar);
    }
    let (combine, identity) = (reduction.operation(scalar), builder.constant(reduction.identity(scalar)));
    let shape_of = |length| match axis {
        Axis::Cols => Shape { rows: kept, cols: length },
        Axis::Rows => Shape { rows: length, cols: kept },
    };

    let mut tile = fill_dead(builder, reduction, tile, shape, live);
    loop {
        let (from, half) = (shape_of(length), length.next_power_of_two().div_ceil(2));
        // The last step also lays its results out as one row.
        let to = if half == 1 { Shape::line(kept) } else { shape_of(half) };
        let (row_step, col_step) = if half == 1 && axis == Axis::Cols { (0, length) } else { (from.cols, 1) };
        let slice = |builder: &mut Builder, offset| {
            let by = Permutation { offset, row_step, col_step };
            builder.value(Op::Permute { tile, from, by }, Type { scalar, shape: Some(to) })
        };
        let mut combined = slice(builder, 0);
        if length > 1 {
            let mut upper = slice(builder, if axis == Axis::Cols { half } else { half * kept });
            if length < 2 * half {
                let real = shape_of(length - half);
                let [rows, cols] = [real.rows, real.cols].map(|count| builder.constant(u64::from(count)));
                let is_real = within(builder, to, rows, cols);
                upper = builder.select(is_real, upper, identity);
            }
            combined = builder.binary(combine, combined, upper);
        }
        (tile, length) = (combined, half);
        if length == 1 {
            return tile;
        }
    }
}

fn within(builder: &mut Builder, shape: Shape, rows: Value, cols: Value) -> Value {
    builder.value(Op::Within { rows, cols }, Type { scalar: Scalar::Bool, shape: Some(shape) })
}
