//! A kernel's failure that no call has returned does not pass as success.

use std::{env, process};

use iris::Result;
use iris::prelude::*;

use crate::support::{Running, assert_refused, program, run, say, settings};

#[iris_kernel]
fn write_at(data: Symmetric<u32>, index: usize) {
    data.on(Rank::new(0))[index] = 1;
}

fn fault(ctx: &Context) -> Result<()> {
    write_at::launch(&ctx.new_stream()?, 1, &ctx.zeros::<u32>(4)?, 4 * ctx.rank().index())
}

fn disagree(ctx: &Context) -> Result<()> {
    let (group, values) = (ctx.world_group()?, ctx.ones::<f32>(8)?);
    group.all_reduce(&values, &values, [ReduceOp::Sum, ReduceOp::Max][ctx.rank().index()])
}

#[test]
fn run_ranks_returns_it() {
    assert_refused(run(2, fault), &["`write_at`", "index 4"]);
    assert_refused(run(2, disagree), &["all_reduce", "disagree"]);
}

#[iris::test(ranks = 2, run_as = all)]
#[should_panic(expected = "index 4 is out of range")]
fn a_test_fails_with_it(ctx: &Context) -> Result<()> {
    fault(ctx)
}

#[test]
fn a_process_exits_with_one_unless_it_was_told_or_has_its_own_status() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let ending = env::var("ENDING").unwrap();
        write_at::launch(&ctx, 1, &ctx.zeros::<u32>(4)?, 9)?;
        match ending.as_str() {
            "drop" => Ok(()),
            "told" => ctx.synchronize().or(Ok(())),
            code => process::exit(code.parse().unwrap()),
        }
    });
    for (ending, code) in [("drop", 1), ("0", 1), ("5", 5), ("told", 0)] {
        let mut command = program.under(&[]);
        let output =
            Running::start(command.env("IRIS_DEVICE", "cpu").env("ENDING", ending)).expect(code, &[]);
        let parts = ["index 9 is out of range", "No call returned this error"];
        assert!(parts.iter().all(|part| output.contains(part) == (code == 1)), "{ending}: {output}");
    }
}

#[test]
fn the_applications_exit_hooks_still_run_when_the_status_becomes_one() {
    unsafe extern "C" {
        safe fn atexit(hook: extern "C" fn()) -> i32;
    }
    extern "C" fn hook() {
        say("the hook ran");
    }
    let program = program(|| {
        atexit(hook);
        let ctx = iris::init_with(settings())?;
        write_at::launch(&ctx, 1, &ctx.zeros::<u32>(4)?, 9)
    });
    let parts = ["No call returned this error", "the hook ran"];
    Running::start(program.under(&[]).env("IRIS_DEVICE", "cpu")).expect(1, &parts);
}

#[test]
fn a_race_in_the_last_launch_fails_the_job() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        write_at::launch(&ctx, 1, &ctx.zeros::<u32>(4)?, 0)
    });
    Running::start(program.under_iris_run(2).env("IRIS_DEVICE", "reference")).expect(1, &["data race"]);
}

#[test]
fn only_the_rank_that_finds_a_race_prints_its_report() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        write_at::launch(&ctx, 1, &ctx.zeros::<u32>(4)?, 0)?;
        ctx.barrier()
    });
    let output = Running::start(program.under_iris_run(4).env("IRIS_DEVICE", "reference")).expect(1, &[]);
    assert_eq!(output.matches("Nothing orders the two").count(), 1, "{output}");
}
