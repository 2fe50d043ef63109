//! `iris trace`: reads a timeline that `IRIS_TRACE` wrote.

mod read;
mod summary;

use std::io;
use std::path::PathBuf;

use super::Result;
use summary::Summary;

#[derive(clap::Subcommand)]
#[command(after_help = "\
Examples:
  IRIS_TRACE=run.json IRIS_TRACE_ANNOTATION_LEVEL=1 iris run -n 4 ./train
  iris trace summary run.json")]
pub enum Command {
    /// Show the bytes between each pair of ranks, the time spent waiting by source line, and the straggler
    Summary {
        /// A file written with IRIS_TRACE, best at IRIS_TRACE_ANNOTATION_LEVEL=1
        file: PathBuf,
    },
}

pub fn run(Command::Summary { file }: Command) -> Result {
    let mut summary = Summary::default();
    let ending = read::for_each_event(&file, &mut |event| summary.add(event))
        .map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
    Ok(summary.print(&mut io::stdout().lock(), ending)?)
}
