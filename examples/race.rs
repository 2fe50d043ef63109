//! Clears an inbox on the host, and has the previous rank put into it. With `--forget-barrier` the two race.
//!
//! ```sh
//! cargo build --bins --example race
//! IRIS_DEVICE=reference target/debug/iris run -n 2 target/debug/examples/race --forget-barrier
//! ```

use iris::prelude::*;

#[iris_kernel]
fn send(src: View<f32>, dst: Symmetric<f32>, peer: Rank) {
    let at = program_id() * 256;
    put(src.tile::<256>(at), dst.tile::<256>(at), peer);
}

fn main() -> iris::Result<()> {
    let ctx = iris::init()?;
    let src = ctx.ones::<f32>(1024)?;
    let inbox = ctx.empty::<f32>(1024)?;
    inbox.copy_from_slice(&[0.0; 1024])?;
    if !std::env::args().any(|argument| argument == "--forget-barrier") {
        ctx.barrier()?;
    }
    send::launch(&ctx, 4, &src, &inbox, ctx.next_rank())?;
    ctx.barrier()?;
    assert_eq!(inbox.to_vec()?, [1.0; 1024]);
    Ok(())
}
