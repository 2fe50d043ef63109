//! The tile compiler: LLVM lowering, targets and the kernel cache.
//!
//! It knows nothing of drivers, sockets or how ranks meet. [`abi`] is its whole contract with them.

mod bundle;
mod cache;
mod compile;
mod dump;
mod error;
pub mod host;
mod llvm;
mod lower;
mod matrix;
mod target;

pub use bundle::{Bundle, Listing};
pub use compile::{Compiled, Compiler, Provenance};
pub use dump::{Artifacts, Resources, Stage};
pub use error::{Error, Result, UnknownName};
pub use iris_ir::{abi, instrument, ir, math, passes};
pub use llvm::LlvmVersion;
pub use target::{CpuLevel, Gfx, Sm, Target, Warp};
