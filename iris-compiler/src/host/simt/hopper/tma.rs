//! Bulk copies. One into shared memory poisons its destination at once, and lands when its barrier is awaited. One out
//! of shared memory reads and writes only when its thread waits for it.

use std::ops::Range;
use std::slice::from_raw_parts;

use super::{Misuse, State, swizzled};
use crate::host::simt::primitives::Thread;
use crate::host::simt::scheduler::POISON;

const ELEMENT_BYTES: usize = 2;

/// simt's form of a tensor map.
#[repr(C)]
pub(crate) struct TensorFields {
    pub base: *const u8,
    pub stride: usize,
    pub rows: u32,
    pub cols: u32,
    pub box_rows: u32,
    pub box_row_bytes: u32,
}

pub(super) struct BulkStore {
    thread: u32,
    to: *mut u8,
    from: Range<usize>,
    /// What it has read so far.
    data: Vec<u8>,
}

fn require(is_valid: bool) -> Result<(), Misuse> {
    is_valid.then_some(()).ok_or(Misuse::BadCopy)
}

fn start(state: &mut State, shared: &mut [u8], to: usize, data: Vec<u8>, barrier: u32) -> Result<(), Misuse> {
    shared.get_mut(to..to + data.len()).ok_or(Misuse::OutOfBounds)?.fill(POISON);
    state.barrier(barrier).map(|barrier| barrier.add_copy(to, data))
}

/// # Safety
///
/// The lanes of the box that lie in the matrix are live memory.
pub(super) unsafe extern "C" fn copy_box(
    thread: &Thread,
    to: u32,
    map: &TensorFields,
    row: u32,
    col: u32,
    barrier: u32,
) {
    let (to, row_bytes, left) = (to as usize, map.box_row_bytes as usize, col as usize * ELEMENT_BYTES);
    thread.with_hopper(|state, shared| {
        require((map.base.addr() | map.stride | left).is_multiple_of(16) && to.is_multiple_of(128))?;
        require(map.rows > 0 && map.cols > 0 && map.box_rows <= 256)?;
        let mut data = vec![0; map.box_rows as usize * row_bytes];
        let live_bytes = (map.cols.saturating_sub(col) as usize * ELEMENT_BYTES).min(row_bytes);
        for line in 0..map.rows.saturating_sub(row).min(map.box_rows) as usize {
            for first in (0..live_bytes).step_by(16) {
                let from = map.base.wrapping_add((row as usize + line) * map.stride + left + first);
                // SAFETY: the caller's promise.
                let chunk = unsafe { from_raw_parts(from, (live_bytes - first).min(16)) };
                let place = swizzled(to + line * row_bytes + first, row_bytes) - to;
                data[place..][..chunk.len()].copy_from_slice(chunk);
            }
        }
        start(state, shared, to, data, barrier)
    })
}

/// # Safety
///
/// `from` has `bytes` of live memory.
pub(super) unsafe extern "C" fn copy_in(thread: &Thread, to: u32, from: *const u8, bytes: u32, barrier: u32) {
    let (to, bytes) = (to as usize, bytes as usize);
    thread.with_hopper(|state, shared| {
        require((to | from.addr() | bytes).is_multiple_of(16))?;
        // SAFETY: the caller's promise.
        start(state, shared, to, unsafe { from_raw_parts(from, bytes) }.into(), barrier)
    })
}

/// # Safety
///
/// `to` has `bytes` of live memory.
pub(super) unsafe extern "C" fn copy_out(thread: &Thread, to: *mut u8, from: u32, bytes: u32) {
    let (from, bytes) = (from as usize, bytes as usize);
    thread.with_hopper(|state, _| {
        state.stores.push(BulkStore { thread: thread.index, to, from: from..from + bytes, data: Vec::new() });
        require((to.addr() | from | bytes).is_multiple_of(16))
    })
}

pub(super) extern "C" fn await_reads(thread: &Thread) {
    thread.with_hopper(|state, shared| {
        for store in state.stores.iter_mut().filter(|it| it.thread == thread.index && it.data.is_empty()) {
            store.data = shared.get(store.from.clone()).ok_or(Misuse::OutOfBounds)?.into();
        }
        Ok(())
    })
}

pub(super) extern "C" fn await_writes(thread: &Thread) {
    await_reads(thread);
    thread.with_hopper(|state, _| {
        for BulkStore { to, data, .. } in state.stores.extract_if(.., |it| it.thread == thread.index) {
            // SAFETY: the promise made to `copy_out`.
            unsafe { to.copy_from(data.as_ptr(), data.len()) };
        }
        Ok(())
    })
}
