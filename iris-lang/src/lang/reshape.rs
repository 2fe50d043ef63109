//! Moving lanes: broadcasting and transposing. Each lane's liveness moves with it.

use iris_ir::ir::{Op, Permutation};
use iris_macros::primitive;

use super::lanewise::output;
use super::tile::Size;
use super::{Element, Tile};
use crate::reference::{AnyOperand, Axes, TraceMut};
use crate::stage::{Extent, staged};

#[primitive]
impl<T: Element, const N: usize> Tile<T, N> {
    /// `R` rows, each a copy of this tile.
    pub fn broadcast_rows<const R: usize>(self) -> Tile<T, R, N> {
        let () = Size::<R, N>::IS_ALLOWED;
        output!(permute(&self, Axes::ROWS_TO_COLUMNS))
    }

    /// `C` columns, each a copy of this tile.
    pub fn broadcast_columns<const C: usize>(self) -> Tile<T, N, C> {
        let () = Size::<N, C>::IS_ALLOWED;
        output!(permute(&self, Axes::ROWS))
    }
}

#[primitive]
impl<T: Element, const R: usize, const C: usize> Tile<T, R, C> {
    /// Rows as columns.
    pub fn transpose(self) -> Tile<T, C, R> {
        output!(permute(&self, Axes::TRANSPOSED))
    }
}

#[track_caller]
fn permute(result: &mut dyn AnyOperand, tile: &dyn AnyOperand, axes: Axes) {
    // How many lanes of `tile` one row and one column of the result advance by.
    let ([row_step, col_step], shape) = (axes.apply([tile.shape().cols, 1], [0; 2]), result.shape());
    // A 1-D tile is a column. It is empty if either of its edges is zero, so a broadcast multiplies the two.
    let is_broadcast = axes != Axes::TRANSPOSED;
    staged!(|recorder, tile| {
        let (from, whole) = (tile.tile(), recorder.whole(shape));
        let edges = if is_broadcast { [recorder.area(from); 2] } else { from.edges() };
        let to = whole.with_edges(axes.apply(edges, whole.edges()));
        let [row_step, col_step] = if shape.cols == 1 { [0, row_step] } else { [row_step, col_step] };
        let (by, builder) = (Permutation { offset: 0, row_step, col_step }, &mut recorder.builder);
        let [data, mask, gaps] =
            [tile.data, from.mask, from.gaps].map(|tile| match builder.kernel.type_of(tile) {
                ty if ty.shape.is_none() => tile,
                ty => builder.value(Op::Permute { tile, from: from.ir_shape(), by }, to.ir_type(ty.scalar)),
            });
        recorder.moved(from, Extent { mask, gaps, ..to }, axes).with(data)
    });
    let size @ [_, width] = result.size();
    let source = |lane: usize| lane / width * row_step as usize + lane % width * col_step as usize;
    let edges = if is_broadcast { [tile.edges().iter().product(); 2] } else { tile.edges() };
    result.set_lanes(|lane| tile.lane(source(lane)));
    if let Some(TraceMut(history, marks)) = result.trace_mut() {
        *history = tile.history().moved(axes.apply(edges, size), axes);
        marks.iter_mut().enumerate().for_each(|(lane, marks)| marks.is_gap = tile.is_gap(source(lane)));
    }
}
