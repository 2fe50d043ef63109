//! The trace file, and `iris trace summary`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{fs, process, thread};

use iris::Context;
use iris::timeline::range;
use serde_json::{Value, json};

use crate::job::{Job, Variables, assert_has, job};
use crate::kernels;

pub const LEVEL_0: Variables<'_> = &[("IRIS_TRACE", "trace.json")];
pub const LEVEL_1: Variables<'_> = &[("IRIS_TRACE", "trace.json"), ("IRIS_TRACE_ANNOTATION_LEVEL", "1")];

/// A range or a kernel's event.
#[derive(Debug)]
pub struct Slice {
    pub rank: usize,
    pub pid: u64,
    pub name: String,
    pub start: f64,
    pub end: Option<f64>,
    pub args: Value,
}

/// Checks that every track is named, and that its events are in order and nest.
pub fn slices(job: &Job) -> Vec<Slice> {
    let trace = job.json("trace.json");
    assert_eq!(trace["metadata"]["iris_trace_version"], 1);
    let (mut slices, mut ranks, mut tracks) = (Vec::<Slice>::new(), BTreeMap::new(), BTreeMap::new());
    for event in trace["traceEvents"].as_array().unwrap() {
        let [pid, tid] = ["pid", "tid"].map(|key| event[key].as_u64().unwrap());
        let (name, time) = (event["name"].as_str().unwrap_or(""), event["ts"].as_f64().unwrap_or(0.0));
        match (event["ph"].as_str().unwrap(), name) {
            ("M", "process_name") => drop(ranks.insert(pid, event["args"]["rank"].as_u64())),
            ("M", "thread_name") => drop(tracks.insert((pid, tid), (0.0, Vec::<usize>::new()))),
            // These lie inside waits, and are written last.
            ("X", "woken") => {}
            (phase @ ("B" | "E" | "X"), _) => {
                let (reached, open) = tracks.get_mut(&(pid, tid)).unwrap();
                assert!(time >= *reached - 1e-4, "{event}");
                let end = event["dur"].as_f64().map(|duration| time + duration);
                *reached = end.unwrap_or(time);
                if phase == "E" {
                    slices[open.pop().unwrap()].end = Some(time);
                    continue;
                }
                open.extend((phase == "B").then_some(slices.len()));
                let rank = ranks[&pid].unwrap() as usize;
                slices.push(Slice {
                    rank,
                    pid,
                    name: name.into(),
                    start: time,
                    end,
                    args: event["args"].clone(),
                });
            }
            _ => {}
        }
    }
    slices
}

pub fn named<'a>(slices: &'a [Slice], name: &str) -> Vec<&'a Slice> {
    let mut found: Vec<_> = slices.iter().filter(|slice| slice.name == name).collect();
    found.sort_by_key(|slice| slice.rank);
    found
}

pub fn summary(job: &Job) -> String {
    job.iris(&["trace", "summary", "trace.json"]).succeeded().stdout
}

fn rank_1_is_late(ctx: &Context) -> iris::Result<()> {
    kernels::send_to_next::<f32>(ctx, 100)?;
    if ctx.rank().index() == 1 {
        let _range = range!(ctx, "dawdle");
        thread::sleep(Duration::from_millis(1500));
    }
    ctx.barrier()
}

fn assert_one_clock(job: &Job) {
    let slices = slices(job);
    assert!(slices.iter().all(|slice| slice.end.is_some()));
    let dawdle = named(&slices, "dawdle")[0];
    for (rank, send) in named(&slices, "send").into_iter().enumerate() {
        assert_eq!(send.args, json!({"rank": rank, "grid": [2, 1, 1]}));
        assert!(send.end.unwrap() < dawdle.start);
        let barrier = slices.iter().rfind(|slice| slice.rank == rank && slice.name == "barrier").unwrap();
        assert!(barrier.end > dawdle.end);
    }
    assert_eq!(named(&slices, "send").len(), 3);
    assert_has(&summary(job), "Straggler: rank 1.");
}

#[test]
fn threads_share_one_trace_and_one_clock() {
    let job = job(|| iris::run_ranks(3, rank_1_is_late).map(drop));
    job.run(LEVEL_0);
    assert_one_clock(&job);
}

#[test]
fn processes_share_one_trace_and_one_clock() {
    let job = job(|| rank_1_is_late(&iris::init()?));
    job.launch(3, LEVEL_0).succeeded();
    assert_one_clock(&job);
}

#[test]
fn worlds_keep_apart_and_a_new_run_replaces_the_trace() {
    let job =
        job(|| [2, 2, 3].into_iter().try_for_each(|size| iris::run_ranks(size, Context::barrier).map(drop)));
    job.run(LEVEL_0);
    job.run(LEVEL_0);
    assert_eq!(slices(&job).iter().map(|slice| slice.pid).collect::<BTreeSet<_>>().len(), 7);
    assert_has(&summary(&job), "World 3 of 3: 3 ranks");
}

#[test]
fn a_file_that_is_no_trace_is_refused_and_kept() {
    let job = job(|| iris::init()?.barrier());
    for contents in ["step,loss\n1,0.5\n", "{", r#"{"metadata":{},"traceEvents":[]}"#] {
        fs::write(job.path("trace.json"), contents).unwrap();
        let launched = job.launch(2, LEVEL_0);
        assert_eq!((launched.status.code(), launched.stderr.lines().count()), (Some(1), 1));
        for run in [job.fail(LEVEL_0), launched] {
            assert_has(&run.stderr, "IRIS_TRACE names trace.json, which is not a trace");
        }
        assert_eq!(job.read("trace.json"), contents);
    }
    for replaceable in ["", include_str!("../cli/stored/timeline-1.json")] {
        fs::write(job.path("trace.json"), replaceable).unwrap();
        job.run(LEVEL_0);
        assert_has(&summary(&job), "World 1 of 1: 1 rank");
    }
}

#[test]
fn off_makes_no_file() {
    let job = job(|| kernels::send_to_next::<f32>(&iris::init()?, 100));
    job.run(&[
        ("IRIS_TRACE", "0"),
        ("IRIS_LOG_DIR", "off"),
        ("IRIS_KERNEL_ARTIFACTS_DIR", "no"),
        ("IRIS_CACHE_DIR", "OFF"),
    ]);
    assert_eq!(fs::read_dir(job.path("")).unwrap().count(), 0);
}

const AWKWARD: &str = "a \"b\",\\c#d=e\nf\0";

#[test]
fn launches_carry_the_attributes_of_ranges_at_level_1() {
    let job = job(|| {
        let ctx = iris::init()?;
        let _outer = range!(ctx, AWKWARD, layer = 1, note = AWKWARD, empty = "", rank = "mine");
        {
            let _inner = range!(ctx, format_args!("step {}", 7), layer = 2);
            kernels::send_to_next::<f32>(&ctx, 100)?;
        }
        kernels::send_to_next::<f32>(&ctx, 100)
    });
    job.run(LEVEL_0);
    assert_eq!(named(&slices(&job), AWKWARD)[0].args, json!({"rank": 0}));

    job.run(LEVEL_1);
    let slices = slices(&job);
    assert_eq!(named(&slices, "step 7")[0].args["source_file"], file!());
    let sends = named(&slices, "send");
    assert_eq!([&sends[0].args["layer"], &sends[1].args["layer"]], [2, 1]);
    let args = &sends[0].args;
    assert_eq!([&args["note"], &args["rank_"], &args["shape"]], [AWKWARD, "mine", "f32[100], f32[100]"]);
    assert_eq!(args["op_name"], "observe::kernels::send");

    for slice in [sends[0], named(&slices, AWKWARD)[0]] {
        let annotation = slice.args["annotation"].as_str().unwrap();
        let [_, pairs, ""] = annotation.split('#').collect::<Vec<_>>()[..] else { panic!("{annotation}") };
        let pairs: BTreeMap<_, _> = pairs.split(',').map(|pair| pair.split_once('=').unwrap()).collect();
        assert_eq!(pairs["note"], "a \"b\";\\c_d=e f ");
        assert!(pairs.contains_key("source_line") && !pairs.contains_key("empty"));
    }
}

#[test]
fn a_job_that_is_killed_leaves_its_trace() {
    let job = job(|| {
        let ctx = iris::init()?;
        if ctx.rank().index() == 1 {
            let _range = range!(ctx, "doomed");
            // Nothing flushes here but the background thread.
            while !fs::read_to_string("trace.json").unwrap().contains("doomed") {
                thread::sleep(Duration::from_millis(20));
            }
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
        }
        ctx.barrier()
    });
    assert!(!job.launch(2, LEVEL_0).status.success());
    assert_eq!(named(&slices(&job), "doomed")[0].end, None);
    assert_has(&summary(&job), "rank 1 never left doomed");
}

#[test]
fn an_exit_that_drops_nothing_leaves_the_trace_with_its_errors() {
    let job = job(|| {
        let ctx = iris::init()?;
        ctx.error("out of\nluck");
        drop(range!(ctx, "last"));
        process::exit(3)
    });
    job.fail(LEVEL_0);
    assert!(named(&slices(&job), "last")[0].end.is_some());
    assert_has(&summary(&job), "rank 0 failed: out of luck");
}

#[test]
fn memory_is_bounded_and_nothing_is_lost() {
    const RANGES: usize = 100_000;
    let job = job(|| {
        let ctx = iris::init()?;
        let held_after = |ranges| {
            (0..ranges).for_each(|_| drop(range!(ctx, "r")));
            crate::zero_cost::peak_bytes()
        };
        let before = held_after(0);
        assert!(held_after(RANGES) - before < 12 << 20);
        Ok(())
    });
    job.run(LEVEL_0);
    assert_eq!(job.read("trace.json").matches(r#""name":"r""#).count(), RANGES);
}

#[test]
fn the_summary_reads_a_torn_trace_and_refuses_other_files() {
    let job = job(|| iris::run_ranks(2, Context::barrier).map(drop));
    job.run(LEVEL_0);
    let whole = job.read("trace.json");
    fs::write(job.path("trace.json"), &whole[..whole.len() - 20]).unwrap();
    assert_has(&summary(&job), "ends in the middle of a write");
    assert_has(&summary(&job), "2 ranks");

    for (text, complaint) in [
        ("", "not a trace that Iris wrote"),
        ("[1, 2]", "not a trace that Iris wrote"),
        (r#"{"traceEvents": []}"#, "not a trace that Iris wrote"),
        (&whole.replace(r#"version":1}"#, r#"version":2}"#), "wrote version 2"),
        (&whole.replace(r#""ph":"B""#, "oops"), "line "),
    ] {
        fs::write(job.path("bad.json"), text).unwrap();
        let run = job.iris(&["trace", "summary", "bad.json"]);
        assert_eq!(run.status.code(), Some(1));
        assert_has(&run.stderr, complaint);
    }
    assert_has(
        &job.iris(&["trace", "summary", "absent.json"]).stderr,
        "cannot read absent.json: No such file",
    );
}
