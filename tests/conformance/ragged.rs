//! Ragged edges and masks neither lose a live value nor invent one.

use iris::Result;
use iris::prelude::*;

use crate::{POISON, poisoned};

/// A lane that was not stored.
const X: i32 = POISON as i32;

type Line = Tile<i32, 4>;

#[iris_fn]
fn plus(total: Line, x: Line) -> Line {
    total + x
}

#[iris_fn]
fn step((total, rounds): (Line, i32), mut x: Line) -> (Line, i32) {
    x += total;
    (x, rounds + 1)
}

/// Each row of `out` is the same sum, spelled another way.
#[iris_kernel]
#[allow(clippy::assign_op_pattern, clippy::needless_late_init)]
fn spellings(x: View<i32>, out: Matrix<i32>, is_true: bool) {
    let zero = Line::splat(0);
    let (mut a, mut b, mut c, mut d, mut e, mut f, mut g) = (zero, zero, zero, zero, zero, zero, zero);
    let (mut pair, mut state, mut spare, mut turned, mut nested) =
        ((zero, zero), (zero, 0), zero, zero, zero);
    let mut late;
    late = zero;
    for at in (0..x.len()).step_by(4) {
        let tile = load(x.tile::<4>(at));
        a += tile;
        b = tile + b;
        let next = c + tile;
        c = next;
        d = plus(d, tile).mask((iota() + at).lt(x.len()));
        e = if is_true { e + tile } else { tile };
        f = select(tile.gt(0), f + tile, f);
        spare = g + tile;
        g = spare;
        pair.0 += tile;
        (pair.1, late) = (pair.1 + tile, late + tile);
        state = step(state, tile);
        turned = (turned.transpose() + tile.transpose()).transpose();
        let mut inner = tile;
        for _ in 0..x.len().min(1) {
            inner += nested;
        }
        nested = inner;
    }
    let (mut unrolled, mut backwards, mut at) = (zero, zero, x.len().next_multiple_of(4));
    for at in [0, 4, 8] {
        unrolled += load(x.tile::<4>(at));
    }
    while at > 0 {
        at -= 4;
        backwards -= -load(x.tile::<4>(at));
    }
    let _ = spare;
    store(out.row(0).tile(0), a);
    store(out.row(1).tile(0), b);
    store(out.row(2).tile(0), c);
    store(out.row(3).tile(0), d);
    store(out.row(4).tile(0), e);
    store(out.row(5).tile(0), f);
    store(out.row(6).tile(0), g);
    store(out.row(7).tile(0), pair.0);
    store(out.row(8).tile(0), pair.1);
    store(out.row(9).tile(0), late);
    store(out.row(10).tile(0), state.0);
    store(out.row(11).tile(0), turned);
    store(out.row(12).tile(0), nested);
    store(out.row(13).tile(0), unrolled);
    store(out.row(14).tile(0), backwards);
}

#[iris::test(ranks = [1], devices = all)]
fn a_variable_keeps_its_lanes_however_its_update_is_spelled(ctx: &Context) -> Result<()> {
    for len in [0, 2, 4, 5, 11] {
        let (x, out) = (ctx.from_fn(len, |i| i as i32 + 1)?, poisoned::<i32>(ctx, [15, 4])?);
        spellings::launch(ctx, 1, &x, &out, true)?;
        let expected: Vec<i32> = (1..=4).map(|first| (first..=len as i32).step_by(4).sum()).collect();
        for (row, got) in out.to_vec()?.chunks(4).enumerate() {
            assert_eq!(got, expected, "spelling {row} of {len} elements");
        }
    }
    Ok(())
}

/// `x` has six elements, so the second round is ragged.
#[iris_kernel]
fn replacements(x: View<i32>, out: Matrix<i32>, is_true: bool) {
    let zero = Line::splat(0);
    let (mut last, mut delta, mut mean, mut chosen, mut before) = (zero, zero, zero, zero, zero);
    for at in [0, 4] {
        let tile = load(x.tile::<4>(at));
        last = tile + sum(last).min(0);
        delta = tile - mean;
        mean += delta;
        chosen = if is_true { tile } else { chosen + tile };
    }
    for at in (0..x.len()).step_by(4) {
        let earlier = before;
        before = zero;
        let _ = before;
        before = earlier.min(0) + load(x.tile::<4>(at));
    }
    let (mut front, mut back) = (load(x.tile::<4>(4)), zero);
    (front, back) = (back, front);
    (front, back) = (back, front);
    store(out.row(0).tile(0), last);
    store(out.row(1).tile(0), delta);
    store(out.row(2).tile(0), chosen);
    store(out.row(3).tile(0), before);
    store(out.row(4).tile(0), front + back);
}

#[iris::test(ranks = [1], devices = all)]
fn a_variable_that_is_replaced_keeps_nothing(ctx: &Context) -> Result<()> {
    let (x, out) = (ctx.from_fn(6, |i| i as i32 + 1)?, poisoned::<i32>(ctx, [5, 4])?);
    replacements::launch(ctx, 1, &x, &out, true)?;
    assert_eq!(
        out.to_vec()?,
        [[5, 6, X, X], [4, 4, X, X], [5, 6, X, X], [5, 6, X, X], [5, 6, X, X]].concat()
    );
    Ok(())
}

/// `x` is `[1, 2, 3]`.
#[iris_kernel]
fn masks(x: View<i32>, out: Matrix<i32>) {
    let (tile, lanes, tens) = (load(x.tile::<4>(0)), iota::<i32, 4>(), Line::splat(10));
    let (mut a, mut b, mut c, mut d, mut e, mut f) = (tens, tens, tens, tens, tens, tile);
    a += tile.mask(lanes.ne(1));
    b = b.mask(lanes.ne(1));
    c = (c + tile).mask(lanes.ne(1));
    d += (d * tile).mask(lanes.ne(1));
    f *= 2;
    e = (e + f.mask(lanes.ne(0))).mask(lanes.ne(1));
    f += tens;
    store(out.row(0).tile(0), a);
    store(out.row(1).tile(0), b);
    store(out.row(2).tile(0), c);
    store(out.row(3).tile(0), d);
    store(out.row(4).tile(0), e);
    store(out.row(5).tile(0), f);
}

#[iris::test(ranks = [1], devices = all)]
fn a_mask_on_the_update_keeps_a_lane_and_one_on_the_variable_kills_it(ctx: &Context) -> Result<()> {
    let out = poisoned::<i32>(ctx, [6, 4])?;
    masks::launch(ctx, 1, &ctx.from_slice(&[1, 2, 3])?, &out)?;
    let expected = [
        [11, 10, 13, 10],
        [10, X, 10, 10],
        [11, X, 13, 10],
        [20, 10, 40, 10],
        [10, X, 16, 10],
        [12, 14, 16, X],
    ];
    assert_eq!(out.to_vec()?, expected.concat());
    Ok(())
}

/// Every element of `x` is positive, and it has fewer columns than a tile.
#[iris_kernel]
fn column_statistics(x: Matrix<i32>, out: Matrix<i32>) {
    let (mut totals, mut counts, mut most) = (Line::splat(0), Line::splat(0), Line::splat(0));
    for row in (0..x.rows()).step_by(2) {
        let tile = load(x.tile::<2, 4>(row, 0));
        totals += tile.reduce_columns(Reduction::Sum);
        counts += tile.gt(0).cast::<i32>().reduce_columns(Reduction::Sum);
        most = max(most.broadcast_rows::<2>(), tile).reduce_columns(Reduction::Max);
    }
    totals *= 2;
    assert!(counts.gt(0));
    store(out.row(0).tile(0), totals);
    store(out.row(1).tile(0), totals / counts);
    store(out.row(2).tile(0), most);
    out[(3, 0)] = totals.reduce(Reduction::Min);
    out[(3, 1)] = sum(totals - 1);
    scatter(out.row(4), counts, 1);
}

#[iris::test(ranks = [1], devices = all)]
fn padding_that_no_update_reached_is_stored_but_counts_for_nothing(ctx: &Context) -> Result<()> {
    let (x, out) = (ctx.from_fn([3, 3], |i| i as i32 + 1)?, poisoned::<i32>(ctx, [5, 4])?);
    column_statistics::launch(ctx, 1, &x, &out)?;
    assert_eq!(
        out.to_vec()?,
        [[24, 30, 36, 0], [8, 10, 12, X], [7, 8, 9, 0], [24, 87, X, X], [X, X, X, 1]].concat()
    );
    Ok(())
}

#[iris_kernel]
fn choices(short: View<i32>, long: View<i32>, out: Matrix<i32>, is_true: bool) {
    let (a, b, lanes) = (load(short.tile::<4>(0)), load(long.tile::<4>(0)), iota::<i32, 4>());
    store(out.row(0).tile(0), select(lanes.lt(1), a, b));
    store(out.row(1).tile(0), select(lanes.lt(3), a, b));
    store(out.row(2).tile(0), select(b.gt(10), 0, a));
    store(out.row(3).tile(0), select(lanes.eq(0), a.mask(lanes.eq(0)), b.mask(lanes.eq(2))));
    store(out.row(4).tile(0), select(is_true, b, a));
    store(out.row(5).tile(0), select(!is_true, b, a));
}

#[iris::test(ranks = [1], devices = all)]
fn select_is_live_where_its_condition_and_the_chosen_arm_are(ctx: &Context) -> Result<()> {
    let out = poisoned::<i32>(ctx, [6, 4])?;
    choices::launch(ctx, 1, &ctx.from_slice(&[1, 2])?, &ctx.from_slice(&[10, 20, 30])?, &out, true)?;
    let expected = [[1, 20, 30, X], [1, 2, X, X], [1, 0, 0, X], [1, X, 30, X], [10, 20, 30, X], [1, 2, X, X]];
    assert_eq!(out.to_vec()?, expected.concat());
    choices::launch(
        ctx,
        1,
        &ctx.from_slice(&[1, 2, 3, 4])?,
        &ctx.from_slice(&[10, 20, 30, 40])?,
        &out,
        true,
    )?;
    assert_eq!(out.to_vec()?[..12], [1, 20, 30, 40, 1, 2, 3, 40, 1, 0, 0, 0]);
    Ok(())
}

type Square = Tile<f32, 4, 4>;

/// Every product is negative, so a zero from the padding would be the greatest.
#[iris_kernel]
fn products(a: Matrix<f32>, b: Matrix<f32>, out: Matrix<f32>, greatest: View<f32>) {
    let (x, y, zero) = (load(a.tile::<4, 4>(0, 0)), load(b.tile::<4, 4>(0, 0)), Square::splat(0.0));
    let (rows, cols) = (Tile::<u8, 4, 4>::row_numbers(), Tile::<u8, 4, 4>::column_numbers());
    store(out.tile(0, 0), dot(x, y, zero));
    store(out.tile(4, 0), dot(x.mask(rows.ne(0)), y.mask(cols.ne(1)), zero));
    // The second product lies wholly past the edge.
    store(out.tile(8, 0), dot(load(a.tile::<4, 4>(4, 0)), y, dot(x, y, zero)));
    let mut total = zero;
    for k in (0..a.cols()).step_by(2) {
        total = dot(load(a.tile::<4, 2>(0, k)), load(b.tile::<2, 4>(k, 0)), total);
    }
    greatest[0] = total.reduce(Reduction::Max);
    greatest[1] = total.reduce_rows(Reduction::Max).reduce(Reduction::Max);
    greatest[2] = total.transpose().fill(1.0).reduce(Reduction::Max);
}

#[iris::test(ranks = [1], devices = all)]
fn dot_makes_no_zeros_of_a_dead_row_or_column(ctx: &Context) -> Result<()> {
    const X: f32 = POISON as f32;
    let (a, b) = (ctx.from_fn([2, 3], |i| -(i as f32 / 3.0).floor() - 1.0)?, ctx.ones::<f32>([3, 3])?);
    let (out, greatest) = (poisoned::<f32>(ctx, [12, 4])?, poisoned::<f32>(ctx, 3)?);
    products::launch(ctx, 1, &a, &b, &out, &greatest)?;
    let whole = [[-3.0, -3.0, -3.0, X], [-6.0, -6.0, -6.0, X], [X; 4], [X; 4]];
    let masked = [[X; 4], [-6.0, X, -6.0, X], [X; 4], [X; 4]];
    assert_eq!(out.to_vec()?, [whole, masked, whole].concat().concat());
    assert_eq!(greatest.to_vec()?, [-3.0; 3]);
    Ok(())
}

#[iris_kernel]
fn wholly_before(x: View<i32>) {
    store(x.tile(0), load(x.tile::<4>(program_id().wrapping_sub(4)).fill(7)));
}

#[iris::test(ranks = [1], devices = all)]
fn a_tile_that_ends_before_its_view_is_dead(ctx: &Context) -> Result<()> {
    let x = ctx.arange::<i32>(4)?;
    wholly_before::launch(ctx, 1, &x)?;
    assert_eq!(x.to_vec()?, [7; 4]);
    Ok(())
}

/// `keys` has five rows of zeros. With `is_masked` they are the first of more.
#[iris_kernel]
fn softmax_total(queries: Matrix<f32>, keys: Matrix<f32>, out: View<f32>, #[comptime] is_masked: bool) {
    let mut totals = Square::splat(0.0);
    for first in (0..5).step_by(4) {
        let mut scores = Square::splat(0.0);
        for depth in (0..queries.cols()).step_by(4) {
            let mut tile = load(keys.tile::<4, 4>(first, depth));
            if is_masked {
                tile = tile.mask((Tile::row_numbers() + first).lt(5));
            }
            scores = dot(load(queries.tile::<4, 4>(0, depth)), tile.transpose(), scores);
        }
        out[4 + first / 4] = sum(exp(scores).transpose());
        totals += exp(scores);
    }
    store(out.tile(0), totals.reduce_rows(Reduction::Sum));
}

#[iris::test(ranks = [1], devices = all)]
fn the_padding_of_one_variable_does_not_update_another(ctx: &Context) -> Result<()> {
    for (rows, is_masked) in [(5, false), (8, true)] {
        let (queries, keys, out) =
            (ctx.ones::<f32>([4, 6])?, ctx.zeros::<f32>([rows, 6])?, poisoned::<f32>(ctx, 6)?);
        softmax_total::launch(ctx, 1, &queries, &keys, &out, is_masked)?;
        assert_eq!(out.to_vec()?, [5.0, 5.0, 5.0, 5.0, 16.0, 4.0], "with {rows} keys");
    }
    Ok(())
}

/// `x` is `[1, 2]`, and `ones` is a full tile.
#[iris_kernel]
fn late_data(x: View<i32>, ones: Matrix<f32>, out: View<i32>) {
    let mut pattern = iota::<i32, 4>() * 10;
    pattern += load(x.tile::<4>(0));
    out[0] = sum(pattern);

    // The first product masks the first row, and the second gives it data.
    let (tile, mut total) = (load(ones.tile::<4, 4>(0, 0)), Square::splat(0.0));
    for round in 0..x.len() {
        total = dot(tile.mask(Tile::row_numbers().ne(round)), tile, total);
    }
    out[1] = sum(total) as i32;

    let (mut most, mut even, mut odd) = (Line::splat(0), Line::splat(0), Line::splat(0));
    for round in 0..x.len() {
        let mut wide = most.broadcast_columns::<2>() + 1;
        for _ in 0..round {
            wide += load(x.matrix(2, 1).tile::<4, 2>(0, 0));
        }
        most = (wide + load(x.matrix(2, 1).tile::<4, 2>(round, 0))).reduce_rows(Reduction::Max);
    }
    store(out.tile(2), most);
    even += load(x.tile::<4>(0));
    odd += load(x.tile::<4>(1));
    out[6] = sum(even + odd);

    let (is_first, mut doubled) = (iota::<i32, 4>().eq(0), Line::splat(10));
    out[7] = sum(select(is_first, load(x.tile::<4>(0)), 100));
    doubled = select(is_first, load(x.tile::<4>(0)), doubled * 2);
    out[8] = sum(doubled);
}

#[iris::test(ranks = [1], devices = all)]
fn padding_never_hides_a_value(ctx: &Context) -> Result<()> {
    let out = poisoned::<i32>(ctx, 9)?;
    late_data::launch(ctx, 1, &ctx.from_slice(&[1, 2])?, &ctx.ones::<f32>([4, 4])?, &out)?;
    assert_eq!(out.to_vec()?, [63, 96, 6, 3, 0, 0, 5, 301, 61]);
    Ok(())
}
