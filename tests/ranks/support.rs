//! Worlds of threads with test settings, and this test binary as a program for launchers to start.

use std::fmt::{Debug, Display};
use std::io::{BufRead, BufReader, Read};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use iris::log::LevelFilter;
use iris::{Context, Result, Settings};
use rustix::process::{Pid, Signal, kill_process};

/// How long a test waits for what should take a moment. It is well below the tests' deadline, so an error
/// that comes within it did not come from the deadline, and long enough for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Set in a process that is to play the rank's part of its test.
const AS_RANK: &str = "RANKS_TEST_AS_RANK";

pub fn settings() -> Settings {
    let settings = Settings::default().with_timeout(2 * PATIENCE).with_env().unwrap();
    settings.with_heap_size(4 << 20).with_log_level(LevelFilter::OFF)
}

pub fn run<T: Send>(world_size: usize, body: impl Fn(&Context) -> Result<T> + Sync) -> Result<Vec<T>> {
    iris::run_ranks_with(settings(), world_size, body)
}

#[track_caller]
pub fn assert_mentions(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn assert_refused(outcome: Result<impl Debug>, parts: &[&str]) {
    assert_mentions(outcome.unwrap_err(), parts);
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The calling test, as a program whose `main` is `rank_main`. In a process started from it, this runs that and exits.
pub fn program(rank_main: impl FnOnce() -> Result<()>) -> Program {
    if env::var_os(AS_RANK).is_some() {
        let outcome = rank_main().inspect_err(|error| say(format!("error: {error}")));
        process::exit(outcome.is_err().into());
    }
    let binary = env::current_exe().unwrap().into_os_string().into_string().unwrap();
    let test = thread::current().name().unwrap().to_owned();
    Program(
        [&binary, &test, "--exact", "--include-ignored", "--nocapture", "--quiet"].map(String::from).into(),
    )
}

/// Writes a line in one piece, so that ranks' lines do not mix.
pub fn say(line: impl Display) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}

/// A rank's `main` that checks that it can talk to all the others, and says so.
pub fn greet() -> Result<()> {
    let ctx = iris::init_with(settings())?;
    let numbers = ctx.arange::<u32>(3)?.to_vec()?;
    assert_eq!(numbers, [0, 1, 2]);
    say(format!("rank {} of {:?}", ctx.rank(), ctx.all_gather(ctx.rank().index())?));
    ctx.barrier()
}

pub fn iris_command() -> String {
    env::var("CARGO_BIN_EXE_iris").expect("cargo sets it for a test")
}

pub struct Program(Vec<String>);

impl Program {
    /// Started by the command `launcher`, which may be empty.
    pub fn under(&self, launcher: &[&str]) -> Command {
        let mut words = launcher.iter().copied().chain(self.0.iter().map(String::as_str));
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env(AS_RANK, "1");
        command
    }

    pub fn under_iris_run(&self, world_size: usize) -> Command {
        self.under(&[&iris_command(), "run", "-n", &world_size.to_string()])
    }

    /// One rank of the calling test's own job, with the variables that `iris run` would give it.
    pub fn rank(&self, rank: usize, world_size: usize) -> Command {
        let mut command = self.under(&[]);
        command.env("IRIS_RANK", rank.to_string()).env("IRIS_WORLD_SIZE", world_size.to_string());
        command.env("IRIS_JOB", job_name());
        command
    }
}

/// No other test, and no other run of this one, has the same.
pub fn job_name() -> String {
    format!("{} {}", process::id(), thread::current().name().unwrap())
}

/// A child process and its standard error. It is killed when dropped.
pub struct Running {
    child: Child,
    lines: Receiver<String>,
    output: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let lines = read_lines(child.stderr.take().unwrap());
        Self { child, lines, output: String::new() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// What follows `prefix` on the next line that starts with it.
    #[track_caller]
    pub fn read_after(&mut self, prefix: &str) -> String {
        loop {
            let Ok(line) = self.lines.recv_timeout(PATIENCE) else {
                panic!("no {prefix:?} in:\n{}", self.output)
            };
            self.output += &format!("{line}\n");
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.into();
            }
        }
    }

    #[track_caller]
    pub fn finish(mut self) -> (ExitStatus, String) {
        eventually("the process ends", || self.child.try_wait().unwrap().is_some());
        while let Ok(line) = self.lines.recv_timeout(PATIENCE) {
            self.output += &format!("{line}\n");
        }
        (self.child.wait().unwrap(), std::mem::take(&mut self.output))
    }

    /// Checks its exit code, and that its output holds each of `parts`.
    #[track_caller]
    pub fn expect(self, code: i32, parts: &[&str]) -> String {
        let (status, output) = self.finish();
        assert_eq!(status.code(), Some(code), "{status}:\n{output}");
        assert_mentions(&output, parts);
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read_lines(from: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(from).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    lines
}
