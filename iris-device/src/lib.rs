//! What runs kernels and holds heaps: the host's cores, or a GPU.
//!
//! Each rank opens one [`Device`]. What differs between kinds of device is behind three traits: `Backend` for the device
//! itself, `Mapping` for its memory and [`Executor`] for its streams. The modules `host` and `gpu` implement them.

mod backend;
mod code;
mod device;
mod error;
mod executor;
mod gpu;
mod host;
mod kind;
mod memory;
mod monitor;
mod opaque;
mod options;
mod probe;
mod region;
mod streams;

pub use code::{BundleRequest, Recorder};
pub use device::{Device, Heaps, probe};
pub use error::{DeviceError, DriverError, Fault, cudarc_error, system_error};
pub use executor::{Executor, StreamEvent, programs};
pub use kind::{Allocator, DeviceKind};
pub use memory::HostMemory;
pub use monitor::Monitor;
pub use options::DeviceOptions;
pub use probe::{Probe, Report};
pub use region::Region;
pub use streams::{Checkpoint, Streams};
