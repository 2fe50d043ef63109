//! Iris's library kernels, written in its public language only.

// The macros' paths start with `::iris`.
extern crate iris_runtime as iris;

#[doc(hidden)]
pub mod catalog;
pub mod collective;
pub mod matmul;
pub mod transfer;

pub use collective::{Algorithm, Group, Groups, Members, Protocol, ReduceOp, Reducible};
pub use matmul::{Matmul, MatmulWorkspace, Split};
pub use transfer::{Caching, Transfers};
