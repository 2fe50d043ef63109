//! Values in shared memory, built from atomic words. All start as zeros.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// An `Option<u64>`, stored as one more than its value.
#[repr(transparent)]
pub(crate) struct AtomicOption(AtomicU64);

impl AtomicOption {
    pub fn get(&self) -> Option<u64> {
        self.0.load(SeqCst).checked_sub(1)
    }

    pub fn replace(&self, value: Option<u64>) -> Option<u64> {
        self.0.swap(value.map_or(0, |value| value + 1), SeqCst).checked_sub(1)
    }

    /// Returns whether it stored `value`.
    pub fn set_if_none(&self, value: u64) -> bool {
        self.0.compare_exchange(0, value + 1, SeqCst, SeqCst).is_ok()
    }
}

/// A string of up to `8 * WORDS` bytes. Its accesses are relaxed, so a store to another word must publish it.
#[repr(C)]
pub(super) struct Bytes<const WORDS: usize> {
    len: AtomicUsize,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Bytes<WORDS> {
    /// Keeps as much of `bytes` as fits.
    pub fn store(&self, bytes: &[u8]) {
        self.len.store(bytes.len().min(8 * WORDS), Relaxed);
        self.words.iter().zip(words(bytes)).for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn append_to(&self, out: &mut Vec<u8>) {
        let (start, len) = (out.len(), self.len.load(Relaxed));
        out.extend(self.words[..len.div_ceil(8)].iter().flat_map(|word| word.load(Relaxed).to_le_bytes()));
        out.truncate(start + len);
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

/// `bytes` as little-endian words, the last one padded with zeros.
pub(super) fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, tail) = bytes.as_chunks();
    let tail =
        (!tail.is_empty()).then(|| tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    whole.iter().map(|&word| u64::from_le_bytes(word)).chain(tail)
}

/// Bytes that one writer replaces again and again. If it stops in mid-write, readers still get the previous ones.
#[repr(C)]
pub(crate) struct DoubleBuffer<const WORDS: usize> {
    writes: AtomicUsize,
    buffers: [Bytes<WORDS>; 2],
}

impl<const WORDS: usize> DoubleBuffer<WORDS> {
    pub fn write(&self, bytes: &[u8]) {
        let writes = self.writes.load(Relaxed) + 1;
        self.buffers[writes % 2].store(bytes);
        self.writes.store(writes, Release);
    }

    pub fn read(&self) -> Vec<u8> {
        self.buffers[self.writes.load(Acquire) % 2].to_vec()
    }
}
