//! Sums, minima and maxima of a tile's live lanes.

use std::ops::Range;

use iris_ir::ir::{Axis, Comparison, Op, Scalar, Shape, Type, Value};
use iris_macros::{iris_fn, primitive};

use super::math::{greater_or_nan, lesser_or_nan};
use super::operand::{padding, with_history};
use super::{Element, Number, Operand, Reduction, Tile};
use crate::reference::history::Axes;
use crate::stage::{Extent, Lanes, Recorder, staged};

/// The sum of the live lanes: [`Tile::reduce`] with [`Reduction::Sum`].
#[iris_fn]
#[track_caller]
pub fn sum<T: Number, const R: usize, const C: usize>(tile: Tile<T, R, C>) -> T {
    tile.reduce(Reduction::Sum)
}

/// Whether a live lane is true.
#[iris_fn]
#[track_caller]
pub fn any<const R: usize, const C: usize>(tile: Tile<bool, R, C>) -> bool {
    tile.cast::<u32>().reduce(Reduction::Max) != 0
}

/// Whether every live lane is true.
#[iris_fn]
#[track_caller]
pub fn all<const R: usize, const C: usize>(tile: Tile<bool, R, C>) -> bool {
    !any(!tile)
}

#[primitive]
impl<T: Number, const R: usize, const C: usize> Tile<T, R, C> {
    /// Combines the live lanes, in the order that [`Reduction`] gives. `f16` and `bf16` are combined in `f32`.
    /// A live NaN makes the result a NaN. With no live lane, the result is zero, [`Number::GREATEST`] or [`Number::LEAST`].
    #[track_caller]
    pub fn reduce(self, reduction: Reduction) -> T {
        let tile = self;
        staged!(|recorder, tile| {
            let counted = recorder.counted(tile.tile()).with(tile.data);
            record(recorder, reduction, counted, None)
        });
        combine(reduction, counted(&tile, 0..R * C))
    }

    /// Reduces each row to one lane, which is live if any of the row's is.
    #[track_caller]
    pub fn reduce_rows(self, reduction: Reduction) -> Tile<T, R> {
        let tile = self;
        staged!(|recorder, tile| record_lines(recorder, reduction, tile, Axis::Cols));
        combine_lines(reduction, &tile, Axis::Cols, |row, col| row * C + col)
    }

    /// Reduces each column to one lane, which is live if any of the column's is.
    #[track_caller]
    pub fn reduce_columns(self, reduction: Reduction) -> Tile<T, C> {
        let tile = self;
        staged!(|recorder, tile| record_lines(recorder, reduction, tile, Axis::Rows));
        combine_lines(reduction, &tile, Axis::Rows, |col, row| row * C + col)
    }
}

/// These lanes of `tile`, with its padding dead.
fn counted<X: Operand>(tile: &X, lanes: Range<usize>) -> Vec<Option<X::Element>> {
    let is_padding = padding(tile);
    lanes.map(|lane| tile.lane(lane).filter(|_| !is_padding(lane))).collect()
}

/// `lane` gives the number of a lane from its line and its place in that line. A line of padding stays padding.
fn combine_lines<T: Number, const R: usize, const C: usize, const N: usize>(
    reduction: Reduction,
    tile: &Tile<T, R, C>,
    along: Axis,
    lane: fn(usize, usize) -> usize,
) -> Tile<T, N> {
    let (from, (kept, combined)) = (tile.history, if along == Axis::Cols { (0, 1) } else { (1, 0) });
    let length = from.counted()[combined];
    let lines = Tile::from_lanes(|line| {
        let counts = |place| place < length && !tile.marks.as_flattened()[lane(line, place)].is_gap;
        let lanes = (0..[R, C][combined]).map(|place| tile.lane(lane(line, place)).filter(|_| counts(place)));
        let lanes: Vec<_> = lanes.collect();
        lanes.iter().any(Option::is_some).then(|| combine(reduction, lanes))
    });
    let edges = [from.edges[kept], length.min(1)];
    with_history(lines, |history| *history = from.moved(edges, kept_axis(along)))
}

fn kept_axis(along: Axis) -> Axes {
    if along == Axis::Cols { Axes::ROWS } else { Axes::COLUMNS_TO_ROWS }
}

fn combine<T: Number>(reduction: Reduction, lanes: Vec<Option<T>>) -> T {
    if T::SCALAR.is_half() {
        return combine::<f32>(reduction, lanes.into_iter().map(|lane| lane.map(T::cast)).collect()).cast();
    }
    let (identity, op): (T, fn(T, T) -> T) = match reduction {
        Reduction::Sum => ((-0.0).cast(), T::add),
        Reduction::Min => (T::GREATEST, lesser_or_nan),
        Reduction::Max => (T::LEAST, greater_or_nan),
        other => unreachable!("the compiler of this release has no {other:?}"),
    };
    let mut values: Vec<_> =
        lanes.into_iter().map(|lane| lane.map_or(identity, |value| op(identity, value))).collect();
    values.resize(values.len().next_power_of_two(), identity);
    while values.len() > 1 {
        let upper = values.split_off(values.len() / 2);
        values.iter_mut().zip(upper).for_each(|(low, high)| *low = op(*low, high));
    }
    values[0]
}

fn record(recorder: &mut Recorder, reduction: Reduction, tile: Lanes, along: Option<(Axis, Shape)>) -> Value {
    let (extent, builder) = (tile.tile(), &mut recorder.builder);
    let element = builder.scalar_of(tile.data);
    let scalar = if element.is_half() { Scalar::F32 } else { element };
    let (tile, shape, live) = (builder.cast(tile.data, scalar), extent.ir_shape(), extent.ir_live());
    let op = Op::Reduce { reduction, along: along.map(|(axis, _)| extent.ir_axis(axis)), tile, shape, live };
    let result = builder.value(op, Type { scalar, shape: along.map(|(_, line)| line) });
    builder.cast(result, element)
}

fn record_lines(recorder: &mut Recorder, reduction: Reduction, tile: Lanes, along: Axis) -> Lanes {
    let (from, counted) = (tile.tile(), recorder.counted(tile.tile()));
    let (from, lines, rows, length) = match along {
        Axis::Cols => (Extent { rows: from.rows, ..counted }, from.shape.rows, from.rows, counted.cols),
        Axis::Rows => (Extent { cols: from.cols, ..counted }, from.shape.cols, from.cols, counted.rows),
    };
    let data = record(recorder, reduction, from.with(tile.data), Some((along, Shape::line(lines))));
    let whole = recorder.whole(Shape { rows: lines, cols: 1 });
    let (mask, cols) = (lines_with_a_lane(recorder, from, along), recorder.lesser(length, whole.cols));
    recorder.moved(from, Extent { rows, cols, mask, ..whole }, kept_axis(along)).with(data)
}

/// For each line along an axis, whether the mask leaves one of its lanes live. Of an empty line it says either.
pub(super) fn lines_with_a_lane(recorder: &mut Recorder, extent: Extent, along: Axis) -> Value {
    if recorder.builder.kernel.type_of(extent.mask).shape.is_none() {
        return extent.mask;
    }
    // With no empty line, the passes can drop all of this if the mask turns out to be constant.
    let (one, whole) = (recorder.builder.constant(1_u64), recorder.whole(extent.shape));
    let (searched, lines) = match along {
        Axis::Cols => (Extent { cols: recorder.greater(extent.cols, one), ..whole }, extent.shape.rows),
        Axis::Rows => (Extent { rows: recorder.greater(extent.rows, one), ..whole }, extent.shape.cols),
    };
    let flags = recorder.builder.cast(extent.mask, Scalar::U32);
    let has_lane = record(recorder, Reduction::Max, searched.with(flags), Some((along, Shape::line(lines))));
    recorder.compare_with(Comparison::Ne, has_lane, 0)
}
