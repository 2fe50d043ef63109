//! The ring's layout, and the host's side of its protocol.
//!
//! A writer adds its record's length to `CLAIMED`. If the sum is more than the capacity ahead of `TAIL`, the writer
//! subtracts the length again and counts a drop. Otherwise it reserves its words by adding to `HEAD`, fills them, and
//! stores the header last, with release ordering. So no writer waits, and a drop leaves no hole. A record never wraps
//! around: it continues into spare words after the end.
//!
//! The reader follows the headers from `TAIL` until one is zero. It zeroes what it has read, then moves `TAIL`.
//!
//! The ring is in host memory, where many GPUs can load and store atomically but cannot update atomically. So the
//! writers' counters are in the device's memory, and the host never sees them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Record;

// The words of `Environment::ring_counters`.
pub(super) const CLAIMED: u64 = 0;
pub(super) const HEAD: u64 = 1;
pub(super) const DROPPED: u64 = 2;

// The words of the ring.
/// The writers' copy of `DROPPED`. It can lag behind or even decrease while they are running.
pub(super) const DROPPED_COPY: u64 = 0;
pub(super) const TAIL: u64 = 16;
/// The host's own count of the drops that it has seen.
const REPORTED: u64 = TAIL + 1;
/// The host's own copy of `TAIL`, or `DRAINING` while it is reading.
const DRAINED_TO: u64 = TAIL + 2;
pub(super) const DATA: u64 = 32;
pub(super) const CAPACITY: u64 = 1 << 19;

/// A header holds the record's length in this many low bits, and the site above them.
pub(super) const LENGTH_BITS: u32 = 16;
pub(super) const MAX_RECORD: u64 = (1 << LENGTH_BITS) - 1;

const DRAINING: u64 = u64::MAX;

const WORDS: usize = (DATA + CAPACITY + MAX_RECORD + 1) as usize;

/// The size of a ring. It starts as zeros, aligned to 16 bytes.
pub const RING_BYTES: usize = size_of::<RingMemory>();

/// A ring, as the host sees it.
#[repr(C, align(16))]
pub struct RingMemory([AtomicU64; WORDS]);

impl RingMemory {
    #[inline]
    fn word(&self, index: u64) -> &AtomicU64 {
        &self.0[index as usize]
    }

    /// Whether there is nothing to read, no drop to report, and no other thread in the middle of reading.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        let read = |index| self.word(index).load(Acquire);
        let tail = read(DRAINED_TO);
        // The header is also zero if a reader has just cleared it, and then `DRAINED_TO` has changed.
        let is_empty = tail != DRAINING && read(DATA + tail % CAPACITY) == 0 && read(DRAINED_TO) == tail;
        is_empty && read(DROPPED_COPY) <= read(REPORTED)
    }
}

/// The one reader of a ring.
#[derive(Default)]
pub struct Reader {
    words: Vec<u64>,
}

impl Reader {
    /// Passes each finished record to `each`, oldest first. Returns how many were dropped since the last call.
    pub fn drain(&mut self, ring: &RingMemory, mut each: impl FnMut(Record<'_>)) -> u64 {
        ring.word(DRAINED_TO).store(DRAINING, Relaxed);
        let mut tail = ring.word(TAIL).load(Relaxed);
        // Stop after one lap, or running kernels could keep the reader busy for ever. A lap holds every record that
        // was finished before this call.
        let end = tail + CAPACITY;
        while tail < end {
            let start = DATA + tail % CAPACITY;
            let length = ring.word(start).load(Acquire) & MAX_RECORD;
            if length == 0 {
                // There is no record, or a program on another stream is still writing it.
                break;
            }
            self.words.clear();
            self.words.extend((start..start + length).map(|index| {
                let word = ring.word(index).load(Relaxed);
                ring.word(index).store(0, Release);
                word
            }));
            tail += length;
            ring.word(TAIL).store(tail, Release);
            each(Record::new(&self.words));
        }
        let reported = ring.word(REPORTED).load(Relaxed);
        let dropped = ring.word(DROPPED_COPY).load(Relaxed).max(reported);
        ring.word(REPORTED).store(dropped, Relaxed);
        ring.word(DRAINED_TO).store(tail, Release);
        dropped - reported
    }
}
