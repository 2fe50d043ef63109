//! A choice on disk: one JSON file in the kernel cache. A file that cannot be read, or that has another
//! version, is ignored.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Candidate;
use crate::Context;

const VERSION: u32 = 1;

/// The place of one choice.
pub(super) struct Record<'a> {
    folder: &'a Path,
    question: Question,
}

/// All that a choice depends on.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Question {
    iris: String,
    device: String,
    ranks: usize,
    key: Vec<usize>,
    /// Each has the fingerprint of its code after its name, so that a changed kernel is timed again.
    candidates: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    question: Question,
    /// An index of the candidates.
    chosen: usize,
}

impl<'a> Record<'a> {
    /// `None` if there is no cache.
    pub fn new(ctx: &'a Context, key: &[usize], candidates: &[Candidate<'_>]) -> Option<Self> {
        let question = Question {
            iris: env!("CARGO_PKG_VERSION").into(),
            device: ctx.default_stream().device.name(),
            ranks: ctx.world_size(),
            key: key.into(),
            candidates: candidates
                .iter()
                .map(|it| format!("{it} {:016x}", it.kernel.ir().fingerprint()))
                .collect(),
        };
        Some(Self { folder: ctx.settings().cache_dir.as_deref()?, question })
    }

    pub fn load(&self) -> Option<usize> {
        let Contents { version, question, chosen } =
            serde_json::from_slice(&fs::read(self.path()).ok()?).ok()?;
        (version == VERSION && question == self.question && chosen < question.candidates.len())
            .then_some(chosen)
    }

    /// Readers see the old file, none, or all of the new one.
    pub fn store(&self, chosen: usize) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder)?;
        let contents = Contents { version: VERSION, question: self.question.clone(), chosen };
        iris_base::write_atomically(&self.path(), &serde_json::to_vec_pretty(&contents)?, 0o600)
    }

    fn path(&self) -> PathBuf {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.question);
        self.folder.join(format!("{hash:016x}.autotune.json"))
    }
}
