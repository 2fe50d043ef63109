//! `iris bundle`: compiles a program's kernels ahead of time.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use bytesize::ByteSize;
use iris::{DeviceKind, Settings};
use iris_compiler::{Bundle, Target};
use iris_device::BundleRequest;

use super::Result;
use super::run::{rank_commands, run_job};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris bundle --target sm_90 -n 2 target/release/train --steps 1
  iris bundle --target x86-64-v3,gfx942 -o train.iris target/release/train
  IRIS_BUNDLE=kernels.iris iris run -n 8 ./train      # where there is no Rust")]
pub struct Args {
    /// What to compile for: sm_90, gfx942, x86-64-v3, or others that `iris info` lists. This machine need not have that device
    #[arg(long, required = true, value_delimiter = ',', value_hint = clap::ValueHint::Other)]
    target: Vec<Target>,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "kernels.iris")]
    output: PathBuf,
    /// Keep the kernels that the file already has
    #[arg(long)]
    append: bool,
    /// Also compile each kernel with its debug and trace lines, and for the level 1 timeline
    #[arg(long)]
    all_logs: bool,
    /// The number of ranks to run the program on
    #[arg(short = 'n', long, value_name = "N", default_value = "2")]
    ranks: usize,
    /// The program, and its arguments. It is run once for each target
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let unwritable = |error: io::Error| format!("cannot write {}: {error}", args.output.display());
    // Reading fails if the file is not a bundle, so no other file is overwritten. Check now too, as the run may be long.
    let read_existing = || args.output.exists().then(|| Bundle::read(&args.output)).transpose();
    read_existing()?;
    let parent = Bundle::destination(&args.output).map_err(unwritable)?.with_file_name("");
    let compiler = Settings::from_env()?.compiler();

    let (mut recorded, mut summary) = (Bundle::default(), Vec::new());
    for &target in &args.target {
        let folder =
            tempfile::Builder::new().prefix(".iris-bundle").tempdir_in(&parent).map_err(unwritable)?;
        let request = BundleRequest {
            folder: folder.path().into(),
            target,
            compiler: compiler.clone(),
            all_logs: args.all_logs,
        };
        let (name, value) = request.variable()?;
        let ranks = rank_commands(args.ranks, &args.command).map(|mut rank| {
            rank.env(name, &value).env_remove("IRIS_BUNDLE");
            // For a CPU target the program may use its buffers as host memory, so it must not run on a GPU.
            rank.envs((!DeviceKind::of(target).is_gpu()).then_some(("IRIS_DEVICE", "cpu")));
            rank
        });
        let status = run_job(ranks, None)?;
        if status != ExitCode::SUCCESS {
            return Ok(status);
        }
        let kernels = request.collect()?;
        let (count, bytes) =
            kernels.listings().fold((0, 0), |(count, bytes), it| (count + 1, bytes + it.bytes));
        if count == 0 {
            Err(format!("{} launched no kernel, so there is nothing to bundle", args.command[0].display()))?;
        }
        summary.push(format!("{count} for {target} ({})", ByteSize(bytes as u64)));
        recorded.merge(kernels);
    }
    let mut bundle = read_existing()?.filter(|_| args.append).unwrap_or_default();
    bundle.merge(recorded);
    bundle.write(&args.output)?;
    writeln!(io::stdout(), "Kernels written to {}: {}", args.output.display(), summary.join(", "))?;
    Ok(ExitCode::SUCCESS)
}
