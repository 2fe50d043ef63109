//! The machines that kernels compile for, and what the lowerings need to know about each.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::UnknownName;
use crate::passes::Model;

/// A machine to compile for. It parses from, and prints as, the name that users type.
///
/// ```
/// use iris_compiler::{Sm, Target};
///
/// assert_eq!("sm_90".parse(), Ok(Target::Nvidia(Sm::Sm90)));
/// assert_eq!(Target::HOST.to_string(), "host");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Vector loops on the CPU.
    Cpu(CpuLevel),
    /// The GPU lowering on this machine's CPU, for tests. It stands for `sm_86` or `gfx942`, by the warp.
    Simt(Warp),
    /// PTX.
    Nvidia(Sm),
    /// An AMD code object.
    Amd(Gfx),
    /// The lowering for one GPU, on this machine's CPU. Its name is `simt_` and then the GPU's.
    SimtAs(Gpu),
}

/// A GPU architecture of any vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Gpu {
    /// One of NVIDIA's.
    Nvidia(Sm),
    /// One of AMD's.
    Amd(Gfx),
}

impl Gpu {
    /// Every architecture.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Sm::ALL.iter().copied().map(Self::Nvidia).chain(Gfx::ALL.iter().copied().map(Self::Amd))
    }

    /// The target whose code runs on this GPU.
    pub fn target(self) -> Target {
        match self {
            Self::Nvidia(sm) => Target::Nvidia(sm),
            Self::Amd(gfx) => Target::Amd(gfx),
        }
    }
}

/// Declares an enum whose variants each have one name, with `ALL` and `name`.
macro_rules! named {
    ($(#[$attr:meta])* $ty:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$attr])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $ty { $($(#[$doc])* $variant,)* }

        impl $ty {
            /// Every variant, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name of the target.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

named! {
    /// Which instructions CPU code may use.
    #[non_exhaustive]
    CpuLevel {
        /// All that this machine has.
        Host = "host",
        /// Up to SSE4.2.
        V2 = "x86-64-v2",
        /// Up to AVX2, FMA and F16C.
        V3 = "x86-64-v3",
    }
}

named! {
    /// How many threads run in step and can shuffle values among themselves.
    Warp {
        /// As on NVIDIA and on AMD's RDNA.
        W32 = "simt32",
        /// As on AMD's CDNA.
        W64 = "simt64",
    }
}

/// Declares a vendor's GPUs as a [`named!`] enum, with the names under which simt stands for them.
macro_rules! gpus {
    ($(#[$attr:meta])* $ty:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        named! { $(#[$attr])* #[non_exhaustive] $ty { $($(#[$doc])* $variant = $name,)* } }

        impl $ty {
            fn simt_name(self) -> &'static str {
                match self { $(Self::$variant => concat!("simt_", $name),)* }
            }
        }
    };
}

gpus! {
    /// An NVIDIA compute capability. Later ones compare greater.
    Sm {
        /// A100, A30.
        Sm80 = "sm_80",
        /// A10, A40, RTX 30.
        Sm86 = "sm_86",
        /// Jetson Orin.
        Sm87 = "sm_87",
        /// L4, L40, RTX 40.
        Sm89 = "sm_89",
        /// H100, H200.
        Sm90 = "sm_90",
        /// B200.
        Sm100 = "sm_100",
        /// B300.
        Sm103 = "sm_103",
        /// Jetson Thor.
        Sm110 = "sm_110",
        /// RTX 50, RTX PRO Blackwell.
        Sm120 = "sm_120",
        /// GB10.
        Sm121 = "sm_121",
    }
}

gpus! {
    /// An AMD GPU architecture.
    Gfx {
        /// MI200.
        Gfx90a = "gfx90a",
        /// MI300.
        Gfx942 = "gfx942",
        /// MI350.
        Gfx950 = "gfx950",
        /// Radeon RX 7900.
        Gfx1100 = "gfx1100",
        /// Radeon RX 9070.
        Gfx1201 = "gfx1201",
    }
}

impl Target {
    /// The CPU of this machine.
    pub const HOST: Self = Self::Cpu(CpuLevel::Host);

    /// Every target but [`Target::SimtAs`], of which there is one for each of [`Gpu::all`].
    pub fn all() -> impl Iterator<Item = Self> {
        let cpu = CpuLevel::ALL.iter().copied().map(Self::Cpu);
        let simt = Warp::ALL.iter().copied().map(Self::Simt);
        cpu.chain(simt).chain(Gpu::all().map(Gpu::target))
    }

    /// The name that users type.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu(level) => level.name(),
            Self::Simt(warp) => warp.name(),
            Self::Nvidia(sm) => sm.name(),
            Self::Amd(gfx) => gfx.name(),
            Self::SimtAs(Gpu::Nvidia(sm)) => sm.simt_name(),
            Self::SimtAs(Gpu::Amd(gfx)) => gfx.simt_name(),
        }
    }

    /// Whether a program is a series of loops or a block of threads.
    #[doc(hidden)]
    pub fn model(self) -> Model {
        if self.warp().is_some() { Model::Threads } else { Model::Loops }
    }

    /// The warp of a target whose programs are blocks of threads.
    pub fn warp(self) -> Option<Warp> {
        self.gpu().map(|gpu| match gpu {
            Gpu::Nvidia(_) => Warp::W32,
            Gpu::Amd(gfx) => gfx.warp(),
        })
    }

    /// The GPU whose instructions and limits the lowering uses. For a simt target that is the GPU that it stands for.
    pub fn gpu(self) -> Option<Gpu> {
        match self {
            Self::Cpu(_) => None,
            Self::Simt(Warp::W32) => Some(Gpu::Nvidia(Sm::Sm86)),
            Self::Simt(Warp::W64) => Some(Gpu::Amd(Gfx::Gfx942)),
            Self::Nvidia(sm) => Some(Gpu::Nvidia(sm)),
            Self::Amd(gfx) => Some(Gpu::Amd(gfx)),
            Self::SimtAs(gpu) => Some(gpu),
        }
    }

    /// Whether it runs the GPU lowering on the CPU.
    pub fn is_simt(self) -> bool {
        matches!(self, Self::Simt(_) | Self::SimtAs(_))
    }

    /// The target of the GPU that a simt target stands for. Any other target stands for itself.
    pub(crate) fn stands_for(self) -> Self {
        self.gpu().map_or(self, Gpu::target)
    }

    /// The instructions of a target whose code runs on the CPU.
    #[doc(hidden)]
    pub fn cpu_level(self) -> Option<CpuLevel> {
        match self {
            Self::Cpu(level) => Some(level),
            Self::Simt(_) | Self::SimtAs(_) => Some(CpuLevel::Host),
            Self::Nvidia(_) | Self::Amd(_) => None,
        }
    }

    /// The size of a vector register on the CPU, and of one thread's widest access on a GPU.
    #[doc(hidden)]
    pub fn vector_bytes(self) -> u32 {
        match self {
            Self::Cpu(level) if level.has("avx512bw") => 64,
            Self::Cpu(level) if level.has("avx2") => 32,
            _ => 16,
        }
    }

    /// LLVM's target triple.
    #[doc(hidden)]
    pub fn triple(self) -> &'static str {
        match self {
            Self::Cpu(_) | Self::Simt(_) | Self::SimtAs(_) => "x86_64-unknown-linux-gnu",
            Self::Nvidia(_) => "nvptx64-nvidia-cuda",
            Self::Amd(_) => "amdgcn-amd-amdhsa",
        }
    }

    /// LLVM's processor name. Code for this machine uses the x86-64 baseline, plus [`Target::features`].
    #[doc(hidden)]
    pub fn processor(self) -> &'static str {
        match self {
            Self::Cpu(CpuLevel::Host) | Self::Simt(_) | Self::SimtAs(_) => "x86-64",
            _ => self.name(),
        }
    }

    /// LLVM's feature string.
    #[doc(hidden)]
    pub fn features(self) -> String {
        match self {
            Self::Cpu(level) => level.features().map(|name| format!("+{name}")).join(","),
            Self::Simt(_) | Self::SimtAs(_) => Self::HOST.features(),
            Self::Nvidia(sm) => format!("+ptx{}", sm.ptx_version()),
            Self::Amd(gfx) => format!("+wavefrontsize{}", gfx.warp().width()),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Target {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        // The error lists only the usual targets.
        let simt = UnknownName::find("target", text, Gpu::all().map(Self::SimtAs));
        simt.or_else(|_| UnknownName::find("target", text, Self::all()))
    }
}

impl Serialize for Target {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Lists CPU features: the name that Rust and LLVM share, the first level that has the feature, and a run-time probe.
macro_rules! x86_features {
    ($($level:ident [$($name:tt)*])*) => {
        &[$($(($name, CpuLevel::$level, || std::arch::is_x86_feature_detected!($name)),)*)*]
    };
}

type X86Feature = (&'static str, CpuLevel, fn() -> bool);

const X86_FEATURES: &[X86Feature] = x86_features! {
    V2 ["sse3" "ssse3" "sse4.1" "sse4.2" "popcnt"]
    V3 ["avx" "avx2" "fma" "f16c" "bmi2" "lzcnt" "movbe"]
    Host ["avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512vbmi" "avx512vbmi2" "avx512vnni"
        "avx512bitalg" "avx512vpopcntdq" "avx512bf16" "avx512fp16" "avxvnni" "gfni"]
};

impl CpuLevel {
    /// Whether code at this level may use a feature, by LLVM's name for it: `"avx2"`, `"avx512bf16"`.
    pub fn has(self, feature: &str) -> bool {
        self.features().any(|name| name == feature)
    }

    /// Whether this machine can run code of this level.
    pub fn runs_here(self) -> bool {
        self.features().all(|name| Self::Host.has(name))
    }

    pub(crate) fn features(self) -> impl Iterator<Item = &'static str> {
        let included = move |&(name, since, detected): &X86Feature| match self {
            Self::Host => detected().then_some(name),
            Self::V2 | Self::V3 => (since != Self::Host && since <= self).then_some(name),
        };
        X86_FEATURES.iter().filter_map(included)
    }
}

impl Warp {
    /// The number of threads.
    pub fn width(self) -> u32 {
        match self {
            Self::W32 => 32,
            Self::W64 => 64,
        }
    }
}

impl Sm {
    /// The best target for a card, or `None` before Ampere. A card runs the PTX of every earlier capability.
    #[doc(hidden)]
    pub fn for_capability(major: u32, minor: u32) -> Option<Self> {
        Self::ALL.iter().copied().rfind(|sm| sm.capability() <= (major, minor))
    }

    /// The major and minor version.
    pub fn capability(self) -> (u32, u32) {
        let number =
            self.name().chars().filter_map(|digit| digit.to_digit(10)).fold(0, |n, digit| 10 * n + digit);
        (number / 10, number % 10)
    }

    /// The PTX version, times ten. It is the oldest that knows the card, so that old drivers work, but at least CUDA
    /// 12's.
    #[doc(hidden)]
    pub fn ptx_version(self) -> u32 {
        match self {
            Self::Sm80 | Self::Sm86 | Self::Sm87 | Self::Sm89 | Self::Sm90 => 80,
            Self::Sm100 => 86,
            Self::Sm120 => 87,
            Self::Sm103 | Self::Sm121 => 88,
            Self::Sm110 => 90,
        }
    }
}

impl Gfx {
    /// The target for an architecture name from HIP, such as `gfx942:sramecc+:xnack-`. A code object runs with either
    /// setting of those features, but on no other architecture.
    #[doc(hidden)]
    pub fn for_arch_name(name: &str) -> Option<Self> {
        let architecture = name.split(':').next()?;
        Self::ALL.iter().copied().find(|gfx| gfx.name() == architecture)
    }

    /// The wavefront that Iris compiles for.
    pub fn warp(self) -> Warp {
        match self {
            Self::Gfx90a | Self::Gfx942 | Self::Gfx950 => Warp::W64,
            Self::Gfx1100 | Self::Gfx1201 => Warp::W32,
        }
    }
}
