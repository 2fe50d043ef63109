//! Kernels compiled ahead of time, in one file, for machines with no LLVM.
//!
//! The file is the line `iris-bundle 1`, a BLAKE3 hash of the rest, one line of JSON that lists the kernels, and their
//! code in that order. Unlike the cache it is the user's data: a damaged one is an error, and every version that has
//! been released must stay readable.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::ir::Kernel;
use crate::{Compiled, CpuLevel, Error, Provenance, Result, Target, abi};

const MAGIC: &str = "iris-bundle ";
const VERSION: u32 = 1;

/// The longest chain of symbolic links that is followed. It is Linux's limit.
const MAX_LINKS: usize = 40;

/// Compiled kernels, keyed by a [digest](Self::digest) of their IR. A kernel is still found after its source lines
/// move, or when the program is built on another machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bundle {
    /// By digest and target.
    kernels: BTreeMap<(String, String), (Listing, Vec<u8>)>,
}

/// One kernel in the index of a bundle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// The kernel with its generic arguments, for people.
    pub title: String,
    /// The target's name. It is text, so that a bundle with a target that this release does not know is still readable.
    pub target: String,
    /// The length of the code.
    pub bytes: usize,
    digest: String,
    /// The CPU features that the code needs. The name `host` does not say which they are.
    cpu_features: Vec<String>,
    abi: u32,
    entry: String,
    fingerprint: u64,
    threads: u32,
    scratch_bytes: usize,
    shared_bytes: usize,
}

impl Bundle {
    /// Reads and checks a whole file.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path).map_err(|cause| failure("read", path, cause))
    }

    fn parse(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let (mut file, mut first) = (BufReader::new(File::open(path)?), Vec::new());
        file.by_ref().take(32).read_until(b'\n', &mut first)?;
        let first = String::from_utf8_lossy(&first);
        match first.strip_prefix(MAGIC).and_then(|version| version.trim_end().parse::<u32>().ok()) {
            Some(VERSION) => {}
            Some(other) => {
                Err(format!("its format is version {other}, and this Iris reads {VERSION}; upgrade Iris"))?
            }
            None => Err("it is not a file that `iris bundle` made")?,
        }
        let mut rest = Vec::new();
        file.read_to_end(&mut rest)?;
        let damaged = "it is truncated or altered; copy it again";
        let (checksum, mut contents) = rest.split_first_chunk::<{ blake3::OUT_LEN }>().ok_or(damaged)?;
        if blake3::hash(contents) != *checksum {
            Err(damaged)?;
        }
        let mut index = String::new();
        contents.read_line(&mut index)?;
        let mut bundle = Self::default();
        for listing in serde_json::from_str::<Vec<Listing>>(&index)? {
            let code = contents.split_off(..listing.bytes).ok_or(damaged)?;
            bundle.insert(listing, code.to_vec());
        }
        Ok(bundle)
    }

    /// The absolute path of the file that [`write`](Self::write) replaces or makes: `path`, with symbolic links
    /// followed.
    pub fn destination(path: &Path) -> io::Result<PathBuf> {
        // `canonicalize` would refuse a link to a file that is yet to be made.
        let mut path = std::path::absolute(path)?;
        for _ in 0..MAX_LINKS {
            let Ok(target) = path.read_link() else { return Ok(path) };
            path.set_file_name(target);
        }
        Err(rustix::io::Errno::LOOP.into())
    }

    /// Replaces the file atomically. The file keeps its permissions, and a symbolic link to it stays a link.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || -> io::Result<()> {
            let mut contents = serde_json::to_vec(&self.listings().collect::<Vec<_>>())?;
            contents.push(b'\n');
            self.kernels.values().for_each(|(_, code)| contents.extend(code));
            let path = Self::destination(path)?;
            let header = format!("{MAGIC}{VERSION}\n");
            let bytes = [header.as_bytes(), blake3::hash(&contents).as_bytes(), &contents].concat();
            let old = path.metadata().ok().map(|old| old.permissions());
            iris_base::write_atomically(&path, &bytes, old.as_ref().map_or(0o644, PermissionsExt::mode))?;
            // The umask may have taken some of the old permissions away.
            old.map_or(Ok(()), |old| fs::set_permissions(&path, old))
        };
        write().map_err(|cause| failure("write", path, cause))
    }

    /// Adds `compiled`, which must be the code of `kernel`.
    pub fn add(&mut self, kernel: &Kernel, compiled: Compiled) {
        let Compiled { target, code, entry, fingerprint, threads, scratch_bytes, shared_bytes, .. } =
            compiled;
        let features = target.cpu_level().into_iter().flat_map(CpuLevel::features);
        let listing = Listing {
            title: kernel.title(),
            target: target.name().into(),
            bytes: code.len(),
            digest: Self::digest(kernel),
            cpu_features: features.map(Into::into).collect(),
            abi: abi::VERSION,
            entry,
            fingerprint,
            threads,
            scratch_bytes,
            shared_bytes,
        };
        self.insert(listing, code);
    }

    /// Adds the kernels of `other`, in place of any that both have.
    pub fn merge(&mut self, other: Self) {
        self.kernels.extend(other.kernels);
    }

    fn insert(&mut self, listing: Listing, code: Vec<u8>) {
        self.kernels.insert((listing.digest.clone(), listing.target.clone()), (listing, code));
    }

    /// Every kernel, once for each of its targets.
    pub fn listings(&self) -> impl Iterator<Item = &Listing> {
        self.kernels.values().map(|(listing, _)| listing)
    }

    /// The best code for `kernel` that a device whose own target is `device` can run.
    pub fn find(&self, kernel: &Kernel, device: Target) -> Option<Compiled> {
        let digest = Self::digest(kernel);
        substitutes(device).into_iter().find_map(|target| {
            let (listing, code) = self.kernels.get(&(digest.clone(), target.name().into()))?;
            let &Listing { ref entry, fingerprint, threads, scratch_bytes, shared_bytes, .. } = listing;
            let runs =
                listing.abi == abi::VERSION && listing.cpu_features.iter().all(|it| CpuLevel::Host.has(it));
            let compiled = runs.then(|| Compiled {
                target,
                code: code.clone(),
                entry: entry.clone(),
                fingerprint,
                threads,
                scratch_bytes,
                shared_bytes,
                provenance: Provenance::Bundle,
            });
            compiled.filter(|it| target == device || !it.is_architecture_specific())
        })
    }

    /// The best of the bundle's targets whose code a device can run, if its own target is `device`.
    pub fn best_target(&self, device: Target) -> Option<Target> {
        substitutes(device).into_iter().find(|target| self.listings().any(|it| it.target == target.name()))
    }

    /// A hash of everything that decides what a kernel does. It leaves out source locations.
    ///
    /// It also covers the constants that staging made and did not use, in their order. So a change to the recorder can
    /// make stored bundles miss, even if the printed IR stays the same.
    pub fn digest(kernel: &Kernel) -> String {
        let mut stripped = kernel.clone();
        stripped.locations.clear();
        let mut hasher = blake3::Hasher::new();
        hasher.update(stripped.to_string().as_bytes());
        // The IR's text omits the payloads of NaNs, and the numbers by which compiled code reports its faults.
        for constant in kernel.values.iter().filter_map(|value| value.constant) {
            hasher.update(&constant.bits.to_le_bytes());
        }
        for site in &kernel.faults {
            hasher.update(format!("{:?}\n", site.cause).as_bytes());
        }
        hasher.finalize().to_hex().to_string()
    }
}

fn failure(action: &'static str, path: &Path, cause: impl ToString) -> Error {
    Error::Bundle { action, path: path.into(), cause: cause.to_string() }
}

/// The targets whose code a device may run, the best first.
fn substitutes(device: Target) -> Vec<Target> {
    match device {
        Target::Cpu(_) => [CpuLevel::Host, CpuLevel::V3, CpuLevel::V2].map(Target::Cpu).into(),
        Target::Nvidia(card) => {
            crate::Sm::ALL.iter().rev().filter(|&&sm| sm <= card).map(|&sm| Target::Nvidia(sm)).collect()
        }
        Target::Simt(_) | Target::SimtAs(_) | Target::Amd(_) => vec![device],
    }
}
