//! The tile compiler: LLVM lowering, targets and the kernel cache.
//!
//! It knows nothing of drivers, sockets or how ranks meet. [`abi`] is its whole contract with them.

mod bundle;
mod cache;
mod compile;
mod compiled;
mod dump;
mod error;
mod features;
pub mod host;
mod layout;
mod llvm;
mod lower;
mod matrix;
mod name;
mod ptx;
mod target;

pub use bundle::{Bundle, Listing};
pub use compile::Compiler;
pub use compiled::{Compiled, Provenance};
pub use dump::{Artifacts, Resources, Stage};
pub use error::{Error, Result};
pub use iris_ir::{abi, instrument, ir, math, passes};
pub use llvm::LlvmVersion;
pub use name::UnknownName;
pub use ptx::ptx_for_driver;
pub use target::{CpuLevel, Gfx, Gpu, Sm, Target, Warp};
