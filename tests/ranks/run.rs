//! The `iris run` command.

use std::io::Write;
use std::process::{self, Command};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;

use crate::support::{Running, eventually, greet, iris_command, program, settings};

fn iris_run(arguments: &[&str]) -> Command {
    let mut command = Command::new(iris_command());
    command.arg("run").args(arguments);
    command
}

fn script(world_size: &str, text: &str) -> Running {
    Running::start(&mut iris_run(&["-n", world_size, "sh", "-c", text]))
}

/// Each of two ranks runs `prelude`, starts a child of its own and waits. Gives the ids of all four processes.
fn idle_job(prelude: &str) -> (Running, Vec<String>) {
    let mut job = script("2", &format!("{prelude} sleep 600 & echo ready $$ $! >&2; wait"));
    let ids = [(); 2].map(|()| job.read_after("ready ")).join(" ");
    (job, ids.split(' ').map(String::from).collect())
}

#[track_caller]
fn assert_all_end(processes: &[String]) {
    let is_alive =
        |id| fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|text| !text.contains("State:\tZ"));
    eventually("every process of the job has ended", || !processes.iter().any(is_alive));
}

#[test]
fn starts_a_world() {
    let parts = ["rank 0 of [0, 1, 2]", "rank 1 of [0, 1, 2]", "rank 2 of [0, 1, 2]"];
    Running::start(&mut program(greet).under_iris_run(3)).expect(0, &parts);
}

#[test]
fn passes_arguments_as_they_are_and_input_to_rank_zero() {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    input.write_all(b"data").unwrap();
    let text = r#"echo "$IRIS_RANK/$IRIS_WORLD_SIZE [$(cat)] [$1] [$2] [$3]" >&2"#;
    let mut command = iris_run(&["-n", "2", "sh", "-c", text, "sh", "-n", "--help", "a $b; c"]);
    let parts = ["0/2 [data] [-n] [--help] [a $b; c]", "1/2 [] [-n]"];
    Running::start(command.stdin(input.reopen().unwrap())).expect(0, &parts);
}

#[test]
fn the_first_failure_ends_all_and_is_the_status() {
    script("3", "[ $IRIS_RANK = 1 ] && exit 7; exec sleep 600")
        .expect(7, &["rank 1 ended with exit status: 7"]);
    script("2", "trap '' TERM; [ $IRIS_RANK = 1 ] && kill -KILL $$; sleep 600")
        .expect(137, &["rank 1", "SIGKILL"]);
}

#[test]
fn a_rank_that_only_heard_of_the_failure_is_not_blamed() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let ids = ctx.all_gather(process::id())?;
        if ctx.rank().index() == 0 {
            return ctx.barrier();
        }
        drop(ctx);
        while fs::exists(format!("/proc/{}", ids[0])).unwrap() {
            thread::sleep(Duration::from_millis(1));
        }
        process::exit(9)
    });
    Running::start(&mut program.under_iris_run(2))
        .expect(9, &["rank 1 ended with exit status: 9", "rank 1 left"]);
}

#[test]
fn forwards_signals() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM")] {
        let (job, processes) =
            idle_job(&format!("trap 'echo rank $IRIS_RANK got {name} >&2; exit 0' {name};"));
        job.signal(signal);
        job.expect(0, &[&format!("rank 0 got {name}"), &format!("rank 1 got {name}")]);
        assert_all_end(&processes);
    }
    let (job, processes) = idle_job("");
    job.signal(Signal::TERM);
    job.expect(143, &["SIGTERM"]);
    assert_all_end(&processes);
}

#[test]
fn kills_ranks_that_ignore_signals() {
    let (job, processes) = idle_job("trap '' INT TERM;");
    job.signal(Signal::INT);
    job.signal(Signal::TERM);
    job.expect(137, &["SIGKILL"]);
    assert_all_end(&processes);
}

#[test]
fn leaves_no_process_when_it_is_killed() {
    let (job, processes) = idle_job("");
    job.signal(Signal::KILL);
    assert_all_end(&processes);
}

#[test]
fn refuses_bad_input_by_name() {
    let check = |command: &mut Command, code, parts: &[&str]| Running::start(command).expect(code, parts);
    check(&mut iris_run(&["-n", "0", "true"]), 1, &["1 to 256 ranks, not 0"]);
    check(&mut iris_run(&["-n", "99999999999", "true"]), 1, &["1 to 256 ranks"]);
    check(&mut iris_run(&["-n", "2"]), 2, &["PROGRAM"]);
    check(&mut iris_run(&["-n", "2", "./no such program"]), 1, &["\"./no such program\"", "No such file"]);
    let output = check(iris_run(&["-n", "4", "true"]).env("IRIS_TIMEOUT", "soon"), 1, &[]);
    assert_eq!(output.matches("IRIS_TIMEOUT").count(), 1, "{output}");
}
