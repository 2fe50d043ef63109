//! One rank is killed or stopped at a seeded random moment, the start included.

use std::ops::Range;
use std::time::Duration;
use std::{env, fs, thread};

use iris::log::LevelFilter;
use iris::prelude::*;
use rustix::process::Signal;

use crate::support::{Program, Running, job_name, program, say, settings};

const RANKS: usize = 3;
const COUNT: usize = 256;

#[iris_kernel]
fn pass_on(inbox: Symmetric<u64>, arrived: Signals, value: u64) {
    store(inbox.tile::<COUNT>(0).on(next_rank()), value);
    signal_add(arrived.at(0), 1, next_rank());
    wait(arrived.at(0), 1);
}

/// Never ends by itself, and panics if it is given a wrong result as a success.
fn work_forever() -> iris::Result<()> {
    let ctx = iris::init_with(settings().with_heap_size(1 << 30).with_log_level(LevelFilter::ERROR))?;
    let (inbox, arrived) = (ctx.zeros::<u64>(COUNT)?, ctx.signals(1)?);
    let mut buffers = Vec::new();
    for round in 0_usize.. {
        // The heap grows, and so descriptors are passed, in some rounds.
        buffers.truncate(round % 64);
        buffers.push(ctx.empty::<u8>(256 << 10)?);
        let expected: Vec<_> = ctx.ranks().map(|rank| round + rank.index()).collect();
        assert_eq!(ctx.all_gather(round + ctx.rank().index())?, expected);
        for step in 0..4 {
            let value = |rank: Rank| (((round * 4 + step) * RANKS + rank.index()) + 1) as u64;
            pass_on::launch(&ctx, 1, &inbox, &arrived, value(ctx.rank()))?;
            assert_eq!(inbox.to_vec()?, [value(ctx.previous_rank()); COUNT]);
            ctx.barrier()?;
        }
        if round == 0 {
            say("working");
        }
    }
    Ok(())
}

fn check_round(program: &Program, round: u64) {
    let random = ((round + 1).wrapping_mul(0x9e3779b97f4a7c15) >> 16) as usize;
    let (victim, delay) = (random % RANKS, Duration::from_micros((random / RANKS % 40_000) as u64));
    let (is_stopped, lets_it_start) = (round & 1 != 0, round & 2 != 0);

    let (job, temporary) = (format!("{} {round}", job_name()), tempfile::tempdir().unwrap());
    // A death after the start must be noticed with no deadline. Where one is needed, it leaves room for a slow start.
    let timeout = if lets_it_start && !is_stopped { "60s" } else { "5s" };
    let variables = [("IRIS_JOB", job.as_str()), ("IRIS_TIMEOUT", timeout), ("IRIS_ALLOCATOR", "vmem")];
    let start =
        |rank| Running::start(program.rank(rank, RANKS).envs(variables).env("TMPDIR", temporary.path()));
    let mut survivors: Vec<_> = (0..RANKS).map(start).collect();
    let mut ended = survivors.remove(victim);
    if lets_it_start {
        ended.read_after("working");
    }
    thread::sleep(delay);
    ended.signal(if is_stopped { Signal::STOP } else { Signal::KILL });

    // A panic would give another code.
    let outputs: Vec<_> = survivors.into_iter().map(|survivor| survivor.expect(1, &[])).collect();
    let (all, died) = (outputs.concat(), format!("error: rank {victim} died"));
    let is_named = match (is_stopped, lets_it_start) {
        (true, true) => all.matches(&format!("likely culprit: rank {victim} (not running)")).count() == 1,
        (false, true) => outputs.iter().all(|output| output.contains(&died)),
        // A rank that comes late can only tell that rank 0 is missing, or has gone.
        (_, false) => outputs.iter().all(|output| {
            [&died, "did not reach init()", "rank 0 died, or gave up"]
                .iter()
                .any(|cause| output.contains(cause))
                || is_stopped && all.contains(&format!("likely culprit: rank {victim} "))
        }),
    };
    assert!(is_named, "round {round}, rank {victim}:\n{all}");
    drop(ended);
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "round {round} left a file");
}

/// Most of a round is spent waiting for a deadline, so several run at once.
fn check_rounds(rounds: Range<u64>) {
    const AT_ONCE: u64 = 7;
    let (program, name) = (program(work_forever), thread::current().name().unwrap().to_owned());
    // This compiles the kernel, which the short deadline of a round has no room for.
    Running::start(&mut program.rank(0, 1)).read_after("working");
    thread::scope(|scope| {
        for first in rounds.start..rounds.start + AT_ONCE {
            let (program, rounds) = (&program, (first..rounds.end).step_by(AT_ONCE as usize));
            let work = move || rounds.for_each(|round| check_round(program, round));
            thread::Builder::new().name(name.clone()).spawn_scoped(scope, work).unwrap();
        }
    });
}

#[test]
fn no_survivor_hangs_or_blames_another() {
    check_rounds(0..8);
}

/// `CHAOS_ROUNDS=250..500` picks some of them.
#[test]
#[ignore = "needs minutes; run on request"]
fn no_survivor_hangs_or_blames_another_in_a_thousand_rounds() {
    let rounds = env::var("CHAOS_ROUNDS").unwrap_or("0..1000".into());
    let (first, end) = rounds.split_once("..").unwrap();
    check_rounds(first.parse().unwrap()..end.parse().unwrap());
}
