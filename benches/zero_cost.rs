//! Counts the instructions of a launch while its hooks are off, and in a build that compiles them out. It needs
//! valgrind, and fails if a count exceeds its limit.
//!
//! `cargo bench --bench zero_cost`

use std::error::Error;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use iris::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LAUNCHES: u64 = 10_000;
/// The limit for one launch, including the kernel and the loop around the launch.
const MAX_INSTRUCTIONS: u64 = 400;
/// The limit for the hooks of one launch, while they are off.
const MAX_EXTRA_INSTRUCTIONS: u64 = 15;

/// Strings that only hooks contain. They are written backwards, so that this list does not add them to the binary.
const HOOK_STRINGS: [&str; 7] = [
    "hcnual::siri",
    "evitcelloc::siri",
    "paeh::siri",
    " fo stcafitra eht etorw",
    " ta selit gnidnes",
    "sehcnual gnitnuoc",
    "egnar derusaem",
];

#[iris_kernel]
fn send<const BLOCK: usize>(src: View<f32>, dst: Symmetric<f32>, peer: Rank) {
    let at = program_id() * BLOCK;
    debug!("sending tiles at {at}");
    put(src.tile::<BLOCK>(at), dst.tile::<BLOCK>(at), peer);
}

#[inline(never)]
fn launch(ctx: &Context, src: &Buffer<f32>, dst: &Buffer<f32>, peer: Rank) -> iris::Result<()> {
    send::launch::<16>(ctx, 1, src, dst, peer)
}

/// Callgrind counts only the instructions inside this function.
#[inline(never)]
#[unsafe(no_mangle)]
fn counted_launches(ctx: &Context, src: &Buffer<f32>, dst: &Buffer<f32>) -> iris::Result<()> {
    let peer = ctx.rank();
    for _ in 0..LAUNCHES {
        black_box(launch)(ctx, src, dst, peer)?;
    }
    Ok(())
}

fn workload() -> Result<()> {
    let ctx = iris::init()?;
    let _range = iris::timeline::range!(ctx, "measured range");
    ctx.debug(format_args!("counting launches"));
    let (src, dst) = (ctx.arange::<f32>(16)?, ctx.zeros::<f32>(16)?);
    launch(&ctx, &src, &dst, ctx.rank())?;
    black_box(counted_launches)(&ctx, &src, &dst)?;
    ctx.barrier()?;
    if dst.to_vec()? == src.to_vec()? { Ok(()) } else { Err("the put was wrong".into()) }
}

fn main() -> Result<()> {
    if env::args().any(|argument| argument == "--workload") {
        return workload();
    }
    // `cargo test --benches` runs this too, unoptimised.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let programs = [env::current_exe()?, build_without_hooks()?];
    let [with, without] = [instructions(&programs[0])?, instructions(&programs[1])?];
    let [kept, left] = [hook_strings(&programs[0])?, hook_strings(&programs[1])?];
    println!("{:20}{:>24}{:>16}", "hooks", "instructions a launch", "hook strings");
    println!("{:20}{with:>24}{:>16}", "off at run time", kept.len());
    println!("{:20}{without:>24}{:>16}", "compiled out", left.len());
    if kept.len() != HOOK_STRINGS.len() || !left.is_empty() {
        return Err(format!("expected all strings, then none, but found {kept:?}, then {left:?}").into());
    }
    if with > MAX_INSTRUCTIONS {
        return Err(format!("a launch takes over {MAX_INSTRUCTIONS} instructions").into());
    }
    if with > without + MAX_EXTRA_INSTRUCTIONS {
        return Err(
            format!("hooks that are off cost over {MAX_EXTRA_INSTRUCTIONS} instructions a launch").into()
        );
    }
    Ok(())
}

fn build_without_hooks() -> Result<PathBuf> {
    let output = Command::new(env!("CARGO"))
        .args(["bench", "--no-run", "--bench", "zero_cost", "--features", "tracing/max_level_off"])
        .args(["--message-format", "json-render-diagnostics"])
        .stderr(Stdio::inherit())
        .output()?;
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let mut builds = messages.flatten().filter(|message| message["target"]["name"] == "zero_cost");
    builds.find_map(|build| Some(build["executable"].as_str()?.into())).ok_or("the build failed".into())
}

fn instructions(program: &Path) -> Result<u64> {
    let profile = tempfile::NamedTempFile::new()?;
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--toggle-collect=counted_launches"])
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .args([program, Path::new("--workload")])
        .env_clear()
        .envs(env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"IRIS_")))
        .envs([("IRIS_DEVICE", "cpu"), ("IRIS_HEAP_SIZE", "16M"), ("IRIS_TIMEOUT", "10m")])
        .status()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    let text = fs::read_to_string(profile)?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals: ")).filter(|_| status.success());
    Ok(total.ok_or("the workload failed under callgrind")?.parse::<u64>()? / LAUNCHES)
}

fn hook_strings(program: &Path) -> Result<Vec<String>> {
    let bytes = fs::read(program)?;
    let text = String::from_utf8_lossy(&bytes);
    let strings = HOOK_STRINGS.iter().map(|string| black_box(string).chars().rev().collect::<String>());
    Ok(strings.filter(|string| text.contains(string)).collect())
}
