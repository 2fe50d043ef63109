//! Runs a program on hosts of its own.

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use iris::{Context, Result, Settings};

use crate::support::{Program, assert_mentions};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-multi-host");

/// A job that has not ended after this many seconds hangs.
const LIMIT: &str = "180";

/// The settings of the job's variables, with a small heap unless they name one.
pub fn settings() -> Settings {
    Settings::default().with_heap_size(64 << 20).with_env().unwrap()
}

pub fn init() -> Result<Context> {
    iris::init_with(settings())
}

/// Runs the calling test's `program` on `layout`, which may have the script's options after it. `variables`
/// are the arguments of `env`.
pub fn run(program: &Program, layout: &str, variables: &[&str]) -> Ended {
    let command = program.under(&[]);
    let own =
        command.get_envs().map(|(name, value)| format!("{}={}", name.display(), value.unwrap().display()));
    let words =
        [command.get_program()].into_iter().chain(command.get_args()).map(|word| word.display().to_string());
    let variables = variables.iter().map(|variable| variable.to_string());
    run_command(layout, ["env".into()].into_iter().chain(own).chain(variables).chain(words))
}

pub fn run_command(layout: &str, words: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Ended {
    // Ranks poll, so jobs that ran at once would only hold each other up.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", LIMIT, SCRIPT, "run"]).args(layout.split(' ')).args(words);
    let output = command.stdin(Stdio::null()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let code = output.status.code().filter(|&code| code != 137 || stderr.contains("signal 9"));
    Ended { code: code.unwrap_or_else(|| panic!("the job on {layout} hung:\n{stderr}")), stdout, stderr }
}

pub struct Ended {
    code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn succeeds(self, parts: &[&str]) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        assert_mentions(&self.stderr, parts);
        self
    }

    #[track_caller]
    pub fn fails(self, parts: &[&str]) -> Self {
        assert_ne!(self.code, 0, "{}", self.stderr);
        assert_mentions(&self.stderr, parts);
        self
    }
}
