//! The matrix product of two tiles.

use half::{bf16, f16};
use iris_ir::ir::{self, Axis, Comparison, Dot, Op, Permutation, Scalar, Shape, Source, Value};
use iris_macros::primitive;

use super::lanewise::{cast_bits, output};
use super::reduce::lines_with_a_lane;
use super::{Float, Tile};
use crate::reference::{AnyOperand, History, max_each, min_each};
use crate::stage::{Extent, Recorder, Staged, staged};

/// An element type that [`dot`] multiplies: `f32`, `f16` or `bf16`.
#[diagnostic::on_unimplemented(
    message = "`dot` cannot multiply tiles of `{Self}`",
    note = "it takes `f32`, `f16` and `bf16`"
)]
pub trait Factor: Float {}

impl Factor for f32 {}
impl Factor for f16 {}
impl Factor for bf16 {}

/// `acc + a × b`, the matrix product, summed in `f32`.
///
/// Tiles may hang over the edge of a matrix. A dead row of `a` or a dead column of `b` is dead in the result, unless
/// `acc` has values there from memory or from an earlier product. Any other dead lane counts as zero. Devices differ
/// in whether such a zero times a live infinity or NaN gives a NaN.
///
/// Each device adds the products in an order of its own, and may round them first. So the last bits can differ
/// between devices and between tile sizes, but never between runs. `f32` factors keep their full precision.
///
/// It is fastest when `a` and `b` come straight from [`load`](super::load) and nothing else uses them.
#[doc(alias = "matmul")]
#[primitive]
pub fn dot<T: Factor, const M: usize, const K: usize, const N: usize>(
    a: Tile<T, M, K>,
    b: Tile<T, K, N>,
    acc: Tile<f32, M, N>,
) -> Tile<f32, M, N> {
    output!(multiply([&a, &b, &acc], cast_bits::<T, f32>))
}

#[track_caller]
fn multiply(result: &mut dyn AnyOperand, [a, b, acc]: [&dyn AnyOperand; 3], to_f32: fn(u128) -> u128) {
    let (element, [_, depth], [_, width]) = (a.element(), a.size(), b.size());
    staged!(|recorder, a, b, acc| record(recorder, element, [a, b], acc));
    let widen = |lane: Option<u128>| lane.map(|bits| f32::from_bits(to_f32(bits) as u32));
    let [x, y] = [a, b].map(|factor| Vec::from_iter(factor.counted_lanes().into_iter().map(widen)));
    let mut accumulator: Vec<_> =
        (0..acc.lane_count()).map(|lane| f32::from_bits(acc.lane(lane).unwrap_or_default() as u32)).collect();
    for (lane, x) in x.iter().enumerate() {
        if let Some(x) = *x {
            add_multiple(
                &mut accumulator[lane / depth * width..][..width],
                x,
                &y[lane % depth * width..][..width],
            );
        }
    }
    let ([rows, a_depth], [b_depth, cols]) = (a.history().counted(), b.history().counted());
    let has_row: Vec<_> =
        x.chunks(depth).map(|row| a_depth == 0 || row.iter().any(Option::is_some)).collect();
    let has_col: Vec<_> =
        (0..width).map(|col| b_depth == 0 || y[col..].iter().step_by(width).any(Option::is_some)).collect();
    let History { edges, reached: held, .. } = *acc.history();
    let reached = max_each(held, [rows, cols]);
    // Past the factors' edges, no row or column counts as masked.
    let is_masked = |row: usize, col: usize| row < rows && !has_row[row] || col < cols && !has_col[col];
    result.compute(&[acc], |lane| {
        let (row, col) = (lane / width, lane % width);
        let holds_data = row < held[0] && col < held[1];
        let is_live = row < reached[0] && col < reached[1] && (holds_data || !is_masked(row, col));
        if is_live && acc.lane(lane).is_some() { Some(accumulator[lane].to_bits().into()) } else { None }
    });
    result.retain_gaps(|lane| is_masked(lane / width, lane % width));
    result.edit_history(|history| {
        history.add_data([rows, cols]);
        (history.edges, history.is_product) = (min_each(edges, reached), true);
    });
}

fn add_multiple(accumulator: &mut [f32], x: f32, row: &[Option<f32>]) {
    // A `while` loop, since the reference device mostly runs unoptimised.
    let mut col = 0;
    while col < row.len() {
        if let Some(y) = row[col] {
            accumulator[col] += x * y;
        }
        col += 1;
    }
}

fn record(recorder: &mut Recorder, element: Scalar, factors: [Staged; 2], acc: Staged) -> Staged {
    let [a, b] = factors.map(|tile| recorder.counted(tile.tile()).with(tile.data));
    let (held, op) =
        (acc.tile(), Dot { element, a: factor(recorder, a), b: factor(recorder, b), acc: acc.data });
    let data = recorder.builder.value(Op::Dot(op), held.ir_type(Scalar::F32));
    recorder.accumulators.insert(data, acc.data);

    let (a, b) = (a.tile(), b.tile());
    let product = recorder.with_data(held, [a.rows, b.cols]);
    let reached = product.reached;
    let edges = [
        recorder.min_within(held.rows, reached[0], held.shape.rows),
        recorder.min_within(held.cols, reached[1], held.shape.cols),
    ];
    let [has_row, has_col] = [(a, Axis::Cols), (b, Axis::Rows)]
        .map(|(factor, along)| unmasked_lines(recorder, factor, along, held));
    let mut is_live = recorder.and(has_row, has_col);
    let is_masked = recorder.not(is_live);
    let gaps = recorder.and(held.gaps, is_masked);
    if !recorder.is_constant(is_live, 1) {
        let whole = recorder.whole(held.shape);
        let holds_data = recorder.liveness(whole.with_edges(held.reached));
        is_live = recorder.or(is_live, holds_data);
    }
    Extent { mask: recorder.and(held.mask, is_live), gaps, ..product.with_edges(edges) }.with(data)
}

/// A mask for `product` that is false in each row or column for which the whole line of `factor` is masked.
fn unmasked_lines(recorder: &mut Recorder, factor: Extent, along: Axis, product: Extent) -> Value {
    let mut has_lane = lines_with_a_lane(recorder, factor, along);
    if recorder.is_constant(has_lane, 1) {
        return has_lane;
    }
    let whole = recorder.whole(product.shape);
    let (lines, depth, inside, steps) = match along {
        Axis::Cols => (factor.shape.rows, factor.cols, Extent { rows: factor.rows, ..whole }, [1, 0]),
        Axis::Rows => (factor.shape.cols, factor.rows, Extent { cols: factor.cols, ..whole }, [0, 1]),
    };
    if recorder.builder.kernel.type_of(has_lane).shape.is_some() {
        let [row_step, col_step] = if product.shape.cols == 1 { [0, steps[0]] } else { steps };
        let op = Op::Permute {
            tile: has_lane,
            from: Shape::line(lines),
            by: Permutation { offset: 0, row_step, col_step },
        };
        has_lane = recorder.builder.value(op, product.ir_type(Scalar::Bool));
    }
    let (is_empty, is_inside) = (recorder.compare_with(Comparison::Eq, depth, 0), recorder.liveness(inside));
    let is_outside = recorder.not(is_inside);
    let is_exempt = recorder.or(is_empty, is_outside);
    recorder.or(has_lane, is_exempt)
}

/// Converts a factor to the IR's form. That has no mask, so masked lanes become zeros.
fn factor(recorder: &mut Recorder, tile: Staged) -> ir::Factor {
    let Extent { shape, rows, cols, mask, .. } = tile.tile();
    let zero = recorder.number_like(tile.data, 0);
    ir::Factor {
        source: Source::Tile(recorder.select(mask, tile.data, zero)),
        shape,
        rows,
        cols,
        is_transposed: false,
    }
}
