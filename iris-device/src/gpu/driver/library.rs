//! Opens a vendor's library at run time, so that one program starts on machines with and without it.

use std::ffi::c_int;
use std::path::PathBuf;

use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

/// From glibc's dlfcn.h: succeed only if the library is loaded already.
const RTLD_NOLOAD: c_int = 4;

/// A shared library that is never unloaded.
#[derive(Clone, Copy)]
pub(in crate::gpu) struct Library(&'static unix::Library);

impl Library {
    /// The library that defines `symbol`: the copy that the process already has, or else the first of `files` that
    /// loads. Two copies of a GPU runtime would not share memory or streams. The error is the loader's own.
    pub fn open(symbol: &str, files: &[PathBuf]) -> Result<Self, String> {
        let keep = |library| Self(Box::leak(Box::new(library)));
        let process = keep(unix::Library::this());
        // SAFETY: the address is not used.
        if unsafe { process.function::<unsafe extern "C" fn()>(symbol) }.is_some() {
            return Ok(process);
        }
        // SAFETY: the initialisers of a vendor's library are meant to run in any process.
        let load = |file, flags| unsafe { unix::Library::open(Some(file), RTLD_LAZY | RTLD_LOCAL | flags) };
        if let Some(loaded) = files.iter().find_map(|file| load(file, RTLD_NOLOAD).ok()) {
            return Ok(keep(loaded));
        }
        let mut causes = Vec::new();
        for file in files {
            match load(file, 0) {
                Ok(library) => return Ok(keep(library)),
                Err(error) => causes.push((file, loader_text(&error))),
            }
        }
        // A file that is there and does not load says more than those that are absent.
        let is_absent = |(file, cause): &&(&PathBuf, String)| {
            cause.starts_with(&format!("{}: cannot open shared object file: No such file", file.display()))
        };
        let telling = causes.iter().find(|cause| !is_absent(cause)).or(causes.first());
        Err(telling.map(|(_, cause)| cause.clone()).unwrap_or_default())
    }

    /// The function of this name, if the library has it.
    ///
    /// # Safety
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.0.get::<F>(name) }.ok().map(|symbol| *symbol)
    }
}

fn loader_text(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
