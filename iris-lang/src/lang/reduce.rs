//! Sums, minima and maxima of a tile's live lanes.

use iris_ir::ir::{Axis, Comparison, Op, Scalar, Shape, Type, Value};
use iris_macros::{builtin, primitive};

use super::lanewise::{BinaryFn, binary_fn, cast_bits, output};
use super::math::{greater_or_nan, lesser_or_nan};
use super::{Element, Number, Reduction, Tile};
use crate::reference::{AnyOperand, Axes};
use crate::stage::{Extent, Recorder, Staged, staged};

/// The sum of the live lanes: [`Tile::reduce`] with [`Reduction::Sum`].
#[builtin]
pub fn sum<T: Number, const R: usize, const C: usize>(tile: Tile<T, R, C>) -> T {
    tile.reduce(Reduction::Sum)
}

/// Whether a live lane is true.
#[builtin]
pub fn any<const R: usize, const C: usize>(tile: Tile<bool, R, C>) -> bool {
    tile.cast::<u32>().reduce(Reduction::Max) != 0
}

/// Whether every live lane is true.
#[builtin]
pub fn all<const R: usize, const C: usize>(tile: Tile<bool, R, C>) -> bool {
    !any(!tile)
}

#[primitive]
impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// Combines the live lanes, in the order that [`Reduction`] gives. `f16` and `bf16` are combined in `f32`.
    /// A live NaN makes the result a NaN. With no live lane, the result is zero, [`Number::GREATEST`] or
    /// [`Number::LEAST`].
    pub fn reduce(self, reduction: Reduction) -> T {
        output!(reduce_all(&self, reduction, combine::<T>))
    }

    /// Reduces each row to one lane, which is live if any lane of the row is.
    pub fn reduce_rows(self, reduction: Reduction) -> Tile<T, R> {
        output!(reduce_lines(&self, reduction, Axis::Cols, combine::<T>))
    }

    /// Reduces each column to one lane, which is live if any lane of the column is.
    pub fn reduce_columns(self, reduction: Reduction) -> Tile<T, C> {
        output!(reduce_lines(&self, reduction, Axis::Rows, combine::<T>))
    }
}

/// [`combine`] for some element type.
type CombineFn = fn(Reduction, &[Option<u128>]) -> u128;

#[track_caller]
fn reduce_all(result: &mut dyn AnyOperand, tile: &dyn AnyOperand, reduction: Reduction, combine: CombineFn) {
    staged!(|recorder, tile| {
        let counted = recorder.counted(tile.tile()).with(tile.data);
        record(recorder, reduction, counted, None)
    });
    result.set_lane(0, Some(combine(reduction, &tile.counted_lanes())));
}

/// Reduces each line along an axis. A line that is padding gives a lane that is padding.
#[track_caller]
fn reduce_lines(
    result: &mut dyn AnyOperand,
    tile: &dyn AnyOperand,
    how: Reduction,
    along: Axis,
    combine: CombineFn,
) {
    staged!(|recorder, tile| record_lines(recorder, how, tile, along));
    let (kept, combined) = if along == Axis::Cols { (0, 1) } else { (1, 0) };
    let (from, size) = (tile.history(), tile.size());
    let (length, strides) = (from.counted()[combined], [size[1], 1]);
    result.set_lanes(|line| {
        let lane = |position| {
            let lane = line * strides[kept] + position * strides[combined];
            if position < length && !tile.is_gap(lane) { tile.lane(lane) } else { None }
        };
        let lanes: Vec<_> = (0..size[combined]).map(lane).collect();
        lanes.iter().any(Option::is_some).then(|| combine(how, &lanes))
    });
    result.edit_history(|history| *history = from.moved([from.edges[kept], length.min(1)], kept_axis(along)));
}

fn kept_axis(along: Axis) -> Axes {
    if along == Axis::Cols { Axes::ROWS } else { Axes::COLUMNS_TO_ROWS }
}

/// Reduces the live lanes, whose elements are of type `T`.
fn combine<T: Number>(reduction: Reduction, lanes: &[Option<u128>]) -> u128 {
    if const { T::SCALAR.is_half() } {
        let widened: Vec<_> = lanes.iter().map(|lane| lane.map(cast_bits::<T, f32>)).collect();
        return cast_bits::<f32, T>(combine::<f32>(reduction, &widened));
    }
    let (identity, op): (T, fn(T, T) -> T) = match reduction {
        Reduction::Sum => ((-0.0).cast(), T::add),
        Reduction::Min => (T::GREATEST, lesser_or_nan),
        Reduction::Max => (T::LEAST, greater_or_nan),
        other => unreachable!("the compiler of this release has no {other:?}"),
    };
    combine_by_halves(lanes, identity.to_raw(), &binary_fn(op))
}

/// Combines the upper half of the lanes with the lower half until one lane is left, as every device does.
fn combine_by_halves(lanes: &[Option<u128>], identity: u128, op: BinaryFn<'_>) -> u128 {
    let mut values: Vec<_> =
        lanes.iter().map(|lane| lane.map_or(identity, |bits| op(identity, bits))).collect();
    values.resize(values.len().next_power_of_two(), identity);
    while values.len() > 1 {
        let upper = values.split_off(values.len() / 2);
        values.iter_mut().zip(upper).for_each(|(low, high)| *low = op(*low, high));
    }
    values[0]
}

fn record(
    recorder: &mut Recorder,
    reduction: Reduction,
    tile: Staged,
    along: Option<(Axis, Shape)>,
) -> Value {
    let (extent, builder) = (tile.tile(), &mut recorder.builder);
    let element = builder.scalar_of(tile.data);
    let scalar = if element.is_half() { Scalar::F32 } else { element };
    let (tile, shape, live) = (builder.cast(tile.data, scalar), extent.ir_shape(), extent.ir_live());
    let op = Op::Reduce { reduction, along: along.map(|(axis, _)| extent.ir_axis(axis)), tile, shape, live };
    let result = builder.value(op, Type { scalar, shape: along.map(|(_, line)| line) });
    builder.cast(result, element)
}

fn record_lines(recorder: &mut Recorder, reduction: Reduction, tile: Staged, along: Axis) -> Staged {
    let (from, counted) = (tile.tile(), recorder.counted(tile.tile()));
    let (from, lines, rows, length) = match along {
        Axis::Cols => (Extent { rows: from.rows, ..counted }, from.shape.rows, from.rows, counted.cols),
        Axis::Rows => (Extent { cols: from.cols, ..counted }, from.shape.cols, from.cols, counted.rows),
    };
    let data = record(recorder, reduction, from.with(tile.data), Some((along, Shape::line(lines))));
    let whole = recorder.whole(Shape { rows: lines, cols: 1 });
    let (mask, cols) = (lines_with_a_lane(recorder, from, along), recorder.min(length, whole.cols));
    recorder.moved(from, Extent { rows, cols, mask, ..whole }, kept_axis(along)).with(data)
}

/// For each line along an axis, whether the mask leaves any of its lanes live. For an empty line this is unspecified.
pub(super) fn lines_with_a_lane(recorder: &mut Recorder, extent: Extent, along: Axis) -> Value {
    if recorder.builder.kernel.type_of(extent.mask).shape.is_none() {
        return extent.mask;
    }
    // Each line is given at least one lane, so that the passes can fold the reduction if the mask becomes constant.
    let (one, whole) = (recorder.builder.constant(1_u64), recorder.whole(extent.shape));
    let (searched, lines) = match along {
        Axis::Cols => (Extent { cols: recorder.max(extent.cols, one), ..whole }, extent.shape.rows),
        Axis::Rows => (Extent { rows: recorder.max(extent.rows, one), ..whole }, extent.shape.cols),
    };
    let flags = recorder.builder.cast(extent.mask, Scalar::U32);
    let has_lane = record(recorder, Reduction::Max, searched.with(flags), Some((along, Shape::line(lines))));
    recorder.compare_with(Comparison::Ne, has_lane, 0)
}
