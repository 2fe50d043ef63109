//! Runs the toolchain's programs.

use std::io::{self, Read};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::thread;

use rustix::io::Errno;

/// Like [`Command::output`], but also works in a process that ignores SIGCHLD. Linux then discards the exit status, so
/// this reports success and the caller must check the output.
pub(super) fn output(command: &mut Command) -> io::Result<Output> {
    fn read(pipe: Option<impl Read>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        pipe.map(|mut pipe| pipe.read_to_end(&mut bytes)).transpose()?;
        Ok(bytes)
    }

    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdout, stderr) = thread::scope(|scope| {
        let stderr = scope.spawn(|| read(child.stderr.take()));
        (read(child.stdout.take()), stderr.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let status = match child.wait() {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::CHILD) => ExitStatus::default(),
        status => status?,
    };
    Ok(Output { status, stdout: stdout?, stderr: stderr? })
}
