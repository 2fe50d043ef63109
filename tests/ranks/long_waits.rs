//! A rank that is slow, idle or stopped does not end a healthy job.

use std::time::Duration;
use std::{env, io, thread};

use iris::log::LevelFilter;
use iris::prelude::*;
use iris::{Result, SignalBuffer};
use rustix::process::Signal;

use crate::support::{
    Program, Running, assert_mentions, assert_refused, job_name, program, run, say, settings,
};

/// Long enough to start on a busy machine.
const DEADLINE: Duration = Duration::from_secs(4);

const PAST_THE_DEADLINE: Duration = Duration::from_secs(5);

/// Each way to wait, on one device. `IRIS_DEVICE` moves them all to another.
const WAITS: [(&str, &str); 9] = [
    ("init", "cpu"),
    ("barrier", "cpu"),
    ("stream.barrier", "cpu"),
    ("all_reduce", "cpu"),
    ("signal", "reference"),
    ("signal", "cpu"),
    ("signal", "simt32"),
    ("spin", "cpu"),
    ("spin", "simt32"),
];

#[iris_kernel]
fn give(signals: Signals, flag: Symmetric<u32>, peer: Rank) {
    signal_add(signals.at(0), 1, peer);
    atomic(flag.at(0).on(peer)).store(1);
}

#[iris_kernel]
fn take(signals: Signals) {
    wait(signals.at(0), 1);
}

#[iris_kernel]
fn spin(flag: Symmetric<u32>) {
    while atomic(flag.at(0)).load() == 0 {}
}

#[iris_kernel]
fn take_request(signals: Signals, flag: Symmetric<u32>) {
    wait_without_deadline(signals.at(0), 1);
    watch_without_deadline(flag.at(0), Comparison::Eq, 1);
}

#[iris_kernel]
fn watch_for_request(flag: Symmetric<u32>) {
    watch_without_deadline(flag.at(0), Comparison::Eq, 1);
}

#[iris_kernel]
fn meet(barrier: Barrier, comes: bool) {
    if comes {
        barrier.wait();
    }
}

struct Mailbox {
    signals: SignalBuffer,
    flag: Buffer<u32>,
}

impl Mailbox {
    fn new(ctx: &Context) -> Result<Self> {
        Ok(Self { signals: ctx.signals(1)?, flag: ctx.zeros(1)? })
    }

    fn give(&self, ctx: &Context) -> Result<()> {
        give::launch(ctx, 1, &self.signals, &self.flag, ctx.next_rank())
    }
}

/// Two ranks meet as `WAIT` says. Rank 1 comes only when its input closes. Alone, a rank only fills the kernel cache.
fn meet_late() -> Result<()> {
    let (wait, is_late) = (env::var("WAIT").unwrap(), env::var("IRIS_RANK").unwrap() == "1");
    let dawdle = || {
        say("ready");
        is_late.then(|| io::stdin().read_line(&mut String::new()).unwrap());
    };
    if wait == "init" {
        dawdle();
    }
    let ctx = iris::init_with(settings().with_heap_size(64 << 20).with_log_level(LevelFilter::WARN))?;
    let (mailbox, group, values) = (Mailbox::new(&ctx)?, ctx.world_group()?, ctx.ones::<f32>(8)?);
    if wait != "init" {
        dawdle();
    }
    if is_late || ctx.world_size() == 1 {
        mailbox.give(&ctx)?;
    }
    match &*wait {
        "stream.barrier" => ctx.default_stream().barrier()?,
        "all_reduce" => group.all_reduce(&values, &values, ReduceOp::Sum)?,
        "signal" if !is_late => take::launch(&ctx, 1, &mailbox.signals)?,
        "spin" if !is_late => spin::launch(&ctx, 1, &mailbox.flag)?,
        _ => {}
    }
    ctx.barrier()
}

/// The ranks of [`meet_late`], once rank 0 is about to wait, and the pipe that holds rank 1 back.
fn start_late(
    program: &Program,
    (wait, device): (&str, &str),
    timeout: &str,
) -> ([Running; 2], io::PipeWriter) {
    let job = format!("{} {wait} {device}", job_name());
    let device = env::var("IRIS_DEVICE").unwrap_or(device.into());
    let variables = [("WAIT", wait), ("IRIS_DEVICE", &device), ("IRIS_JOB", &job)];
    Running::start(program.rank(0, 1).envs(variables)).expect(0, &[]);
    let (held, release) = io::pipe().unwrap();
    let mut second =
        Running::start(program.rank(1, 2).envs(variables).env("IRIS_TIMEOUT", timeout).stdin(held));
    let mut first = Running::start(program.rank(0, 2).envs(variables).env("IRIS_TIMEOUT", timeout));
    first.read_after("ready");
    second.read_after("ready");
    ([first, second], release)
}

/// Runs `check` on all items at once, in threads that have the test's name.
fn side_by_side<T: Send>(items: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    let (name, check) = (thread::current().name().unwrap().to_owned(), &check);
    thread::scope(|scope| {
        for item in items {
            thread::Builder::new().name(name.clone()).spawn_scoped(scope, move || check(item)).unwrap();
        }
    });
}

#[test]
fn a_long_wait_warns_once_names_the_late_rank_and_goes_on() {
    let program = program(meet_late);
    side_by_side(WAITS, |case| {
        let ([mut first, second], release) = start_late(&program, case, "10s");
        let warning = loop {
            if let Some((_, warning)) = first.read_after("").split_once("still waiting after 5s for ") {
                break warning.to_owned();
            }
        };
        let late = match case.0 {
            "init" | "barrier" | "all_reduce" => format!("rank 1 to reach {}", case.0),
            _ => "probably from rank 1; the last launch was".into(),
        };
        assert_mentions(warning, &[&late, "The job ends at 10s (IRIS_TIMEOUT)"]);
        thread::sleep(Duration::from_millis(300));
        drop(release);
        let output = first.expect(0, &[]);
        assert_eq!(output.split_once("ready").unwrap().1.matches("still waiting").count(), 1, "{output}");
        second.expect(0, &[]);
    });
}

#[test]
fn time_that_the_job_spent_stopped_is_not_waiting() {
    let program = program(meet_late);
    side_by_side(WAITS, |case| {
        let (ranks, release) = start_late(&program, case, "6s");
        thread::sleep(Duration::from_secs(1));
        ranks.iter().for_each(|rank| rank.signal(Signal::STOP));
        thread::sleep(Duration::from_secs(6));
        ranks.iter().for_each(|rank| rank.signal(Signal::CONT));
        thread::sleep(Duration::from_millis(500));
        drop(release);
        ranks.into_iter().for_each(|rank| drop(rank.expect(0, &[])));
    });
}

#[test]
fn with_the_timeout_off_waits_succeed_and_a_death_is_still_reported() {
    let program = program(meet_late);
    side_by_side(WAITS, |case| {
        let (ranks, release) = start_late(&program, case, "off");
        thread::sleep(Duration::from_millis(800));
        drop(release);
        ranks.into_iter().for_each(|rank| drop(rank.expect(0, &[])));

        if case.0 != "init" {
            let ([survivor, victim], _held) = start_late(&program, case, "off");
            victim.signal(Signal::KILL);
            survivor.expect(1, &["error: rank 1 died"]);
        }
    });
}

#[test]
fn workers_wait_for_a_request_with_no_deadline_and_no_warning() {
    let program = program(|| {
        let ctx = iris::init_with(settings().with_log_level(LevelFilter::WARN))?;
        let (mailbox, front) = (Mailbox::new(&ctx)?, ctx.rank_at(0)?);
        say("idle");
        if ctx.rank() == front {
            thread::sleep(if ctx.world_size() == 1 { Duration::ZERO } else { PAST_THE_DEADLINE });
            for peer in ctx.ranks() {
                give::launch(&ctx, 1, &mailbox.signals, &mailbox.flag, peer)?;
            }
        }
        if ctx.rank().index() == 1 || ctx.world_size() == 1 {
            take_request::launch(&ctx, 1, &mailbox.signals, &mailbox.flag)?;
        }
        if ctx.rank().index() == 2 || ctx.world_size() == 1 {
            watch_for_request::launch(&ctx, 1, &mailbox.flag)?;
        }
        assert_eq!(ctx.broadcast_without_deadline(ctx.rank().index() + 7, front)?, 7);
        ctx.barrier()
    });
    side_by_side(["reference", "cpu", "simt32"], |device| {
        let job = format!("{} {device}", job_name());
        let device = env::var("IRIS_DEVICE").unwrap_or(device.into());
        let variables = [("IRIS_DEVICE", &*device), ("IRIS_JOB", &job)];
        Running::start(program.rank(0, 1).envs(variables)).expect(0, &[]);
        let timeout = format!("{}s", DEADLINE.as_secs());
        let start =
            |rank| Running::start(program.rank(rank, 4).envs(variables).env("IRIS_TIMEOUT", &timeout));
        for rank in [0, 1, 2, 3].map(start) {
            let output = rank.expect(0, &[]);
            let (_, after) = output.split_once("idle").unwrap();
            assert!(!after.contains("for rank 0") && !after.contains("kernel's signal"), "{output}");
        }
    });
}

#[test]
fn once_the_request_has_come_a_missing_worker_times_out() {
    let finished = std::sync::Barrier::new(3);
    let outcome = iris::run_ranks_with(settings().with_timeout(DEADLINE), 3, |ctx| {
        let request = || ctx.broadcast_without_deadline(1_u8, ctx.rank_at(0)?).map(drop);
        let outcome = if ctx.rank().index() == 2 { Ok(()) } else { request() };
        finished.wait();
        outcome
    });
    assert_refused(outcome, &["rank 2 did not reach broadcast::<u8>(root 0) within 4s"]);
}

#[test]
fn a_wait_with_no_deadline_ends_when_the_front_rank_leaves() {
    let on_host = run(2, |ctx| match ctx.rank().index() {
        0 => Ok(0),
        _ => ctx.broadcast_without_deadline(1_u8, ctx.rank_at(0)?),
    });
    assert_refused(on_host, &["rank 0 left while rank 1 was waiting in broadcast"]);
    for device in ["reference", "cpu", "simt32"] {
        let in_kernel = iris::run_ranks_with(settings().with_device(device.parse().ok()), 2, |ctx| {
            let mailbox = Mailbox::new(ctx)?;
            if ctx.rank().index() == 1 {
                take_request::launch(ctx, 1, &mailbox.signals, &mailbox.flag)?;
            }
            ctx.synchronize()
        });
        assert_refused(in_kernel, &["rank 0 left", "take_request"]);
    }
}

#[test]
fn a_barrier_that_times_out_names_the_late_ranks() {
    let cases = ["reference", "cpu", "simt32"].map(|device| [(device, true), (device, false)]);
    side_by_side(cases.concat(), |(device, is_on_stream)| {
        let settings = settings().with_device(settings().device.or(device.parse().ok()));
        let arrive = |ctx: &Context, barrier, comes: bool| match is_on_stream {
            true if comes => ctx.default_stream().barrier(),
            true => Ok(()),
            false => meet::launch(ctx, 1, &barrier, comes),
        };
        // This compiles the kernel, which the short deadline has no room for.
        iris::run_ranks_with(settings.clone(), 1, |ctx| arrive(ctx, ctx.kernel_barrier()?, true)).unwrap();
        let finished = std::sync::Barrier::new(4);
        let outcome = iris::run_ranks_with(settings.with_timeout(DEADLINE), 4, |ctx| {
            let comes = ctx.rank().index() % 2 == 0;
            let outcome = ctx.kernel_barrier().and_then(|barrier| arrive(ctx, barrier, comes));
            let outcome = outcome.and_then(|()| ctx.synchronize());
            finished.wait();
            if comes {
                assert_mentions(ctx.hang_report().unwrap(), &["where ranks 1, 3 did not reach the barrier"]);
            }
            outcome
        });
        assert_refused(outcome, &["timed out: ranks 1, 3 did not reach the barrier", "IRIS_TIMEOUT"]);
    });
}

/// The barrier polls 32 flags at a time, so these ranks take two waits.
#[test]
fn a_barrier_of_many_ranks_names_those_that_are_late_for_its_second_round() {
    const RANKS: usize = 35;
    let settings = settings().with_device("cpu".parse().ok());
    // This compiles the kernel, which the short deadline has no room for.
    iris::run_ranks_with(settings.clone(), 1, |ctx| meet::launch(ctx, 1, &ctx.kernel_barrier()?, true))
        .unwrap();
    let finished = std::sync::Barrier::new(RANKS);
    let outcome = iris::run_ranks_with(settings.with_timeout(DEADLINE), RANKS, |ctx| {
        let outcome = ctx.kernel_barrier().and_then(|barrier| {
            meet::launch(ctx, 1, &barrier, true)?;
            meet::launch(ctx, 1, &barrier, ![3, 33].contains(&ctx.rank().index()))?;
            ctx.synchronize()
        });
        finished.wait();
        outcome
    });
    assert_refused(outcome, &["timed out: ranks 3, 33 did not reach the barrier"]);
}

#[iris::test(ranks = 1)]
fn a_test_keeps_a_short_deadline(ctx: &Context) -> Result<()> {
    let unless_set = iris::Settings::default().with_timeout(Duration::from_secs(60)).with_env()?;
    assert_eq!(ctx.settings().timeout, unless_set.timeout);
    Ok(())
}

#[iris::test(ranks = 2, devices = all, timeout = "off")]
fn a_test_can_turn_its_deadline_off(ctx: &Context) -> Result<()> {
    assert_eq!(ctx.settings().timeout, Duration::MAX);
    ctx.default_stream().barrier()?;
    ctx.barrier()
}
