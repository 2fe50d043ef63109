//! Collectives: operations that all members of a [`Group`] make together, with NCCL's shapes and meanings.
//!
//! ```
//! # extern crate iris_runtime as iris;
//! use iris_kernels::collective::{Groups, ReduceOp};
//!
//! let sums = iris::run_ranks(2, |ctx| {
//!     let group = ctx.world_group()?;
//!     let data = ctx.full(3, ctx.rank().index() as f32 + 1.0)?;
//!     group.all_reduce(&data, &data, ReduceOp::Sum)?;
//!     let sums = data.to_vec()?;
//!     ctx.barrier()?;
//!     Ok(sums)
//! })?;
//! assert_eq!(sums, [[3.0; 3]; 2]);
//! # Ok::<(), iris::Error>(())
//! ```
//!
//! Within a host each is one kernel, in which the members meet in rounds. A kernel of your own takes `&group` for its [`Members`].

mod arguments;
mod average;
mod barrier;
mod call;
pub(crate) mod catalog;
mod channel;
mod combine;
mod exchange;
mod exchange_kernels;
mod group;
mod lists;
mod local;
mod local_exchange;
mod local_reduce;
mod loops;
mod members;
mod multi_host;
mod reduce;
mod reduce_kernels;
mod ring_kernels;
mod span;
mod total;
mod transfer_kernel;
mod tuning;

pub use combine::{Accumulator, ReduceOp, Reducible};
pub use group::{Group, Groups, Protocol};
pub use members::Members;
pub use reduce::Algorithm;
pub(crate) use tuning::Tuning;
