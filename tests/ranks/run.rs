//! The `iris run` command.

use std::io::Write;
use std::process::{self, Command};
use std::time::Duration;
use std::{fs, thread};

use iris::Job;
use rustix::process::{Signal, WaitOptions};

use crate::support::{Running, eventually, greet, iris_command, program, say, settings};

fn iris_run(arguments: &[&str]) -> Command {
    let mut command = Command::new(iris_command());
    command.arg("run").args(arguments);
    command
}

fn script(world_size: &str, text: &str) -> Running {
    Running::start(&mut iris_run(&["-n", world_size, "sh", "-c", text]))
}

/// As [`iris_run`], from a parent that ignores the signal `ignored` and no other.
fn iris_run_ignoring(ignored: Option<&str>, arguments: &[&str]) -> Command {
    let mut command = Command::new("env");
    command.arg("--default-signal").args(ignored.map(|name| format!("--ignore-signal={name}")));
    command.args([&iris_command(), "run"]).args(arguments);
    command
}

/// Each of two ranks runs `prelude`, starts a child of its own and waits. Gives the ids of all four processes.
fn idle_job(prelude: &str) -> (Running, Vec<String>) {
    idle_job_under(iris_run_ignoring(None, &[]), prelude)
}

fn idle_job_under(mut launcher: Command, prelude: &str) -> (Running, Vec<String>) {
    let text = format!("{prelude} sleep 600 & echo ready $$ $! >&2; until wait; do :; done");
    let mut job = Running::start(launcher.args(["-n", "2", "sh", "-c", &text]));
    let ids = [(); 2].map(|()| job.read_after("ready ")).join(" ");
    let ids: Vec<_> = ids.split(' ').map(String::from).collect();
    // Until then a child has its shell's traps, and could miss a signal.
    let has_started = |id| fs::read_to_string(format!("/proc/{id}/comm")).unwrap() == "sleep\n";
    eventually("both children have started", || ids.iter().skip(1).step_by(2).all(has_started));
    (job, ids)
}

/// The letter that `ps` shows.
fn state_of(process: &str) -> Option<char> {
    fs::read_to_string(format!("/proc/{process}/status")).ok()?.split_once("State:\t")?.1.chars().next()
}

#[track_caller]
fn assert_all_end(processes: &[String]) {
    let is_alive = |id: &String| state_of(id).is_some_and(|state| state != 'Z');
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
fn a_rank_that_exits_with_zero_before_init_is_named_if_a_peer_waits() {
    let program = program(|| {
        let [quitters, rank] = ["QUITTERS", "IRIS_RANK"].map(|name| std::env::var(name).unwrap());
        if quitters.contains(&rank) { Ok(()) } else { greet() }
    });
    let start = |quitters| Running::start(program.under_iris_run(3).env("QUITTERS", quitters));
    for rank in ["0", "2"] {
        start(rank)
            .expect(1, &[&format!("first cause: the ranks could not start: rank {rank} exited with 0")]);
    }
    start("0 1 2").expect(0, &[]);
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
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP")] {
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
fn kills_ranks_at_the_end_of_their_grace() {
    let (job, processes) = idle_job_under(iris_run(&["--grace", "100ms"]), "trap '' TERM;");
    job.signal(Signal::TERM);
    job.expect(137, &["SIGKILL"]);
    assert_all_end(&processes);
}

#[test]
fn a_rank_keeps_its_grace_after_a_peer_has_ended_and_a_second_hangup() {
    let save = "[ $IRIS_RANK = 0 ] && trap 'echo saving >&2; sleep 2.5; echo saved >&2; exit 0' HUP;";
    let (mut job, _) = idle_job(save);
    job.signal(Signal::HUP);
    job.read_after("saving");
    job.signal(Signal::HUP);
    job.expect(129, &["saved", "rank 1", "SIGHUP"]);
}

/// Two ranks, each a shell that dies of SIGTERM, around a worker that runs `on_term` once its shell has gone.
fn terminate_wrapped_workers(grace: &str, on_term: &str) -> (String, [String; 2]) {
    let worker = format!(
        "trap 'while kill -0 $PPID; do sleep 0.01; done; {on_term}' TERM; echo ready $$ >&2; while :; do sleep 0.01; done"
    );
    let arguments = ["-n", "2", "--grace", grace, "sh", "-c", r#"sh -c "$0"; true"#, &worker];
    let mut job = Running::start(&mut iris_run(&arguments));
    let workers = [(); 2].map(|()| job.read_after("ready "));
    job.signal(Signal::TERM);
    (job.expect(143, &[]), workers)
}

#[test]
fn a_worker_behind_a_wrapper_has_the_grace_and_no_more() {
    let (output, _) = terminate_wrapped_workers("1h", "sleep 0.2; echo saved >&2; exit 0");
    assert_eq!(output.matches("saved").count(), 2, "{output}");
    assert_all_end(&terminate_wrapped_workers("200ms", "sleep 600").1);
}

#[test]
fn a_failed_job_does_not_wait_for_the_grace() {
    let text = "trap '' TERM; [ $IRIS_RANK = 1 ] && exit 7; sleep 600";
    Running::start(&mut iris_run(&["-n", "2", "--grace", "1h", "sh", "-c", text])).expect(7, &["rank 1"]);
}

#[test]
fn user_signals_reach_the_ranks_and_end_nothing() {
    let traps = "trap 'echo got USR1 >&2' USR1; trap 'echo got USR2 >&2; exit 0' USR2;";
    let (mut job, processes) = idle_job_under(iris_run_ignoring(None, &["--grace", "0"]), traps);
    for _ in 0..2 {
        job.signal(Signal::USR1);
        assert_eq!([(); 2].map(|()| job.read_after("got ")), ["USR1"; 2]);
    }
    eventually("all four processes sleep", || processes.iter().all(|id| state_of(id) == Some('S')));
    job.signal(Signal::USR2);
    assert_eq!(job.expect(0, &[]).matches("got USR2").count(), 2);
}

#[test]
fn under_nohup_a_hangup_ends_nothing() {
    let (job, _) = idle_job_under(
        iris_run_ignoring(Some("HUP"), &["--grace", "0"]),
        "trap 'kill -HUP $$; exit 0' USR1;",
    );
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    job.expect(0, &[]);
}

#[test]
fn ctrl_z_stops_the_ranks_until_the_launcher_continues() {
    let (job, mut processes) = idle_job("trap '' TSTP;");
    processes.push(job.id().to_string());
    let wait_until_all =
        |state| eventually("all change state", || processes.iter().all(|id| state_of(id) == Some(state)));
    job.signal(Signal::TSTP);
    wait_until_all('T');
    job.signal(Signal::CONT);
    wait_until_all('S');
    job.signal(Signal::TSTP);
    wait_until_all('T');
    job.signal(Signal::KILL);
    assert_all_end(&processes);
}

#[test]
fn reports_failed_ranks_though_its_parent_ignores_sigchld() {
    let run = |text| Running::start(&mut iris_run_ignoring(Some("CHLD"), &["-n", "2", "sh", "-c", text]));
    run("exit $((IRIS_RANK * 7))").expect(7, &["rank 1 ended with exit status: 7"]);
    run("true").expect(0, &[]);
}

#[test]
fn a_job_leaves_sigchld_ignored_if_it_was() {
    let program = program(|| {
        let jobs = [Job::start([Command::new("false")])?, Job::start([Command::new("false")])?];
        for job in jobs {
            assert!(
                job.wait(|| None).is_err_and(|failure| failure.exit_code() == 1 && failure.cause.is_none())
            );
        }
        say(format!("a later child: {}", Command::new("true").status().unwrap_err()));
        Ok(())
    });
    Running::start(&mut program.under(&["env", "--ignore-signal=CHLD"]))
        .expect(0, &["a later child: No child"]);
}

#[test]
fn a_rank_whose_status_the_application_took_is_no_success() {
    let program = program(|| {
        let job = Job::start([Command::new("false")])?;
        rustix::process::wait(WaitOptions::empty()).unwrap();
        job.wait(|| None).map_err(iris::Error::other)
    });
    Running::start(&mut program.under(&[]))
        .expect(1, &["rank 0", "other code in this process waited for it"]);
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
    check(&mut iris_run(&["-n", "2", "--grace", "soon", "true"]), 2, &["--grace", "30s"]);
    check(&mut iris_run(&["-n", "2", "./no such program"]), 1, &["\"./no such program\"", "No such file"]);
    let output = check(iris_run(&["-n", "4", "true"]).env("IRIS_TIMEOUT", "soon"), 1, &[]);
    assert_eq!(output.matches("IRIS_TIMEOUT").count(), 1, "{output}");
}
