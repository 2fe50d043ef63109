//! Devices and streams. The GPU devices are tested against the virtual GPU, which stands in for their drivers.

mod allocations;
#[allow(dead_code, reason = "the benchmarks use the rest")]
mod calls;
mod gpu;
mod host;
mod kernels;
mod names;
mod streams;
mod support;
