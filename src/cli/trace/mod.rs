//! `iris trace`: reads the file that `IRIS_TRACE` names.

mod read;
mod summary;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use super::Outcome;
use summary::Summary;

pub const EXAMPLES: &str = "\
Examples:
  IRIS_TRACE=run.json IRIS_TRACE_ANNOTATION_LEVEL=1 iris run -n 4 ./train
  iris trace summary run.json";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the bytes between each pair of ranks, the time spent waiting by source line, and the straggler
    Summary {
        /// A file written with IRIS_TRACE, best at IRIS_TRACE_ANNOTATION_LEVEL=1
        file: PathBuf,
    },
}

pub fn run(args: Args) -> Outcome {
    let Command::Summary { file } = args.command;
    let mut summary = Summary::default();
    let ending = read::events(&file, &mut |event| summary.add(event))
        .map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
    summary.print(&mut io::stdout().lock(), ending)?;
    Ok(ExitCode::SUCCESS)
}
