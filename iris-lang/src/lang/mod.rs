//! The kernel language: the types and functions that `#[iris_kernel]` and `#[iris_fn]` bodies use.
//!
//! A few primitives have two implementations, one in plain Rust for the reference device and one that records IR.
//! The rest is written in the language itself.

mod access;
mod address;
mod atomics;
pub(crate) mod barrier;
mod bounds;
mod check;
mod choice;
mod lanewise;
mod log;
mod math;
pub(crate) mod matrix;
mod memory;
mod operand;
mod operators;
mod packet;
mod place;
mod poll;
mod product;
mod program;
mod reduce;
mod reshape;
pub(crate) mod signal;
mod tile;
mod tracker;
mod transfer;
pub(crate) mod view;
mod world;

pub use atomics::{AcqRel, Acquire, Atomic, AtomicInteger, AtomicNumber, Relaxed, Release, atomic, fence};
pub use barrier::Barrier;
pub use bounds::{limit_registers, set_threads};
pub use check::fault_if;
pub use choice::select;
pub use iris_ir::ir::{Comparison, Description, LoadCache, Reduction, Scope, StoreCache, Until};
pub use math::{abs, approx_exp2, exp, fma, ln, max, maximum, min, minimum, rsqrt, sqrt, tanh};
pub use matrix::{Matrix, SymmetricMatrix};
pub use operand::{Broadcast, Operand};
pub use packet::{Packets, packets_for, store_packets, watch_packets};
pub use place::Place;
pub use product::{Factor, dot};
pub use program::{program_count, program_counts, program_id, program_ids};
pub use reduce::{all, any, sum};
pub use signal::{
    Signal, Signals, put_signal, signal_add, signal_set, wait, wait_until, wait_without_deadline, watch,
    watch_all, watch_any, watch_without_deadline,
};
pub use tile::{Tile, iota};
pub use transfer::{copy, gather, get, load, put, scatter, store};
pub use view::{Symmetric, View};
pub use world::{
    Rank, Ranks, has_atomics, is_on_this_host, next_rank, previous_rank, rank, ranks, world_size,
};

pub use crate::element::{DType, Element, Float, Integer, Number};

/// The types and traits that appear in signatures so that misuse is a compile error. Kernels seldom name them.
pub mod markers {
    pub use super::atomics::{FenceOrdering, LoadOrdering, MemoryOrdering, StoreOrdering};
    pub use super::operand::{Form, Join, Joined};
    pub use super::place::{Allows, CacheModifier, Plain, Readable, Reading, Writable, Writing};
    pub use super::view::{Heap, Index, Local, Translatable};
}

/// What the macros put in place of Rust's own syntax.
pub(crate) mod expansion {
    pub use super::check::{assert, check_division, check_step, fail, record_failure};
    pub use super::log::{Loggable, logs, record_line, write_line};
    pub use super::tracker::Tracker;
    pub use super::transfer::{read_element, write_element};
}
