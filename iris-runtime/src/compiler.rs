//! What kernels are compiled for, and the stages at which [`Kernel::dump`](crate::kernel::Kernel::dump) prints them.

pub use iris_compiler::{CpuLevel, Error, Gfx, Gpu, Sm, Stage, Target, UnknownName, Warp};
pub use iris_ir::ir::ParseCacheError;
