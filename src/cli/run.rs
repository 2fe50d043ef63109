//! `iris run`: starts a program once for each rank.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};

use iris::{Job, Settings};
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::Signals;

use super::Outcome;

pub const EXAMPLES: &str = "\
Examples:
  iris run -n 4 target/release/train --steps 100
  IRIS_LOG_LEVEL=debug IRIS_LOG_RANKS=0 iris run -n 8 ./train";

#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(Args { ranks, command }: Args) -> Outcome {
    job(commands(ranks, &command))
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
    // A bad setting is reported once, not by every rank.
    iris::log::start(&Settings::from_env()?)?;
    // Any other signal that ends this process ends the ranks too, and `nohup` keeps its meaning.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let job = Job::start(ranks)?;
    let Err(failure) = job.wait(|| signals.pending().next()) else { return Ok(ExitCode::SUCCESS) };
    // A closed pipe is the reader's choice. With stderr closed, the status still tells.
    if failure.status.signal() != Some(SIGPIPE) {
        let _ = writeln!(io::stderr(), "error: {failure}");
    }
    Ok(ExitCode::from(failure.exit_code()))
}
