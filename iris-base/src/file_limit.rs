//! The process's limit on the size of a file, which also applies to the files that exist only in memory.

use std::io;

use rustix::process::{Resource, getrlimit};

/// Fails, and names the limit, where growing a file to `bytes` would kill the process with SIGXFSZ.
pub fn check_file_size(bytes: u64) -> io::Result<()> {
    let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| bytes > limit) else {
        return Ok(());
    };
    let (needed, limit) = (bytes.div_ceil(1024), limit / 1024);
    let cause = format!(
        "it takes a file of {needed} KiB, and `ulimit -f` allows only {limit} KiB, in memory as on disk"
    );
    Err(io::Error::new(io::ErrorKind::FileTooLarge, cause))
}
