//! 2-D tiles over strided matrices.

use iris::Result;
use iris::prelude::*;

use crate::{POISON, poisoned};

#[iris_kernel]
fn transpose_to_next<const R: usize, const C: usize>(src: Matrix<i32>, dst: SymmetricMatrix<i32>) {
    let (row, col) = (program_ids().0 * R, program_ids().1 * C);
    store(dst.on(next_rank()).tile(col, row), load(src.tile::<R, C>(row, col)).transpose());
}

fn check_transpose<const R: usize, const C: usize>(ctx: &Context) -> Result<()> {
    let (rows, cols) = (37usize, 21usize);
    let element = |rank: Rank, row: usize, col: usize| (rank.index() * 10_000 + row * 100 + col) as i32;
    let src = ctx.from_fn([40, 30], |i| element(ctx.rank(), i / 30, i % 30))?;
    let dst = poisoned::<i32>(ctx, [25, 41])?;
    let (from, to) = (src.block(2..2 + rows, 3..3 + cols)?, dst.block(1.., 1..)?);
    transpose_to_next::launch::<R, C>(ctx, [rows.div_ceil(R), cols.div_ceil(C)], &from, &to)?;
    ctx.barrier()?;
    let expected = (0..25 * 41).map(|i| match (i / 41, i % 41) {
        (row @ 1..=21, col @ 1..=37) => element(ctx.previous_rank(), col + 1, row + 2),
        _ => POISON.into(),
    });
    assert_eq!(dst.to_vec()?, Vec::from_iter(expected), "tiles of {R} by {C}");
    Ok(())
}

#[iris::test(ranks = [1, 2], devices = all)]
fn ragged_blocks_transpose_across_ranks(ctx: &Context) -> Result<()> {
    check_transpose::<16, 8>(ctx)?;
    check_transpose::<5, 3>(ctx)?;
    check_transpose::<1, 8>(ctx)?;
    check_transpose::<8, 1>(ctx)?;
    check_transpose::<64, 64>(ctx)
}

#[iris_kernel]
fn margins(x: View<i32>, rows: usize, cols: usize, out: Matrix<i32>, #[comptime] reduction: Reduction) {
    let x = load(x.matrix(rows, cols).tile::<4, 6>(0, 0));
    store(out.row(0).tile(0), x.reduce_rows(reduction));
    store(out.row(1).tile(0), x.reduce_columns(reduction));
    let below_diagonal = x.mask(Tile::<u8, 4, 6>::column_numbers().lt(Tile::row_numbers()));
    store(out.row(2).tile(0), below_diagonal.reduce_rows(reduction));
    store(out.row(3).tile(0), below_diagonal.reduce_columns(reduction).reduce_columns(reduction));
    out[(4, 0)] = x.reduce(reduction);
}

#[iris::test(ranks = [1], devices = all)]
fn a_line_is_reduced_if_any_of_its_lanes_is_live(ctx: &Context) -> Result<()> {
    const X: i32 = POISON as i32;
    let x = ctx.from_slice(&[1, -2, 3, 4, 5, 6, -7, 8, 9, 10, 11, -12])?;
    for (reduction, cols, expected) in [
        (
            Reduction::Sum,
            4,
            [[6, 12, 18, X, X], [15, 14, 7, 0, X], [X, 5, 19, X, X], [24, X, X, X, X], [36, X, X, X, X]],
        ),
        (
            Reduction::Min,
            4,
            [[-2, -7, -12, X, X], [1, -2, -7, -12, X], [X, 5, 9, X, X], [5, X, X, X, X], [-12, X, X, X, X]],
        ),
        (
            Reduction::Max,
            4,
            [[4, 8, 11, X, X], [9, 10, 11, 8, X], [X, 5, 10, X, X], [10, X, X, X, X], [11, X, X, X, X]],
        ),
        (Reduction::Sum, 0, [[X; 5], [X; 5], [X; 5], [X; 5], [0, X, X, X, X]]),
    ] {
        let out = poisoned::<i32>(ctx, [5, 5])?;
        margins::launch(ctx, 1, &x, 3, cols, &out, reduction)?;
        assert_eq!(out.to_vec()?, expected.concat(), "{reduction:?} of {cols} columns");
    }
    Ok(())
}

#[iris_kernel]
fn outer_product(column: View<i32>, row: View<i32>, out: Matrix<i32>) {
    let (column, row) = (load(column.tile::<4>(0)), load(row.tile::<8>(0)));
    store(out.tile(0, 0), column.broadcast_columns::<8>() * row.mask(row.ne(0)).broadcast_rows::<4>());
}

#[iris::test(ranks = [1], devices = all)]
fn a_broadcast_spreads_dead_lanes_too(ctx: &Context) -> Result<()> {
    const X: i32 = POISON as i32;
    let out = poisoned::<i32>(ctx, [3, 5])?;
    outer_product::launch(ctx, 1, &ctx.from_slice(&[2, 3])?, &ctx.from_slice(&[1, 10, 0, 100])?, &out)?;
    assert_eq!(out.to_vec()?, [[2, 20, X, 200, X], [3, 30, X, 300, X], [X; 5]].concat());
    Ok(())
}

#[iris_kernel]
fn softmax_rows(x: Matrix<f32>) {
    let place = x.tile::<4, 64>(program_id() * 4, 0);
    let tile = load(place);
    let weights = exp(tile - tile.reduce_rows(Reduction::Max).broadcast_columns());
    store(place, weights / weights.reduce_rows(Reduction::Sum).broadcast_columns());
}

#[iris::test(ranks = [1], devices = all)]
fn a_softmax_of_ragged_rows_matches_f64(ctx: &Context) -> Result<()> {
    let x = ctx.from_fn([7, 50], |i| (i * 37 % 101) as f32 / 9.0 - 100.0)?;
    let before = x.to_vec()?;
    softmax_rows::launch(ctx, 2, &x)?;
    for (before, after) in before.chunks(50).zip(x.to_vec()?.chunks(50)) {
        let total: f64 = before.iter().map(|x| f64::from(*x).exp()).sum();
        for (x, got) in before.iter().zip(after) {
            assert!((f64::from(*got) * total / f64::from(*x).exp() - 1.0).abs() < 1e-6, "{got} for {x}");
        }
    }
    Ok(())
}
