//! Logs and the timeline of a world that spans hosts.

use std::fs;
use std::path::Path;

use iris::prelude::*;
use serde_json::Value;

use crate::job::{init, run};
use crate::support::{eventually, program};

#[iris_kernel]
fn ring_the_bell(signals: Signals, next: Rank) {
    info!("ringing for rank {next}");
    signal_add(signals.at(0), 1, next);
    wait(signals.at(0), 1);
}

fn ring_and_meet() -> iris::Result<()> {
    let ctx = init()?;
    let (signals, ranks) = (ctx.signals(1)?, ctx.host_ranks());
    let next = ranks.iter().find(|&&rank| rank > ctx.rank()).unwrap_or(&ranks[0]);
    ring_the_bell::launch(&ctx, 1, &signals, *next)?;
    ctx.info(format_args!("on host {}", ctx.host_index()));
    (0..20).try_for_each(|_| ctx.barrier())
}

#[test]
fn lines_carry_world_ranks() {
    let ended = run(&program(ring_and_meet), "2+2 --by-node", &["IRIS_LOG_RANKS=2-3"]);
    let lines = [
        "[3/4] on host 1",
        "[2/4] on host 0",
        "ringing for rank 1",
        "[3/4] [world] on host host1, number 1 of 2",
    ];
    assert!(!ended.succeeds(&lines).stderr.contains("[1/4]"));
}

fn events_in(path: &Path) -> Vec<Value> {
    let mut trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    serde_json::from_value(trace["traceEvents"].take()).unwrap()
}

/// The process of `rank`, from the event that names it.
fn process(events: &[Value], rank: usize) -> &Value {
    events.iter().find(|event| event["name"] == "process_name" && event["args"]["rank"] == rank).unwrap()
}

/// When each of the rank's barriers began and ended.
fn barriers(events: &[Value], rank: usize) -> Vec<[f64; 2]> {
    let pid = &process(events, rank)["pid"];
    let own = Vec::from_iter(events.iter().filter(|event| event["pid"] == *pid && event["ts"].is_number()));
    let begins = (0..own.len()).filter(|&at| own[at]["ph"] == "B" && own[at]["name"] == "barrier");
    let end = |at: usize| own[at..].iter().find(|event| event["ph"] == "E").unwrap();
    begins.map(|at| [own[at], end(at)].map(|event| event["ts"].as_f64().unwrap())).collect()
}

#[test]
fn one_timeline_has_all_hosts_on_one_clock() {
    let (program, folder) = (program(ring_and_meet), tempfile::tempdir().unwrap());
    let path = folder.path().join("trace.json");
    let variables =
        [&format!("IRIS_TRACE={}", path.display()), "IRIS_TRACE_ANNOTATION_LEVEL=1", "IRIS_LOGS=+timeline"];
    let ended = run(&program, "2+1+2", &variables).succeeds(&[]);
    let offsets = ended
        .stderr
        .lines()
        .filter_map(|line| line.split_once("clock is ")?.1.split(' ').next()?.parse().ok());
    assert_eq!(
        offsets.map(|offset: f64| (offset / 1e12).round() as i64).min(),
        Some(-2),
        "the clocks differ"
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1, "the hosts' parts are gone");

    let events = events_in(&path);
    assert_eq!(
        [0, 2, 4].map(|rank| process(&events, rank)["args"]["host"].clone()),
        ["host0", "host1", "host2"]
    );
    assert_eq!(events.iter().filter(|event| event["ph"] == "f").count(), 5, "each wait has its arrow");
    let barriers = [0, 1, 2, 3, 4].map(|rank| barriers(&events, rank));
    assert!(barriers.iter().all(|rank| rank.len() == 20));
    // No rank leaves a barrier before all have entered. An offset is wrong by at most half a round trip, which on a busy
    // machine can take some turns of the scheduler.
    for round in 0..20 {
        let last_in = barriers.iter().map(|rank| rank[round][0]).fold(f64::MIN, f64::max);
        let first_out = barriers.iter().map(|rank| rank[round][1]).fold(f64::MAX, f64::min);
        assert!(last_in < first_out + 100e3, "barrier {round} ended {} us early", last_in - first_out);
    }
}

#[test]
fn after_a_failure_each_host_keeps_its_part() {
    let program = program(|| {
        let ctx = init()?;
        ctx.barrier()?;
        let (host, outcome) = (ctx.host_index(), ctx.zeros::<u8>(1 + ctx.host_index()).map(drop));
        let marks = [0, 1].map(|host| ctx.settings().trace.clone().unwrap().with_extension(host.to_string()));
        drop(ctx);
        // The first to exit has mpirun end the other.
        fs::write(&marks[host], "").unwrap();
        eventually("both have left", || marks.iter().all(|mark| mark.exists()));
        outcome
    });
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["trace.json", "trace.json.host1"].map(|name| folder.path().join(name));
    let ended = run(&program, "1+1", &[&format!("IRIS_TRACE={}", first.display())]);
    assert!(
        ended.stderr.contains(&format!("this host's events stay in {}", second.display())),
        "{}",
        ended.stderr
    );
    let [[start, _], [_, end]] = [barriers(&events_in(&first), 0)[0], barriers(&events_in(&second), 1)[0]];
    assert!((end - start).abs() < 240e6, "the part is in the first host's time");
}

#[test]
fn the_timeline_is_merged_when_ranks_exit_with_their_contexts() {
    let program = program(|| {
        let ctx = init()?;
        ctx.barrier()?;
        std::process::exit(0)
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    run(&program, "1+1", &[&format!("IRIS_TRACE={}", path.display())]).succeeds(&[]);
    assert_eq!(barriers(&events_in(&path), 1).len(), 1);
}
