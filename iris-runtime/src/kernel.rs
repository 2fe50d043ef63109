//! Kernels as the host sees them: their instantiations, grids, arguments and launches.

pub use iris_lang::kernel::record;

pub use crate::error::KernelError;
pub use crate::instances::Kernel;
pub use crate::stream::{Argument, Binding, Grid, Queue};
