//! Where everything is in a group's workspace. The layout is the same on every member.
//!
//! | Part | Holds | Written by |
//! |---|---|---|
//! | ranks | the rank of each member | the host, once |
//! | routes | each member's route in the current `all_to_all_v` | this member |
//! | channels | for each [channel](super::channel), its counters and then a link for each member | see below |
//! | packets | two slots of [packets](super::packets) for each channel and sender | the sender |
//! | data | two slots of staged data for each channel and sender | the sender |
//!
//! A link is three lines: this member's notes, and two slots for the peer's posts. Only the channels that the library's
//! own kernels use have packets and data. All positions count 64-bit words.

use iris::prelude::*;

use super::tuning::Tuning;

/// Words that different ranks write are kept this many words apart, because processors fetch cache lines in pairs.
pub(super) const LINE: usize = 16;
pub(super) const LINK: usize = 3 * LINE;
pub(super) const ROUTE: usize = 6;

/// The least size of the data, which the fused products borrow.
const MIN_DATA_BYTES: usize = 64 << 10;

#[iris_fn]
pub(super) fn route_start(size: usize, member: usize) -> usize {
    size + member * ROUTE
}

/// A channel starts with one counter for each link, and one for its packets.
#[iris_fn]
pub(super) fn counter_words(size: usize) -> usize {
    (size + 1).next_multiple_of(LINE)
}

#[iris_fn]
pub(super) fn channel_start(size: usize, channel: usize) -> usize {
    route_start(size, size).next_multiple_of(LINE) + channel * (counter_words(size) + size * LINK)
}

/// The number of a slot, among the packets or among the data.
#[iris_fn]
pub(super) fn slot_number(size: usize, channel: usize, sender: usize, parity: usize) -> usize {
    (channel * size + sender) * 2 + parity
}

/// The extra line keeps the slots from all starting in one set of the cache.
#[iris_fn]
pub(super) fn data_slot_words(capacity: usize) -> usize {
    capacity / 8 + LINE
}

/// A packet has four bytes of data.
#[iris_fn]
pub(super) fn packet_slot_words(capacity: usize) -> usize {
    capacity / 4
}

/// The words at which the last two parts start, and at which the workspace ends.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub packets: usize,
    pub data: usize,
    pub end: usize,
}

impl Layout {
    pub fn new(size: usize, tuning: &Tuning) -> Self {
        let slots = |channels| slot_number(size, channels, 0, 0);
        let packets = channel_start(size, tuning.channels);
        let packet_programs = tuning.packet_programs(tuning.max_packet_bytes);
        let data = packets + slots(packet_programs) * packet_slot_words(tuning.packet_capacity);
        let data_words = slots(tuning.collective_programs) * data_slot_words(tuning.capacity);
        Self { packets, data, end: data + data_words.max(MIN_DATA_BYTES / 8) }
    }
}
