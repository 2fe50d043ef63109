//! Loads a shared library from its bytes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// A loaded library.
#[derive(Debug)]
pub(super) struct Library {
    handle: unix::Library,
    /// A debugger reads symbols and lines through this descriptor, so it stays open while there are plenty.
    _file: Option<File>,
}

impl Library {
    /// Without a `folder`, the library has no name in any file system.
    ///
    /// # Safety
    ///
    /// `code` is a library that Iris compiled.
    pub unsafe fn load(code: &[u8], folder: Option<&Path>) -> Result<Self> {
        // Without FMA instructions an `f64` kernel calls libm, which the executable may not have asked for.
        static LIBM: OnceLock<Option<unix::Library>> = OnceLock::new();
        // SAFETY: the system's libm is safe to initialise.
        LIBM.get_or_init(|| unsafe { unix::Library::open(Some("libm.so.6"), RTLD_NOW | RTLD_GLOBAL) }.ok());

        // SAFETY: kernels have no initialisers.
        let open =
            |path| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(load_error);
        if let Some(folder) = folder {
            let cannot_write =
                |error| Error::Load(format!("cannot write it to {}: {error}", folder.display()));
            return Ok(Self {
                handle: open(write_to_folder(code, folder).map_err(cannot_write)?)?,
                _file: None,
            });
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

/// Gives the file a path that no other has had: `dlopen` answers a path that it knows with the library it loaded
/// then, and descriptor numbers come round again. So the path spells a counter in `./` and `/`.
fn write_to_memory(code: &[u8]) -> io::Result<(File, String)> {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    super::check_file_size(code.len() as u64)?;
    let mut file = File::from(memfd_create("iris-kernel", MemfdFlags::CLOEXEC)?);
    file.write_all(code)?;
    let counter = format!("{:b}", LOADS.fetch_add(1, Ordering::Relaxed)).replace('0', "/").replace('1', "./");
    // To a debugger, `self` would be the debugger.
    let process = fs::read_link("/proc/self")?;
    let path = format!("/proc/{}/fd/{counter}{}", process.display(), file.as_raw_fd());
    Ok((file, path))
}

/// The name comes from the contents, so that ranks share one file and `dlopen` never mistakes one for another.
fn write_to_folder(code: &[u8], folder: &Path) -> io::Result<PathBuf> {
    let path = std::path::absolute(folder)?.join(format!("kernel-{:.16}.so", blake3::hash(code).to_hex()));
    if !fs::read(&path).is_ok_and(|known| known == code) {
        super::check_file_size(code.len() as u64)?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(code)?;
        file.persist(&path)?;
    }
    Ok(path)
}
