//! Iris's library kernels: transfers, collectives and matrix products. They use only Iris's public API.

// The macros' paths start with `::iris`.
extern crate iris_runtime as iris;

#[doc(hidden)]
pub mod catalog;
pub mod collective;
mod error;
pub mod matmul;
pub mod transfer;

pub use collective::{Algorithm, Group, Groups, Members, Protocol, ReduceOp, Reducible};
pub use matmul::{Matmul, MatmulWorkspace, PartialSums, Split};
pub use transfer::{Caching, Transfers};
