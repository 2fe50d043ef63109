//! A ring of ranks in which one is slow, to look at with logs and the timeline.
//!
//! ```sh
//! cargo build --release --bins --example timeline
//! IRIS_TRACE=trace.json IRIS_TRACE_ANNOTATION_LEVEL=1 target/release/iris run -n 2 target/release/examples/timeline
//! target/release/iris trace summary trace.json
//! ```

use std::thread;
use std::time::Duration;

use iris::prelude::*;
use iris::timeline::range;

const BLOCK: usize = 1 << 16;
const COUNT: usize = 4 * BLOCK;
const STEPS: usize = 4;

/// Sends `src` to the next rank, and waits for the previous rank's.
#[iris_kernel]
fn exchange(src: View<f32>, dst: Symmetric<f32>, arrived: Signals) {
    for at in (0..src.len()).step_by(BLOCK) {
        put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), next_rank());
    }
    signal_add(arrived.at(0), 1, next_rank());
    wait(arrived.at(0), 1);
    debug!("rank {} sent {:.1}", previous_rank(), load(dst.tile::<4>(0)));
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let (src, arrived) = (ctx.arange::<f32>(COUNT)?, ctx.signals(1)?);
    let inboxes = ctx.zeros::<f32>([STEPS, COUNT])?;
    for step in 0..STEPS {
        let _step = range!(ctx, "step", step = step);
        if ctx.rank().index() == 1 {
            let _load = range!(ctx, "load data");
            thread::sleep(Duration::from_micros(100));
        }
        exchange::launch(&ctx, 1, &src, &inboxes.row(step)?, &arrived)?;
    }
    ctx.barrier()?;
    assert_eq!(inboxes.to_vec()?, src.to_vec()?.repeat(STEPS));
    ctx.info(format_args!("all {STEPS} messages arrived"));
    Ok(())
}
