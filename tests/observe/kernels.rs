//! The kernel that most tests launch.

use iris::prelude::*;

#[iris_kernel]
pub fn send<T: Element, const BLOCK: usize>(src: View<T>, dst: Symmetric<T>, peer: Rank) {
    let at = program_id() * BLOCK;
    put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), peer);
}

pub fn send_to_next<T: Number>(ctx: &Context, count: usize) -> iris::Result<()> {
    let (src, dst) = (ctx.arange::<T>(count)?, ctx.zeros::<T>(count)?);
    send::launch::<T, 64>(ctx, count.div_ceil(64), &src, &dst, ctx.next_rank())?;
    ctx.barrier()?;
    assert_eq!(dst.to_vec()?, src.to_vec()?);
    Ok(())
}
