//! The tile IR: its types and operations, its text form, its verifier and its passes.
//!
//! It knows nothing of LLVM or of any target's instructions.

pub mod abi;
pub mod instrument;
pub mod ir;
pub mod math;
pub mod passes;
mod rounding;

/// A hash of this crate's source, for the keys of the kernel cache.
pub const SOURCE_HASH: &str = env!("IRIS_SOURCE_HASH");
