//! The two halves of `send_receive` do not wait for each other.

use iris::Result;
use iris::prelude::*;

use crate::checks::movement::check_halves;
use crate::{Home, large};

#[iris::test(ranks = 3, devices = [reference, cpu, simt32])]
fn either_half_may_end_before_the_other_starts(ctx: &Context) -> Result<()> {
    let (group, long) = (ctx.world_group()?, large(ctx));
    let ranks = [0, 1, 2].map(Rank::new);
    for (counts, home) in [
        ([long; 2], Home::Heap),
        ([long; 2], Home::Foreign),
        ([3, long], Home::Heap),
        ([long, 3], Home::Heap),
    ] {
        check_halves(ctx, &group, ranks, counts, home)?;
    }
    ctx.barrier()
}

#[test]
fn so_it_is_with_several_programs() -> Result<()> {
    let settings = crate::groups::settings()?.with_threads(2.try_into().ok());
    iris::run_ranks_with(settings, 3, |ctx| {
        check_halves(ctx, &ctx.world_group()?, [0, 1, 2].map(Rank::new), [530_000; 2], Home::Heap)?;
        ctx.barrier()
    })?;
    Ok(())
}
