//! Log lines in Iris's own output: stderr, and a file for each rank.

use std::fs;

use iris::log::{self, Level, LevelFilter, Logs, Module, Origin};
use iris::{Context, Settings};

use crate::job::{assert_has, job, parse_lines};

fn speak(ctx: &Context) -> iris::Result<()> {
    let rank = ctx.rank().index();
    ctx.debug(format_args!("debug from {rank}"));
    ctx.info(format_args!("info from {rank}"));
    ctx.warn(format_args!("warn from {rank}"));
    ctx.error(format_args!("error from {rank}"));
    ctx.zeros::<f32>(100)?;
    ctx.barrier()
}

#[test]
fn the_level_picks_the_lines() {
    let job = job(|| speak(&iris::init()?));
    let all = ["debug from 0", "info from 0", "warn from 0", "error from 0"];
    for (level, first) in [("TRACE", 0), ("debug", 0), ("", 1), ("Warning", 2), (" error ", 3), ("off", 4)] {
        let run = job.run(&[("IRIS_LOG_LEVEL", level)]);
        assert_eq!(run.texts(""), all[first..]);
        assert_eq!(run.texts("collective").contains(&"barrier()"), first == 0);
        assert_eq!(run.stderr.is_empty(), first == 4);
    }
}

#[test]
fn info_is_a_few_lines_of_each_ranks_life() {
    let run = job(|| iris::run_ranks(3, |ctx| (0..20).try_for_each(|_| ctx.barrier())).map(drop)).run(&[]);
    for rank in ["0/3", "1/3", "2/3"] {
        let count = run.lines().iter().filter(|line| line.rank == rank && line.level == "INFO").count();
        assert!((3..=6).contains(&count), "{}", run.stderr);
    }
}

fn chatter(ctx: &Context) -> iris::Result<()> {
    let rank = ctx.rank().index().to_string();
    ctx.barrier()?;
    (0..200).for_each(|_| ctx.info(format_args!("{}\n{rank}", rank.repeat(300))));
    ctx.barrier()
}

fn assert_unmixed(run: &crate::job::Run) {
    let lines = run.lines();
    let own: Vec<_> = lines.iter().filter(|line| line.module.is_empty()).collect();
    assert_eq!(own.len(), 4 * 200 * 2);
    assert!(own.iter().all(|line| line.text.chars().all(|digit| line.rank == format!("{digit}/4"))));
}

#[test]
fn lines_of_threads_have_their_rank_and_never_mix() {
    assert_unmixed(&job(|| iris::run_ranks(4, chatter).map(drop)).run(&[]));
}

#[test]
fn lines_of_processes_have_their_rank_and_never_mix() {
    assert_unmixed(&job(|| chatter(&iris::init()?)).launch(4, &[]).succeeded());
}

#[test]
fn a_module_can_have_its_own_level() {
    let job = job(|| speak(&iris::init()?));
    let run = job.run(&[("IRIS_LOGS", "+heap,-app")]);
    let debug: Vec<_> = run.lines().into_iter().filter(|line| line.level == "DEBUG").collect();
    assert!(!debug.is_empty() && debug.iter().all(|line| line.module == "heap"), "{debug:?}");
    assert_eq!(run.texts(""), ["error from 0"]);

    let run = job.run(&[("IRIS_LOGS", "app=warn"), ("IRIS_LOG_LEVEL", "off")]);
    assert_eq!(run.lines().iter().map(|line| line.text).collect::<Vec<_>>(), ["warn from 0", "error from 0"]);
}

#[test]
fn set_logs_works_before_and_after_init_unless_the_variable_is_set() {
    let job = job(|| {
        iris::set_logs(Logs::new().module(Module::App, Level::DEBUG));
        let ctx = iris::init()?;
        ctx.debug("first");
        iris::set_logs(Logs::new().module(Module::App, LevelFilter::OFF));
        ctx.warn("second");
        iris::set_logs(Logs::new());
        ctx.debug("third");
        ctx.info("fourth");
        Ok(())
    });
    assert_eq!(job.run(&[]).texts(""), ["first", "fourth"]);
    assert_eq!(job.run(&[("IRIS_LOGS", "-heap")]).texts(""), ["second", "fourth"]);
}

#[test]
fn each_rank_has_a_file_and_the_filter_thins_only_stderr() {
    let job = job(|| iris::run_ranks(3, speak).map(drop));
    let run = job.run(&[("IRIS_LOG_DIR", "new/logs"), ("IRIS_LOG_RANKS", "1")]);
    assert!(run.lines().iter().all(|line| line.rank == "1/3" || line.level == "ERROR"));
    assert_eq!(run.texts("").len(), 3 + 2);
    for rank in 0..3 {
        let log = job.read(&format!("new/logs/rank-{rank}.log"));
        assert!(parse_lines(&log).iter().all(|line| line.rank == format!("{rank}/3")));
        assert_has(&log, &format!("info from {rank}"));
    }
}

#[test]
fn a_setting_that_can_do_nothing_is_one_warning() {
    let job = job(|| iris::run_ranks(2, |ctx| ctx.barrier()).map(drop));
    for (variable, value) in [("IRIS_LOG_RANKS", "7"), ("IRIS_DUMP_TARGETS", "sm_90")] {
        assert_eq!(job.run(&[(variable, value)]).stderr.matches(variable).count(), 1);
    }
    let run = job.run(&[("IRIS_LOG_RANKS", "1"), ("IRIS_DUMP_TARGETS", "sm_90"), ("IRIS_LOGS", "asm")]);
    assert!(!run.stderr.contains("WARN"), "{}", run.stderr);
}

#[test]
fn an_unwritable_path_is_an_error_at_the_start() {
    let job = job(|| iris::init().map(|_| println!("started")));
    fs::write(job.path("file"), "").unwrap();
    fs::create_dir(job.path("folder")).unwrap();
    for (variable, path) in [
        ("IRIS_LOG_DIR", "file"),
        ("IRIS_KERNEL_ARTIFACTS_DIR", "file/below"),
        ("IRIS_TRACE", "absent/trace.json"),
        ("IRIS_TRACE", "folder"),
    ] {
        let run = job.fail(&[(variable, path)]);
        assert_has(&run.stderr, &format!("cannot write {path}: "));
        assert_has(&run.stderr, variable);
        assert!(!run.stdout.contains("started"));
    }
}

#[test]
fn a_log_that_cannot_be_written_says_so_once() {
    let job = job(|| iris::run_ranks(2, speak).map(drop));
    let variables = [("IRIS_LOG_DIR", "logs"), ("IRIS_LOG_RANKS", "0"), ("IRIS_LOG_LEVEL", "debug")];
    fs::create_dir(job.path("logs")).unwrap();
    std::os::unix::fs::symlink("/dev/full", job.path("logs/rank-1.log")).unwrap();
    let run = job.run(&variables);
    assert_eq!(run.texts("").iter().filter(|text| text.starts_with("cannot write")).count(), 1);
    assert_has(&run.stderr, "logs/rank-1.log, so lines are missing there: No space left");

    fs::remove_dir_all(job.path("logs")).unwrap();
    let full = fs::File::create("/dev/full").unwrap();
    assert!(job.command(None, &variables).stderr(full).output().unwrap().status.success());
    let logs = job.read("logs/rank-0.log") + &job.read("logs/rank-1.log");
    assert_eq!(logs.matches("cannot write to stderr").count(), 1, "{logs}");
}

#[test]
fn help_describes_every_name() {
    let run = job(|| iris::init().map(drop)).fail(&[("IRIS_LOGS", "help")]);
    Module::ALL.iter().for_each(|module| assert_has(&run.stderr, module.description()));
    log::Artifact::ALL.iter().for_each(|artifact| assert_has(&run.stderr, artifact.description()));
}

#[test]
fn a_closed_stderr_is_harmless() {
    let job = job(|| iris::run_ranks(2, speak).map(drop));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = job.command(None, &[("IRIS_LOG_LEVEL", "debug")]).stderr(writer).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

struct Opaque;

#[log::entry(level = "info", skip(weights), fields(count = weights.len()))]
fn step(origin: Origin, r#type: &str, opaque: Opaque, weights: &[f32]) -> usize {
    let Opaque = opaque;
    r#type.len() + weights.len()
}

#[test]
fn an_entry_point_logs_what_it_can_of_its_arguments() {
    let job = job(|| {
        log::start(&Settings::default())?;
        assert_eq!(step(Origin::UNKNOWN, "a\"b", Opaque, &[0.0; 2]), 5);
        Ok(())
    });
    let expected = r#" INFO  [Iris] [?/?] step(type="a\"b", opaque=<observe::lines::Opaque>, count=2)"#;
    assert_eq!(job.run(&[]).stderr[8..].trim_end(), expected);
}
