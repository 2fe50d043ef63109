//! An all-reduce fused with RMSNorm, as after a row-parallel layer of a transformer.
//!
//! Each rank holds a partial sum of every token's activations. Unfused, the all-reduce would write all tokens and each
//! rank would then read and normalise them all. Fused, a token is summed, normalised and written once, by one rank.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/07_all_reduce_rms_norm
//! ```

use iris::prelude::*;

const TOKENS: usize = 13;
const HIDDEN: usize = 1000;
/// A tile holds a whole token.
const BLOCK: usize = HIDDEN.next_power_of_two();
const EPSILON: f32 = 1e-6;

/// Sets `out` on every member to the RMSNorm of each row of the sum of their `partial`.
#[iris_kernel]
fn all_reduce_rms_norm(
    members: Members,
    partial: Symmetric<bf16>,
    weights: View<bf16>,
    out: Symmetric<bf16>,
) {
    let hidden = weights.len();
    let first = program_id() * members.size() + members.index();
    // After this, every member's `partial` is complete, and none still reads its `out`.
    members.barrier();
    for token in (first..partial.len() / hidden).step_by(program_count() * members.size()) {
        let (start, end) = (token * hidden, (token + 1) * hidden);
        let total = members.reduce(partial.slice(start..end).tile::<BLOCK>(0), ReduceOp::Sum);
        let scale = rsqrt(sum(total * total) / hidden as f32 + EPSILON);
        let normalised = total * scale * load(weights.tile::<BLOCK>(0)).cast::<f32>();
        members.broadcast(out.slice(start..end).tile::<BLOCK>(0), normalised.cast::<bf16>());
    }
    // After this, every member's tokens have arrived.
    members.barrier();
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let group = ctx.world_group()?;
    let activation =
        |rank: Rank, index: usize| bf16::from_f32(((index * (rank.index() + 3)) % 101) as f32 / 50.0 - 1.0);
    let weight = |column: usize| bf16::from_f32(0.5 + column as f32 / HIDDEN as f32);
    let partial = ctx.from_fn([TOKENS, HIDDEN], |index| activation(ctx.rank(), index))?;
    let (weights, out) = (ctx.from_fn(HIDDEN, weight)?, ctx.zeros::<bf16>([TOKENS, HIDDEN])?);

    let grid = TOKENS.div_ceil(group.size()).min(group.max_programs());
    all_reduce_rms_norm::launch(group.stream(), grid, &group, &partial, &weights, &out)?;

    for (token, row) in out.to_vec()?.chunks(HIDDEN).enumerate() {
        let total =
            |column| ctx.ranks().map(|rank| activation(rank, token * HIDDEN + column).to_f32()).sum::<f32>();
        let mean_square = (0..HIDDEN).map(|column| total(column).powi(2)).sum::<f32>() / HIDDEN as f32;
        for (column, found) in row.iter().enumerate() {
            let expected = total(column) / (mean_square + EPSILON).sqrt() * weight(column).to_f32();
            // Allow for one rounding to bf16, which has 8 bits of precision.
            assert!((found.to_f32() - expected).abs() <= expected.abs() / 250.0, "{found} for {expected}");
        }
    }
    ctx.info(format_args!("{TOKENS} tokens summed over {} ranks and normalised", group.size()));
    ctx.barrier()
}
