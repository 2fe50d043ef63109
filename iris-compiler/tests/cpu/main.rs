//! The CPU back end and the shared lowering, from hand-built IR, at every level that this machine runs.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/rounding.rs"]
mod rounding;

mod arithmetic;
mod atomics;
mod casts;
mod dot;
mod faults;
mod harness;
mod instructions;
mod lines;
mod loading;
mod memory;
mod tiles;

// So that `common` also compiles in the root package's tests.
use ::iris_compiler;
