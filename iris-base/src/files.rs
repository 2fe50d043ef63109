//! Writes files within the process's limit on a file's size, which also applies to files that exist only in memory.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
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

/// Replaces the file at `path`, so that a reader sees the old contents or all of the new ones.
///
/// The folder must exist. The new file has the permissions `mode`, less the umask.
pub fn write_atomically(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    check_file_size(bytes.len() as u64)?;
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

/// Creates a file of `bytes` zeros that exists only in memory. Its `name` shows only in /proc.
pub fn memory_file(name: &str, bytes: u64) -> io::Result<File> {
    check_file_size(bytes)?;
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    file.set_len(bytes)?;
    Ok(file)
}
