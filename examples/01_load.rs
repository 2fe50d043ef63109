//! Reads another rank's memory: each rank adds the next rank's vector to its own.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/01_load
//! ```

use iris::prelude::*;

const BLOCK: usize = 1024;

/// This is not a multiple of `BLOCK`, so the last program's tile runs past the end. Those lanes are left out.
const COUNT: usize = 10_000;

#[iris_kernel]
fn add_remote(values: Symmetric<f32>, sums: View<f32>, peer: Rank) {
    let at = program_id() * BLOCK;
    let mine = load(values.tile::<BLOCK>(at));
    let theirs = load(values.on(peer).tile::<BLOCK>(at).cache(LoadCache::Streaming));
    store(sums.tile::<BLOCK>(at), mine + theirs);
}

fn value(rank: Rank, index: usize) -> f32 {
    (rank.index() * COUNT + index) as f32
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    // A constructor returns when every rank's copy is filled, so the peer's can be read at once.
    let values = ctx.from_fn(COUNT, |index| value(ctx.rank(), index))?;
    let sums = ctx.zeros_like(&values)?;

    let peer = ctx.next_rank();
    add_remote::launch(&ctx, COUNT.div_ceil(BLOCK), &values, &sums, peer)?;

    let expected: Vec<_> = (0..COUNT).map(|index| value(ctx.rank(), index) + value(peer, index)).collect();
    assert_eq!(sums.to_vec()?, expected);
    ctx.info(format_args!("read {COUNT} values from rank {peer}"));
    // Wait before leaving, since the previous rank may still be reading this rank's buffer.
    ctx.barrier()
}
