//! Hopper's mbarriers, TMA and `wgmma`, with the worst timing that they allow.
//!
//! It follows the PTX ISA and shares no code with the lowering, so a mistake in a swizzle or a descriptor gives wrong
//! results. Addresses in shared memory are offsets from its start.

mod mbarrier;
mod tma;
mod wgmma;

use std::collections::HashMap;

use super::primitives::{Event, Thread};
use mbarrier::Mbarrier;
use tma::BulkStore;
pub(crate) use tma::TensorFields;
pub(crate) use wgmma::Operands;
use wgmma::Products;

/// The functions that generated code calls.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Primitives {
    pub init: extern "C" fn(&Thread, barrier: u32, arrivals: u32),
    pub invalidate: extern "C" fn(&Thread, barrier: u32),
    pub arrive: extern "C" fn(&Thread, barrier: u32, bytes: u32),
    pub has_ended: extern "C" fn(&Thread, barrier: u32, parity: u32) -> bool,
    pub try_wait: extern "C" fn(&Thread, barrier: u32, parity: u32) -> bool,
    pub copy_box: unsafe extern "C" fn(&Thread, to: u32, &TensorFields, row: u32, col: u32, barrier: u32),
    pub copy_bulk_in: unsafe extern "C" fn(&Thread, to: u32, from: *const u8, bytes: u32, barrier: u32),
    pub copy_bulk_out: unsafe extern "C" fn(&Thread, to: *mut u8, from: u32, bytes: u32),
    pub await_bulk_reads: extern "C" fn(&Thread),
    pub await_bulk_writes: extern "C" fn(&Thread),
    pub start_product: unsafe extern "C" fn(&Thread, &Operands, accumulator: *mut u32),
    pub commit_products: extern "C" fn(&Thread),
    pub await_products: unsafe extern "C" fn(&Thread, site: u32, latest: u32, lanes: *mut u32, count: u32),
}

impl Primitives {
    pub const HOST: Self = Self {
        init: mbarrier::init,
        invalidate: mbarrier::invalidate,
        arrive: mbarrier::arrive,
        has_ended: mbarrier::has_ended,
        try_wait: mbarrier::try_wait,
        copy_box: tma::copy_box,
        copy_bulk_in: tma::copy_in,
        copy_bulk_out: tma::copy_out,
        await_bulk_reads: tma::await_reads,
        await_bulk_writes: tma::await_writes,
        start_product: wgmma::start,
        commit_products: wgmma::commit,
        await_products: wgmma::wait,
    };
}

/// A use of these instructions that PTX leaves undefined.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Misuse {
    #[error("used an mbarrier that was not initialised, or initialised one twice")]
    InvalidBarrier,
    #[error("arrived at an mbarrier that had all its arrivals")]
    ExtraArrival,
    #[error("made a bulk copy that is empty or misaligned")]
    BadCopy,
    #[error("reached past the end of shared memory")]
    OutOfBounds,
    #[error("used an accumulator that a `wgmma` was still writing")]
    BusyAccumulator,
}

/// The barriers of one block, and the work that it has in flight.
pub(super) struct State {
    shared_bytes: usize,
    barriers: HashMap<u32, Mbarrier>,
    stores: Vec<BulkStore>,
    /// For each thread.
    products: Vec<Products>,
    /// Whether a barrier has had its last arrival since the scheduler cleared this.
    pub has_news: bool,
}

impl State {
    pub fn new(threads: usize, shared_bytes: usize) -> Self {
        let products = vec![Products::default(); threads];
        Self { shared_bytes, barriers: HashMap::new(), stores: Vec::new(), products, has_news: false }
    }

    /// Ends a program. Returns whether all its copies and products were complete.
    pub fn finish(&mut self) -> bool {
        let are_barriers_idle = std::mem::take(&mut self.barriers).values().all(Mbarrier::is_idle);
        are_barriers_idle && self.stores.is_empty() && self.products.iter().all(Products::is_idle)
    }
}

impl Thread {
    /// Runs `step` on the block's state and its shared memory. After a misuse, the thread never runs again.
    fn with_hopper<T>(&self, step: impl FnOnce(&mut State, &mut [u8]) -> Result<T, Misuse>) -> T {
        // SAFETY: the scheduler keeps both for the block, and nothing else runs until `step` returns.
        let outcome = unsafe {
            let state = &mut *(*self.hopper).borrow_mut();
            let shared = std::slice::from_raw_parts_mut(self.shared, state.shared_bytes);
            step(state, shared)
        };
        outcome.unwrap_or_else(|misuse| {
            loop {
                self.suspend(Event::Misused(misuse));
            }
        })
    }
}

/// Where a swizzle of rows that are `row_bytes` long puts the byte at `address`: CuTe's `Swizzle<B, 4, 3>`.
fn swizzled(address: usize, row_bytes: usize) -> usize {
    address ^ ((address >> 7) % (row_bytes / 16)) << 4
}
