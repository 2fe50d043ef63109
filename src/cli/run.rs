//! `iris run`: starts a program once for each rank.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use iris::{Job, Settings};
use signal_hook::consts::SIGPIPE;
use signal_hook::iterator::Signals;

use super::Outcome;

pub const EXAMPLES: &str = "\
Examples:
  iris run -n 4 target/release/train --steps 100
  iris run -n 8 --grace 2m ./train     time for a checkpoint after SIGTERM
  IRIS_LOG_LEVEL=debug IRIS_LOG_RANKS=0 iris run -n 8 ./train";

#[derive(clap::Args)]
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

pub fn run(Args { ranks, grace, command }: Args) -> Outcome {
    job_with_grace(commands(ranks, &command), grace)
}

/// `command`, which must name a program, once for each rank.
pub fn commands(ranks: usize, command: &[OsString]) -> impl ExactSizeIterator<Item = Command> {
    (0..ranks).map(|rank| {
        let mut process = Command::new(&command[0]);
        process.args(&command[1..]);
        // The ranks have a process group of their own, which a read from the terminal would stop.
        if rank != 0 || io::stdin().is_terminal() {
            process.stdin(Stdio::null());
        }
        process
    })
}

/// Runs the ranks, and waits.
pub fn job(ranks: impl ExactSizeIterator<Item = Command>) -> Outcome {
    job_with_grace(ranks, None)
}

fn job_with_grace(ranks: impl ExactSizeIterator<Item = Command>, grace: Option<Duration>) -> Outcome {
    // A bad setting is reported once, not by every rank.
    iris::log::start(&Settings::from_env()?)?;
    // Any other signal that ends this process ends the ranks too.
    let mut signals = Signals::new(iris_world::Job::signals_to_forward())?;
    let mut job = Job::start(ranks)?;
    if let Some(grace) = grace {
        job = job.with_grace(grace);
    }
    let Err(failure) = job.wait(|| signals.pending().next()) else { return Ok(ExitCode::SUCCESS) };
    // A closed pipe is the reader's choice. With stderr closed, the status still tells.
    if failure.status.signal() != Some(SIGPIPE) {
        let _ = writeln!(io::stderr(), "error: {failure}");
    }
    Ok(ExitCode::from(failure.exit_code()))
}
