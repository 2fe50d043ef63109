//! Barriers in shared memory that count arrivals and bytes. A copy lands only when a thread waits for its barrier.

use super::{Misuse, State};
use crate::host::simt::primitives::{Event, Thread};

pub(super) struct Mbarrier {
    /// How many arrivals each phase needs, and how many the current one still lacks.
    arrivals: u32,
    pending: u32,
    /// The bytes that the phase expects, less those that have landed.
    bytes: i64,
    parity: u32,
    /// The copies in flight: where each goes, and what it brings.
    copies: Vec<(usize, Vec<u8>)>,
}

impl Mbarrier {
    pub fn is_idle(&self) -> bool {
        self.copies.is_empty()
    }

    pub fn add_copy(&mut self, to: usize, data: Vec<u8>) {
        self.copies.push((to, data));
    }

    fn end_phase_if_complete(&mut self) {
        if self.pending == 0 && self.bytes == 0 {
            (self.pending, self.parity) = (self.arrivals, self.parity ^ 1);
        }
    }
}

impl State {
    pub(super) fn barrier(&mut self, address: u32) -> Result<&mut Mbarrier, Misuse> {
        self.barriers.get_mut(&address).ok_or(Misuse::InvalidBarrier)
    }
}

pub(super) extern "C" fn init(thread: &Thread, address: u32, arrivals: u32) {
    let barrier = Mbarrier { arrivals, pending: arrivals, bytes: 0, parity: 0, copies: Vec::new() };
    thread.with_hopper(|state, shared| {
        shared.get(address as usize + 7).ok_or(Misuse::OutOfBounds)?;
        let is_new = state.barriers.insert(address, barrier).is_none();
        (is_new && address.is_multiple_of(8)).then_some(()).ok_or(Misuse::InvalidBarrier)
    })
}

pub(super) extern "C" fn invalidate(thread: &Thread, address: u32) {
    thread.with_hopper(|state, _| {
        state.barriers.remove(&address).filter(Mbarrier::is_idle).map(drop).ok_or(Misuse::InvalidBarrier)
    })
}

pub(super) extern "C" fn arrive(thread: &Thread, address: u32, bytes: u32) {
    thread.with_hopper(|state, _| {
        let barrier = state.barrier(address)?;
        barrier.pending = barrier.pending.checked_sub(1).ok_or(Misuse::ExtraArrival)?;
        barrier.bytes += i64::from(bytes);
        let is_last = barrier.pending == 0;
        barrier.end_phase_if_complete();
        state.has_news |= is_last;
        Ok(())
    })
}

pub(super) extern "C" fn has_ended(thread: &Thread, address: u32, parity: u32) -> bool {
    thread.with_hopper(|state, shared| {
        let barrier = state.barrier(address)?;
        if barrier.parity == parity && barrier.pending == 0 {
            for (to, data) in barrier.copies.drain(..) {
                shared[to..][..data.len()].copy_from_slice(&data);
                barrier.bytes -= data.len() as i64;
            }
            barrier.end_phase_if_complete();
        }
        Ok(barrier.parity != parity)
    })
}

/// Gives up when any of the block's barriers has its last arrival, or when no thread can run.
pub(super) extern "C" fn try_wait(thread: &Thread, address: u32, parity: u32) -> bool {
    let is_over = has_ended(thread, address, parity);
    if !is_over {
        thread.suspend(Event::Asleep);
    }
    is_over
}
