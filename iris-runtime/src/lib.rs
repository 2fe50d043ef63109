//! The context, heap, buffers and autotuner of Iris: the one place that joins a world to a device.
//!
//! It also gathers what users see of the layers below.

// The macros' paths start with `::iris`.
extern crate self as iris;

mod buffer;
pub mod bundle;
pub mod compiler;
mod context;
pub mod deadlock;
pub mod device;
mod encoding;
mod error;
mod heap;
mod instances;
pub mod kernel;
pub mod log;
pub mod network;
pub mod prelude;
mod ranks;
pub mod settings;
mod shape;
mod staging;
mod stream;
mod testing;
mod tune;
mod undo;

pub use buffer::{AsSpan, Buffer, ForeignBuffer, KernelBarrier, SignalBuffer, Span};
#[cfg(feature = "mpi")]
pub use context::init_with_communicator;
pub use context::{Context, init, init_with};
pub use error::{BufferError, Error, HeapFull, KernelError, Result};
pub use half::{bf16, f16};
pub use heap::HeapUsage;
pub use iris_device::{Allocator, DeviceError, DeviceKind};
pub use iris_lang::lang::{self, DType};
pub use iris_macros::{iris_fn, iris_kernel, test};
pub use iris_observe::log::set_logs;
pub use iris_world::{JobFailure, WorldError};
/// The version of the `mpi` crate that Iris uses.
#[cfg(feature = "mpi")]
pub use mpi;
pub use ranks::{Job, run_ranks, run_ranks_with};
pub use settings::Settings;
pub use shape::Shape;
pub use stream::{Event, Stream};
pub use tune::Candidate;

/// What the compiler made of each kernel: in the log, in a folder, or in strings for a test.
///
/// Artifacts are made when a rank first launches a kernel, by compiling it once more and printing each stage. So they
/// appear on a cache hit and on the reference device too, and cost nothing unless asked for.
pub mod artifacts {
    pub use iris_observe::artifacts::capture;
    pub use iris_observe::log::Artifact;
}

/// One timeline of all ranks, for Perfetto and for the vendors' profilers.
///
/// Launches and other entry points appear on it by themselves. [`range!`](timeline::range) adds the application's own
/// ranges.
pub mod timeline {
    pub use iris_observe::timeline::{AnnotationLevel, FORMAT_VERSION, Range, flush, is_on, range};
}

/// What the macros' expansions use. It can change in any release.
#[doc(hidden)]
pub mod __private {
    pub use iris_lang::__private::*;
    pub use iris_observe::hook;

    pub use crate::instances::{Instances, TypeName, specialization};
    pub use crate::stream::{Extents, Words};
    pub use crate::testing::{Case, Verdict};
}
