//! The ring's layout, and the host's side of its protocol.
//!
//! A writer adds its record's length to `CLAIMED`. If that overtakes `TAIL` by more than the capacity, it takes the
//! claim back and counts a drop. Otherwise it gets its place by adding to `HEAD`, fills it, and releases the header
//! last. So nobody waits, a drop leaves no hole, and the only atomic update is the add that PCIe carries. A record
//! never wraps: it runs on into spare words after the end. The reader zeroes what it has read, then moves `TAIL`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Record;

pub(super) const CLAIMED: u64 = 0;
pub(super) const HEAD: u64 = 1;
pub(super) const DROPPED: u64 = 2;
pub(super) const TAIL: u64 = 16;
pub(super) const DATA: u64 = 32;
pub(super) const CAPACITY: u64 = 1 << 19;

/// A header holds the record's length in this many low bits, and the site above them.
pub(super) const LENGTH_BITS: u32 = 16;
pub(super) const MAX_RECORD: u64 = (1 << LENGTH_BITS) - 1;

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

    /// Whether there is nothing to read, and no drop to report.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        const REPORTED: u64 = Reader::REPORTED;
        let [head, tail, dropped, reported] =
            [HEAD, TAIL, DROPPED, REPORTED].map(|at| self.word(at).load(Relaxed));
        head == tail && dropped == reported
    }
}

/// The one reader of a ring.
#[derive(Default)]
pub struct Reader {
    words: Vec<u64>,
}

impl Reader {
    /// The host's own count of the drops that it has seen.
    const REPORTED: u64 = TAIL + 1;

    /// Hands each finished record to `each`, oldest first, and gives how many were dropped since the last call.
    pub fn drain(&mut self, ring: &RingMemory, mut each: impl FnMut(Record<'_>)) -> u64 {
        let head = ring.word(HEAD).load(Relaxed);
        let mut tail = ring.word(TAIL).load(Relaxed);
        while tail < head {
            let start = DATA + tail % CAPACITY;
            let length = ring.word(start).load(Acquire) & MAX_RECORD;
            if length == 0 {
                // A program on another stream is still writing it.
                break;
            }
            self.words.clear();
            self.words.extend((start..start + length).map(|index| {
                let word = ring.word(index).load(Relaxed);
                ring.word(index).store(0, Relaxed);
                word
            }));
            tail += length;
            ring.word(TAIL).store(tail, Release);
            each(Record::new(&self.words));
        }
        let dropped = ring.word(DROPPED).load(Relaxed);
        let reported = ring.word(Self::REPORTED).load(Relaxed);
        ring.word(Self::REPORTED).store(dropped, Relaxed);
        dropped - reported
    }
}
