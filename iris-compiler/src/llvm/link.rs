//! Turns an object file into a shared library, which is also what an AMD code object is.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::locate::toolchain;
use super::process;
use crate::{Error, Result};

/// The linker, which is expected to be LLD.
pub(crate) struct Linker {
    pub path: PathBuf,
}

impl Linker {
    /// The linker that the user named, or else the Rust toolchain's.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let not_found = |cause| Error::Linker { cause: format!("cannot find rust-lld: {cause}") };
        let path = match named {
            Some(path) => path,
            None => &toolchain().map_err(not_found)?.linker,
        };
        Ok(Self { path: path.into() })
    }

    /// Links by way of standard input and output, so that no temporary file is left behind.
    pub fn link(&self, object: &[u8]) -> Result<Vec<u8>> {
        let arguments = ["-shared", "--threads=1", "--eh-frame-hdr", "-o", "-", "/proc/self/fd/0"];
        let library = self.run(&arguments, object)?;
        if library.starts_with(b"\x7fELF") { Ok(library) } else { Err(self.error("wrote no library")) }
    }

    pub fn version(&self) -> Result<String> {
        let banner = self.run(&["--version"], &[])?;
        let banner = String::from_utf8_lossy(&banner);
        let version = banner.split_whitespace().skip_while(|&word| word != "LLD").nth(1);
        version.map(String::from).ok_or_else(|| self.error("is not LLD"))
    }

    fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.path);
        command.args(["-flavor", "gnu"]).args(arguments);
        let output = iris_base::memory_file("iris-object", input.len() as u64).and_then(|mut stdin| {
            stdin.write_all(input)?;
            process::output(command.stdin(stdin))
        });
        let output = output.map_err(|error| self.error(&format!("cannot run: {error}")))?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(self.error(format!("ended with {} {}", output.status, complaint).trim_end()));
        }
        Ok(output.stdout)
    }

    fn error(&self, what: &str) -> Error {
        Error::Linker { cause: format!("{} {what}", self.path.display()) }
    }
}
