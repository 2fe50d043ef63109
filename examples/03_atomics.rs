//! Remote atomics: all ranks add to one histogram, and share out the work through one counter.
//!
//! ```sh
//! cargo build --bins --examples && target/debug/iris run -n 4 target/debug/examples/03_atomics
//! ```

use iris::prelude::*;

const BLOCK: usize = 256;
const BINS: u32 = 16;
const COUNT: usize = 10_000;

/// Each program of each rank takes the next tile that nobody has taken, until there is none.
#[iris_kernel]
fn count_bins(samples: View<u32>, next_tile: Symmetric<u64>, histogram: Symmetric<u32>, owner: Rank) {
    loop {
        let at = atomic(next_tile.on(owner).at(0)).fetch_add(1) as usize * BLOCK;
        if at >= samples.len() {
            break;
        }
        let bins = load(samples.tile::<BLOCK>(at));
        // The counts publish no other data, so they need no ordering. The scope stays the whole system.
        atomic(histogram.on(owner).indexed(bins)).ordering(Relaxed).fetch_add(1);
    }
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let samples = ctx.random_integers(COUNT, 0..BINS, 2026)?;
    let (next_tile, histogram) = (ctx.zeros::<u64>(1)?, ctx.zeros::<u32>(BINS as usize)?);

    let owner = ctx.rank_at(0)?;
    count_bins::launch(&ctx, 4, &samples, &next_tile, &histogram, owner)?;
    ctx.barrier()?;

    if ctx.rank() == owner {
        let mut expected = vec![0; BINS as usize];
        for bin in samples.to_vec()? {
            expected[bin as usize] += 1;
        }
        assert_eq!(histogram.to_vec()?, expected);
        ctx.info(format_args!("histogram: {expected:?}"));
    }
    Ok(())
}
