//! A program with nine kernels: one layer of a transformer, from tokens to the next tokens.

use iris::prelude::*;

const TOKENS: usize = 48;
const VOCABULARY: usize = 200;
const MODEL: usize = 64;
const HIDDEN: usize = 128;
const BLOCK: usize = 1024;

#[iris_kernel]
fn embed(tokens: View<u32>, table: Matrix<bf16>, x: Matrix<f32>) {
    let row = program_id();
    let embedding = load(table.row(tokens[row] as usize).tile::<MODEL>(0));
    store(x.row(row).tile(0), embedding.cast::<f32>());
}

#[iris_kernel]
fn rms_norm(x: Matrix<f32>, weights: View<f32>, y: Matrix<bf16>, #[comptime] epsilon: f32) {
    let row = program_id();
    let values = load(x.row(row).tile::<MODEL>(0));
    let scale = rsqrt(sum(values * values) / x.cols() as f32 + epsilon);
    store(y.row(row).tile(0), (values * scale * load(weights.tile::<MODEL>(0))).cast::<bf16>());
}

#[iris_kernel]
fn linear(x: Matrix<bf16>, weights: Matrix<bf16>, y: Matrix<f32>) {
    let (row, col, _) = program_ids();
    let mut acc = Tile::<f32, 64, 64>::splat(0.0);
    for k in (0..x.cols()).step_by(32) {
        acc = dot(load(x.tile::<64, 32>(row * 64, k)), load(weights.tile::<32, 64>(k, col * 64)), acc);
    }
    store(y.tile(row * 64, col * 64), acc);
}

#[iris_kernel]
fn rotate(x: Matrix<f32>, cosines: Matrix<f32>, sines: Matrix<f32>) {
    const HALF: usize = MODEL / 2;
    let row = program_id();
    let (low, high) = (x.row(row).tile::<HALF>(0), x.row(row).tile::<HALF>(HALF));
    let (cos, sin) = (load(cosines.row(row).tile::<HALF>(0)), load(sines.row(row).tile::<HALF>(0)));
    let (a, b) = (load(low), load(high));
    store(low, a * cos - b * sin);
    store(high, a * sin + b * cos);
}

/// Causal attention, with the softmax computed block by block.
#[iris_kernel]
fn attend(q: Matrix<f32>, k: Matrix<f32>, v: Matrix<f32>, out: Matrix<bf16>, scale: f32) {
    let first = program_id() * 16;
    let queries = load(q.tile::<16, MODEL>(first, 0)) * scale;
    let mut greatest = Tile::<f32, 16>::splat(f32::MIN);
    let mut total = Tile::<f32, 16>::splat(0.0);
    let mut acc = Tile::<f32, 16, MODEL>::splat(0.0);
    for at in (0..(first + 16).min(k.rows())).step_by(32) {
        let scores = dot(queries, load(k.tile::<32, MODEL>(at, 0)).transpose(), Tile::splat(0.0));
        let is_past = (Tile::<usize, 16, 32>::column_numbers() + at).le(Tile::row_numbers() + first);
        let scores = select(is_past, scores, f32::MIN);
        let new_greatest = max(greatest, scores.reduce_rows(Reduction::Max));
        let (weights, decay) = (exp(scores - new_greatest.broadcast_columns()), exp(greatest - new_greatest));
        total = total * decay + weights.reduce_rows(Reduction::Sum);
        acc = dot(weights, load(v.tile::<32, MODEL>(at, 0)), acc * decay.broadcast_columns());
        greatest = new_greatest;
    }
    store(out.tile(first, 0), (acc / total.broadcast_columns()).cast::<bf16>());
}

#[iris_kernel]
fn gate(gates: View<f32>, values: View<f32>, out: View<bf16>) {
    let at = program_id() * BLOCK;
    let x = load(gates.tile::<BLOCK>(at));
    store(out.tile(at), (x / (exp(-x) + 1.0) * load(values.tile::<BLOCK>(at))).cast::<bf16>());
}

/// Adds every rank's `part` to `x`.
#[iris_kernel]
fn add_parts(x: View<f32>, part: Symmetric<f32>) {
    let at = program_id() * BLOCK;
    let mut total = load(x.tile::<BLOCK>(at));
    for peer in ranks() {
        total += load(part.on(peer).tile::<BLOCK>(at));
    }
    store(x.tile(at), total);
}

#[iris_kernel]
fn softmax(logits: Matrix<f32>) {
    let place = logits.row(program_id()).tile::<256>(0);
    let x = load(place);
    let powers = exp(x - x.reduce(Reduction::Max));
    store(place, powers / sum(powers));
}

#[iris_kernel]
fn argmax(probabilities: Matrix<f32>, tokens: View<u32>) {
    let row = program_id();
    let x = load(probabilities.row(row).tile::<256>(0));
    tokens[row] = iota::<u32, 256>().mask(x.eq(x.reduce(Reduction::Max))).reduce(Reduction::Min);
}

fn project(ctx: &Context, x: &Buffer<bf16>, [inputs, outputs]: [usize; 2]) -> iris::Result<Buffer<f32>> {
    let (weights, y) = (ctx.full([inputs, outputs], bf16::from_f32(0.01))?, ctx.zeros([TOKENS, outputs])?);
    linear::launch(ctx, [TOKENS.div_ceil(64), outputs.div_ceil(64)], x, &weights, &y)?;
    Ok(y)
}

fn add_residual(ctx: &Context, x: &Buffer<f32>, part: &Buffer<f32>) -> iris::Result<()> {
    ctx.barrier()?;
    add_parts::launch(ctx, x.len().div_ceil(BLOCK), x, part)?;
    ctx.barrier()
}

fn main() -> iris::Result<()> {
    let ctx = &iris::init()?;
    let (tokens, table) = (ctx.arange::<u32>(TOKENS)?, ctx.ones::<bf16>([VOCABULARY, MODEL])?);
    let (x, normed) = (ctx.zeros::<f32>([TOKENS, MODEL])?, ctx.zeros::<bf16>([TOKENS, MODEL])?);
    let (gains, angles) = (ctx.ones::<f32>(MODEL)?, ctx.full([TOKENS, MODEL / 2], 0.5_f32.sqrt())?);
    let normalize = || rms_norm::launch(ctx, TOKENS, &x, &gains, &normed, 1e-5);
    embed::launch(ctx, TOKENS, &tokens, &table, &x)?;

    normalize()?;
    let head = || project(ctx, &normed, [MODEL, MODEL]);
    let (q, k, v) = (head()?, head()?, head()?);
    for rotated in [&q, &k] {
        rotate::launch(ctx, TOKENS, rotated, &angles, &angles)?;
    }
    attend::launch(ctx, TOKENS.div_ceil(16), &q, &k, &v, &normed, 0.125)?;
    add_residual(ctx, &x, &head()?)?;

    normalize()?;
    let (gates, values) = (project(ctx, &normed, [MODEL, HIDDEN])?, project(ctx, &normed, [MODEL, HIDDEN])?);
    let hidden = ctx.zeros::<bf16>([TOKENS, HIDDEN])?;
    gate::launch(ctx, hidden.len().div_ceil(BLOCK), &gates, &values, &hidden)?;
    add_residual(ctx, &x, &project(ctx, &hidden, [HIDDEN, MODEL])?)?;

    normalize()?;
    let logits = project(ctx, &normed, [MODEL, VOCABULARY])?;
    softmax::launch(ctx, TOKENS, &logits)?;
    argmax::launch(ctx, TOKENS, &logits, &tokens)?;
    // All weights are equal, so all tokens are equally likely and the first one wins.
    assert_eq!(tokens.to_vec()?, [0; TOKENS]);
    Ok(())
}
