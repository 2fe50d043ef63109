//! Devices and streams. The GPU devices are tested against a mock of their drivers.

mod allocations;
mod gpu;
mod host;
mod kernels;
mod names;
mod streams;
mod support;
