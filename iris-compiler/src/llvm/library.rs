//! Opens libLLVM and binds inkwell to it, once in a process.

use std::ffi::{c_uint, c_void};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::{error, fmt};

use libloading::Library;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};
use parking_lot::Mutex;

use super::LibraryFile;
use super::symbols::{NAMES, SLOTS};
use crate::error::MIN_LLVM_VERSION;
use crate::{Error, Result};

/// The version that a libLLVM reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct LlvmVersion {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl fmt::Display for LlvmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// Makes inkwell usable. If it fails, nothing is bound, and another library can be tried.
pub(crate) fn open(file: &LibraryFile) -> Result<LlvmVersion> {
    static BOUND: Mutex<Option<(LibraryFile, LlvmVersion)>> = Mutex::new(None);

    let path = &file.path;
    let unusable = |cause| Error::LlvmUnusable { path: path.into(), cause };
    let mut bound = BOUND.lock();
    if let Some((_, version)) = bound.as_ref().filter(|(open, _)| open.stamp == file.stamp) {
        return Ok(*version);
    }
    check_whole(path).map_err(unusable)?;
    if let Some((open, _)) = &*bound {
        return Err(unusable(format!("this process already uses {}", open.path.display())));
    }
    let version = bind(path).map_err(unusable)?;
    super::backend::initialize();
    *bound = Some((file.clone(), version));
    Ok(version)
}

pub(super) fn bind(path: &Path) -> Result<LlvmVersion, String> {
    // SAFETY: this runs the initialisers of a library that the user or the toolchain chose.
    let library = unsafe { Library::new(path) }
        .map_err(|error| error::Error::source(&error).unwrap_or(&error).to_string())?;
    // The library is never closed, because the slots point into it and LLVM registers exit handlers.
    let library = &*Box::leak(Box::new(library));

    let version = version_of(library).ok_or("it is not LLVM, or is older than version 16")?;
    if version.major < MIN_LLVM_VERSION {
        return Err(format!("it is version {version}, which is too old"));
    }
    // SAFETY: the address is only stored.
    let look_up = |name: &&'static str| unsafe { library.get(*name) }.map(|symbol| *symbol).or(Err(*name));
    let addresses: Vec<Result<*mut c_void, &str>> = NAMES.iter().map(look_up).collect();
    let mut missing = addresses.iter().filter_map(|address| address.err());
    if let Some(name) = missing.next() {
        return Err(match missing.count() {
            0 => format!("version {version} lacks {name}"),
            more => format!("version {version} lacks {name} and {more} other functions"),
        });
    }
    for (slot, address) in SLOTS.iter().zip(addresses.into_iter().flatten()) {
        slot.store(address, Ordering::Release);
    }
    Ok(version)
}

fn version_of(library: &Library) -> Option<LlvmVersion> {
    type GetVersion = extern "C" fn(&mut c_uint, &mut c_uint, &mut c_uint);
    // SAFETY: this is the signature in llvm-c/Core.h.
    let get_version = unsafe { library.get::<GetVersion>("LLVMGetVersion") }.ok()?;
    let mut version = LlvmVersion::default();
    get_version(&mut version.major, &mut version.minor, &mut version.patch);
    Some(version)
}

/// Refuses a truncated library. The loader would map it without complaint, and the process would later die of SIGBUS.
fn check_whole(path: &Path) -> Result<(), String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut magic = [0; 5];
    if file.read_exact_at(&mut magic, 0).is_err() || magic != *b"\x7fELF\x02" {
        return Err("it is not a 64-bit shared library (a libLLVM-*.so may be a linker script)".into());
    }
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    match end_of_segments(file) {
        Some(end) if end <= size => Ok(()),
        _ => Err(format!("it is truncated to {size} bytes")),
    }
}

/// The end of the last segment that an ELF file's program headers refer to, or `None` if the headers are cut short.
fn end_of_segments(file: File) -> Option<u64> {
    let data = &ReadCache::new(file);
    let segments = FileHeader64::parse(data).ok()?.program_headers(LittleEndian, data).ok()?;
    let ranges = segments.iter().map(|segment| segment.file_range(LittleEndian));
    Some(ranges.map(|(offset, size)| offset.saturating_add(size)).max().unwrap_or(0))
}
