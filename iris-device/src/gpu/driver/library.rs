//! Opens a vendor's library at run time, so that one program starts on machines with and without it.

use std::error::Error;
use std::path::PathBuf;

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

/// A shared library that is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct Library(&'static unix::Library);

impl Library {
    /// The library that defines `symbol`: the copy that the process already has, or else the first of `files` that
    /// loads. Two copies of a GPU runtime would not share memory or streams. The error is the loader's message.
    pub(super) fn open(symbol: &str, files: &[PathBuf]) -> Result<Self, String> {
        let keep = |library| Self(Box::leak(Box::new(library)));
        let process = keep(unix::Library::this());
        if process.has(symbol) {
            return Ok(process);
        }
        // SAFETY: the initialisers of a vendor's library are meant to run in any process.
        let load = |file, flags| unsafe { unix::Library::open(Some(file), RTLD_LAZY | RTLD_LOCAL | flags) };
        if let Some(loaded) = files.iter().find_map(|file| load(file, libc::RTLD_NOLOAD).ok()) {
            return Ok(keep(loaded));
        }
        let mut causes = Vec::new();
        for file in files {
            match load(file, 0) {
                Ok(library) => return Ok(keep(library)),
                Err(error) => causes.push((file, error.source().unwrap_or(&error).to_string())),
            }
        }
        // A file that exists and fails to load is a more useful error than one that is absent.
        let is_absent = |(file, cause): &(&PathBuf, String)| {
            cause.starts_with(&format!("{}: cannot open shared object file: No such file", file.display()))
        };
        Err(causes.into_iter().min_by_key(is_absent).map(|(_, cause)| cause).unwrap_or_default())
    }

    pub(super) fn has(self, function: &str) -> bool {
        // SAFETY: the address is not used.
        unsafe { self.function::<unsafe extern "C" fn()>(function) }.is_some()
    }

    /// The function of this name, if the library has it.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub(super) unsafe fn function<F: Copy>(self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }.ok().map(|symbol| *symbol)
    }
}
