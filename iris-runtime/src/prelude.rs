//! What a program that writes and launches kernels needs: `use iris::prelude::*;`.

pub use crate::kernel::Grid;
pub use crate::lang::{
    AcqRel, Acquire, AtomicInteger, AtomicNumber, Barrier, Comparison, Element, Factor, Float, Integer,
    LoadCache, Matrix, Number, Rank, Reduction, Relaxed, Release, Scope, Signal, Signals, StoreCache,
    Symmetric, SymmetricMatrix, Tile, View, abs, all, any, atomic, copy, dot, exp, fence, fma, gather, get,
    iota, is_on_this_host, ln, load, max, min, next_rank, previous_rank, program_count, program_counts,
    program_id, program_ids, put, put_signal, rank, ranks, rsqrt, scatter, select, signal_add, signal_set,
    sqrt, store, sum, tanh, wait, wait_until, wait_without_deadline, watch, watch_without_deadline,
    world_size,
};
pub use crate::{Buffer, Context, Stream, bf16, f16, iris_fn, iris_kernel};
