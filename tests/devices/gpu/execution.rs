//! Iris's PTX, executed on the virtual GPU. This is the quick part of scripts/test-virtual-gpu.

use std::process::Command;

use iris::prelude::*;
use iris::{Result, init_with, run_ranks_with};
use serde_json::{Value, json};

use super::tracer::Tracer;
use crate::support::{Child, DRIVER, assert_says};

for_each_vendor!(@module cuda_only_needs_cargo Cuda
    threads_on_one_card threads_on_several_cards processes_on_one_card processes_on_several_cards
    a_put_is_counted_on_its_link a_trace_follows_streams_and_events);

on_a_card!(threads_on_one_card, processes_on_one_card);

/// The README's kernel.
#[iris_kernel]
fn send<const BLOCK: usize>(src: View<f32>, dst: Symmetric<f32>, peer: Rank) {
    let at = program_id() * BLOCK;
    debug!("the tile at {at} goes to rank {peer}");
    put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), peer);
}

const LENGTH: usize = 100_003;

fn send_and_sum(ctx: &Context) -> Result<()> {
    let (src, dst) = (ctx.full(LENGTH, ctx.rank().index() as f32)?, ctx.full(LENGTH, -1.0)?);
    send::launch::<1024>(ctx, LENGTH.div_ceil(1024), &src, &dst, ctx.next_rank())?;
    ctx.barrier()?;
    assert!(dst.to_vec()? == [ctx.previous_rank().index() as f32; LENGTH]);
    let (group, total) = (ctx.world_group()?, (0..ctx.world_size()).sum::<usize>() as f32);
    for length in [3, LENGTH] {
        let sums = dst.slice(..length)?;
        group.all_reduce(&src.slice(..length)?, &sums, ReduceOp::Sum)?;
        assert!(sums.to_vec()?.iter().all(|&sum| sum == total));
    }
    ctx.barrier()
}

fn threads_on_one_card(child: Child) {
    child.run(|settings| run_ranks_with(settings, 3, send_and_sum).map(drop));
}

fn threads_on_several_cards(child: Child) {
    threads_on_one_card(child.set("VIRTUAL_GPU_GPUS", 3).set("VIRTUAL_GPU_CAPABILITY", 80));
}

fn processes_on_one_card(child: Child) {
    child.processes(2).run(|settings| send_and_sum(&init_with(settings)?));
}

fn processes_on_several_cards(child: Child) {
    let child = child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_CAPABILITY", 80);
    let log =
        child.set("IRIS_LOG_LEVEL", "debug").processes(2).run(|settings| send_and_sum(&init_with(settings)?));
    assert_says(&log, &["the tile at 99328 goes to rank 0", "the tile at 0 goes to rank 1"]);
}

fn a_put_is_counted_on_its_link(child: Child) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let child = child.set("VIRTUAL_GPU_GPUS", 2).set("VIRTUAL_GPU_COUNTS", file.path().display());
    child.run(|settings| run_ranks_with(settings, 2, send_and_sum).map(drop));
    let text = std::fs::read_to_string(file.path()).unwrap();
    let launches: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    let find = |name: &str| {
        let is_it = |launch: &&Value| launch["gpu"] == 1 && launch["kernel"].as_str().unwrap().contains(name);
        launches.iter().find(is_it).expect(&text)
    };
    assert_eq!(find("_send")["links"], json!([{ "from": 1, "to": 0, "bytes": 4 * LENGTH }]));
    assert_eq!(find("_send")["system_fences"], 0);
    assert_eq!(find("reduce_packets")["system_fences"], 0);
    assert!(launches.iter().any(|launch| launch["system_fences"].as_u64() > Some(0)), "{text}");
}

fn a_trace_follows_streams_and_events(child: Child) {
    child.run(|settings| {
        let (ctx, tracer) = (init_with(settings)?, Tracer::open().unwrap());
        let (streams, src) = ([ctx.new_stream()?, ctx.new_stream()?], ctx.ones::<f32>(8)?);
        let copies = [ctx.zeros::<f32>(8)?, ctx.zeros(8)?];
        let launch = |on: usize| send::launch::<8>(&streams[on], 1, &src, &copies[on], ctx.rank());
        let launches_in_series = |work: &dyn Fn() -> Result<()>| -> Result<Value> {
            ctx.synchronize()?;
            tracer.start();
            work()?;
            ctx.synchronize()?;
            Ok(tracer.end().parse::<Value>().unwrap()["depth"]["launches"].take())
        };
        assert_eq!(launches_in_series(&|| [0, 0, 1].into_iter().try_for_each(launch))?, 2);

        let event = std::cell::OnceCell::new();
        let joined = || {
            launch(0)?;
            let recorded = streams[0].record()?;
            streams[1].wait(event.get_or_init(|| recorded))?;
            launch(1)
        };
        assert_eq!(launches_in_series(&joined)?, 2);
        // The event is now one from before the trace.
        assert_eq!(launches_in_series(&joined)?, 1);
        Ok(())
    });
}

#[test]
fn the_benchmarks_check_their_data_needs_cargo() {
    for arguments in [&["put"][..], &["all_reduce"], &["all_reduce", "--threads"]] {
        let mut bench = Command::new(std::env::var_os("CARGO_BIN_EXE_iris").unwrap());
        bench.arg("bench").args(arguments).args(["-n", "2", "--sizes", "4100", "--json"]);
        let output = bench.env("LD_LIBRARY_PATH", &*DRIVER).env("IRIS_DEVICE", "cuda").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let row: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(row["device"] == "cuda" && row["bytes"] == 4100 && row["wrong"] == 0, "{row}");
    }
}
