//! What the compiler adds to the timeline at level 1.

use std::thread;
use std::time::Duration;

use iris::prelude::*;
use serde_json::{Value, json};

use crate::job::{Job, assert_has, job};
use crate::timeline::{LEVEL_0, LEVEL_1, Slice, named, slices, summary};

/// The events, sorted by time. Two threads drain a kernel's ring, so the file may have its later events first.
fn of_kernel<'a>(slices: &'a [Slice], kernel: &str, name: &str) -> Vec<&'a Slice> {
    let mut found: Vec<_> =
        named(slices, name).into_iter().filter(|slice| slice.args["kernel"] == kernel).collect();
    found.sort_by(|a, b| a.start.total_cmp(&b.start));
    found
}

const FIRST_LINE: u32 = line!() + 3;
#[iris_kernel]
fn traffic(local: View<u32>, shared: Symmetric<u32>, counter: Symmetric<u64>) {
    put(local.tile::<64>(program_id() * 64), shared.tile::<64>(program_id() * 64), next_rank());
    store(local.tile::<64>(program_id() * 64), load(local.tile::<64>(program_id() * 64)));
    if program_id() == 0 {
        let far = if rank().index() == 0 { shared.on(Rank::new(2)) } else { shared.on(Rank::new(0)) };
        let even = (iota::<u32, 16>() % 2).eq(0);
        warn!("{}", sum(load(far.tile::<16>(0).mask(even))));
        atomic(counter.at(0).on(next_rank())).fetch_add(1);
    }
}

#[test]
fn each_remote_operation_has_its_peer_bytes_and_line() {
    let job = job(|| {
        let exchange = |ctx: &Context| {
            let (local, shared, counter) =
                (ctx.arange::<u32>(100)?, ctx.zeros::<u32>(100)?, ctx.zeros::<u64>(1)?);
            traffic::launch(ctx, 3, &local, &shared, &counter)?;
            ctx.barrier()?;
            assert_eq!((shared.to_vec()?, counter.to_vec()?), (local.to_vec()?, vec![1]));
            Ok(())
        };
        iris::run_ranks(3, exchange).map(drop)
    });
    job.run(LEVEL_0);
    assert!(slices(&job).iter().all(|slice| slice.args["program"].is_null()));

    for device in ["cpu", "simt"] {
        job.run(&[LEVEL_1, &[("IRIS_DEVICE", device)]].concat());
        let slices = slices(&job);
        for (rank, next, far) in [(0, 1, 2), (1, 2, 0), (2, 0, 0)] {
            let launch = named(&slices, "traffic")[rank];
            let mut seen = Vec::new();
            for slice in slices.iter().filter(|slice| slice.rank == rank && slice.args["program"].is_array())
            {
                assert!(
                    launch.start < slice.start && slice.end < launch.end,
                    "{slice:?} is outside {launch:?}"
                );
                assert_eq!([&slice.args["kernel"], &slice.args["source_file"]], ["traffic", file!()]);
                let line = slice.args["source_line"].as_u64().unwrap() - u64::from(FIRST_LINE);
                seen.push(json!([
                    line,
                    slice.name,
                    slice.args["program"][0],
                    slice.args["peer"],
                    slice.args["bytes"]
                ]));
            }
            seen.sort_by_key(Value::to_string);
            let expected = json!([
                [0, "put", 0, next, 256],
                [0, "put", 1, next, 144],
                [5, "get", 0, far, 32],
                [6, "atomic", 0, next, 8]
            ]);
            assert_eq!(json!(seen), expected, "rank {rank} on {device}");
        }
        let table = summary(&job).split_whitespace().collect::<Vec<_>>().join(" ");
        assert_has(&table, "to 0 to 1 to 2 from 0 0 432 32 from 1 0 0 400 from 2 432 0 0");
    }
}

const ROUNDS: u64 = 12;

const WAIT_LINE: u32 = line!() + 12;
/// The signal's values repeat, and some are seen by a wait only in every other round.
#[iris_kernel]
fn ping_pong(signals: Signals) {
    for round in 0..ROUNDS {
        let count = 2 - round % 2;
        if rank().index() == 0 {
            for _ in 0..count {
                signal_add(signals.at(0), 1, next_rank());
            }
            wait(signals.at(0), 1);
        } else {
            wait(signals.at(0), count);
            signal_add(signals.at(0), 1, next_rank());
        }
    }
}

fn play(ctx: &Context) -> iris::Result<()> {
    let signals = ctx.signals(1)?;
    ping_pong::launch(ctx, 0, &signals)?;
    ctx.barrier()?;
    if ctx.rank().index() == 0 {
        thread::sleep(Duration::from_millis(1500));
    }
    ping_pong::launch(ctx, 1, &signals)?;
    ctx.barrier()
}

fn assert_arrows(job: &Job) {
    let (slices, trace) = (slices(job), job.json("trace.json"));
    let events = trace["traceEvents"].as_array().unwrap();
    // Each end of an arrow, as the rank and the position among its signals or waits.
    let end = |event: &Value, name| {
        let own = of_kernel(&slices, "ping_pong", name).into_iter().filter(|slice| event["pid"] == slice.pid);
        let time = event["ts"].as_f64().unwrap();
        own.enumerate()
            .find(|(_, slice)| slice.start < time && Some(time) < slice.end)
            .map(|(n, slice)| (slice.rank, n))
    };
    let mut arrows = Vec::new();
    for finish in events.iter().filter(|event| event["ph"] == "f") {
        let starts: Vec<_> =
            events.iter().filter(|event| event["ph"] == "s" && event["id"] == finish["id"]).collect();
        assert_eq!(starts.len(), 1);
        // Perfetto binds an arrow's end to the innermost slice at that time, which must start after the signal.
        let time = |event: &Value| event["ts"].as_f64().unwrap();
        let is_target = |event: &&Value| {
            event["name"] == "woken"
                && ["pid", "tid"].iter().all(|key| event[key] == finish[key])
                && (0.0..0.002).contains(&(time(finish) - time(event)))
        };
        assert!(time(events.iter().find(is_target).unwrap()) >= time(starts[0]) - 1e-4);
        arrows.push((end(starts[0], "signal").unwrap(), end(finish, "wait").unwrap()));
    }
    arrows.sort();
    // Rank 0 alternates between two signals and one, and rank 1 answers each round with one.
    let pings = (0..ROUNDS as usize).map(|round| ((0, round + 1 + round / 2), (1, round)));
    let pongs = (0..ROUNDS as usize).map(|round| ((1, round), (0, round)));
    assert_eq!(arrows, pings.chain(pongs).collect::<Vec<_>>());

    let summary = summary(job);
    let row =
        summary.lines().find(|line| line.ends_with(&format!("wait in ping_pong at {}:{WAIT_LINE}", file!())));
    let row: Vec<_> = row.unwrap_or_else(|| panic!("{summary}")).split_whitespace().collect();
    assert_eq!([row[1], row[3]], [&*ROUNDS.to_string(), "1"]);
    assert_has(&summary, "Straggler: rank 0.");
}

#[test]
fn arrows_join_signals_and_waits_of_threads() {
    let job = job(|| iris::run_ranks(2, play).map(drop));
    job.run(&[LEVEL_1, &[("IRIS_DEVICE", "simt")]].concat());
    assert_arrows(&job);
}

#[test]
fn arrows_join_signals_and_waits_of_processes() {
    let job = job(|| play(&iris::init()?));
    job.launch(2, &[LEVEL_1, &[("IRIS_DEVICE", "cpu")]].concat()).succeeded();
    assert_arrows(&job);
}

#[test]
fn probes_leave_fusion_as_it_was() {
    let job = job(|| crate::kernels::send_to_next::<f32>(&iris::init()?, 100));
    let groups = |level: &[_]| {
        let run = job.run(&[level, &[("IRIS_LOGS", "ir_post_fusion"), ("IRIS_DEVICE", "cpu")]].concat());
        let texts = run.texts("ir_post_fusion");
        let send = texts
            .iter()
            .skip_while(|text| !text.starts_with("// send"))
            .take_while(|text| **text != "AFTER FUSION");
        let send = send.copied().collect::<String>();
        (send.matches("fused").count(), send.matches("clock").count())
    };
    assert_eq!([groups(LEVEL_0), groups(LEVEL_1)], [(1, 0), (1, 2)]);
}
