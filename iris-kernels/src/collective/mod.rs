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
//! Within a host, a collective is one kernel, whose programs synchronize with the other members' in rounds. A kernel of
//! your own can do the same: it takes [`Members`], for which the host passes `&group`.

// A call is checked in `exchange`, `reduce` or `barrier`. Then `local_*` launches its kernel or, if the group spans hosts,
// `multi_host` combines such kernels with messages. The kernels communicate through `channel` and `packets`.
mod arguments;
mod average;
pub(crate) mod barrier;
mod call;
mod channel;
mod combine;
mod direct;
mod exchange;
pub(crate) mod exchange_kernels;
mod group;
mod lists;
mod local;
pub(crate) mod local_exchange;
mod local_reduce;
mod loops;
mod members;
pub(crate) mod multi_host;
mod numbers;
pub(crate) mod packet_kernels;
mod packets;
mod parts;
mod push_kernels;
mod reduce;
pub(crate) mod reduce_kernels;
pub(crate) mod reduce_loops;
pub(crate) mod ring_kernels;
mod span;
pub(crate) mod total;
mod transfer_kernel;
pub(crate) mod tuning;
mod workspace;

pub use combine::{Accumulator, ReduceOp, Reducible};
pub use group::{Group, Groups, Protocol};
pub use members::Members;
pub use reduce::Algorithm;
