//! Kernels from transformer models, on every device, against `f64`.

mod kernels;
mod loops;
mod reference;
mod results;
