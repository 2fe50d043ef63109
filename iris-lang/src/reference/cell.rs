//! One element of memory on the reference device.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

/// An element of a view that the running launch keeps mapped. Peers may write it at any time, so every access is
/// atomic.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    pub address: usize,
    pub bytes: usize,
}

/// Evaluates `body` with `word` bound to the atomic integer that is the cell, or its first 8 bytes.
macro_rules! with_word {
    ($cell:expr, $word:ident => $body:expr) => {
        match $cell.bytes {
            1 => with_word!(AtomicU8, $cell, $word => $body),
            2 => with_word!(AtomicU16, $cell, $word => $body),
            4 => with_word!(AtomicU32, $cell, $word => $body),
            _ => with_word!(AtomicU64, $cell, $word => $body),
        }
    };
    ($atomic:ty, $cell:expr, $word:ident => $body:expr) => {{
        // SAFETY: a cell is an element of a view, which a launch keeps mapped and aligned.
        let $word = unsafe { &*($cell.address as *const $atomic) };
        $body
    }};
}

impl Cell {
    /// The second word of a 128-bit element.
    fn upper_half(self) -> Self {
        Self { address: self.address + 8, bytes: 8 }
    }

    pub fn load(self, ordering: Ordering) -> u128 {
        let upper = if self.bytes > 8 { self.upper_half().load(ordering) << 64 } else { 0 };
        upper | with_word!(self, word => u128::from(word.load(ordering)))
    }

    pub fn store(self, bits: u128) {
        with_word!(self, word => word.store(bits as _, Ordering::Relaxed));
        if self.bytes > 8 {
            self.upper_half().store(bits >> 64);
        }
    }

    /// Atomically replaces the bits with `change(bits)`, and returns the old bits.
    pub fn update(self, change: &dyn Fn(u128) -> u128) -> u128 {
        with_word!(self, word => word.update(Ordering::SeqCst, Ordering::SeqCst, |old| change(old.into()) as _).into())
    }
}
