//! What runs kernels and holds heaps: the host's cores, or a GPU.

/// The version of cudarc that Iris uses.
pub use cudarc;
pub use iris_device::{Allocator, DeviceError, DeviceKind, DriverError, Fault, Probe, Report, probe};
pub use iris_ir::ir::{Cause, Location};
pub use iris_race::Race;
