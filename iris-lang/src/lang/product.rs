//! The matrix product of two tiles.

use half::{bf16, f16};
use iris_ir::ir::{self, Axis, Comparison, Dot, Op, Permutation, Scalar, Shape, Source, Value};
use iris_macros::primitive;

use super::operand::{lanewise, padding};
use super::reduce::lines_with_a_lane;
use super::{Float, Operand, Tile};
use crate::reference::history::History;
use crate::stage::{Extent, Lanes, Recorder, staged};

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
/// Tiles that hang over the edge of a matrix need no care. A dead row of `a` or a dead column of `b` is dead in the
/// result, unless `acc` has values from memory or from an earlier product there. Any other dead
/// lane counts as zero. Devices differ in whether such a zero
/// times a live infinity or NaN gives a NaN.
///
/// Each device adds the products in an order of its own, and may round them first. So the last bits can differ
/// between devices and between tile sizes, but never between runs. `f32` factors keep their full precision.
///
/// It is fastest when `a` and `b` come straight from [`load`](super::load) and nothing else uses them.
#[doc(alias = "matmul")]
#[primitive]
#[track_caller]
pub fn dot<T: Factor, const M: usize, const K: usize, const N: usize>(
    a: Tile<T, M, K>,
    b: Tile<T, K, N>,
    acc: Tile<f32, M, N>,
) -> Tile<f32, M, N> {
    staged!(|recorder, a, b, acc| record(recorder, T::SCALAR, [a, b], acc));
    let (x, y) = (counted(&a), counted(&b));
    let mut sums: Vec<f32> = (0..M * N).map(|lane| acc.lane(lane).unwrap_or_default()).collect();
    for (lane, x) in x.iter().enumerate() {
        if let Some(x) = *x {
            add_multiple(&mut sums[lane / K * N..][..N], x, &y[lane % K * N..][..N]);
        }
    }
    let ([rows, a_depth], [b_depth, cols]) = (a.history.counted(), b.history.counted());
    let has_row: Vec<_> = x.chunks(K).map(|row| a_depth == 0 || row.iter().any(Option::is_some)).collect();
    let has_col: Vec<_> =
        (0..N).map(|col| b_depth == 0 || y[col..].iter().step_by(N).any(Option::is_some)).collect();
    let History { edges, reached: held, .. } = acc.history;
    let reached = [held[0].max(rows), held[1].max(cols)];
    // Outside the factors' edges, their masks say nothing.
    let is_masked = |row: usize, col: usize| row < rows && !has_row[row] || col < cols && !has_col[col];
    let mut product: Tile<f32, M, N> = lanewise(&[acc.trace()], |lane| {
        let (row, col) = (lane / N, lane % N);
        let holds_data = row < held[0] && col < held[1];
        let is_live = row < reached[0] && col < reached[1] && (holds_data || !is_masked(row, col));
        acc.lane(lane).filter(|_| is_live).map(|_| sums[lane])
    });
    for (lane, marks) in product.marks.as_flattened_mut().iter_mut().enumerate() {
        marks.is_gap &= is_masked(lane / N, lane % N);
    }
    product.history.add_data([rows, cols]);
    product.history.edges = [0, 1].map(|axis| edges[axis].min(reached[axis]));
    product.history.is_product = true;
    product
}

/// The lanes of a factor, with its padding dead.
fn counted<T: Factor, const R: usize, const C: usize>(factor: &Tile<T, R, C>) -> Vec<Option<f32>> {
    let is_padding = padding(factor);
    (0..R * C).map(|lane| factor.lane(lane).filter(|_| !is_padding(lane)).map(T::cast)).collect()
}

fn add_multiple(sums: &mut [f32], x: f32, row: &[Option<f32>]) {
    // A plain loop, since the reference device mostly runs unoptimised.
    let mut col = 0;
    while col < row.len() {
        if let Some(y) = row[col] {
            sums[col] += x * y;
        }
        col += 1;
    }
}

fn record(recorder: &mut Recorder, element: Scalar, factors: [Lanes; 2], acc: Lanes) -> Lanes {
    let [a, b] = factors.map(|tile| recorder.counted(tile.tile()).with(tile.data));
    let (held, op) =
        (acc.tile(), Dot { element, a: factor(recorder, a), b: factor(recorder, b), acc: acc.data });
    let data = recorder.builder.value(Op::Dot(op), held.ir_type(Scalar::F32));
    recorder.accumulators.insert(data, acc.data);

    let (a, b) = (a.tile(), b.tile());
    let product = recorder.with_data(held, [a.rows, b.cols]);
    let reached = product.reached;
    let edges = [
        recorder.fewer(held.rows, reached[0], held.shape.rows),
        recorder.fewer(held.cols, reached[1], held.shape.cols),
    ];
    let [has_row, has_col] = [(a, Axis::Cols), (b, Axis::Rows)]
        .map(|(factor, along)| unmasked_lines(recorder, factor, along, held));
    let mut is_live = recorder.and(has_row, has_col);
    let is_masked = recorder.not(is_live);
    let gaps = recorder.and(held.gaps, is_masked);
    if !recorder.is(is_live, 1) {
        let whole = recorder.whole(held.shape);
        let holds_data = recorder.liveness(whole.with_edges(held.reached));
        is_live = recorder.or(is_live, holds_data);
    }
    Extent { mask: recorder.and(held.mask, is_live), gaps, ..product.with_edges(edges) }.with(data)
}

/// False in the rows or the columns of `product` whose whole line of `factor`, along `along`, is masked.
fn unmasked_lines(recorder: &mut Recorder, factor: Extent, along: Axis, product: Extent) -> Value {
    let mut has_lane = lines_with_a_lane(recorder, factor, along);
    if recorder.is(has_lane, 1) {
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
    let says_nothing = recorder.or(is_empty, is_outside);
    recorder.or(has_lane, says_nothing)
}

/// A factor in the IR has no mask, so the lanes that one kills become zeros.
fn factor(recorder: &mut Recorder, tile: Lanes) -> ir::Factor {
    let Extent { shape, rows, cols, mask, .. } = tile.tile();
    let zero = recorder.number_like(tile.data, 0);
    ir::Factor { source: Source::Tile(recorder.choose(mask, tile.data, zero)), shape, rows, cols }
}
