//! Sums, minima and maxima of a tile's live lanes.

use iris_compiler::ir::{Axis, BinaryOp, Comparison, Op, Scalar, Shape, Type, Value};
use iris_macros::{iris_fn, primitive};

use super::math::{greater_or_nan, lesser_or_nan};
use super::{Element, Number, Operand, Reduction, Tile};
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
        staged!(|recorder, tile| record(recorder, reduction, tile, None));
        combine(reduction, (0..R * C).map(|lane| tile.lane(lane)).collect())
    }

    /// Reduces each row to one lane, which is live if any of the row's is.
    #[track_caller]
    pub fn reduce_rows(self, reduction: Reduction) -> Tile<T, R> {
        let tile = self;
        staged!(|recorder, tile| record_lines(recorder, reduction, tile, Axis::Cols));
        Tile::from_lanes(|row| combine_line(reduction, (0..C).map(|col| tile.lane(row * C + col)).collect()))
    }

    /// Reduces each column to one lane, which is live if any of the column's is.
    #[track_caller]
    pub fn reduce_columns(self, reduction: Reduction) -> Tile<T, C> {
        let tile = self;
        staged!(|recorder, tile| record_lines(recorder, reduction, tile, Axis::Rows));
        Tile::from_lanes(|col| combine_line(reduction, (0..R).map(|row| tile.lane(row * C + col)).collect()))
    }
}

fn combine_line<T: Number>(reduction: Reduction, lanes: Vec<Option<T>>) -> Option<T> {
    lanes.iter().any(Option::is_some).then(|| combine(reduction, lanes))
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
    let from = tile.tile();
    let (lines, rows, length) = match along {
        Axis::Cols => (from.shape.rows, from.rows, from.cols),
        Axis::Rows => (from.shape.cols, from.cols, from.rows),
    };
    let along = Some((along, Shape::line(lines)));
    let data = record(recorder, reduction, tile, along);
    let mut mask = from.mask;
    if recorder.builder.kernel.type_of(mask).shape.is_some() {
        let one = recorder.builder.constant(iris_compiler::ir::Constant::new(Scalar::U32, 1));
        let has_lane = record(recorder, Reduction::Max, from.with(one), along);
        mask = recorder.compare_with(Comparison::Ne, has_lane, 0);
    }
    let one = recorder.builder.constant(1);
    let cols = recorder.builder.binary(BinaryOp::Min, length, one);
    Extent { shape: Shape { rows: lines, cols: 1 }, rows, cols, mask }.with(data)
}
