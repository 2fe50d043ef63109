//! Kernels from transformer models, on every device, against `f64`.

// For `common`, which the compiler's own tests share.
use ::iris_compiler;

#[path = "../../iris-compiler/tests/common/mod.rs"]
mod common;
mod counts;
mod kernels;
mod loops;
mod reference;
mod results;
