//! The devices and allocators that users can name.

use std::fmt;

use iris_compiler::{Gpu, Target, Warp};

/// What runs a rank's kernels. It parses from, and prints as, a value of `IRIS_DEVICE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The function as rustc compiled it. It needs no LLVM, and debuggers work.
    Reference,
    /// SIMD code on a pool of threads.
    Cpu,
    /// For tests: the GPU lowering, run on the CPU. It stands for `sm_86` or `gfx942`, by the warp.
    Simt(Warp),
    /// An NVIDIA GPU.
    Cuda,
    /// An AMD GPU. It needs the cargo feature `hip`.
    Hip,
    /// For tests: the lowering and the library's tiles for one GPU, run on the CPU. Its name is like `simt_gfx950`.
    SimtAs(Gpu),
}

impl DeviceKind {
    /// Every kind but [`DeviceKind::SimtAs`], whether or not this machine has it.
    pub const ALL: &[Self] =
        &[Self::Reference, Self::Cpu, Self::Simt(Warp::W32), Self::Simt(Warp::W64), Self::Cuda, Self::Hip];

    /// The kind of device that runs code for `target`.
    pub fn of(target: Target) -> Self {
        match target {
            Target::Simt(warp) => Self::Simt(warp),
            Target::SimtAs(gpu) => Self::SimtAs(gpu),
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
            Self::SimtAs(gpu) => Target::SimtAs(gpu).name(),
        }
    }

    /// Whether kernels run on a GPU.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::Hip)
    }

    /// Whether the GPU lowering runs on the CPU.
    pub fn is_simt(self) -> bool {
        matches!(self, Self::Simt(_) | Self::SimtAs(_))
    }
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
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
