//! The ranks of one job: how they meet, wait for each other and learn of each other's failures.
//!
//! A rank first gets a [`Membership`]: it finds out how it was started (`launcher`) and meets the other ranks of its
//! host over sockets (`rendezvous`). From then on the sockets only pass descriptors and reveal deaths. Everything else
//! goes through a block of shared memory (`control`), including the collective calls of a [`World`].
//!
//! A rank's first failure ends the world (`health`). One thread for each rank (`watch`) carries failures between the
//! control block and the rank's device, and diagnoses waits that have grown long (`hang`).
//!
//! A world may span several [`Hosts`], which exchange messages by MPI (`fabric` and `network`).

mod control;
mod counters;
mod deadline;
mod device;
mod error;
mod exit;
mod fabric;
mod hang;
mod health;
mod hosts;
mod ids;
mod job;
mod launcher;
mod link;
mod membership;
mod network;
mod operation;
mod procfs;
mod rendezvous;
mod watch;
mod world;

pub use control::Peers;
pub use counters::{BarrierCounter, GroupCounter, UncountedCall};
pub use device::{Device, KernelWait};
pub use error::{MAX_PAYLOAD, WorldError};
pub use fabric::Memory;
pub use hosts::Hosts;
pub use job::{Job, JobFailure};
pub use launcher::{Launch, Placement, launcher};
pub use membership::{Membership, Supervisor};
pub use network::{Channel, LeaderBarrier, Pending};
pub use operation::Operation;
pub use world::{CollectiveGuard, World};
