//! The heap and the world, as kernels meet them.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use iris::prelude::*;
use iris::{DeviceKind, Result};
use rustix::process::Signal;

use crate::support::{PATIENCE, Running, assert_refused, program, run, say, settings};

const BLOCK: usize = 256;

#[iris_kernel]
fn send(src: View<u32>, dst: Symmetric<u32>, peer: Rank) {
    let at = program_id() * BLOCK;
    put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), peer);
}

#[iris_kernel]
fn mark(out: Symmetric<u32>, value: u32, peer: Rank) {
    store(out.tile::<BLOCK>(0).on(peer), value);
}

#[iris_kernel]
fn mark_when_signalled(signals: Signals, out: Symmetric<u32>, value: u32, peer: Rank) {
    wait(signals.at(0), 1);
    store(out.tile::<BLOCK>(0).on(peer), value);
}

#[iris_kernel]
fn raise(signals: Signals, slot: usize, peer: Rank) {
    signal_add(signals.at(slot), 1, peer);
}

#[iris_kernel]
fn double(matrix: Matrix<u32>) {
    store(matrix.tile::<4, 8>(0, 0), load(matrix.tile::<4, 8>(0, 0)) * 2);
}

fn send_all(ctx: &Context, src: &Buffer<u32>, dst: &Buffer<u32>, peer: Rank) -> Result<()> {
    send::launch(ctx, src.len().div_ceil(BLOCK), src, dst, peer)
}

#[iris::test(ranks = [3, 4], run_as = all)]
fn a_late_rank_does_not_zero_what_its_peers_have_put(ctx: &Context) -> Result<()> {
    let (me, n) = (ctx.rank().index(), ctx.world_size());
    let own = ctx.full(16, me as u32 + 1)?;
    // Compiled now, so that the puts follow the constructor at once.
    send_all(ctx, &own, &own, ctx.rank())?;
    if me == 2 {
        thread::sleep(Duration::from_millis(200));
    }
    let results = ctx.zeros::<u32>([n, 16])?;
    for peer in ctx.ranks() {
        send_all(ctx, &own, &results.row(me)?, peer)?;
    }
    ctx.barrier()?;
    assert_eq!(results.to_vec()?, (1..=n as u32).flat_map(|value| [value; 16]).collect::<Vec<_>>());
    Ok(())
}

/// Passes `len` values that depend on `seed` around the ring.
fn check_ring(ctx: &Context, len: usize, seed: usize) -> Result<()> {
    let value = |rank: Rank, index: usize| (seed + 1000 * rank.index() + index) as u32;
    let (src, dst) = (ctx.from_fn(len, |index| value(ctx.rank(), index))?, ctx.zeros(len)?);
    send_all(ctx, &src, &dst, ctx.next_rank())?;
    ctx.barrier()?;
    assert!(dst.to_vec()?.into_iter().eq((0..len).map(|index| value(ctx.previous_rank(), index))));
    Ok(())
}

#[test]
fn puts_land_in_thirty_heaps_in_turn() {
    let program =
        program(|| (1..=30).try_for_each(|round| check_ring(&iris::init_with(settings())?, 300, round)));
    Running::start(&mut program.under_iris_run(3)).expect(0, &[]);
    for round in 1..=30 {
        run(3, |ctx| check_ring(ctx, 300, round)).unwrap();
    }
}

#[iris::test(ranks = [3], run_as = all, allocators = vmem, heap_size = "1G")]
fn puts_land_in_memory_that_the_heap_has_grown_into(ctx: &Context) -> Result<()> {
    let mut held = Vec::new();
    for round in 1..=3 {
        let (src, before) = (ctx.full(1000, (10 * round + ctx.rank().index()) as u32)?, ctx.heap_usage());
        // The destination starts just short of the end of what is committed.
        let padding = ctx.empty((before.committed - before.used - 1024) as usize / 4)?;
        let dst = ctx.zeros(1000)?;
        assert!(dst.heap_offset() < before.committed && ctx.heap_usage().committed > before.committed);
        send_all(ctx, &src, &dst, ctx.next_rank())?;
        ctx.barrier()?;
        assert_eq!(dst.to_vec()?, [(10 * round + ctx.previous_rank().index()) as u32; 1000]);
        held.extend([src, padding, dst]);
    }
    Ok(())
}

#[iris::test(ranks = [1, 2], devices = all)]
fn a_dropped_buffer_is_not_reused_while_a_kernel_is_queued(ctx: &Context) -> Result<()> {
    let (signals, stream, target) = (ctx.signals(1)?, ctx.new_stream()?, ctx.zeros::<u32>(BLOCK)?);
    let offset = target.heap_offset();
    ctx.default_stream().prepare(raise::kernel()?)?;
    // Only rank 0 has work left, and it writes another rank's copy.
    if ctx.rank().index() == 0 {
        mark_when_signalled::launch(&stream, 1, &signals, &target, 7, ctx.next_rank())?;
    }
    drop(target);
    let next = ctx.zeros::<u32>(BLOCK)?;
    assert_ne!(next.heap_offset(), offset);
    raise::launch(ctx, 1, &signals, 0, ctx.rank())?;
    ctx.barrier()?;
    assert_eq!(next.to_vec()?, [0; BLOCK]);
    assert_eq!(ctx.zeros::<u32>(BLOCK)?.heap_offset(), offset);
    Ok(())
}

#[iris::test(ranks = [2], heap_size = "1M")]
fn a_full_heap_waits_for_the_kernel_that_holds_a_dropped_buffer(ctx: &Context) -> Result<()> {
    let (signals, stream, len) = (ctx.signals(1)?, ctx.new_stream()?, 200_000);
    ctx.default_stream().prepare(raise::kernel()?)?;
    mark_when_signalled::launch(&stream, 1, &signals, &ctx.zeros::<u32>(len)?, 7, ctx.next_rank())?;
    let again = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(100));
            raise::launch(ctx, 1, &signals, 0, ctx.rank()).unwrap();
        });
        ctx.zeros::<u32>(len)
    })?;
    ctx.barrier()?;
    assert!(again.to_vec()? == vec![0; len]);
    Ok(())
}

#[iris::test(ranks = [1, 2, 4], devices = all)]
fn a_stream_barrier_orders_puts_with_no_help_from_the_host(ctx: &Context) -> Result<()> {
    const ROUNDS: usize = 40;
    let (inbox, seen) = (ctx.zeros::<u32>(4)?, ctx.zeros::<u32>([ROUNDS, 4])?);
    // The second stream's barriers are queued while the first stream is still at work.
    for (half, stream) in [ctx.new_stream()?, ctx.new_stream()?].iter().enumerate() {
        stream.barrier()?;
        for round in half * ROUNDS / 2..(half + 1) * ROUNDS / 2 {
            if round % 10 == ctx.rank().index() {
                thread::sleep(Duration::from_millis(5));
            }
            mark::launch(stream, 1, &inbox, (100 * round + ctx.rank().index()) as u32, ctx.next_rank())?;
            stream.barrier()?;
            send::launch(stream, 1, &inbox, &seen.row(round)?, ctx.rank())?;
            stream.barrier()?;
        }
    }
    ctx.barrier()?;
    let expected = (0..ROUNDS).flat_map(|round| [(100 * round + ctx.previous_rank().index()) as u32; 4]);
    assert_eq!(seen.to_vec()?, expected.collect::<Vec<_>>());
    Ok(())
}

#[test]
fn a_stream_with_no_context_has_no_barrier() {
    assert_refused(run(1, Context::new_stream).unwrap()[0].barrier(), &["context has been dropped"]);
}

#[iris::test(ranks = [1], devices = all)]
fn a_block_is_a_matrix_but_not_a_view(ctx: &Context) -> Result<()> {
    let matrix = ctx.arange::<u32>([3, 4])?;
    let block = matrix.block(1.., 1..3)?;
    double::launch(ctx, 1, &block)?;
    double::launch(ctx, 1, &matrix.slice(2..4)?)?;
    assert_eq!(matrix.to_vec()?, [0, 1, 4, 6, 4, 10, 12, 7, 8, 18, 20, 11]);
    assert_refused(mark::launch(ctx, 1, &block, 1, ctx.rank()), &["[2, 2]", "not contiguous"]);
    ctx.synchronize()
}

#[test]
fn a_kernel_takes_memory_that_iris_did_not_allocate() {
    let body = |ctx: &Context| {
        let mut values = vec![ctx.rank().index() as u32 + 1; 6];
        let inbox = ctx.zeros::<u32>(6)?;
        // SAFETY: the device is the host, and nothing else uses `values` until the barrier has passed.
        let foreign = unsafe { ctx.foreign(values.as_mut_ptr(), [2, 3]) };
        double::launch(ctx, 1, &foreign)?;
        send::launch(ctx, 1, &foreign, &inbox, ctx.next_rank())?;
        ctx.barrier()?;
        Ok((values, inbox.to_vec()?))
    };
    let results = iris::run_ranks_with(settings().with_device(DeviceKind::Cpu), 2, body);
    assert_eq!(results.unwrap(), [(vec![2; 6], vec![4; 6]), (vec![4; 6], vec![2; 6])]);
}

#[test]
fn memory_of_another_context_is_refused() {
    let (buffer, signals) = run(1, |ctx| Ok((ctx.zeros::<u32>(4)?, ctx.signals(1)?))).unwrap().remove(0);
    let body = |ctx: &Context| {
        assert_refused(mark::launch(ctx, 1, &buffer, 1, ctx.rank()), &["Buffer<u32>[4]", "another context"]);
        assert_refused(double::launch(&ctx.new_stream()?, 1, &buffer), &["another context"]);
        assert_refused(raise::launch(ctx, 1, &signals, 0, ctx.rank()), &["another context"]);
        Ok(())
    };
    run(1, body).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [0; 4]);
}

/// Rank 1 does as `ending` says. The others wait in a kernel for a signal that never comes.
fn wait_in_vain(ctx: &Context, ending: impl FnOnce(&iris::SignalBuffer) -> Result<()>) -> Result<()> {
    let (signals, out) = (ctx.signals(1)?, ctx.zeros::<u32>(1)?);
    ctx.default_stream().prepare(raise::kernel()?)?;
    ctx.default_stream().prepare(mark_when_signalled::kernel()?)?;
    ctx.barrier()?;
    if ctx.rank().index() == 1 {
        thread::sleep(Duration::from_millis(100));
        return ending(&signals);
    }
    mark_when_signalled::launch(ctx, 1, &signals, &out, 1, ctx.rank())?;
    ctx.synchronize()
}

#[track_caller]
fn check_waiters(ending: fn(&Context, &iris::SignalBuffer) -> Result<()>, parts: &[&str]) {
    let (seen, start) = (Mutex::new(Vec::new()), Instant::now());
    let outcome = run(3, |ctx| {
        let outcome = wait_in_vain(ctx, |signals| ending(ctx, signals));
        if ctx.rank().index() != 1 {
            seen.lock().unwrap().push(outcome.clone());
        }
        outcome
    });
    assert!(outcome.is_err() && start.elapsed() < PATIENCE);
    let [first, second] = seen.into_inner().unwrap().try_into().unwrap();
    assert_refused(first, parts);
    assert_refused(second, parts);
}

#[test]
fn a_waiting_kernel_stops_when_a_thread_returns_panics_or_faults() {
    check_waiters(|_, _| Ok(()), &["rank 1 left", "mark_when_signalled", "kernels.rs:"]);
    check_waiters(|_, _| panic!("out of ink"), &["rank 1 panicked: out of ink"]);
    // It never asks how its kernel fared.
    let fault = |ctx: &Context, signals: &iris::SignalBuffer| raise::launch(ctx, 1, signals, 5, ctx.rank());
    check_waiters(fault, &["rank 1 failed", "`raise`", "kernels.rs:", "slot 5"]);
}

#[test]
fn a_waiting_kernel_stops_when_a_process_is_killed() {
    let program = program(|| {
        wait_in_vain(&iris::init_with(settings())?, |_| {
            say("ready");
            loop {
                thread::park();
            }
        })
    });
    let [first, mut victim, third] = [0, 1, 2].map(|rank| Running::start(&mut program.rank(rank, 3)));
    victim.read_after("ready");
    victim.signal(Signal::KILL);
    first.expect(1, &["error: rank 1 died"]);
    third.expect(1, &["error: rank 1 died"]);
}

#[test]
fn dropping_a_context_does_not_wait_out_its_own_kernel() {
    let start = Instant::now();
    let outcome = run(1, |ctx| {
        mark_when_signalled::launch(
            &ctx.new_stream()?,
            1,
            &ctx.signals(1)?,
            &ctx.zeros::<u32>(1)?,
            1,
            ctx.rank(),
        )
    });
    assert!(start.elapsed() < PATIENCE);
    assert_refused(outcome, &["rank 0 left", "mark_when_signalled"]);
}
