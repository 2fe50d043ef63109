//! The steps that all products share, and the kernel of the product on one rank.

use std::ops::Range;

use iris::prelude::*;

use super::Style;
use crate::collective::Members;

/// The `M` by `N` tile of `a × b` whose first element is at `row` and `col`, summed `K` columns of `a` at a time.
/// Its lanes past the product's edge are padding: a store writes them as zeros, and reductions skip them.
#[iris_fn]
#[track_caller]
pub fn product<T: Factor, const M: usize, const N: usize, const K: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    row: usize,
    col: usize,
) -> Tile<f32, M, N> {
    add_product::<T, M, N, K>(Tile::splat(0.0), a, b, row, col)
}

/// `sum` plus that tile. The compiler recognizes this loop: on a GPU it keeps the next iterations' loads in flight, and
/// on a CPU it prefetches them.
#[iris_fn]
#[track_caller]
pub(super) fn add_product<T: Factor, const M: usize, const N: usize, const K: usize>(
    mut sum: Tile<f32, M, N>,
    a: Matrix<T>,
    b: Matrix<T>,
    row: usize,
    col: usize,
) -> Tile<f32, M, N> {
    for k in (0..a.cols()).step_by(K) {
        sum = dot(load(a.tile::<M, K>(row, k)), load(b.tile::<K, N>(k, col)), sum);
    }
    sum
}

/// `sum` plus the bias from column `col` on in every row, rounded once.
#[iris_fn]
pub(super) fn with_bias<U: Factor, const M: usize, const N: usize>(
    sum: Tile<f32, M, N>,
    bias: View<U>,
    col: usize,
) -> Tile<U, M, N> {
    (sum + bias_at::<U, N>(bias, col).broadcast_rows::<M>()).cast()
}

/// The `N` elements of `bias` from column `col` on, with zeros past its end.
#[iris_fn]
pub(super) fn bias_at<U: Factor, const N: usize>(bias: View<U>, col: usize) -> Tile<f32, N> {
    load(bias.tile::<N>(col).fill(U::ZERO)).cast()
}

/// The first row and column of tile `number` of a matrix. Past the last tile, they lie outside the matrix.
///
/// Tiles are numbered down each column of a band of rows, so that programs which run together share their factors.
#[iris_fn]
pub(super) fn corner<const M: usize, const N: usize>(
    number: usize,
    rows: usize,
    cols: usize,
    #[comptime] style: Style,
) -> (usize, usize) {
    let (down, across) = (rows.div_ceil(M), cols.div_ceil(N).max(1));
    let top = number / (style.band * across) * style.band;
    let (within, height) = (number - top * across, down.saturating_sub(top).clamp(1, style.band));
    ((top + within % height) * M, within / height * N)
}

/// The part of `0..len` that falls to member `index` of `size`.
#[iris_fn]
pub(super) fn share(len: usize, size: usize, index: usize) -> Range<usize> {
    let each = len.div_ceil(size);
    (index * each).min(len)..((index + 1) * each).min(len)
}

/// Writes `tile` at `row` and `col` of every member's `out`, starting with the next member's.
#[iris_fn]
pub(super) fn store_everywhere<U: Factor, const M: usize, const N: usize>(
    members: Members,
    out: SymmetricMatrix<U>,
    row: usize,
    col: usize,
    tile: Tile<U, M, N>,
    #[comptime] style: Style,
) {
    for step in 1..=members.size() {
        let member = members.rank((members.index() + step) % members.size());
        store(out.on(member).tile::<M, N>(row, col).cache(style.store), tile);
    }
}

/// Rounds a finished `sum`, and writes it at `row` and `col` of this member's `out`, or of every member's.
#[iris_fn]
pub(super) fn write_result<U: Factor, const M: usize, const N: usize>(
    members: Members,
    out: SymmetricMatrix<U>,
    (row, col): (usize, usize),
    sum: Tile<f32, M, N>,
    is_for_all: bool,
    #[comptime] style: Style,
) {
    let tile = sum.cast::<U>();
    if is_for_all {
        store_everywhere(members, out, row, col, tile, style);
    } else {
        store(out.tile::<M, N>(row, col).cache(style.store), tile);
    }
}

/// Each program computes one tile of `out`.
#[iris_kernel]
pub fn matmul<T: Factor, U: Factor, const M: usize, const N: usize, const K: usize>(
    a: Matrix<T>,
    b: Matrix<T>,
    bias: View<U>,
    out: Matrix<U>,
    #[comptime] style: Style,
) {
    let (row, col) = corner::<M, N>(program_id(), out.rows(), out.cols(), style);
    let sum = product::<T, M, N, K>(a, b, row, col);
    let tile = if style.has_bias { with_bias(sum, bias, col) } else { sum.cast::<U>() };
    store(out.tile::<M, N>(row, col).cache(style.store), tile);
}
