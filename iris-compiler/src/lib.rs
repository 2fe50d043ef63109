//! The tile compiler: IR, verifier, passes, LLVM lowering, targets and the kernel cache.
//!
//! It knows nothing of drivers, sockets or how ranks meet. [`abi`] is its whole contract with them.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("Iris runs on x86-64 Linux only");

pub mod abi;
mod bundle;
mod cache;
mod compile;
mod dump;
mod error;
pub mod host;
pub mod instrument;
pub mod ir;
mod llvm;
mod lower;
pub mod math;
mod matrix;
pub mod passes;
mod target;

pub use bundle::{Bundle, Listing};
pub use compile::{Compiled, Compiler, Provenance};
pub use dump::{Artifacts, Resources, Stage};
pub use error::{Error, Result, UnknownName};
pub use llvm::LlvmVersion;
pub use target::{CpuLevel, Gfx, Sm, Target, Warp};
