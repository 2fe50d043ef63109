//! What a program that writes and launches kernels needs: `use iris::prelude::*;`.

pub use crate::kernel::Grid;
pub use crate::lang::{
    AcqRel, Acquire, AtomicInteger, AtomicNumber, Barrier, Comparison, Element, Factor, Float, Integer,
    LoadCache, Matrix, Number, Packets, Rank, Reduction, Relaxed, Release, Scope, Signal, Signals,
    StoreCache, Symmetric, SymmetricMatrix, Tile, Until, View, abs, all, any, atomic, copy, dot, exp, fence,
    fma, gather, get, has_atomics, iota, is_on_this_host, limit_registers, ln, load, max, min, next_rank,
    packets_for, previous_rank, program_count, program_counts, program_id, program_ids, put, put_signal,
    rank, ranks, rsqrt, scatter, select, set_threads, signal_add, signal_set, sqrt, store, store_packets,
    sum, tanh, wait, wait_until, wait_without_deadline, watch, watch_all, watch_any, watch_packets,
    watch_without_deadline, world_size,
};
pub use crate::{Buffer, Context, Stream, bf16, f16, iris_fn, iris_kernel};
