//! Layers of a model, written with no care for edges as a tutorial would. They are checked against plain Rust at ragged
//! sizes.

use iris::Result;
use iris::prelude::*;

use crate::poisoned;

/// Numbers between -2 and 2, with no pattern that a tile's size divides.
fn noise(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|i| ((i * 37 + seed * 11) % 101) as f32 / 25.0 - 2.0).collect()
}

fn matrix(ctx: &Context, values: &[f32], cols: usize) -> Result<Buffer<f32>> {
    ctx.from_fn([values.len() / cols, cols], |i| values[i])
}

#[track_caller]
fn assert_near(got: &Buffer<f32>, expected: &[f32], case: &str) -> Result<()> {
    let got = got.to_vec()?;
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() < 1e-4, "{case}: element {at} is {got}, not {expected}");
    }
    Ok(())
}

const BLOCK: usize = 8;
const HEAD: usize = 16;

/// Flash attention. The scores are summed over halves of a head, and are masked by `select` or by `mask`.
#[iris_kernel]
fn attention(q: Matrix<f32>, k: Matrix<f32>, v: Matrix<f32>, out: Matrix<f32>, #[comptime] style: Causal) {
    let first = program_id() * BLOCK;
    let (mut most, mut total) =
        (Tile::<f32, BLOCK>::splat(f32::NEG_INFINITY), Tile::<f32, BLOCK>::splat(0.0));
    let mut acc = Tile::<f32, BLOCK, HEAD>::splat(0.0);
    for key in (0..k.rows()).step_by(BLOCK) {
        let mut scores = Tile::<f32, BLOCK, BLOCK>::splat(0.0);
        for depth in (0..q.cols()).step_by(BLOCK) {
            let keys = load(k.tile::<BLOCK, BLOCK>(key, depth));
            scores = dot(load(q.tile::<BLOCK, BLOCK>(first, depth)), keys.transpose(), scores);
        }
        let is_past = (Tile::<usize, BLOCK, BLOCK>::column_numbers() + key).le(Tile::row_numbers() + first);
        match style {
            Causal::No => {}
            Causal::BySelect => scores = select(is_past, scores, f32::NEG_INFINITY),
            Causal::ByMask => scores = scores.mask(is_past),
        }
        let next = max(most, scores.reduce_rows(Reduction::Max));
        let (weights, decay) = (exp(scores - next.broadcast_columns()), exp(most - next));
        total = total * decay + weights.reduce_rows(Reduction::Sum);
        acc = dot(weights, load(v.tile::<BLOCK, HEAD>(key, 0)), acc * decay.broadcast_columns());
        most = next;
    }
    store(out.tile(first, 0), acc / total.broadcast_columns());
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Causal {
    No,
    BySelect,
    ByMask,
}

#[iris::test(ranks = [1], devices = all)]
fn attention_matches_plain_rust(ctx: &Context) -> Result<()> {
    for style in [Causal::No, Causal::BySelect, Causal::ByMask] {
        for (tokens, head) in [(1, 1), (3, 5), (16, 16), (19, 13)] {
            let [q, k, v] = [1, 2, 3].map(|seed| noise(tokens * head, seed));
            let mut expected = Vec::new();
            for (row, query) in q.chunks(head).enumerate() {
                let seen = if style == Causal::No { tokens } else { row + 1 };
                let score = |key: &[f32]| key.iter().zip(query).map(|(a, b)| f64::from(a * b)).sum::<f64>();
                let weights: Vec<_> = k.chunks(head).take(seen).map(|key| score(key).exp()).collect();
                let mix =
                    |col| weights.iter().zip(v.chunks(head)).map(|(w, v)| w * f64::from(v[col])).sum::<f64>();
                expected.extend((0..head).map(|col| (mix(col) / weights.iter().sum::<f64>()) as f32));
            }
            let (q, k, v) = (matrix(ctx, &q, head)?, matrix(ctx, &k, head)?, matrix(ctx, &v, head)?);
            let out = poisoned::<f32>(ctx, [tokens, head])?;
            attention::launch(ctx, tokens.div_ceil(BLOCK), &q, &k, &v, &out, style)?;
            assert_near(&out, &expected, &format!("{style:?}, {tokens} tokens of {head}"))?;
        }
    }
    Ok(())
}

/// Looks up embeddings in the shard of a vocabulary that starts at `first`. Tokens of other shards give zeros.
#[iris_kernel]
fn embedding(table: View<f32>, ids: View<i32>, out: Matrix<f32>, first: i32) {
    let (row, width) = (program_id() * 4, out.cols() as i32);
    let local = (load(ids.tile::<4>(row)) - first).broadcast_columns::<8>();
    let cols = Tile::<i32, 4, 8>::column_numbers();
    let is_here = local.ge(0) & local.lt(table.len() as i32 / width);
    let rows = load(table.indexed(local * width + cols).mask(is_here & cols.lt(width)));
    store(out.tile(row, 0), select(is_here, rows, 0.0));
}

#[iris::test(ranks = [1], devices = all)]
fn an_embedding_lookup_matches_plain_rust(ctx: &Context) -> Result<()> {
    let (width, first, ids) = (5, 10, [12, 3, 10, 17, 16, 99, 11]);
    let table = noise(7 * width, 1);
    let row = |id: &i32| usize::try_from(id - first).ok().and_then(|row| table.chunks(width).nth(row));
    let expected: Vec<f32> = ids.iter().flat_map(|id| row(id).unwrap_or(&[0.0; 5])).copied().collect();
    let out = poisoned::<f32>(ctx, [ids.len(), width])?;
    embedding::launch(ctx, 2, &ctx.from_slice(&table)?, &ctx.from_slice(&ids)?, &out, first)?;
    assert_near(&out, &expected, "embedding")
}

/// A stencil over each element and its neighbours. The two ends have only one neighbour.
#[iris_kernel]
fn stencil(x: View<f32>, out: View<f32>) {
    let at = program_id() * 8;
    let left = iota::<i64, 8>() + at as i64 - 1;
    let mut total = load(x.tile::<8>(at));
    total += load(x.indexed(left).mask(left.ge(0) & left.lt(x.len() as i64)));
    total += load(x.tile::<8>(at + 1));
    store(out.tile(at), total);
}

#[iris::test(ranks = [1], devices = all)]
fn a_stencil_matches_plain_rust(ctx: &Context) -> Result<()> {
    for len in [1, 7, 8, 9, 21] {
        let x = noise(len, 1);
        let expected: Vec<f32> =
            (0..len).map(|i| x[i.saturating_sub(1)..len.min(i + 2)].iter().sum()).collect();
        let out = poisoned::<f32>(ctx, len)?;
        stencil::launch(ctx, len.div_ceil(8), &ctx.from_slice(&x)?, &out)?;
        assert_near(&out, &expected, &format!("{len} elements"))?;
    }
    Ok(())
}

/// Goes over a row three times, a tile at a time.
#[iris_kernel]
fn layer_norm(x: Matrix<f32>, out: Matrix<f32>) {
    let (x, out) = (x.row(program_id()), out.row(program_id()));
    let (mut sums, mut squares) = (Tile::<f32, 16>::splat(0.0), Tile::<f32, 16>::splat(0.0));
    for at in (0..x.len()).step_by(16) {
        sums += load(x.tile::<16>(at));
    }
    let mean = sum(sums) / x.len() as f32;
    for at in (0..x.len()).step_by(16) {
        let centred = load(x.tile::<16>(at)) - mean;
        squares = fma(centred, centred, squares);
    }
    let scale = rsqrt(sum(squares) / x.len() as f32 + 1e-5);
    for at in (0..x.len()).step_by(16) {
        store(out.tile(at), (load(x.tile::<16>(at)) - mean) * scale);
    }
}

/// Adds up the rows of `parts`, as the ranks of an all-reduce would give them, and normalises the sum.
#[iris_kernel]
fn sum_and_layer_norm(parts: Matrix<f32>, out: View<f32>) {
    let mut x = Tile::<f32, 64>::splat(0.0);
    for part in 0..parts.rows() {
        x += load(parts.row(part).tile::<64>(0));
    }
    x -= sum(x) / out.len() as f32;
    store(out.tile(0), x * rsqrt(sum(x * x) / out.len() as f32 + 1e-5));
}

fn normalised(row: &[f32]) -> Vec<f32> {
    let mean = row.iter().sum::<f32>() / row.len() as f32;
    let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / row.len() as f32;
    row.iter().map(|x| (x - mean) / (variance + 1e-5).sqrt()).collect()
}

#[iris::test(ranks = [1], devices = all)]
fn a_layer_norm_matches_plain_rust(ctx: &Context) -> Result<()> {
    for cols in [2, 15, 16, 17, 50] {
        let values = noise(2 * cols, 4);
        let (x, out) = (matrix(ctx, &values, cols)?, poisoned::<f32>(ctx, [2, cols])?);
        layer_norm::launch(ctx, 2, &x, &out)?;
        assert_near(
            &out,
            &Vec::from_iter(values.chunks(cols).flat_map(normalised)),
            &format!("{cols} columns"),
        )?;

        let summed: Vec<_> = (0..cols).map(|col| values[col] + values[cols + col]).collect();
        let out = poisoned::<f32>(ctx, cols)?;
        sum_and_layer_norm::launch(ctx, 1, &x, &out)?;
        assert_near(&out, &normalised(&summed), &format!("a sum of {cols} columns"))?;
    }
    Ok(())
}
