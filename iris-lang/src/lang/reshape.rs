//! Moving lanes: broadcasting and transposing. Each lane's liveness moves with it.

use iris_ir::ir::{BinaryOp, Op, Permutation, Shape, Value};
use iris_macros::primitive;

use super::tile::Size;
use super::{Element, Operand, Tile};
use crate::reference::history::Axes;
use crate::stage::{Extent, Lanes, Recorder, staged};

#[primitive]
impl<T: Element, const N: usize> Tile<T, N> {
    /// `R` rows, each a copy of this tile.
    #[track_caller]
    pub fn broadcast_rows<const R: usize>(self) -> Tile<T, R, N> {
        let () = Size::<R, N>::IS_ALLOWED;
        let line = self;
        staged!(|recorder, line| {
            let whole = recorder.whole(Tile::<T, R, N>::DIMENSIONS);
            let to = Extent { cols: length(recorder, line), ..whole };
            permute(recorder, line, to, [0, 1], Axes::ROWS_TO_COLUMNS)
        });
        moved(&line, [R, line.history.edges.iter().product()], Axes::ROWS_TO_COLUMNS, |lane| lane % N)
    }

    /// `C` columns, each a copy of this tile.
    #[track_caller]
    pub fn broadcast_columns<const C: usize>(self) -> Tile<T, N, C> {
        let () = Size::<N, C>::IS_ALLOWED;
        let line = self;
        staged!(|recorder, line| {
            let whole = recorder.whole(Tile::<T, N, C>::DIMENSIONS);
            let to = Extent { rows: length(recorder, line), ..whole };
            permute(recorder, line, to, [1, 0], Axes::ROWS)
        });
        moved(&line, [line.history.edges.iter().product(), C], Axes::ROWS, |lane| lane / C)
    }
}

#[primitive]
impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// Rows as columns.
    #[track_caller]
    pub fn transpose(self) -> Tile<T, C, R> {
        let tile = self;
        staged!(|recorder, tile| {
            let (from, shape) = (tile.tile(), Tile::<T, C, R>::DIMENSIONS);
            let to = Extent { shape, rows: from.cols, cols: from.rows, ..from };
            permute(recorder, tile, to, [1, C as u32], Axes::EXCHANGED)
        });
        let [rows, cols] = tile.history.edges;
        moved(&tile, [cols, rows], Axes::EXCHANGED, |lane| lane % R * C + lane / R)
    }
}

/// The tile that has lane `source(lane)` of `tile` in each lane.
fn moved<T: Element, const R: usize, const C: usize, const M: usize, const N: usize>(
    tile: &Tile<T, R, C>,
    edges: [usize; 2],
    axes: Axes,
    source: impl Fn(usize) -> usize,
) -> Tile<T, M, N> {
    let mut moved = Tile::from_lanes(|lane| tile.lane(source(lane)));
    moved.history = tile.history.moved(edges, axes);
    for (lane, marks) in moved.marks.as_flattened_mut().iter_mut().enumerate() {
        marks.is_gap = tile.marks.as_flattened()[source(lane)].is_gap;
    }
    moved
}

/// How many of a 1-D tile's first lanes may be live.
fn length(recorder: &mut Recorder, line: Lanes) -> Value {
    let Extent { rows, cols, .. } = line.tile();
    recorder.builder.binary(BinaryOp::Mul, rows, cols)
}

/// The lane of `to` at a row and a column is the lane of `tile` that many `steps` along.
fn permute(
    recorder: &mut Recorder,
    tile: Lanes,
    to: Extent,
    [row_step, col_step]: [u32; 2],
    axes: Axes,
) -> Lanes {
    let from = tile.tile();
    let by = match to.shape {
        Shape { cols: 1, .. } => Permutation { offset: 0, row_step: 0, col_step: row_step },
        _ => Permutation { offset: 0, row_step, col_step },
    };
    let builder = &mut recorder.builder;
    let [data, mask, gaps] =
        [tile.data, from.mask, from.gaps].map(|tile| match builder.kernel.type_of(tile) {
            ty if ty.shape.is_none() => tile,
            ty => builder.value(Op::Permute { tile, from: from.ir_shape(), by }, to.ir_type(ty.scalar)),
        });
    recorder.moved(from, Extent { mask, gaps, ..to }, axes).with(data)
}
