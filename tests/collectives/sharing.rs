//! State that kernels on several streams could share: a group's, and a kernel barrier's.

use std::time::Duration;

use iris::Result;
use iris::prelude::*;

#[iris_kernel]
fn add_up(members: Members, x: Symmetric<i32>, total: View<i32>) {
    members.barrier();
    store(total.tile::<4>(0), members.reduce(x.tile::<4>(0), ReduceOp::Sum));
    members.barrier();
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn a_kernel_takes_a_group_only_on_the_groups_stream(ctx: &Context) -> Result<()> {
    let (mut group, side) = (ctx.world_group()?, ctx.new_stream()?);
    let (x, total) = (ctx.ones::<i32>(4)?, ctx.zeros::<i32>(4)?);
    let assert_refused = |outcome: Result<()>| {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("another stream than Group[0") && error.contains("`set_stream`"), "{error}");
    };
    assert_refused(add_up::launch(&side, 1, &group, &x, &total));
    add_up::launch(ctx, 1, &group, &x, &total)?;
    group.set_stream(&side)?;
    assert_refused(add_up::launch(ctx, 1, &group, &total, &x));
    add_up::launch(&side, 1, &group, &total, &x)?;
    ctx.barrier()?;
    assert_eq!(x.to_vec()?, [(ctx.world_size() as i32).pow(2); 4]);
    Ok(())
}

/// Appends a digit to the previous rank's number, and keeps the result.
#[iris_kernel]
fn append(barrier: Barrier, number: Symmetric<u64>, digit: u64) {
    barrier.wait();
    let theirs = number.on(previous_rank())[0];
    barrier.wait();
    number[0] = theirs * 10 + digit;
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn launches_that_share_a_barrier_run_in_order_on_any_streams(ctx: &Context) -> Result<()> {
    let (barrier, number) = (ctx.kernel_barrier()?, ctx.zeros::<u64>(1)?);
    let streams = [ctx.new_stream()?, ctx.new_stream()?, ctx.default_stream().clone()];
    // The first rank's launches pile up behind the one that waits for its peer.
    std::thread::sleep(Duration::from_millis(20) * ctx.rank().index() as u32);
    for digit in 1..=9 {
        append::launch(&streams[(digit as usize - 1) % 3], 1, &barrier, &number, digit)?;
    }
    ctx.barrier()?;
    assert_eq!(number.to_vec()?, [123_456_789]);
    Ok(())
}

#[iris::test(ranks = 2, devices = [reference, cpu])]
fn launches_that_share_a_barrier_take_turns_on_two_threads(ctx: &Context) -> Result<()> {
    let (barrier, number) = (ctx.kernel_barrier()?, ctx.zeros::<u64>(1)?);
    let streams = [ctx.new_stream()?, ctx.default_stream().clone()];
    let launch = |stream| (0..5).try_for_each(|_| append::launch(stream, 1, &barrier, &number, 1));
    std::thread::scope(|scope| {
        let other = scope.spawn(|| launch(&streams[0]));
        launch(&streams[1]).and(other.join().unwrap())
    })?;
    ctx.barrier()?;
    assert_eq!(number.to_vec()?, [1_111_111_111]);
    Ok(())
}
