//! The GPU lowering, from hand-built IR: its results on simt, and the instructions that it emits.

#[path = "../common/mod.rs"]
mod common;

mod assemble;
mod assembly;
mod faults;
mod hopper;
mod instructions;
mod kernels;
mod layouts;
mod machine;
mod packets;
mod products;
mod ring;
mod synchronization;
mod tiles;
mod transfers;

// For `assembly`, which the root package's tests share.
use ::iris_compiler;
