//! Divides up a block's shared memory.
//!
//! | From the lowest address | Holds | Rule |
//! |---|---|---|
//! | reserved memory | the stages of a pipeline | it is released after a barrier |
//! | the *window* | a tile on its way between threads | each use ends with a barrier |
//! | the *mailbox* | a scalar or a small tile | one barrier between the write and the reads |
//!
//! The mailbox has two slots, which alternate. A thread reads one slot before it reaches the barrier that follows a write
//! to the other, so a message needs no second barrier.

use std::cell::Cell;

use super::plan::WIDE_BYTES;
use crate::ir::Scalar;
use crate::lower::emit::instruction;
use crate::lower::memory::Variable;
use crate::lower::{Emitter, Val};

/// The largest message of the mailbox.
pub const MAX_MESSAGE_BYTES: u32 = 2 << 10;

/// With a window of this size, two programs still fit on any multiprocessor.
const MAX_WINDOW_BYTES: u32 = 32 << 10;

/// What a pipeline must leave for the mailbox and a small window.
pub const SPARE_BYTES: u32 = 2 * MAX_MESSAGE_BYTES + (4 << 10);

pub struct SharedAllocator<'c> {
    start: Val<'c>,
    limit: u32,
    /// The bytes that are reserved at this point of the code.
    reserved: Cell<u32>,
    /// The most bytes that reserved memory and the window have taken together, and the largest message.
    peak: Cell<u32>,
    message: Cell<u32>,
    /// Placeholders for those two numbers, which are known only once the kernel is lowered.
    placeholders: [Val<'c>; 2],
    /// The offset of the mailbox's next slot.
    next_slot: Variable<'c>,
}

impl<'c> SharedAllocator<'c> {
    pub fn new(e: &Emitter<'c>, start: Val<'c>, limit: u32) -> Self {
        let (reserved, peak, message) = Default::default();
        let (placeholders, next_slot) = ([(); 2].map(|()| e.freeze(e.u32(0))), Variable::new(e, e.u32(0)));
        Self { start, limit, reserved, peak, message, placeholders, next_slot }
    }

    /// The address of the mailbox's next slot.
    pub fn mailbox(&self, e: &Emitter<'c>, bytes: u32) -> Val<'c> {
        self.message.update(|most| most.max(bytes.next_power_of_two()).max(WIDE_BYTES));
        let ([first, size], slot) = (self.placeholders, self.next_slot.get(e));
        self.next_slot.set(e, e.xor(slot, size));
        e.offset(e.offset(self.start, Scalar::U8, first), Scalar::U8, slot)
    }

    /// The address of the window.
    pub fn window(&self, e: &Emitter<'c>, bytes: u32) -> Val<'c> {
        self.peak.update(|peak| peak.max((self.reserved.get() + bytes).next_multiple_of(WIDE_BYTES)));
        e.field(self.start, self.reserved.get() as usize)
    }

    /// The largest window that is left.
    pub fn available(&self) -> u32 {
        self.limit.saturating_sub(self.reserved.get() + 2 * MAX_MESSAGE_BYTES)
    }

    /// The largest window that a conversion should take. It is a power of two.
    pub fn window_limit(&self) -> u32 {
        1 << self.available().clamp(MAX_MESSAGE_BYTES, MAX_WINDOW_BYTES).ilog2()
    }

    /// Takes `bytes` until they are [released](Self::release), and returns their address.
    pub fn reserve(&self, e: &Emitter<'c>, bytes: u32) -> Val<'c> {
        let address = self.window(e, bytes);
        self.reserved.update(|reserved| reserved + bytes);
        address
    }

    pub fn release(&self, bytes: u32) {
        self.reserved.update(|reserved| reserved - bytes);
    }

    /// Places the mailbox, and returns all the bytes that the kernel needs.
    pub fn finish(&self, e: &Emitter<'c>) -> u32 {
        for (placeholder, number) in self.placeholders.into_iter().zip([&self.peak, &self.message]) {
            placeholder.into_int_value().replace_all_uses_with(e.u32(number.get()).into_int_value());
            instruction(placeholder).erase_from_basic_block();
        }
        self.peak.get() + 2 * self.message.get()
    }
}
