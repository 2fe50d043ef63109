//! `iris run`: starts a program once for each rank.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use iris::{Job, Settings};
use signal_hook::consts::SIGPIPE;
use signal_hook::iterator::Signals;

use super::Result;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  iris run -n 4 target/release/train --steps 100
  iris run -n 8 --grace 2m ./train     time for a checkpoint after SIGTERM
  IRIS_LOG_LEVEL=debug IRIS_LOG_RANKS=0 iris run -n 8 ./train")]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// How long the ranks have to end after SIGTERM, SIGHUP or Ctrl-C, before they are killed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = iris::settings::parse_time)]
    grace: Option<Duration>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(Args { ranks, grace, command }: Args) -> Result<ExitCode> {
    run_job(rank_commands(ranks, &command), grace)
}

/// One command for each rank. `command` is the program, followed by its arguments.
pub fn rank_commands(ranks: usize, command: &[OsString]) -> impl ExactSizeIterator<Item = Command> {
    (0..ranks).map(|rank| {
        let mut process = Command::new(&command[0]);
        process.args(&command[1..]);
        // The ranks are in a background process group, so reading from the terminal would stop them.
        if rank != 0 || io::stdin().is_terminal() {
            process.stdin(Stdio::null());
        }
        process
    })
}

/// Starts the ranks, waits for them, and returns the exit status of the first that failed.
pub fn run_job(ranks: impl ExactSizeIterator<Item = Command>, grace: Option<Duration>) -> Result<ExitCode> {
    // Read the settings here, so that a bad one is reported once and not by every rank.
    iris::log::start(&Settings::from_env()?)?;
    // Other signals need no handler: if one kills this process, the ranks die with it.
    let mut signals = Signals::new(iris_world::Job::signals_to_forward())?;
    let mut job = Job::start(ranks)?;
    if let Some(grace) = grace {
        job = job.with_grace(grace);
    }
    let Err(failure) = job.wait(|| signals.pending().next()) else { return Ok(ExitCode::SUCCESS) };
    // A closed pipe only means that the reader has stopped, so it gets no message.
    if failure.status.signal() != Some(SIGPIPE) {
        let _ = writeln!(io::stderr(), "error: {failure}");
    }
    Ok(ExitCode::from(failure.exit_code()))
}
