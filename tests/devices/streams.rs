//! What streams, events and launches promise on every device.

use std::thread::sleep;
use std::time::{Duration, Instant};

use iris::device::Cause;
use iris::kernel::Grid;
use iris::{Context, DeviceError, DeviceKind, Error, Result, init_with};

use crate::kernels::{
    FAULT_LINE, mark, meet, mix, mock_fault, mock_put, mock_signal, mock_wait, prepare_all,
};
use crate::support::{assert_fails, on_every_device, settings};

#[iris::test(ranks = 1, devices = all)]
fn launches_run_in_order(ctx: &Context) -> Result<()> {
    for stream in [ctx.default_stream().clone(), ctx.new_stream()?] {
        let state = ctx.zeros::<u32>(1)?;
        (0..200).try_for_each(|step: u32| mix::launch(&stream, 1, &state, step))?;
        stream.synchronize()?;
        assert_eq!(
            state.to_vec()?,
            [(0..200).fold(0_u32, |state, step| state.wrapping_mul(31).wrapping_add(step))]
        );
    }
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn an_event_orders_two_streams(ctx: &Context) -> Result<()> {
    prepare_all(ctx)?;
    let (flag, a, b, c) =
        (ctx.zeros::<u32>(1)?, ctx.full(4, 7_u32)?, ctx.zeros::<u32>(4)?, ctx.zeros::<u32>(4)?);
    let (first, second) = (ctx.new_stream()?, ctx.new_stream()?);
    let start = first.record()?;
    start.synchronize()?;
    mock_wait::launch(&first, 1, &flag)?;
    mock_put::launch(&first, 1, &a, &b, ctx.rank())?;
    let filled = first.record()?;
    second.wait(&filled)?;
    mock_put::launch(&second, 1, &b, &c, ctx.rank())?;

    let pause = Duration::from_millis(30);
    sleep(pause);
    assert!(!filled.is_reached()?);
    assert_eq!(c.to_vec()?, [0; 4]);
    mock_signal::launch(ctx, 1, &flag, ctx.rank())?;
    second.synchronize()?;
    assert!(filled.is_reached()?);
    assert_eq!(c.to_vec()?, [7; 4]);
    assert!(filled.duration_since(&start)? >= pause);
    assert_eq!(start.duration_since(&filled)?, Duration::ZERO);
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn a_dropped_stream_finishes_its_work(ctx: &Context) -> Result<()> {
    prepare_all(ctx)?;
    let (flag, from, to) = (ctx.zeros::<u32>(1)?, ctx.full(4, 7_u32)?, ctx.zeros::<u32>(4)?);
    let stream = ctx.new_stream()?;
    mock_wait::launch(&stream, 1, &flag)?;
    mock_put::launch(&stream, 1, &from, &to, ctx.rank())?;
    drop((stream, from));
    // Neither the block nor the stream may be used again yet.
    let _other = ctx.full(4, 9_u32)?;
    mock_signal::launch(&ctx.new_stream()?, 1, &flag, ctx.rank())?;
    ctx.synchronize()?;
    assert_eq!(to.to_vec()?, [7; 4]);
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn an_empty_grid_does_nothing_and_a_large_one_is_refused(ctx: &Context) -> Result<()> {
    let marks = ctx.zeros::<u32>(1)?;
    for grid in [Grid::from(0), [5, 0].into(), [5, 5, 0].into(), Grid::cooperative(0)] {
        mark::launch(ctx, grid, &marks)?;
    }
    assert_fails(mark::launch(ctx, [1, 65_536], &marks), &["65536", "65535"]);
    assert_fails(mark::launch(ctx, 1 << 31, &marks), &["2147483648", "2147483647"]);
    assert_eq!(marks.to_vec()?, [0]);
    Ok(())
}

#[iris::test(ranks = 1, devices = all)]
fn a_cooperative_grid_runs_at_once_or_is_refused(ctx: &Context) -> Result<()> {
    for stream in [ctx.default_stream().clone(), ctx.new_stream()?] {
        let (arrived, limit) = (ctx.zeros::<u32>(1)?, stream.cooperative_limit(meet::kernel()?)?);
        let outcome = meet::launch(&stream, Grid::cooperative(limit + 1), &arrived);
        assert_fails(outcome, &["`meet`", &format!("at most {limit}")]);
        meet::launch(&stream, Grid::cooperative(24), &arrived)?;
        stream.synchronize()?;
        assert_eq!(arrived.to_vec()?, [24]);
    }
    Ok(())
}

#[test]
fn a_fault_comes_back_from_every_later_wait() -> Result<()> {
    on_every_device(|settings| {
        let ctx = init_with(settings)?;
        let (words, stream, other) = (ctx.zeros::<u32>(4)?, ctx.new_stream()?, ctx.new_stream()?);
        let before = stream.record()?;
        mock_fault::launch(&stream, 1, &words, 9_usize, 0_u64)?;
        let Err(Error::Device(DeviceError::Fault(fault))) = stream.synchronize() else { panic!("no fault") };
        assert_eq!((&*fault.kernel, fault.rank), ("mock_fault", 0));
        assert_eq!((&*fault.location.file, fault.location.line), ("tests/devices/kernels.rs", FAULT_LINE));
        assert_eq!((&fault.cause, fault.details), (&Cause::IndexOutOfRange, [9, 4]));
        for outcome in [other.synchronize(), before.synchronize(), ctx.barrier(), words.to_vec().map(drop)] {
            assert_fails(outcome, &[&fault.to_string()]);
        }
        Ok(())
    })
}

#[test]
fn a_wait_ends_at_its_deadline() -> Result<()> {
    on_every_device(|settings| {
        let ctx = init_with(settings.with_timeout(Duration::from_millis(100)))?;
        mock_wait::launch(&ctx, 1, &ctx.zeros::<u32>(1)?)?;
        assert_fails(ctx.synchronize(), &["`mock_wait`", "kernels.rs:", "timed out", "IRIS_TIMEOUT"]);
        Ok(())
    })
}

#[test]
fn closing_the_device_ends_a_wait() -> Result<()> {
    on_every_device(|settings| {
        let ctx = init_with(settings.with_timeout(Duration::from_secs(3600)))?;
        let stream = ctx.new_stream()?;
        mock_wait::launch(&stream, 1, &ctx.zeros::<u32>(1)?)?;
        drop(ctx);
        assert_fails(stream.synchronize(), &["`mock_wait`", "was cut short"]);
        Ok(())
    })
}

/// What a stream of a host device holds before a launch waits for room.
const QUEUE_LIMIT: u32 = 16_384;

#[test]
fn a_full_queue_lets_the_host_reach_the_launch_that_it_waits_for() -> Result<()> {
    let ctx = init_with(settings(DeviceKind::Cpu))?;
    let (flag, state, stream) = (ctx.zeros::<u32>(1)?, ctx.zeros::<u32>(1)?, ctx.new_stream()?);
    let steps = 0..2 * QUEUE_LIMIT;
    mock_wait::launch(&stream, 1, &flag)?;
    steps.clone().try_for_each(|step| mix::launch(&stream, 1, &state, step))?;
    mock_signal::launch(&ctx, 1, &flag, ctx.rank())?;
    stream.synchronize()?;
    assert_eq!(state.to_vec()?, [steps.fold(0_u32, |state, step| state.wrapping_mul(31).wrapping_add(step))]);
    Ok(())
}

#[test]
fn a_stuck_stream_holds_back_the_host_until_its_wait_fails() -> Result<()> {
    let ctx = init_with(settings(DeviceKind::Cpu).with_timeout(Duration::from_secs(1)))?;
    let (flag, stream) = (ctx.zeros::<u32>(1)?, ctx.new_stream()?);
    mock_wait::launch(&stream, 1, &flag)?;
    let (start, mut queued) = (Instant::now(), 0);
    let outcome = std::iter::repeat(()).try_for_each(|()| {
        queued += 1;
        mock_wait::launch(&stream, 1, &flag)
    });
    assert_fails(outcome, &["`mock_wait`", "timed out"]);
    let extra = 65_536.0 * start.elapsed().as_secs_f64().sqrt();
    assert!(queued <= QUEUE_LIMIT + 2 + extra as u32, "{queued} in {:?}", start.elapsed());
    Ok(())
}
