//! Moving lanes: broadcasting and transposing. Each lane's liveness moves with it.

use iris_compiler::ir::{BinaryOp, Op, Permutation, Shape, Value};
use iris_macros::primitive;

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
            let to = Extent { cols: length(recorder, line), ..recorder.whole(Tile::<T, R, N>::DIMENSIONS) };
            permute(recorder, line, to, [0, 1])
        });
        Tile::from_lanes(|lane| line.lane(lane % N))
    }

    /// `C` columns, each a copy of this tile.
    #[track_caller]
    pub fn broadcast_columns<const C: usize>(self) -> Tile<T, N, C> {
        let () = Size::<N, C>::IS_ALLOWED;
        let line = self;
        staged!(|recorder, line| {
            let to = Extent { rows: length(recorder, line), ..recorder.whole(Tile::<T, N, C>::DIMENSIONS) };
            permute(recorder, line, to, [1, 0])
        });
        Tile::from_lanes(|lane| line.lane(lane / C))
    }
}

#[primitive]
impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// Rows as columns.
    #[track_caller]
    pub fn transpose(self) -> Tile<T, C, R> {
        let tile = self;
        staged!(|recorder, tile| {
            let from = tile.tile();
            let to = Extent { shape: Tile::<T, C, R>::DIMENSIONS, rows: from.cols, cols: from.rows, ..from };
            permute(recorder, tile, to, [1, C as u32])
        });
        Tile::from_lanes(|lane| tile.lane(lane % R * C + lane / R))
    }
}

/// How many of a 1-D tile's first lanes may be live.
fn length(recorder: &mut Recorder, line: Lanes) -> Value {
    let Extent { rows, cols, .. } = line.tile();
    recorder.builder.binary(BinaryOp::Mul, rows, cols)
}

/// The lane of `to` at a row and a column is the lane of `tile` that many `steps` along.
fn permute(recorder: &mut Recorder, tile: Lanes, to: Extent, [row_step, col_step]: [u32; 2]) -> Lanes {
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
    Extent { mask, ..to }.with(data)
}
