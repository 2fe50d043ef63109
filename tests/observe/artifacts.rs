//! Each stage of a kernel: in the log, in strings and in a folder.

use std::fs;
use std::path::PathBuf;

use iris::artifacts::{Artifact, capture};
use iris::prelude::*;

use crate::job::{DEVICES, Job, assert_has, job};
use crate::kernels::{send, send_to_next};

#[test]
fn artifacts_are_logged_on_every_device_and_on_a_cache_hit() {
    let job = job(|| {
        let ctx = iris::init()?;
        (0..2).try_for_each(|_| send_to_next::<f32>(&ctx, 100))
    });
    let logs = ("IRIS_LOGS", "ir_pre_fusion,ir_post_fusion,passes,llvm_ir,asm,+compile");
    for (device, outcome) in [("reference", None), ("cpu", Some("compiled")), ("cpu", Some("cache hit"))] {
        let cache = job.path("cache");
        let cache = ("IRIS_CACHE_DIR", cache.to_str().unwrap());
        let run = job.run(&[logs, cache, ("IRIS_DEVICE", device), ("IRIS_LOG_LEVEL", "off")]);
        let subject = "// send<T=f32, BLOCK=64> for host";
        let count = |artifact, start: &[&str]| {
            run.texts(artifact).windows(start.len()).filter(|w| *w == start).count()
        };
        assert_eq!(count("ir_pre_fusion", &["BEFORE FUSION", subject]), 1, "{}", run.stderr);
        assert_eq!(count("ir_post_fusion", &["AFTER FUSION", subject]), 1);
        assert_eq!((count("llvm_ir", &[subject]), count("asm", &[subject])), (1, 1));
        assert!(count("passes", &[subject]) > 2);
        outcome.inspect(|outcome| {
            assert_has(&run.stderr, &format!("{outcome}: send<T=f32, BLOCK=64> for host"))
        });
    }
    assert!(job.run(&[("IRIS_LOG_LEVEL", "trace")]).texts("asm").is_empty());
}

#[test]
fn tile_ir_on_the_reference_device_needs_no_llvm() {
    let job = job(|| send_to_next::<f32>(&iris::init()?, 100));
    let common = [("IRIS_DEVICE", "reference"), ("IRIS_LLVM", "/absent/libLLVM.so")];
    let run = job.run(&[&common[..], &[("IRIS_LOGS", "ir_post_fusion")]].concat());
    assert!(run.texts("ir_post_fusion").contains(&"AFTER FUSION"));
    let run = job.run(&[&common[..], &[("IRIS_LOGS", "asm")]].concat());
    assert_has(&run.texts("compile").concat(), "no artifacts of send<T=f32, BLOCK=64> for host: ");
}

#[iris::test(ranks = [2])]
fn capture_gives_each_artifact_of_one_rank_its_own_string(ctx: &Context) -> iris::Result<()> {
    let (src, dst) = (ctx.arange::<f32>(8)?, ctx.zeros::<f32>(8)?);
    let launch = || send::launch::<f32, 8>(ctx, 1, &src, &dst, ctx.next_rank());
    let [before, after] = capture(ctx, [Artifact::IrPreFusion, Artifact::IrPostFusion], launch)?;
    assert!(before.starts_with("BEFORE FUSION\n") && before.matches("FUSION").count() == 1, "{before}");
    assert!(after.starts_with("AFTER FUSION\n") && after.matches("FUSION").count() == 1, "{after}");
    assert!(!before.contains("fused") && after.contains("fused"));
    assert_has(&before, "kernels.rs");
    ctx.barrier()
}

#[test]
fn a_stage_that_cannot_be_captured_is_an_error() {
    let job = job(|| {
        let ctx = iris::init()?;
        capture(&ctx, [Artifact::Asm], || send_to_next::<f32>(&ctx, 100)).map(drop)
    });
    let run = job.fail(&[("IRIS_DEVICE", "reference"), ("IRIS_LLVM", "/absent/libLLVM.so")]);
    assert_has(&run.stderr, "cannot capture the artifacts of ");
    assert_has(&run.stderr, "/absent/libLLVM.so");
}

#[iris::test(ranks = [2])]
fn recompiles_names_what_changed(ctx: &Context) -> iris::Result<()> {
    let (floats, bytes) = (ctx.zeros::<f32>(8)?, ctx.zeros::<u8>(8)?);
    let [reasons] = capture(ctx, [Artifact::Recompiles], || {
        send::launch::<f32, 8>(ctx, 1, &floats, &floats, ctx.rank())?;
        send::launch::<f32, 8>(ctx, 2, &floats, &floats, ctx.rank())?;
        send::launch::<u8, 16>(ctx, 1, &bytes, &bytes, ctx.rank())?;
        send::launch::<f32, 32>(ctx, 1, &floats, &floats, ctx.rank())
    })?;
    assert!(reasons.starts_with("recompiling send (tests/observe/kernels.rs:"), "{reasons}");
    let reasons: Vec<_> = reasons.lines().map(|line| line.split_once("), ").unwrap().1).collect();
    assert_eq!(
        reasons,
        [
            "version 2: BLOCK changed from 8 to 16; T changed from f32 to u8",
            "version 3: BLOCK changed from 8 to 32"
        ]
    );
    ctx.barrier()
}

fn names_in(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn assert_complete_folder(job: &Job, own_target: &str) {
    let kernels = names_in(job.path("out"));
    let [send] = &kernels.iter().filter(|name| name.starts_with("send-f32-64-")).collect::<Vec<_>>()[..]
    else {
        panic!("{kernels:?}")
    };
    for (target, assembly, mark) in
        [(own_target, "asm.s", "ret"), ("sm_90", "asm.ptx", ".target sm_90"), ("gfx942", "asm.s", "s_endpgm")]
    {
        let folder = format!("out/{send}/{target}");
        assert_has(&job.read(&format!("{folder}/{assembly}")), mark);
        let metadata = job.json(&format!("{folder}/metadata.json"));
        assert_eq!(
            [&metadata["kernel"], &metadata["target"], &metadata["generics"]["T"]],
            ["send", target, "f32"]
        );
        assert_eq!([&metadata["version"], &metadata["grid"][0]], [1, 2]);
        assert!(metadata["shared_bytes"].is_u64());
        if target != "sm_90" {
            assert_eq!([metadata["registers"].is_u64(), metadata["spills"] == 0], [target == "gfx942"; 2]);
        }

        let mut files: Vec<_> =
            metadata["files"].as_array().unwrap().iter().map(|f| f.as_str().unwrap()).collect();
        assert!(files[0] == "ir_pre_fusion.txt" && files[1].starts_with("pass_01_"), "{files:?}");
        files.push("metadata.json");
        files.sort();
        assert_eq!(names_in(job.path(&folder)), files);
    }
}

const DUMP: [(&str, &str); 2] = [("IRIS_KERNEL_ARTIFACTS_DIR", "out"), ("IRIS_DUMP_TARGETS", "sm_90,gfx942")];

#[test]
fn the_folder_gets_every_stage_for_every_target() {
    let job = job(|| iris::run_ranks(3, |ctx| send_to_next::<f32>(ctx, 100)).map(drop));
    for (device, target) in DEVICES.into_iter().zip(["host", "host", "simt32"]) {
        job.run(&[DUMP[0], DUMP[1], ("IRIS_DEVICE", device)]);
        assert_complete_folder(&job, target);
        fs::remove_dir_all(job.path("out")).unwrap();
    }
}

#[test]
#[ignore = "needs ptxas"]
fn nvidia_registers_and_spills_come_from_ptxas_if_there_is_one() {
    let job = job(|| send_to_next::<f32>(&iris::init()?, 100));
    let metadata = |variables: &[_]| {
        job.run(&[&DUMP, variables].concat());
        let send = names_in(job.path("out")).into_iter().find(|name| name.starts_with("send-")).unwrap();
        job.json(&format!("out/{send}/sm_90/metadata.json"))
    };
    let with = metadata(&[]);
    assert!((4..=64).contains(&with["registers"].as_u64().unwrap()) && with["spills"] == 0, "{with}");
    let without = metadata(&[("PATH", "/nowhere")]);
    assert!(without["registers"].is_null() && without["spills"].is_null(), "{without}");
}

#[test]
fn processes_can_write_the_folder_at_once() {
    let job = job(|| send_to_next::<f32>(&iris::init()?, 100));
    job.launch(4, &[DUMP[0], DUMP[1], ("IRIS_DEVICE", "cpu")]).succeeded();
    assert_complete_folder(&job, "host");
}
