//! The kernel language, ranks, heap and devices of Iris.

// The macros' paths start with `::iris`.
extern crate self as iris;

#[path = "../../iris-observe/src/artifacts/mod.rs"]
pub mod artifacts;
mod buffer;
pub mod bundle;
pub mod compiler;
mod context;
#[path = "../../iris-device/src/lib.rs"]
pub mod device;
mod encoding;
mod error;
mod heap;
#[path = "../../iris-lang/src/kernel/mod.rs"]
pub mod kernel;
#[path = "../../iris-lang/src/lang/mod.rs"]
pub mod lang;
#[path = "../../iris-observe/src/log/mod.rs"]
pub mod log;
pub mod prelude;
#[path = "../../iris-race/src/lib.rs"]
mod race;
pub mod settings;
#[doc(hidden)]
#[path = "../../iris-lang/src/stage/mod.rs"]
pub mod stage;
mod stream;
#[doc(hidden)]
pub mod testing;
#[path = "../../iris-observe/src/timeline/mod.rs"]
pub mod timeline;
mod tune;
#[path = "../../iris-world/src/lib.rs"]
mod world;

pub use buffer::{AsSpan, Buffer, BufferError, ForeignBuffer, KernelBarrier, Shape, SignalBuffer, Span};
#[cfg(feature = "mpi")]
pub use context::init_with_communicator;
pub use context::{Context, init, init_with};
pub use device::{Allocator, DeviceError, DeviceKind};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use heap::{HeapFull, HeapUsage};
pub use iris_macros::{iris_fn, iris_kernel, test};
pub use kernel::KernelError;
pub use log::set_logs;
/// The version of the `mpi` crate that Iris uses.
#[cfg(feature = "mpi")]
pub use mpi;
pub use settings::Settings;
pub use stream::{Event, Stream};
pub use tune::Candidate;
#[doc(hidden)]
pub use world::{Audience, GroupCalls, launcher, network};
pub use world::{Job, JobFailure, WorldError, run_ranks, run_ranks_with};
