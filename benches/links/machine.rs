//! Runs the cases on virtual GPUs. Each world gets a process, because a process chooses its driver and its GPUs once.

use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use iris::log::LevelFilter;
use iris::prelude::*;
use iris::{DeviceKind, Settings, run_ranks_with};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::cases::{Case, Family};
use crate::tracer::Tracer;

/// The virtual GPU's `Summary` of a case, which documents the fields, and the number of wrong elements.
#[derive(Deserialize, Serialize)]
pub struct Measurement {
    pub depth: Depth,
    pub link_bytes: u64,
    pub phased_link_bytes: u64,
    pub stored_bytes: u64,
    pub stalling_bytes: u64,
    pub matrix_flops: u64,
    pub crossings_before_product: Option<u32>,
    pub max_blocks: usize,
    #[serde(default)]
    pub wrong: usize,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Depth {
    pub launches: u32,
    pub system_fences: u32,
    pub crossings: u32,
}

impl Measurement {
    /// The share of the bytes stored to peers that held up a product.
    pub fn stalling_share(&self) -> f64 {
        self.stalling_bytes as f64 / self.stored_bytes.max(1) as f64
    }
}

/// Measures each family on its number of GPUs, with one process on each core.
pub fn measure(worlds: &[(Family, usize)], seed: u64) -> Result<Vec<Vec<Measurement>>> {
    let library = env::current_exe()?.with_file_name("libvirtual_gpu.so");
    if !library.exists() {
        return Err(format!("there is no {}: run this through `cargo bench`", library.display()).into());
    }
    let folder = tempfile::tempdir()?;
    std::os::unix::fs::symlink(library, folder.path().join("libcuda.so"))?;

    let mut outcomes: Vec<_> = worlds.iter().map(|_| Ok(Vec::new())).collect();
    let mut jobs: Vec<_> = worlds.iter().zip(&mut outcomes).collect();
    // The largest worlds take longest, so they go first.
    jobs.sort_by_key(|((_, gpus), _)| *gpus);
    let jobs = Mutex::new(jobs);
    let next = || jobs.lock().expect("no thread panics with the lock").pop();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZeroUsize::get) {
            scope.spawn(|| {
                while let Some((&(family, gpus), outcome)) = next() {
                    *outcome = measure_in_child(family, gpus, seed, folder.path());
                }
            });
        }
    });
    outcomes.into_iter().collect()
}

fn measure_in_child(family: Family, gpus: usize, seed: u64, drivers: &Path) -> Result<Vec<Measurement>> {
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let output = Command::new(env::current_exe()?)
        .args([format!("--family={family}"), format!("--world={gpus}")])
        .args(env::args_os().skip(1))
        .env(
            "LD_LIBRARY_PATH",
            env::join_paths([drivers.into()].into_iter().chain(env::split_paths(&others)))?,
        )
        .env("VIRTUAL_GPU_GPUS", gpus.to_string())
        .env("VIRTUAL_GPU_MULTIPROCESSORS", family.multiprocessors().to_string())
        .env("VIRTUAL_GPU_SEED", seed.to_string())
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err(format!("the {family} on {gpus} GPUs failed: {}", output.status).into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// The child's part: runs the cases with a thread for each rank, and prints their measurements as JSON.
pub fn measure_here(gpus: usize, cases: &[Case]) -> Result<()> {
    let tracer = Tracer::open()?;
    let largest = cases.iter().map(Case::bytes).max().unwrap_or(0);
    let settings = Settings::default().with_log_level(LevelFilter::ERROR);
    let settings =
        settings.with_env()?.with_device(DeviceKind::Cuda).with_heap_size((256 << 20) + 4 * largest);
    let ranks = run_ranks_with(settings, gpus, |ctx| {
        let group = ctx.world_group()?;
        let run = |(round, case): (usize, &Case)| run_case(ctx, &group, &tracer, case, round);
        cases.iter().enumerate().map(run).collect::<iris::Result<Vec<_>>>()
    })?;
    let measurement = |index: usize| {
        let wrong = ranks.iter().map(|outcomes| outcomes[index].0).sum();
        Ok(Measurement { wrong, ..serde_json::from_str(ranks[0][index].1.as_deref().unwrap_or_default())? })
    };
    let measurements = (0..cases.len()).map(measurement).collect::<Result<Vec<_>>>()?;
    Ok(serde_json::to_writer(std::io::stdout(), &measurements)?)
}

/// Gives this rank's wrong elements, and on rank 0 the summary of the trace.
fn run_case(
    ctx: &Context,
    group: &Group,
    tracer: &Tracer,
    case: &Case,
    round: usize,
) -> iris::Result<(usize, Option<String>)> {
    let (call, is_first) = (case.call(ctx)?, ctx.rank().index() == 0);
    call.prepare(round)?;
    ctx.barrier()?;
    is_first.then(|| tracer.start());
    ctx.barrier()?;
    call.queue(group)?;
    ctx.barrier()?;
    let summary = is_first.then(|| tracer.end());
    ctx.barrier()?;
    Ok((call.count_wrong(round)?, summary))
}
