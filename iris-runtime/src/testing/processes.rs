//! Runs a test's ranks as processes. Each rank runs the test binary again, with a filter for that one test.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{self, Command, Stdio};

use super::{Case, Outcome};
use crate::ranks::{Job, run_rank};
use crate::{Settings, WorldError, init_with, log};

/// Marks a process as one rank of a test.
const CHILD_VARIABLE: &str = "IRIS_TEST_CHILD";

/// A rank prints this when it has passed. Its exit code is no proof: a filter that matches no test also succeeds.
const PASSED: &str = "\nthis rank passed\n";

pub(super) fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

/// Runs one rank and exits the process, so that `#[should_panic]` applies only to the parent.
pub(super) fn run_as_child(case: &Case, settings: Settings) -> ! {
    match init_with(settings).and_then(|ctx| run_rank(&ctx, &case.body)) {
        Ok(()) => {
            print!("{PASSED}");
            process::exit(0)
        }
        Err(error) => {
            eprintln!("error: {error}");
            process::exit(1)
        }
    }
}

/// Starts the ranks, waits for them, and prints their output.
pub(super) fn run(case: &Case, settings: &Settings, world_size: usize) -> Outcome {
    log::start(settings).map_err(|error| error.to_string())?;
    let cannot_start = |error: io::Error| format!("cannot start the ranks: {error}");
    let outputs: Vec<File> =
        (0..world_size).map(|_| tempfile::tempfile()).collect::<Result<_, _>>().map_err(cannot_start)?;
    let commands: io::Result<Vec<_>> = outputs.iter().map(|output| command(case, output)).collect();
    let outcome =
        Job::start(commands.map_err(cannot_start)?).map_err(|error| error.to_string())?.wait(|| None);

    let mut unfinished = None;
    for (rank, output) in outputs.iter().enumerate() {
        let output =
            read_from_start(output).map_err(|error| format!("cannot read rank {rank}'s output: {error}"))?;
        // Printed here so that the test harness captures it.
        println!("---- rank {rank} ----{output}");
        unfinished = unfinished.or((!output.contains(PASSED)).then_some(rank));
    }
    outcome.map_err(|failure| match failure.cause {
        Some(WorldError::Failed { rank, cause }) if cause.contains('\n') => {
            format!("rank {rank} failed: {cause}")
        }
        _ => failure.to_string(),
    })?;
    unfinished.map_or(Ok(()), |rank| Err(format!("rank {rank} exited before the end of the test")))
}

fn command(case: &Case, output: &File) -> io::Result<Command> {
    // The test harness's names do not start with the crate's name.
    let path = format!("{}::{}", case.module, case.name);
    let name = path.split_once("::").map_or(path.as_str(), |(_, name)| name);
    let mut command = Command::new(std::env::current_exe()?);
    command.args([name, "--exact", "--include-ignored", "--nocapture", "--quiet"]).env(CHILD_VARIABLE, "1");
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
    Ok(command)
}

fn read_from_start(mut file: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
