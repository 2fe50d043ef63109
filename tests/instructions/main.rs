//! The GPU instructions of kernels that are written in the language, checked with no GPU.

// For `assembly` and `common`, which the compiler's own tests share.
use ::iris_compiler;

#[path = "../../iris-compiler/tests/gpu/assembly.rs"]
mod assembly;
mod collectives;
mod library;
mod modifiers;
mod products;
mod signals;
mod translation;

#[path = "../../iris-compiler/tests/common/mod.rs"]
mod common;
