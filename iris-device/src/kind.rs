//! The devices and allocators that users can name.

use std::fmt;
use std::str::FromStr;

use iris_compiler::{Target, Warp};

use super::DeviceError;

/// What runs a rank's kernels. It parses from, and prints as, a value of `IRIS_DEVICE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The function as rustc compiled it. It needs no LLVM, and debuggers work.
    Reference,
    /// SIMD code on a pool of threads.
    Cpu,
    /// For tests: the GPU lowering, run on the CPU.
    Simt(Warp),
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU. It needs the cargo feature `hip`.
    Hip,
}

impl DeviceKind {
    /// Every kind, whether or not this machine has it.
    pub const ALL: &[Self] =
        &[Self::Reference, Self::Cpu, Self::Simt(Warp::W32), Self::Simt(Warp::W64), Self::Cuda, Self::Hip];

    /// The GPU if this machine has one, else [`Cpu`](Self::Cpu): what an unset `IRIS_DEVICE` means.
    ///
    /// A GPU counts even if it cannot be used, so that `init` fails with the cause. One that is hidden from this process,
    /// as by an empty `CUDA_VISIBLE_DEVICES`, does not count.
    pub fn detect() -> Self {
        [Self::Cuda, Self::Hip].into_iter().find(|&kind| super::gpu::is_present(kind)).unwrap_or(Self::Cpu)
    }

    /// The kind that runs code for `target`.
    pub fn of(target: Target) -> Self {
        match target {
            Target::Simt(warp) => Self::Simt(warp),
            Target::Nvidia(_) => Self::Cuda,
            Target::Amd(_) => Self::Hip,
            _ => Self::Cpu,
        }
    }

    /// The name that users type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Cpu => "cpu",
            Self::Simt(warp) => warp.name(),
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }

    /// Whether kernels run on a GPU.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::Hip)
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DeviceKind {
    type Err = DeviceError;

    /// Takes any letter case, and `simt` for `simt32`.
    fn from_str(text: &str) -> Result<Self, DeviceError> {
        let kinds = Self::ALL.iter().map(|&kind| (kind.name(), kind));
        choose("device", text, kinds.chain([("simt", Self::Simt(Warp::W32))]))
    }
}

/// How a heap gets its memory. It parses from, and prints as, a value of `IRIS_ALLOCATOR`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allocator {
    /// One allocation of the heap's whole size, made at the start.
    #[default]
    Fixed,
    /// Reserves addresses for the whole size, and commits memory to them as the heap fills.
    Vmem,
}

impl Allocator {
    /// Every allocator.
    pub const ALL: &[Self] = &[Self::Fixed, Self::Vmem];

    /// The name that users type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fixed => "fixed",
            Self::Vmem => "vmem",
        }
    }
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Allocator {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self, DeviceError> {
        choose("allocator", text, Self::ALL.iter().map(|&allocator| (allocator.name(), allocator)))
    }
}

fn choose<T>(
    what: &'static str,
    text: &str,
    choices: impl Iterator<Item = (&'static str, T)> + Clone,
) -> Result<T, DeviceError> {
    match choices.clone().find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
        Some((_, choice)) => Ok(choice),
        None => {
            Err(DeviceError::UnknownName { what, given: text.into(), valid: choices.map(|c| c.0).collect() })
        }
    }
}
