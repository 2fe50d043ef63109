//! A mixture-of-experts layer: each token goes to its expert's rank, is transformed there, and comes back.
//!
//! Ranks have different numbers of tokens, and so do experts. No count goes through the host:
//! a token claims its place with a remote atomic. Where the host knows the counts, `all_to_all_v` serves too.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/10_moe_dispatch
//! ```

use iris::prelude::*;

const HIDDEN: usize = 100;
/// A tile holds a whole token.
const BLOCK: usize = HIDDEN.next_power_of_two();
const EXPERTS_PER_RANK: usize = 3;
const MAX_TOKENS: usize = 24;

#[iris_fn]
fn owner_of(expert: usize) -> Rank {
    Rank::new(expert / EXPERTS_PER_RANK)
}

/// Puts each token in a free row of its expert's share of `inbox`, and notes that row in `rows`.
#[iris_kernel]
fn dispatch(
    tokens: Matrix<f32>,
    experts: View<usize>,
    rows: View<usize>,
    inbox: SymmetricMatrix<f32>,
    counts: Symmetric<usize>,
) {
    let token = program_id();
    let (owner, local) = (owner_of(experts[token]), experts[token] % EXPERTS_PER_RANK);
    // The counter only hands out rows. It is the barrier after this launch that makes their data visible.
    let slot = atomic(counts.on(owner).at(local)).ordering(Relaxed).fetch_add(1);
    let row = local * (inbox.rows() / EXPERTS_PER_RANK) + slot;
    put(tokens.row(token).tile::<BLOCK>(0), inbox.row(row).tile::<BLOCK>(0), owner);
    rows[token] = row;
}

/// Each program is one of this rank's experts, and transforms in place as many tokens as have come.
#[iris_kernel]
fn apply_experts(inbox: Matrix<f32>, counts: View<usize>, weights: Matrix<f32>) {
    let local = program_id();
    let first = local * (inbox.rows() / EXPERTS_PER_RANK);
    let weight = load(weights.row(local).tile::<BLOCK>(0));
    for row in first..first + counts[local] {
        let token = inbox.row(row).tile::<BLOCK>(0);
        store(token, load(token) * weight);
    }
}

/// Fetches each token's result. Its sender knows where it went, so no return address has to travel.
#[iris_kernel]
fn combine(inbox: SymmetricMatrix<f32>, experts: View<usize>, rows: View<usize>, out: Matrix<f32>) {
    let token = program_id();
    get(inbox.row(rows[token]).tile::<BLOCK>(0), out.row(token).tile::<BLOCK>(0), owner_of(experts[token]));
}

/// A router's choice for each of a rank's tokens. It favours the first experts, and never picks the last.
fn route(rank: Rank, experts: usize) -> Vec<usize> {
    let tokens = MAX_TOKENS - rank.index() * 7 % MAX_TOKENS;
    let draw = |token: usize, step: usize| (token * step / 3 + rank.index()) % (experts - 1);
    (0..tokens).map(|token| draw(token, 7).min(draw(token, 13))).collect()
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let expert_count = ctx.world_size() * EXPERTS_PER_RANK;
    let own_experts = ctx.rank().index() * EXPERTS_PER_RANK..(ctx.rank().index() + 1) * EXPERTS_PER_RANK;
    let chosen = route(ctx.rank(), expert_count);
    let activation = |index: usize| (ctx.rank().index() * MAX_TOKENS * HIDDEN + index) as f32;
    let weight = |expert: usize, column: usize| (expert + 2) as f32 + column as f32 / 128.0;

    // A buffer has one shape on all ranks, so each allocates for the largest count and uses only its first rows.
    let tokens = ctx.from_fn([MAX_TOKENS, HIDDEN], activation)?;
    let (experts, rows) = (ctx.zeros::<usize>(MAX_TOKENS)?, ctx.zeros::<usize>(MAX_TOKENS)?);
    experts.slice(..chosen.len())?.copy_from_slice(&chosen)?;
    let out = ctx.zeros_like(&tokens)?;
    let own_weight = |index| weight(own_experts.start + index / HIDDEN, index % HIDDEN);
    let weights = ctx.from_fn([EXPERTS_PER_RANK, HIDDEN], own_weight)?;
    // An expert has room for every token of the world, so none is dropped.
    let inbox = ctx.empty::<f32>([EXPERTS_PER_RANK * ctx.world_size() * MAX_TOKENS, HIDDEN])?;
    let counts = ctx.zeros::<usize>(EXPERTS_PER_RANK)?;

    // The barriers are on the stream, so on a GPU the host queues the whole layer without waiting for anyone.
    let stream = ctx.default_stream();
    dispatch::launch(stream, chosen.len(), &tokens, &experts, &rows, &inbox, &counts)?;
    stream.barrier()?;
    apply_experts::launch(stream, EXPERTS_PER_RANK, &inbox, &counts, &weights)?;
    stream.barrier()?;
    combine::launch(stream, chosen.len(), &inbox, &experts, &rows, &out)?;

    for (index, found) in out.slice_rows(..chosen.len())?.to_vec()?.into_iter().enumerate() {
        let (token, column) = (index / HIDDEN, index % HIDDEN);
        assert_eq!(found, activation(index) * weight(chosen[token], column), "token {token}");
    }
    let mut expected = vec![0; expert_count];
    for expert in ctx.ranks().flat_map(|rank| route(rank, expert_count)) {
        expected[expert] += 1;
    }
    let received = counts.to_vec()?;
    assert_eq!(received, expected[own_experts]);
    ctx.info(format_args!("sent {} tokens, and its experts got {received:?}", chosen.len()));
    ctx.barrier()
}
