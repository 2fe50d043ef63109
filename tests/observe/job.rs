//! Runs part of a test in a process of its own, since logs and the timeline belong to a process.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fs, process, thread};

use serde_json::Value;
use tempfile::TempDir;

const IS_CHILD: &str = "OBSERVE_TEST_CHILD";
const INHERITED: [&str; 4] = ["IRIS_DEVICE", "IRIS_LLVM", "IRIS_LLD", "IRIS_CACHE_DIR"];

/// The devices that need no GPU.
pub const DEVICES: [&str; 3] = ["reference", "cpu", "simt"];

/// A program, and the folder that it runs in.
pub struct Job {
    folder: TempDir,
}

/// This must be the first call of its test, because the child process runs the test again up to this call.
pub fn job(program: impl FnOnce() -> iris::Result<()>) -> Job {
    if env::var_os(IS_CHILD).is_some() {
        program().unwrap();
        process::exit(0);
    }
    Job { folder: tempfile::tempdir().unwrap() }
}

pub type Variables<'a> = &'a [(&'a str, &'a str)];

impl Job {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs the program, which must succeed.
    pub fn run(&self, variables: Variables<'_>) -> Run {
        Run::of(&mut self.command(None, variables)).succeeded()
    }

    /// Runs the program, which must fail.
    pub fn fail(&self, variables: Variables<'_>) -> Run {
        let run = Run::of(&mut self.command(None, variables));
        assert!(!run.status.success(), "{}", run.stderr);
        run
    }

    /// Runs the program under `iris run`.
    pub fn launch(&self, ranks: usize, variables: Variables<'_>) -> Run {
        Run::of(&mut self.command(Some(ranks), variables))
    }

    /// Runs the `iris` command in the job's folder.
    pub fn iris(&self, args: &[&str]) -> Run {
        Run::of(self.isolate(Command::new(iris_command()), &[]).args(args))
    }

    pub fn command(&self, ranks: Option<usize>, variables: Variables<'_>) -> Command {
        let tests = env::current_exe().unwrap();
        let mut command = Command::new(if ranks.is_some() { iris_command() } else { tests.clone() });
        if let Some(ranks) = ranks {
            command.args(["run", "-n", &ranks.to_string()]).arg(tests);
        }
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
        self.isolate(command, variables)
    }

    fn isolate(&self, mut command: Command, variables: Variables<'_>) -> Command {
        let is_foreign = |name: &OsStr| {
            name.to_str().is_some_and(|name| name.starts_with("IRIS_") && !INHERITED.contains(&name))
        };
        for (name, _) in env::vars_os().filter(|(name, _)| is_foreign(name)) {
            command.env_remove(name);
        }
        command.env(IS_CHILD, "1").env("IRIS_HEAP_SIZE", "32M").envs(variables.iter().copied());
        command.current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }
}

fn iris_command() -> PathBuf {
    env::var_os("CARGO_BIN_EXE_iris").expect("cargo sets CARGO_BIN_EXE_iris").into()
}

pub struct Run {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// `14:03:07 INFO  [Iris] [2/4] [heap] text`
#[derive(Debug)]
pub struct Line<'a> {
    pub level: &'a str,
    pub rank: &'a str,
    /// Empty on the application's lines.
    pub module: &'a str,
    pub text: &'a str,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status, stdout, stderr }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self
    }

    /// All of stderr, which must be nothing but well-formed lines.
    pub fn lines(&self) -> Vec<Line<'_>> {
        parse_lines(&self.stderr)
    }

    /// The text of one module's lines.
    pub fn texts(&self, module: &str) -> Vec<&str> {
        self.lines().iter().filter(|line| line.module == module).map(|line| line.text).collect()
    }
}

pub fn parse_lines(log: &str) -> Vec<Line<'_>> {
    log.lines().map(|line| parse_line(line).unwrap_or_else(|| panic!("malformed: {line:?}"))).collect()
}

fn parse_line(line: &str) -> Option<Line<'_>> {
    let (time, rest) = line.split_at_checked(9)?;
    let (level, rest) = rest.split_at_checked(5)?;
    let (rank, rest) = rest.strip_prefix(" [Iris] [")?.split_once("] ")?;
    let (module, text) = rest.strip_prefix('[').and_then(|rest| rest.split_once("] ")).unwrap_or(("", rest));
    let is_time = time.replace(|c: char| c.is_ascii_digit(), "0") == "00:00:00 ";
    is_time.then_some(Line { level: level.trim_end(), rank, module, text })
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
