//! NVIDIA's `cp.async`, with the worst timing that it allows: a copy poisons its destination at once, and completes
//! only when its thread waits for it.

use std::collections::VecDeque;

use super::primitives::Thread;
use super::scheduler::POISON;

const MAX_BYTES: usize = 16;

/// One thread's copies in flight.
#[derive(Clone, Default)]
pub(super) struct Copies {
    pending: VecDeque<PendingCopy>,
    /// How many groups the thread has committed.
    groups: u64,
}

#[derive(Clone)]
struct PendingCopy {
    group: u64,
    to: *mut u8,
    bytes: usize,
    data: [u8; MAX_BYTES],
}

impl Copies {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}

impl Thread {
    fn with_copies(&self, change: impl FnOnce(&mut Copies)) {
        // SAFETY: the scheduler keeps them for this thread, and looks at them only while it is suspended.
        change(unsafe { &mut *self.copies })
    }
}

/// # Safety
///
/// `to` has `bytes` of the block's shared memory, which are 16 at most. `from` has as many, or is null for zeros.
pub(super) unsafe extern "C" fn start(thread: &Thread, to: *mut u8, from: *const u8, bytes: u32) {
    let (bytes, mut data) = (bytes as usize, [0; MAX_BYTES]);
    // SAFETY: the caller's promise.
    unsafe {
        to.write_bytes(POISON, bytes);
        if !from.is_null() {
            from.copy_to(data.as_mut_ptr(), bytes);
        }
    }
    thread.with_copies(|copies| {
        copies.pending.push_back(PendingCopy { group: copies.groups, to, bytes, data })
    });
}

pub(super) extern "C" fn commit(thread: &Thread) {
    thread.with_copies(|copies| copies.groups += 1);
}

pub(super) extern "C" fn wait(thread: &Thread, latest: u32) {
    thread.with_copies(|Copies { pending, groups }| {
        while let Some(copy) = pending.pop_front_if(|copy| copy.group + u64::from(latest) < *groups) {
            // SAFETY: the promise made to `start`.
            unsafe { copy.to.copy_from(copy.data.as_ptr(), copy.bytes) };
        }
    });
}
