//! Keeps the kernel cache within its size, by deleting the entries that were least recently used.
//!
//! An entry's modification time is the time of its last use. Processes need no lock: one that has opened an entry
//! can still read it after another has deleted it, and a missing entry is only a miss.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::MAGIC_OF_ANY_VERSION;
use crate::Target;

/// Listing a full cache takes longer than compiling a kernel. So a process lists the cache when it adds its first entry,
/// and again only after adding `limit / LISTINGS_PER_LIMIT` bytes or using up the free room that it found.
const LISTINGS_PER_LIMIT: u64 = 64;

struct StoredEntry {
    last_used: SystemTime,
    path: PathBuf,
    bytes: u64,
}

/// Makes room in `folder` for a new entry of `bytes`, which must be within `limit`.
pub(super) fn make_room(folder: &Path, bytes: u64, limit: u64) -> io::Result<()> {
    /// For each folder and limit, the bytes that this process may add before it lists the folder again.
    static ALLOWANCES: Mutex<BTreeMap<(PathBuf, u64), u64>> = Mutex::new(BTreeMap::new());

    let mut allowances = ALLOWANCES.lock();
    let allowance = allowances.entry((folder.into(), limit)).or_default();
    *allowance = match allowance.checked_sub(bytes) {
        Some(rest) => rest,
        None => evict(folder, limit - bytes)?.min(limit / LISTINGS_PER_LIMIT),
    };
    Ok(())
}

/// Deletes entries if they take more than `limit` bytes, and returns the room that is then left.
fn evict(folder: &Path, limit: u64) -> io::Result<u64> {
    let mut entries: Vec<_> = folder.read_dir()?.filter_map(|file| StoredEntry::of(&file.ok()?)).collect();
    let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    if total > limit {
        entries.sort_unstable_by_key(|entry| entry.last_used);
        for entry in entries {
            // Frees a little more than is needed, so that the next entries find room.
            if total <= limit - limit / LISTINGS_PER_LIMIT {
                break;
            }
            if entry.delete().is_ok() {
                total -= entry.bytes;
            }
        }
    }
    Ok(limit.saturating_sub(total))
}

impl StoredEntry {
    /// `None` unless `file` is a regular file with the name of an entry.
    fn of(file: &DirEntry) -> Option<Self> {
        let name = file.file_name();
        let (key, target) = name.to_str()?.split_once('.')?;
        blake3::Hash::from_hex(key).ok().and(target.parse::<Target>().ok())?;
        let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(Self { last_used: metadata.modified().ok()?, path: file.path(), bytes: metadata.len() })
    }

    /// Deletes the file if Iris wrote it. A foreign file, or one that another process has just deleted, is no error.
    fn delete(&self) -> io::Result<()> {
        let delete = || {
            let mut start = Vec::new();
            File::open(&self.path)?.take(MAGIC_OF_ANY_VERSION.len() as u64).read_to_end(&mut start)?;
            if start == MAGIC_OF_ANY_VERSION { fs::remove_file(&self.path) } else { Ok(()) }
        };
        delete().or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}
