//! Loads a shared library from its bytes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// A loaded library.
#[derive(Debug)]
pub(super) struct Library {
    handle: unix::Library,
    /// A debugger reads symbols and lines through this descriptor. It stays open unless descriptors are running short.
    _file: Option<File>,
}

impl Library {
    /// Loads `code` from a file that it writes in `folder`, or from memory if there is no folder.
    ///
    /// # Safety
    ///
    /// `code` is a library that Iris compiled.
    pub unsafe fn load(code: &[u8], folder: Option<&Path>) -> Result<Self> {
        // On a CPU without FMA an `f64` kernel calls libm, which the executable may not link.
        static LIBM: OnceLock<Option<unix::Library>> = OnceLock::new();
        // SAFETY: the system's libm is safe to initialise.
        LIBM.get_or_init(|| unsafe { unix::Library::open(Some("libm.so.6"), RTLD_NOW | RTLD_GLOBAL) }.ok());

        // SAFETY: kernels have no initialisers.
        let open =
            |path| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(load_error);
        if let Some(folder) = folder {
            let failure = |error| Error::Load(format!("cannot write it to {}: {error}", folder.display()));
            let path = write_to_folder(code, folder).map_err(failure)?;
            return Ok(Self { handle: open(path)?, _file: None });
        }
        let (file, path) = write_to_memory(code).map_err(|error| Error::Load(error.to_string()))?;
        let plenty =
            getrlimit(Resource::Nofile).current.is_none_or(|limit| (file.as_raw_fd() as u64) < limit / 4);
        Ok(Self { handle: open(path.into())?, _file: plenty.then_some(file) })
    }

    /// The address of a function or a variable.
    pub fn symbol(&self, name: &str) -> Result<*mut std::ffi::c_void> {
        // SAFETY: any symbol's address is a pointer.
        unsafe { self.handle.get(name) }.map(|symbol| *symbol).map_err(load_error)
    }
}

fn load_error(error: libloading::Error) -> Error {
    Error::Load(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
}

/// Writes `code` to a memory file, and returns it with a path that this process has never used before.
///
/// `dlopen` returns the earlier library for a path that it has seen, and descriptor numbers are reused. So the path
/// includes a counter in binary, with `./` for one and `/` for zero.
fn write_to_memory(code: &[u8]) -> io::Result<(File, String)> {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    let mut file = iris_base::memory_file("iris-kernel", code.len() as u64)?;
    file.write_all(code)?;
    let counter = format!("{:b}", LOADS.fetch_add(1, Ordering::Relaxed)).replace('0', "/").replace('1', "./");
    // The path has the process id, because a debugger that opened `/proc/self` would find itself.
    let process = fs::read_link("/proc/self")?;
    let path = format!("/proc/{}/fd/{counter}{}", process.display(), file.as_raw_fd());
    Ok((file, path))
}

/// Names the file by a hash of `code`, so that ranks share one file and `dlopen` never confuses two kernels.
fn write_to_folder(code: &[u8], folder: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(folder)?.join(format!("kernel-{:.16}.so", blake3::hash(code).to_hex()));
    if !fs::read(&path).is_ok_and(|known| known == code) {
        fs::create_dir_all(folder)?;
        iris_base::write_atomically(&path, code, 0o600)?;
    }
    Ok(path)
}
