//! Finds libLLVM and the linker, without opening or running either.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::{Error, Result, Target};

/// A file that is expected to be libLLVM, but has not been opened.
#[derive(Clone, Debug)]
pub(crate) struct LibraryFile {
    /// Absolute, so that the dynamic loader does not search for it.
    pub path: PathBuf,
    /// The size and the time of the last change: enough to tell libraries apart, and to notice an upgrade.
    pub stamp: (u64, i64, i64),
}

impl LibraryFile {
    /// The library that the user named, or else the Rust toolchain's.
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let path = match named {
            Some(path) => path,
            None => &toolchain().map_err(|cause| Error::LlvmNotFound { cause: cause.into() })?.library,
        };
        let unusable = |cause: String| Error::LlvmUnusable { path: path.into(), cause };
        let metadata = path.metadata().map_err(|error| unusable(error.to_string()))?;
        if !metadata.is_file() {
            return Err(unusable("it is not a file".into()));
        }
        let path = std::path::absolute(path).map_err(|error| unusable(error.to_string()))?;
        Ok(Self { path, stamp: (metadata.len(), metadata.mtime(), metadata.mtime_nsec()) })
    }
}

pub(super) struct Toolchain {
    library: PathBuf,
    pub linker: PathBuf,
}

/// The toolchain that built this program, if it is still installed, and otherwise the one on `PATH`. The first is
/// preferred because finding it needs no run of rustc.
pub(super) fn toolchain() -> Result<&'static Toolchain, &'static str> {
    static FOUND: OnceLock<Result<Toolchain, String>> = OnceLock::new();
    let search = || Toolchain::at(Path::new(env!("IRIS_BUILD_SYSROOT"))).or_else(|_| Toolchain::on_path());
    FOUND.get_or_init(search).as_ref().map_err(String::as_str)
}

impl Toolchain {
    fn on_path() -> Result<Self, String> {
        match super::process::output(Command::new("rustc").args(["--print", "sysroot"])) {
            Ok(output) if output.status.success() => {
                Self::at(Path::new(String::from_utf8_lossy(&output.stdout).trim_end()))
            }
            Ok(output) => Err(format!("`rustc --print sysroot` ended with {}", output.status)),
            Err(error) => Err(format!("cannot run rustc: {error}")),
        }
    }

    fn at(sysroot: &Path) -> Result<Self, String> {
        let folder = sysroot.join("lib");
        // Only `libLLVM.so.*` is the library. The `libLLVM-*.so` in the same folder is a linker script.
        let library = (folder.read_dir().into_iter().flatten().flatten())
            .find(|entry| entry.file_name().as_encoded_bytes().starts_with(b"libLLVM.so."))
            .ok_or_else(|| format!("{} has no libLLVM.so.*", folder.display()))?;
        let linker = folder.join("rustlib").join(Target::HOST.triple()).join("bin/rust-lld");
        Ok(Self { library: library.path(), linker })
    }
}
