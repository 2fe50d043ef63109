//! The report of a timeout, and waits that go on after a rank has left.

use std::sync::Barrier as Meeting;
use std::time::{Duration, Instant};
use std::{process, thread};

use iris::log::LevelFilter;
use iris::prelude::*;
use iris::{DeviceKind, Result, SignalBuffer};
use rustix::process::Signal;

use crate::support::{PATIENCE, Running, assert_mentions, assert_refused, program, run, say, settings};

const DEADLINE: Duration = Duration::from_secs(2);

/// Longer than it takes to find that every rank is stuck.
const A_LONG_TIME: Duration = Duration::from_millis(1200);

const WAIT_LINE: u32 = line!() + 4;
#[iris_kernel]
fn take(signals: Signals, count: u64) {
    warn!("taking {count}");
    wait(signals.at(0), count);
}

#[iris_kernel]
fn take_too(signals: Signals) {
    wait(signals.at(0), 1);
}

#[iris_kernel]
fn give(signals: Signals, peer: Rank) {
    signal_add(signals.at(0), 1, peer);
}

/// Signals, with the kernels loaded so that no deadline passes in the compiler.
fn prepared(ctx: &Context) -> Result<SignalBuffer> {
    for kernel in [take::kernel()?, take_too::kernel()?, give::kernel()?] {
        ctx.default_stream().prepare(kernel)?;
    }
    ctx.signals(1)
}

/// Runs `body`, which must end in a timeout, and gives the report. No rank leaves before all have it.
#[track_caller]
fn report_of(
    device: Option<DeviceKind>,
    ranks: usize,
    body: impl Fn(&Context, &SignalBuffer) -> Result<()> + Sync,
) -> String {
    let settings = settings().with_device(device.or(settings().device));
    iris::run_ranks_with(settings.clone(), 1, |ctx| prepared(ctx).map(drop)).unwrap();
    let finished = Meeting::new(ranks);
    let reports = iris::run_ranks_with(settings.with_timeout(DEADLINE), ranks, |ctx| {
        let outcome = prepared(ctx).and_then(|signals| body(ctx, &signals));
        finished.wait();
        assert!(outcome.and_then(|()| ctx.barrier()).is_err());
        Ok(ctx.hang_report().unwrap())
    });
    let reports = reports.unwrap();
    assert!(reports.iter().all(|report| *report == reports[0]), "{reports:#?}");
    reports[0].clone()
}

#[test]
fn a_rank_in_its_own_code_is_the_culprit() {
    let line = line!() + 3;
    let report = report_of(None, 5, |ctx, signals| {
        for _ in 0..20 {
            give::launch(ctx, 1, signals, ctx.rank())?;
        }
        let buffer = ctx.zeros::<u8>(4)?;
        ctx.put(&buffer, &buffer, ctx.rank())?;
        if ctx.rank().index() == 3 { Ok(()) } else { ctx.barrier() }
    });
    let call = |number: usize, name: &str, offset: u32| {
        format!("{:>8} {name} at {}:{}\n", format!("#{number}"), file!(), line + offset)
    };
    let launches = |first| (first..=21).map(|number| call(number, "give::launch", 0)).collect::<String>();
    let (rest, barrier) = (call(22, "allocate", 2) + &call(23, "put", 3), call(24, "barrier", 4));
    let expected = format!(
        "likely culprit: rank 3 (not waiting for anyone)\n\
         ranks 0-2, 4: waiting in barrier() for rank 3\n{}{rest}{barrier}\
         rank 3: in the application's own code\n{}{rest}",
        launches(19),
        launches(18)
    );
    assert_eq!(report, expected.trim_end());
}

#[test]
fn a_rank_that_skips_a_signal_is_the_culprit_on_every_device() {
    let check = |device| {
        let report = report_of(Some(device), 3, |ctx, signals| {
            give::launch(ctx, 1, signals, ctx.next_rank())?;
            if ctx.rank().index() != 1 {
                give::launch(ctx, 1, signals, ctx.next_rank())?;
            }
            take::launch(ctx, 1, signals, 2_u64)?;
            ctx.barrier()
        });
        let wait = format!("kernel `take` at {}:{WAIT_LINE}, which compares with 2 and sees 1", file!());
        let parts = ["likely culprit: rank 1 (went on", &format!("rank 2: waiting in {wait}")];
        assert_mentions(&report, &parts);
        assert_mentions(&report, &["rank 0: waiting in barrier() for rank 2", "#4 take::launch"]);
    };
    thread::scope(|scope| {
        for name in ["reference", "cpu", "simt32"] {
            scope.spawn(move || check(name.parse().unwrap()));
        }
    });
}

#[test]
fn when_all_wait_in_kernels_the_odd_one_is_the_culprit() {
    let alike = || {
        report_of(None, 2, |ctx, signals| {
            take::launch(ctx, 1, signals, 1_u64).and_then(|()| ctx.synchronize())
        })
    };
    let odd = || {
        report_of(None, 3, |ctx, signals| {
            let stream = ctx.new_stream()?;
            match ctx.rank().index() {
                2 => take_too::launch(&stream, 1, signals)?,
                _ => take::launch(&stream, 1, signals, 1_u64)?,
            }
            stream.synchronize()
        })
    };
    let (odd, alike) = thread::scope(|scope| {
        let alike = scope.spawn(alike);
        (odd(), alike.join().unwrap())
    });
    assert_mentions(alike, &["likely culprit: no one rank (every rank waits in a kernel", "`take`"]);
    assert_mentions(
        odd,
        &["likely culprit: rank 2 (in another wait", "rank 2: waiting in kernel `take_too`"],
    );
}

#[test]
fn a_stopped_process_is_the_culprit_and_the_report_comes_once() {
    let program = program(|| {
        let log_level = LevelFilter::WARN;
        let ctx = iris::init_with(settings().with_log_level(log_level))?;
        let signals = prepared(&ctx)?;
        if ctx.world_size() == 1 {
            return Ok(());
        }
        if ctx.rank().index() == 1 {
            // Its last calls reach the others within a period of its watcher.
            thread::sleep(Duration::from_millis(500));
            rustix::process::kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        }
        take::launch(&ctx, 1, &signals, 7_u64)?;
        // An exit that drops nothing gets the report too.
        if let Err(error) = ctx.default_stream().synchronize() {
            say(format!("error: {error}"));
            process::exit(3);
        }
        Ok(())
    });
    Running::start(&mut program.rank(0, 1)).expect(0, &[]);
    let stopped = "rank 1: stopped by a signal or a debugger";
    let output = Running::start(program.under_iris_run(3).env("IRIS_TIMEOUT", "3s")).expect(
        3,
        &["likely culprit: rank 1 (not running)", stopped, "ranks 0, 2: waiting in kernel `take`"],
    );
    assert_eq!(output.matches("likely culprit").count(), 1, "{output}");
    assert_mentions(output.split_once(stopped).unwrap().1, &[&format!("#1 allocate at {}", file!())]);
}

#[test]
fn a_kernel_that_is_stuck_shows_its_log_lines() {
    let program = program(|| {
        let ctx = iris::init_with(settings().with_log_level(LevelFilter::WARN))?;
        take::launch(&ctx, 1, &ctx.signals(1)?, 7_u64)?;
        ctx.synchronize()
    });
    let mut stuck = Running::start(&mut program.rank(0, 1));
    while !stuck.read_after("").ends_with("taking 7") {}
}

#[iris::test(ranks = 1, devices = all, timeout = "100ms")]
fn after_a_fault_nothing_more_is_launched(ctx: &Context) -> Result<()> {
    let (signals, stream) = (prepared(ctx)?, ctx.new_stream()?);
    take_too::launch(&stream, 1, &signals)?;
    let cause = stream.synchronize().unwrap_err().to_string();
    assert_mentions(&cause, &["`take_too`", "timed out"]);
    assert_refused(give::launch(ctx, 1, &signals, ctx.rank()), &[&cause]);
    assert_refused(give::launch(&stream, 1, &signals, ctx.rank()), &[&cause]);
    Ok(())
}

#[test]
fn only_a_timeout_has_a_report() {
    let body = |ctx: &Context| {
        assert_eq!(ctx.hang_report(), None);
        assert!(ctx.zeros::<u8>(ctx.rank().index()).is_err());
        assert_eq!(ctx.hang_report(), None);
        Ok(())
    };
    run(2, body).unwrap();
}

/// Rank 0 leaves at once. Rank 1 waits for rank 2, which is slow, and then rank 2 waits for rank 1.
#[iris::test(ranks = 3, run_as = all)]
fn two_ranks_go_on_after_a_third_has_left(ctx: &Context) -> Result<()> {
    let signals = prepared(ctx)?;
    let rank = ctx.rank().index();
    if rank == 0 {
        return Ok(());
    }
    for sender in [2, 1] {
        if rank == sender {
            thread::sleep(A_LONG_TIME);
            give::launch(ctx, 1, &signals, ctx.rank_at(3 - rank)?)?;
        } else {
            take_too::launch(ctx, 1, &signals)?;
        }
        ctx.synchronize()?;
    }
    Ok(())
}

#[iris::test(ranks = 2)]
fn a_kernel_may_wait_for_its_own_host_after_a_rank_has_left(ctx: &Context) -> Result<()> {
    let (signals, stream) = (prepared(ctx)?, ctx.new_stream()?);
    if ctx.rank().index() == 1 {
        take_too::launch(&stream, 1, &signals)?;
        thread::sleep(A_LONG_TIME);
        give::launch(ctx, 1, &signals, ctx.rank())?;
    }
    ctx.synchronize()
}

/// It takes long to compile.
#[iris_kernel]
fn compute_and_give(values: View<f32>, signals: Signals) {
    for at in comptime!(0..40) {
        store(values.tile::<64>(at), tanh(load(values.tile::<64>(at))));
    }
    signal_add(signals.at(0), 1, rank());
}

#[test]
fn a_rank_that_is_compiling_is_not_stuck() -> Result<()> {
    let cache = tempfile::tempdir().unwrap();
    let settings = settings().with_device(DeviceKind::Cpu).with_cache_dir(cache.path().join("new"));
    let outcome = iris::run_ranks_with(settings, 2, |ctx| {
        let (signals, values, stream) = (ctx.signals(1)?, ctx.zeros::<f32>(64)?, ctx.new_stream()?);
        if ctx.rank().index() == 1 {
            take_too::launch(&stream, 1, &signals)?;
            thread::sleep(A_LONG_TIME);
            compute_and_give::launch(ctx, 1, &values, &signals)?;
        }
        ctx.synchronize()
    });
    outcome.map(drop)
}

#[test]
fn a_wait_for_a_rank_that_has_left_ends_on_every_device() {
    for device in ["reference", "cpu", "simt32", "simt64"] {
        let (settings, start) = (settings().with_device(device.parse().ok()), Instant::now());
        let outcome = iris::run_ranks_with(settings, 2, |ctx| {
            let signals = prepared(ctx)?;
            if ctx.rank().index() == 1 {
                take_too::launch(ctx, 1, &signals)?;
            }
            ctx.synchronize()
        });
        assert_refused(outcome, &["rank 0 left", "take_too"]);
        assert!(start.elapsed() < PATIENCE);
    }
}

#[test]
fn a_death_is_noticed_after_rank_zero_has_gone() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let signals = prepared(&ctx)?;
        match ctx.rank().index() {
            0 => Ok(()),
            1 => take_too::launch(&ctx, 1, &signals).and_then(|()| ctx.synchronize()),
            _ => loop {
                thread::park();
            },
        }
    });
    let [first, survivor, victim] = [0, 1, 2].map(|rank| Running::start(&mut program.rank(rank, 3)));
    first.expect(0, &[]);
    victim.signal(Signal::KILL);
    survivor.expect(1, &["error: rank 2 died"]);
}

/// A group, and a buffer for its collectives.
fn group_of(ctx: &Context) -> Result<(Group, Buffer<f32>)> {
    let (group, values) = (ctx.world_group()?, ctx.ones::<f32>(8)?);
    group.all_reduce(&values, &values, ReduceOp::Sum)?;
    ctx.barrier().map(|()| (group, values))
}

#[test]
fn a_rank_that_skips_a_collective_is_the_culprit() {
    // This compiles its kernel, which the short deadline has no room for.
    run(3, |ctx| group_of(ctx).map(drop)).unwrap();
    let line = line!() + 4;
    let report = report_of(None, 3, |ctx, _| {
        let (group, values) = group_of(ctx)?;
        if ctx.rank().index() != 1 {
            group.all_reduce(&values, &values, ReduceOp::Sum)?;
        }
        ctx.default_stream().synchronize()
    });
    let call = format!("all_reduce at {}:{line}\nrank 1: in the application's own code", file!());
    let parts = ["likely culprit: rank 1 (not waiting", "ranks 0, 2: waiting in kernel `", &call];
    assert_mentions(report, &parts);
}

/// Rank 2 stays in its own code, so the ranks are never all waiting.
#[test]
fn a_collective_ends_as_soon_as_a_member_has_left_without_it() {
    let (finished, start) = (Meeting::new(2), Instant::now());
    let outcome = run(3, |ctx| {
        let (group, values) = group_of(ctx)?;
        let outcome = match ctx.rank().index() {
            0 => return Ok(()),
            1 => group.all_reduce(&values, &values, ReduceOp::Sum).and_then(|()| ctx.synchronize()),
            _ => Ok(()),
        };
        finished.wait();
        outcome
    });
    assert_refused(outcome, &["rank 0 left while rank 1 was waiting in all_reduce"]);
    assert!(start.elapsed() < PATIENCE);
}
