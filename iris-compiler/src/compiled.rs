//! What compiling a kernel gives.

use serde::{Deserialize, Serialize};

use crate::Target;

/// A kernel's machine code, and what its launcher must know. Serializing it leaves the code out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compiled {
    /// The machine that the code runs on.
    pub target: Target,
    /// A shared library for the CPU, PTX text with no final NUL for NVIDIA, or a code object for AMD.
    #[serde(skip)]
    pub code: Vec<u8>,
    /// The symbol to launch.
    pub entry: String,
    /// Identifies the kernel in the faults that this code records.
    pub fingerprint: u64,
    /// The threads in each program's block.
    pub threads: u32,
    /// The working memory that a program needs from its launcher.
    pub scratch_bytes: usize,
    /// The shared memory of each block.
    pub shared_bytes: usize,
    /// Where the code came from.
    pub provenance: Provenance,
}

/// Where a kernel's code came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Provenance {
    /// LLVM has just compiled it.
    Compiler,
    /// The kernel cache.
    Cache,
    /// A [`Bundle`](crate::Bundle).
    Bundle,
}

/// The most shared memory that PTX can declare statically. A kernel that needs more must get it from the launch.
pub(crate) const MAX_STATIC_SHARED_BYTES: usize = 48 << 10;

impl Compiled {
    /// The shared memory that a launch must ask for. It is zero where the code declares its own.
    pub fn dynamic_shared_bytes(&self) -> usize {
        let is_dynamic =
            matches!(self.target, Target::Nvidia(_)) && self.shared_bytes > MAX_STATIC_SHARED_BYTES;
        if is_dynamic { self.shared_bytes } else { 0 }
    }
}
