//! Compiled kernels on disk, one file each.
//!
//! An entry is [`MAGIC`], a checksum of its key and of the rest, a line of JSON, and the code. The cache only saves
//! time: an entry that cannot be read is a miss, and one that cannot be written is dropped.

mod evict;

use std::fs::{DirBuilder, File, Metadata};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::process::{getegid, geteuid};

use crate::{Compiled, Error, Provenance, Result, Target};

/// Ends with the version of the format.
const MAGIC: &[u8] = b"iris-kernel 1\n";
const MAGIC_OF_ANY_VERSION: &[u8] = b"iris-kernel ";

/// The place of one kernel in a cache.
pub(crate) struct CacheEntry<'a> {
    folder: &'a Path,
    key: blake3::Hash,
    target: Target,
}

impl<'a> CacheEntry<'a> {
    /// `inputs` is everything that decides the code, apart from the target and the compiler itself.
    pub fn new(folder: &'a Path, target: Target, inputs: impl Hash) -> Result<Self> {
        check_private(folder)?;
        // Host code is tuned for the CPU model, and ranks on different machines may share a home folder.
        let model = (target == Target::HOST).then(|| std::arch::x86_64::__cpuid(1).eax);
        let mut bytes = KeyBytes(Vec::new());
        let sources = [iris_ir::SOURCE_HASH, env!("IRIS_SOURCE_HASH")];
        (sources, target, target.features(), model, inputs).hash(&mut bytes);
        Ok(Self { folder, key: blake3::hash(&bytes.0), target })
    }

    pub fn load(&self) -> Option<Compiled> {
        let mut file = File::open(self.path()).ok()?;
        // The file is checked too: the folder may once have been writable by others, or been swapped since its check.
        if other_writer(&file.metadata().ok()?).is_some() {
            return None;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (checksum, contents) = bytes.strip_prefix(MAGIC)?.split_first_chunk::<{ blake3::OUT_LEN }>()?;
        if self.checksum(contents) != *checksum {
            return None;
        }
        let (header, code) = contents.split_at(contents.iter().position(|&byte| byte == b'\n')? + 1);
        let header: Compiled = serde_json::from_slice(header).ok()?;
        // Marks the entry as used. This can fail in a read-only cache, but such a cache never evicts.
        let _ = file.set_modified(SystemTime::now());
        Some(Compiled { code: code.to_vec(), provenance: Provenance::Cache, ..header })
    }

    /// Writes the entry atomically, and evicts others to keep the cache within `limit` bytes.
    pub fn store(&self, compiled: &Compiled, limit: u64) -> io::Result<()> {
        let mut contents = serde_json::to_vec(compiled)?;
        contents.push(b'\n');
        contents.extend(&compiled.code);
        let bytes = [MAGIC, self.checksum(&contents).as_bytes(), &contents].concat();
        if bytes.len() as u64 > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // Checked first, so that nothing is evicted for an entry that cannot be written.
        iris_base::check_file_size(bytes.len() as u64)?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder)?;
        evict::make_room(self.folder, bytes.len() as u64, limit)?;
        iris_base::write_atomically(&self.path(), &bytes, 0o600)
    }

    fn path(&self) -> PathBuf {
        self.folder.join(format!("{}.{}", self.key.to_hex(), self.target))
    }

    fn checksum(&self, contents: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(self.key.as_bytes(), contents)
    }
}

/// Refuses a folder in which someone else could put code.
pub(crate) fn check_private(folder: &Path) -> Result<()> {
    match folder.metadata().ok().filter(Metadata::is_dir).as_ref().and_then(other_writer) {
        Some(cause) => Err(Error::CacheNotPrivate { path: folder.into(), cause }),
        None => Ok(()),
    }
}

/// Describes who can write the file apart from this user and root, if anyone can.
fn other_writer(file: &Metadata) -> Option<String> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    // Some systems give each user a private group, with a umask that lets that group write.
    let own_group = file.gid() == group && group == user && user != 0;
    if file.uid() != user && file.uid() != 0 {
        Some(format!("it belongs to user {}", file.uid()))
    } else if file.mode() & 0o002 != 0 {
        Some("it is writable by all users".into())
    } else if file.mode() & 0o020 != 0 && !own_group {
        Some(format!("it is writable by the members of group {}", file.gid()))
    } else {
        None
    }
}

/// Collects the bytes that `Hash` writes, because a cache key needs a stronger hash than `Hasher`'s 64 bits.
struct KeyBytes(Vec<u8>);

impl Hasher for KeyBytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the bytes are hashed by BLAKE3")
    }
}
