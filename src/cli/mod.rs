//! The command line. Each subcommand is a module with its `Args` and a `run`.
//!
//! Subcommands print with `writeln!(..)?` and never with `println!`, which would panic on a closed pipe.

mod bench;
mod bundle;
mod completions;
mod dtype;
mod dump;
mod info;
mod run;
mod trace;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// An error is only ever printed, as one message for the user.
type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Tile kernels in Rust that read and write other GPUs' memory
#[derive(Parser)]
#[command(
    name = "iris",
    version,
    after_help = "\
Examples:
  iris info                        what this machine can do
  iris run -n 4 ./program          start four ranks
  iris bench all_reduce -n 2       time and check a collective
  iris dump put --target sm_90     read a kernel's PTX

`iris help COMMAND` has more. Settings are variables such as IRIS_DEVICE and IRIS_LOG_LEVEL; `iris info` lists them."
)]
enum Command {
    /// Start a program once for each rank; the first failure ends them all, and is the exit status
    Run(run::Args),
    /// Time an operation beside its baseline, and check its result
    Bench(bench::Args),
    /// Show the devices, LLVM, the kernel cache, the settings and the build's features
    Info(info::Args),
    /// Print a library kernel at one stage of its compilation; it needs no GPU
    Dump(dump::Args),
    /// Read a timeline that IRIS_TRACE wrote
    #[command(subcommand)]
    Trace(trace::Command),
    /// Compile a program's kernels ahead of time, for machines with no Rust and no LLVM
    Bundle(bundle::Args),
    /// Print a script that completes this command's words in a shell
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let success = |()| ExitCode::SUCCESS;
    let status = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Info(_) => info::run().map(success),
        Command::Dump(args) => dump::run(args).map(success),
        Command::Trace(command) => trace::run(command).map(success),
        Command::Bundle(args) => bundle::run(args),
        Command::Completions(args) => completions::run(args).map(success),
    };
    ignore_closed_pipe(status).unwrap_or_else(|error| {
        // If stderr is closed too, only the exit status can report the failure.
        let _ = writeln!(io::stderr(), "error: {error}");
        ExitCode::FAILURE
    })
}

/// Turns a closed pipe into success: a reader such as `head` may stop early.
fn ignore_closed_pipe(status: Result<ExitCode>) -> Result<ExitCode> {
    status.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(ExitCode::SUCCESS),
        _ => Err(error),
    })
}
