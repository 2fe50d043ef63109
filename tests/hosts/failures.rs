//! Whatever goes wrong on one host ends the job on all, with an error that names it.
//!
//! Unless a test sets `IRIS_TIMEOUT`, it is longer than a job may last, so the error cannot have come from it.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use iris::prelude::*;
use iris::{Error, Result};
use rustix::process::{Signal, getpid, kill_process};

use crate::job::{Ended, run, settings};
use crate::support::{Program, eventually, program, say};

/// Long enough to start on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(8);

fn init() -> Result<Context> {
    let is_timed = env::var_os("TIMED").is_some();
    iris::init_with(settings().with_timeout(if is_timed { TIMEOUT } else { Duration::from_secs(3600) }))
}

/// Runs `body`, and has `survivors` ranks say how it failed before any exits: mpirun would then end the rest.
fn failing(survivors: usize, body: impl FnOnce(&Context) -> Result<()>) -> Program {
    program(|| {
        let (ctx, folder) = (init()?, env::var("FOLDER").unwrap());
        let (error, rank) = (body(&ctx).and_then(|()| ctx.barrier()).unwrap_err(), ctx.rank());
        say(format!("{rank} got: {error}"));
        fs::write(format!("{folder}/{rank}"), "").unwrap();
        eventually("all have failed", || fs::read_dir(&folder).unwrap().count() == survivors);
        Err(error)
    })
}

/// Checks that each of `ranks` got an error with all of `parts`.
#[track_caller]
fn check(program: &Program, layout: &str, variables: &[&str], ranks: &[usize], parts: &[&str]) -> Ended {
    let folder = tempfile::tempdir().unwrap();
    let ended = run(
        program,
        layout,
        &[&[format!("FOLDER={}", folder.path().display()).as_str()], variables].concat(),
    );
    for rank in ranks {
        // mpirun can put it in the middle of a line of another rank's backtrace.
        let line = ended.stderr.lines().find_map(|line| Some(line.split_once(&format!("{rank} got: "))?.1));
        let is_right = line.is_some_and(|line| parts.iter().all(|part| line.contains(part)));
        assert!(is_right, "rank {rank} did not get {parts:?}:\n{}", ended.stderr);
    }
    ended
}

const ALL: &[usize] = &[0, 1, 2, 3];

#[test]
fn a_kernel_that_names_a_rank_of_another_host_faults() {
    let program = failing(4, |ctx| {
        let (src, dst) = (ctx.ones::<f32>(100)?, ctx.zeros::<f32>(100)?);
        let peer = Rank::new(env::var("PEER").unwrap().parse().unwrap());
        if ctx.rank().index() == 2 { ctx.put(&src, &dst, peer) } else { Ok(()) }
    });
    for (layout, device) in [("2+2", "cpu"), ("3+1 --by-node", "reference"), ("2+2 --by-node", "simt32")] {
        let variables = ["PEER=1", &format!("IRIS_DEVICE={device}")];
        check(&program, layout, &variables, ALL, &["rank 2", "rank 1 is on another host", "`put`"])
            .fails(&[]);
    }
    // It has the table's entry of a neighbour.
    check(&program, "2+2", &["PEER=16387"], ALL, &["rank 16387 is out of range for a world of 4"]).fails(&[]);
}

#[test]
fn hosts_that_disagree_get_both_sides() {
    let program = failing(4, |ctx| ctx.zeros::<f32>(409_600 - 2 * ctx.host_index()).map(drop));
    let sides = ["rank 0 is in zeros::<f32>(409600)", "rank 3 is in zeros::<f32>(409598)"];
    check(&program, "3+1", &[], ALL, &sides).fails(&[]);
}

#[test]
fn a_rank_in_a_barrier_learns_that_another_host_waits_for_its_message() {
    let program = failing(4, |ctx| {
        let network = ctx.network().unwrap();
        if ctx.rank().index() == 3 {
            network.wait(network.receive_bytes(1, Rank::new(1), 0)?, &"gossip()")?;
        }
        Ok(())
    });
    check(&program, "2+2", &[], ALL, &["rank 1 is in barrier()", "rank 3 is in gossip()"]).fails(&[]);
}

#[iris_kernel]
fn wait_for_ever(signals: Signals) {
    wait(signals.at(0), 1);
}

#[test]
fn a_failure_stops_the_kernels_of_other_hosts() {
    let program = failing(4, |ctx| {
        let (signals, network) = (ctx.signals(1)?, ctx.network().unwrap());
        match ctx.rank().index() {
            3 => Err(network.fail(Error::other("the disk is full"))),
            _ => wait_for_ever::launch(ctx, 1, &signals),
        }
    });
    check(&program, "3+1", &[], ALL, &["the disk is full"]).fails(&[]);
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    let program = failing(3, |ctx| if ctx.rank().index() == 3 { std::process::exit(0) } else { Ok(()) });
    for layout in ["2+2", "3+1"] {
        check(&program, layout, &[], &[0, 1, 2], &["rank 3 left while", "barrier()"]).fails(&[]);
    }
}

#[test]
fn a_dead_rank_ends_the_job() {
    let program = failing(3, |ctx| {
        if ctx.rank().index() == 3 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        Ok(())
    });
    check(&program, "2+2", &[], &[], &[]).fails(&["signal 9"]);
    // Some launchers let the others run on. This shell hides the death from mpirun.
    let hidden = ["sh", "-c", r#""$@"; [ $? != 137 ] || sleep 1000; exit 1"#, "sh"];
    check(&program, "2+2", &hidden, &[0, 1, 2], &["rank 3 died"]).fails(&[]);
    check(
        &program,
        "3+1",
        &[&["TIMED=1"][..], &hidden].concat(),
        &[0, 1, 2],
        &["rank 3 on host host1 did not answer"],
    );
}

#[test]
fn a_late_rank_is_named() {
    let program = failing(3, |ctx| {
        if ctx.rank().index() == 3 {
            thread::sleep(Duration::MAX);
        }
        Ok(())
    });
    let ended = check(&program, "2+2", &["TIMED=1"], &[0, 1, 2], &["barrier() within 8s"]);
    ended.fails(&["likely culprit: rank 3", "rank 0: waiting for rank 2, on another host"]).fails(&[
        "still waiting after 4s for rank 3 to reach barrier()",
        "still waiting after 4s for rank 2 on host host1 to answer in barrier()",
    ]);
}

#[test]
fn other_hosts_wait_for_a_request_with_no_deadline() {
    let program = program(|| {
        let (ctx, front) = (init()?, Rank::new(3));
        say("idle");
        if ctx.rank() == front {
            thread::sleep(TIMEOUT + Duration::from_secs(2));
        }
        assert_eq!(ctx.broadcast_without_deadline(ctx.rank().index(), front)?, 3);
        ctx.barrier()
    });
    let ended = run(&program, "2+2", &["TIMED=1"]).succeeds(&[]);
    assert!(!ended.stderr.split_once("idle").unwrap().1.contains("still waiting"), "{}", ended.stderr);
}

/// Has rank 3 take interfaces of its host down, and all ranks repeat `call` until it fails.
fn cut(ctx: &Context, interfaces: &[&str], call: impl Fn() -> Result<()>) -> Result<()> {
    call()?;
    for interface in interfaces.iter().filter(|_| ctx.rank().index() == 3) {
        assert!(Command::new("ip").args(["link", "set", interface, "down"]).status().unwrap().success());
    }
    loop {
        let start = Instant::now();
        if let Err(error) = call() {
            assert!(start.elapsed() < 2 * TIMEOUT, "the error came after {:?}", start.elapsed());
            return Err(error);
        }
    }
}

#[test]
fn a_cut_link_ends_a_barrier_at_the_timeout() {
    let program = failing(4, |ctx| cut(ctx, &["data"], || ctx.barrier()));
    check(&program, "2+2", &["TIMED=1"], ALL, &["did not answer", "within 8s", "the link is down"])
        .fails(&[]);
}

#[test]
fn a_cut_link_ends_an_all_reduce_at_the_timeout() {
    let program = failing(4, |ctx| {
        let (group, data) = (ctx.world_group()?, ctx.zeros::<f32>(1 << 20)?);
        cut(ctx, &["data"], || group.all_reduce(&data, &data, ReduceOp::Sum))
    });
    check(&program, "3+1", &["TIMED=1"], ALL, &["did not answer", "all_reduce", "the link is down"])
        .fails(&[]);
}

#[test]
fn a_host_that_vanishes_ends_the_job() {
    let program = program(|| init().and_then(|ctx| cut(&ctx, &["data", "control"], || ctx.barrier())));
    run(&program, "2+2", &[]).fails(&["lost communication", "host1"]);
}

#[test]
fn a_rank_may_outlast_the_others_by_more_than_the_timeout() {
    let program = program(|| {
        let ctx = init()?;
        ctx.barrier()?;
        if ctx.rank().index() == 0 {
            thread::sleep(TIMEOUT + Duration::from_secs(1));
        }
        Ok(())
    });
    run(&program, "1+1", &["TIMED=1"]).succeeds(&[]);
}

#[test]
fn a_panic_reaches_other_hosts() {
    let program = program(|| {
        let (ctx, folder) = (init()?, env::var("FOLDER").unwrap());
        let mark = format!("{folder}/0");
        if ctx.rank().index() == 1 {
            assert!(thread::spawn(move || panic!("with {ctx:?}")).join().is_err());
            eventually("rank 0 has failed", || fs::exists(&mark).unwrap());
            return Ok(());
        }
        say(format!("0 got: {}", ctx.barrier().unwrap_err()));
        fs::write(mark, "").map_err(Error::other)
    });
    // Both exit with 0, and the job still fails.
    check(&program, "1+1", &[], &[0], &["rank 1 panicked"]).fails(&[]);
}

#[test]
fn a_rank_that_never_starts_ends_the_job() {
    let program = program(|| {
        if env::var("OMPI_COMM_WORLD_RANK").unwrap() == "1" {
            thread::sleep(Duration::MAX);
        }
        iris::init_with(settings().with_timeout(Duration::from_secs(1))).map(drop)
    });
    run(&program, "1+1", &[]).fails(&["MPI did not start within 1s"]);
}

#[test]
fn a_variable_that_reached_only_one_host_is_named() {
    let program = program(|| {
        let is_first = env::var("OMPI_COMM_WORLD_RANK").unwrap() == "0";
        iris::init_with(settings().with_heap_size(if is_first { 2 << 20 } else { 4 << 20 })).map(drop)
    });
    run(&program, "1+1", &[]).fails(&["IRIS_HEAP_SIZE=2097152", "IRIS_HEAP_SIZE=4194304", "-x NAME"]);
}
