//! A ring that works, and with `--skip` hangs: one rank has nothing to send in one step, and skips the exchange.
//!
//! ```sh
//! cargo build --bins --example hang
//! IRIS_TIMEOUT=2s target/debug/iris run -n 4 target/debug/examples/hang --skip
//! ```

use iris::prelude::*;

const COUNT: usize = 1024;
const STEPS: usize = 3;

/// Sends `src` to the next rank, and waits for the previous rank's.
#[iris_kernel]
fn exchange(src: View<u32>, dst: Symmetric<u32>, arrived: Signals) {
    put_signal(src.tile::<COUNT>(0), dst.tile::<COUNT>(0), arrived.at(0), next_rank());
    wait(arrived.at(0), 1);
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let skips = std::env::args().any(|argument| argument == "--skip") && ctx.rank().index() == 1;
    let (src, arrived) = (ctx.full(COUNT, ctx.rank().index() as u32 + 1)?, ctx.signals(1)?);
    let inboxes = ctx.zeros::<u32>([STEPS, COUNT])?;
    for step in 0..STEPS {
        if skips && step == STEPS - 1 {
            continue;
        }
        exchange::launch(&ctx, 1, &src, &inboxes.row(step)?, &arrived)?;
    }
    ctx.barrier()?;
    assert_eq!(inboxes.to_vec()?, [ctx.previous_rank().index() as u32 + 1; STEPS * COUNT]);
    ctx.info(format_args!("all {STEPS} messages arrived"));
    Ok(())
}
