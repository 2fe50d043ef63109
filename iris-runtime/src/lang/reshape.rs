//! Moving lanes: broadcasting and transposing. Each lane's liveness moves with it.

use iris_compiler::ir::{BinaryOp, Op, Permutation, Shape, Value};
use iris_macros::primitive;

use super::history::History;
use super::operand::with_history;
use super::tile::Size;
use super::{Element, Operand, Tile};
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
            let (cols, reached) = (length(recorder, line), [whole.reached[0], line.tile().reached[0]]);
            permute(recorder, line, Extent { cols, reached, ..whole }, [0, 1], true)
        });
        let History { edges: [rows, cols], reached: [reached, _], .. } = line.history;
        moved(&line, [R, rows * cols], [0, reached], true, |lane| lane % N)
    }

    /// `C` columns, each a copy of this tile.
    #[track_caller]
    pub fn broadcast_columns<const C: usize>(self) -> Tile<T, N, C> {
        let () = Size::<N, C>::IS_ALLOWED;
        let line = self;
        staged!(|recorder, line| {
            let whole = recorder.whole(Tile::<T, N, C>::DIMENSIONS);
            let (rows, reached) = (length(recorder, line), [line.tile().reached[0], whole.reached[1]]);
            permute(recorder, line, Extent { rows, reached, ..whole }, [1, 0], false)
        });
        let History { edges: [rows, cols], reached: [reached, _], .. } = line.history;
        moved(&line, [rows * cols, C], [reached, 0], false, |lane| lane / C)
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
            let reached = [from.reached[1], from.reached[0]];
            let to = Extent { shape, rows: from.cols, cols: from.rows, reached, ..from };
            permute(recorder, tile, to, [1, C as u32], true)
        });
        let History { edges: [rows, cols], reached, .. } = tile.history;
        moved(&tile, [cols, rows], [reached[1], reached[0]], true, |lane| lane % R * C + lane / R)
    }
}

/// The tile that has lane `source(lane)` of `tile` in each lane.
fn moved<T: Element, const R: usize, const C: usize, Out: Operand<Element = T>>(
    tile: &Tile<T, R, C>,
    edges: [usize; 2],
    reached: [usize; 2],
    transposes: bool,
    source: impl Fn(usize) -> usize,
) -> Out {
    let lanes = Out::from_lanes(|lane| tile.lane(source(lane)));
    with_history(lanes, |history| *history = tile.history.moved(edges, reached, transposes))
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
    transposes: bool,
) -> Lanes {
    let from = tile.tile();
    let by = match to.shape {
        Shape { cols: 1, .. } => Permutation { offset: 0, row_step: 0, col_step: row_step },
        _ => Permutation { offset: 0, row_step, col_step },
    };
    let builder = &mut recorder.builder;
    let [data, mask] = [tile.data, from.mask].map(|tile| match builder.kernel.type_of(tile) {
        ty if ty.shape.is_none() => tile,
        ty => builder.value(Op::Permute { tile, from: from.ir_shape(), by }, to.ir_type(ty.scalar)),
    });
    Extent { mask, origins: recorder.moved(from.origins, transposes), ..to }.with(data)
}
