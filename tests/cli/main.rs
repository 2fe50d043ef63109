//! The `iris` command's own behaviour, `iris info` and `iris dump`, as a user runs them.

mod bench;
mod bundle;
mod dump;
mod info;

use std::process::{Command, Output};
use std::{env, io};

fn iris(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO_BIN_EXE_iris").unwrap());
    command.args(arguments.split_whitespace());
    command
}

#[track_caller]
fn stdout_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success() && stderr.is_empty(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The command fails, without a panic or a signal, and says so once.
#[track_caller]
fn check_error(command: &mut Command, expected: &[&str]) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
    assert!(message.starts_with("error: ") && message.matches("error: ").count() == 1, "{message}");
    assert_mentions(&message, expected);
}

#[track_caller]
fn assert_mentions(text: &str, expected: &[&str]) {
    for part in expected {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn an_unknown_command_is_refused() {
    check_error(&mut iris("inf"), &["'inf'", "info"]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for arguments in ["info", "dump put", "--help", "completions bash"] {
        let (_, writer) = io::pipe().unwrap();
        assert_eq!(stdout_of(iris(arguments).stdout(writer)), "");
    }
    let (_, writer) = io::pipe().unwrap();
    let output = iris("run -n 2 yes").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(141), &b""[..]));
}

#[test]
fn a_full_disk_is_an_error() {
    check_error(iris("info").stdout(std::fs::File::create("/dev/full").unwrap()), &["No space left"]);
}

#[test]
fn each_command_has_examples_and_is_completed() {
    assert_mentions(&stdout_of(&mut iris("--help")), &["Examples:"]);
    let scripts = ["bash", "Zsh", "fish"].map(|shell| stdout_of(&mut iris(&format!("completions {shell}"))));
    for command in ["run", "bench", "info", "dump", "trace", "bundle", "completions"] {
        let help = stdout_of(&mut iris(&format!("{command} --help")));
        assert_mentions(help.split_once("Examples:").expect(&help).1, &[&format!("iris {command}")]);
        scripts.iter().for_each(|script| assert_mentions(script, &[command]));
    }
}

#[test]
fn a_timeline_of_a_released_format_is_summarised() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, include_bytes!("stored/timeline-1.json")).unwrap();
    assert_mentions(
        &stdout_of(iris("trace summary").arg(file.path())),
        &["2 ranks", "from 1         0      16"],
    );
}
