//! Output that would exceed `ulimit -f` is lost, but the job goes on.

use std::fs;

use iris::prelude::*;
use iris_compiler::Compiler;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::job::job;

#[iris_kernel]
fn add(data: View<f32>, #[comptime] times: u32) {
    let tile = data.tile::<256>(0);
    for _ in comptime!(0..times) {
        store(tile, load(tile) + 1.0);
    }
}

#[test]
fn each_kind_of_output_says_once_that_it_has_reached_the_limit() {
    let job = job(|| {
        let ctx = iris::init()?;
        let data = ctx.zeros::<f32>(256)?;
        // The heap is a file too, so the limit is set after the heap exists.
        setrlimit(Resource::Fsize, Rlimit { current: Some(2048), maximum: Some(2048) }).unwrap();
        for round in 0..100 {
            ctx.warn(format_args!("round {round}"));
            add::launch(&ctx, 1, &data, 1 + round % 2)?;
        }
        assert_eq!(data.to_vec()?[0], 150.0);
        Ok(())
    });
    let variables = [("IRIS_DEVICE", "reference"), ("IRIS_LOG_DIR", "logs")];
    let files = [("IRIS_TRACE", "trace.json"), ("IRIS_KERNEL_ARTIFACTS_DIR", "out")];
    let stderr = job.run(&[variables, files].concat()).stderr;
    for part in ["logs/rank-0.log, so lines are missing", "the timeline ends here", "artifacts are missing"] {
        let lines: Vec<_> = stderr.lines().filter(|line| line.contains(part)).collect();
        assert!(
            matches!(lines[..], [line] if line.contains("`ulimit -f` allows only 2 KiB")),
            "{part}: {stderr}"
        );
    }
    job.json("trace.json");

    let file = fs::File::create(job.path("stderr")).unwrap();
    assert!(job.command(None, &variables[..1]).stderr(file).output().unwrap().status.success());
    assert_eq!(job.read("stderr").len(), 2048);
}

#[test]
fn a_kernel_past_the_limit_is_left_out_of_the_cache() {
    let job = job(|| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
        let compiler = Compiler { cache_dir: Some("cache".into()), ..iris::Settings::from_env()?.compiler() };
        compiler.compile(add::kernel(1)?.ir(), "sm_90".parse().unwrap()).unwrap();
        Ok(())
    });
    job.run(&[]);
    assert!(!job.path("cache").exists());
}
