//! NVTX and ROCTx, against a library that stands in for each vendor's profiler.

use std::process::Command;

use iris::timeline::range;

use crate::job::{Job, Run, assert_has, job};
use crate::kernels;

fn program() -> iris::Result<()> {
    let ctx = iris::init()?;
    let _range = range!(ctx, "a#b\0", layer = "1,2");
    (0..2).try_for_each(|_| kernels::send_to_next::<f32>(&ctx, 100))
}

fn build_mock(job: &Job) -> String {
    std::fs::write(job.path("mock.rs"), include_str!("mock_profiler.rs")).unwrap();
    let library = job.path("libmock.so");
    let mut rustc = Command::new("rustc");
    Run::of(
        rustc.args(["--edition=2021", "--crate-type=cdylib", "-o"]).arg(&library).arg(job.path("mock.rs")),
    )
    .succeeded();
    library.to_str().unwrap().into()
}

fn calls<'a>(run: &'a Run, prefix: &str) -> Vec<&'a str> {
    run.stdout.lines().filter_map(|line| Some(line.split_once(prefix)?.1)).collect()
}

#[test]
fn nvtx_gets_compact_names_and_structured_payloads_from_a_mock_that_needs_cargo() {
    let job = job(program);
    let mock = build_mock(&job);

    let run = job.run(&[("NVTX_INJECTION64_PATH", &mock)]);
    assert_eq!(calls(&run, "nvtx domain "), ["Iris"]);
    assert_eq!(calls(&run, "nvtx push send "), ["rank=0 grid_x=2 grid_y=1 grid_z=1"; 2]);
    assert_eq!(calls(&run, "nvtx push a#b "), [" rank=0"]);
    assert_eq!(calls(&run, "nvtx register send").len(), 1);
    assert_eq!(calls(&run, "nvtx push").len(), calls(&run, "nvtx pop").len());
    assert_eq!(calls(&run, "roctx"), [""; 0]);

    let run = job.run(&[("NVTX_INJECTION64_PATH", &mock), ("IRIS_TRACE_ANNOTATION_LEVEL", "1")]);
    let payload = calls(&run, "nvtx push send ")[0];
    assert_has(payload, "grid_z=1 op_name=observe::kernels::send source_file=");
    assert!(payload.ends_with(" layer=1,2"), "{payload}");
}

#[test]
fn roctx_gets_the_details_in_its_names_from_a_mock_that_needs_cargo() {
    let job = job(program);
    let mock = build_mock(&job);

    let run = job.run(&[("LD_PRELOAD", &mock)]);
    assert_eq!(calls(&run, "roctx push send"), [""; 2]);
    assert_eq!(calls(&run, "roctx push a_b"), [" "]);
    assert_eq!(calls(&run, "roctx push").len(), calls(&run, "roctx pop").len());
    assert_eq!(calls(&run, "nvtx"), [""; 0]);

    let run = job.run(&[("LD_PRELOAD", &mock), ("IRIS_TRACE_ANNOTATION_LEVEL", "1")]);
    let name = calls(&run, "roctx push send")[0];
    assert!(name.starts_with("#rank=0,grid=2x1x1,op_name=") && name.ends_with(",layer=1;2#"), "{name}");
}

#[test]
fn with_no_profiler_the_timeline_is_off() {
    let job = job(|| iris::init().map(|_| assert!(!iris::timeline::is_on())));
    job.run(&[("IRIS_TRACE_ANNOTATION_LEVEL", "1")]);
    let run = job.run(&[("NVTX_INJECTION64_PATH", "./absent.so")]);
    assert_has(run.texts("timeline")[0], "no NVTX ranges");
}
