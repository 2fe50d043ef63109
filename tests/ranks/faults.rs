//! Ranks that disagree, leave, panic, die or never come: every survivor gets an error that names the cause.

use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{process, thread};

use iris::{Context, Error, Result, WorldError};
use rustix::process::Signal;

use crate::support::{
    PATIENCE, Running, assert_mentions, assert_refused, eventually, program, run, say, settings,
};

/// Rank 1 of two makes the call `odd`, and rank 0 `usual`.
#[track_caller]
fn check_mismatch(usual: fn(&Context) -> Result<()>, odd: fn(&Context) -> Result<()>, sides: [&str; 2]) {
    let errors = run(2, |ctx| {
        let error = if ctx.rank().index() == 0 { usual(ctx) } else { odd(ctx) }.unwrap_err();
        // The first cause is sticky.
        for later in
            [ctx.barrier(), ctx.synchronize(), ctx.zeros::<u8>(1).map(drop), ctx.new_stream().map(drop)]
        {
            assert_eq!(later.unwrap_err().to_string(), error.to_string());
        }
        Ok(error)
    });
    for error in errors.unwrap() {
        assert!(
            matches!(error, Error::World(WorldError::Mismatch { sequence: 2, ranks: [0, 1], .. })),
            "{error}"
        );
        assert_mentions(
            error,
            &[&format!("rank 0 is in {}", sides[0]), &format!("rank 1 is in {}", sides[1])],
        );
    }
}

#[test]
fn ranks_that_disagree_see_both_sides() {
    check_mismatch(
        |ctx| ctx.zeros::<f32>(409_600).map(drop),
        |ctx| ctx.zeros::<f32>(409_598).map(drop),
        ["zeros::<f32>(409600)", "zeros::<f32>(409598)"],
    );
    check_mismatch(
        |ctx| ctx.empty::<iris::f16>([2, 8]).map(drop),
        |ctx| ctx.empty::<iris::bf16>([8, 2]).map(drop),
        ["empty::<f16>([2, 8])", "empty::<bf16>([8, 2])"],
    );
    check_mismatch(|ctx| ctx.barrier(), |ctx| ctx.ones::<u8>(4).map(drop), ["barrier()", "ones::<u8>(4)"]);
    check_mismatch(
        |ctx| ctx.broadcast(1_u8, ctx.rank()).map(drop),
        |ctx| ctx.broadcast(1_u8, ctx.rank()).map(drop),
        ["broadcast::<u8>(root 0)", "broadcast::<u8>(root 1)"],
    );
    check_mismatch(
        |ctx| ctx.all_gather(1_u32).map(drop),
        |ctx| ctx.all_gather(1_i32).map(drop),
        ["all_gather::<u32>()", "all_gather::<i32>()"],
    );
    check_mismatch(
        |ctx| ctx.zeros::<u64>(1).map(drop),
        |ctx| ctx.zeros::<u64>(usize::MAX).map(drop),
        ["zeros::<u64>(1)", "zeros::<u64>(18446744073709551615)"],
    );
}

#[test]
fn types_that_differ_only_at_the_end_of_a_long_name_disagree() {
    type Names = (String, String, String, String, String, String, String, String, String, String);
    check_mismatch(
        |ctx| ctx.all_gather((Names::default(), 1_u32)).map(drop),
        |ctx| ctx.all_gather((Names::default(), -1_i32)).map(drop),
        ["all_gather::<((alloc::string::String"; 2],
    );
}

#[iris::test(ranks = [2, 3, 8], run_as = all)]
fn each_rank_allocates_another_size(ctx: &Context) -> Result<()> {
    let error = ctx.empty::<u8>((ctx.rank().index() + 1) * 1024).unwrap_err();
    let Error::World(WorldError::Mismatch { ranks, operations, .. }) = error else { panic!("{error}") };
    assert_eq!(operations, ranks.map(|rank| format!("empty::<u8>({})", (rank + 1) * 1024)));
    Ok(())
}

#[test]
fn two_ranks_that_disagree_do_not_wait_for_a_third() {
    let finished = Barrier::new(3);
    let body = |ctx: &Context| {
        let outcome =
            if ctx.rank().index() < 2 { ctx.zeros::<u8>(ctx.rank().index()).map(drop) } else { Ok(()) };
        finished.wait();
        assert_refused(outcome.and_then(|()| ctx.barrier()), &["zeros::<u8>(0)", "zeros::<u8>(1)"]);
        Ok(())
    };
    run(3, body).unwrap();
}

#[iris::test(ranks = 1)]
#[should_panic(expected = "there is no member 1 in a group of 1")]
fn a_call_counter_refuses_an_index_past_its_members(ctx: &Context) -> Result<()> {
    let counter = ctx.call_counter(ctx.host_ranks(), |call| call.to_string(), |_| None)?;
    counter.count(iris::deadlock::Peers::One(0), 7);
    counter.count(iris::deadlock::Peers::One(1), 7);
    Ok(())
}

/// Rank 2 of four ends as `ending` does while the others are in a barrier. Gives the world's error.
#[track_caller]
fn check_survivors(ending: fn() -> Result<()>, parts: &[&str]) -> Error {
    let seen = Mutex::new(Vec::new());
    let start = Instant::now();
    let outcome = run(4, |ctx| match ctx.rank().index() {
        2 => ending(),
        _ => ctx.barrier().inspect_err(|error| seen.lock().unwrap().push(error.clone())),
    });
    assert!(start.elapsed() < PATIENCE);
    let seen = seen.into_inner().unwrap();
    assert_eq!(seen.len(), 3);
    seen.iter().for_each(|error| assert_mentions(error, parts));
    outcome.unwrap_err()
}

#[test]
fn a_thread_that_returns_panics_or_fails_is_named() {
    let error = check_survivors(|| Ok(()), &["rank 2 left", "barrier()"]);
    assert!(matches!(error, Error::World(WorldError::Left { rank: 2, .. })));
    let error = check_survivors(|| panic!("out of {}", "ink"), &["rank 2 panicked: out of ink"]);
    assert!(matches!(error, Error::World(WorldError::Panicked { rank: 2, .. })));
    let error = check_survivors(|| Err(Error::other("no such file")), &["rank 2 failed: no such file"]);
    assert!(matches!(error, Error::Other(_)));
    check_survivors(|| Err(Error::other("é".repeat(2500))), &["rank 2 failed: éé"]);
}

#[test]
fn a_deadline_names_the_missing_ranks() {
    let finished = Barrier::new(4);
    let body = |ctx: &Context| {
        let outcome = if ctx.rank().index().is_multiple_of(2) { ctx.barrier() } else { Ok(()) };
        finished.wait();
        let parts = ["ranks 1, 3 did not reach barrier() within 3s", "IRIS_TIMEOUT"];
        assert_refused(outcome.and_then(|()| ctx.barrier()), &parts);
        Ok(())
    };
    iris::run_ranks_with(settings().with_timeout(Duration::from_secs(3)), 4, body).unwrap();
}

/// The rank `VICTIM` ends as `ENDING` says, while the others are in a barrier.
fn end_one_process() -> Result<()> {
    let ctx = iris::init_with(settings())?;
    ctx.barrier()?;
    if std::env::var("VICTIM").unwrap() != ctx.rank().to_string() {
        return ctx.barrier();
    }
    say("ready");
    match std::env::var("ENDING").unwrap().as_str() {
        "return" => Ok(()),
        "exit" => process::exit(0),
        "panic" => panic!("out of ink"),
        _ => loop {
            thread::park();
        },
    }
}

#[test]
fn a_process_that_is_killed_returns_exits_or_panics_is_named() {
    let program = program(end_one_process);
    for victim in [0, 2] {
        for (ending, verb) in [("kill", "died"), ("return", "left"), ("exit", "left"), ("panic", "panicked")]
        {
            let start = |rank| {
                Running::start(program.rank(rank, 3).env("VICTIM", victim.to_string()).env("ENDING", ending))
            };
            let mut survivors: Vec<_> = (0..3).map(start).collect();
            let mut ended = survivors.remove(victim);
            ended.read_after("ready");
            if ending == "kill" {
                ended.signal(Signal::KILL);
            }
            for survivor in survivors {
                survivor.expect(1, &[&format!("error: rank {victim} {verb}")]);
            }
        }
    }
}

#[test]
fn a_death_ends_a_rank_that_only_polls_its_memory() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let flag = ctx.zeros::<u32>(1)?;
        say("ready");
        while flag.to_vec()? == [0] {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    let [survivor, mut victim] = [0, 1].map(|rank| Running::start(&mut program.rank(rank, 2)));
    victim.read_after("ready");
    victim.signal(Signal::KILL);
    survivor.expect(1, &["rank 1 died"]);
}

#[test]
fn a_rank_that_has_finished_does_not_disturb_one_that_has_not() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let numbers = ctx.arange::<i32>(3)?;
        let first = ctx.broadcast(process::id(), ctx.rank_at(0)?)?;
        if ctx.rank().index() == 0 {
            process::exit(0);
        }
        eventually("rank 0 has ended", || !std::fs::exists(format!("/proc/{first}")).unwrap());
        thread::sleep(Duration::from_millis(800));
        assert_eq!(numbers.to_vec()?, [0, 1, 2]);
        ctx.synchronize()
    });
    Running::start(&mut program.under_iris_run(2)).expect(0, &[]);
}
