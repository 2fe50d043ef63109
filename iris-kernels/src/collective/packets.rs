//! Rounds in which the data carries its own flags, as in NCCL's LL protocol: one crossing of the link, and no fence.
//!
//! A *packet* is one word, with four bytes of data and the round's *flag*. In a round of packets, each program sends
//! some to every peer, and [posts](super::channel) its call word without a fence. It checks the peers' call words first,
//! so it never waits for packets that a member in another call will not send.
//!
//! No packet of an earlier round can be taken for a new one:
//!
//! - Packets have slots of their own, so staged data never lands there.
//! - Each round on a channel takes the next flag. Zero is no flag, so neither is a new workspace's memory.
//! - A short round leaves the end of its slot as it was. So in the last two of every [`ERASE_PERIOD`] rounds, the sender
//!   erases that end, long before the flags come round again.

use iris::prelude::*;

use super::Members;
use super::channel::Channel;
use super::numbers::record_of_numbers;
use super::workspace::{packet_slot_words, slot_number};

/// The lanes of a tile of packets' data.
pub(super) const LANES: usize = 1024;

const ERASE_PERIOD: u32 = 1 << 16;

/// Where the packets' slots start in the workspace, and how many bytes of data each takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PacketSlots {
    pub start: usize,
    pub capacity: usize,
}

record_of_numbers!(PacketSlots { start, capacity });

/// One program's round of packets with every other member.
#[derive(Clone, Copy)]
pub(super) struct PacketRound {
    pub channel: Channel,
    slots: PacketSlots,
    flag: u32,
}

#[iris_fn]
impl PacketRound {
    #[track_caller]
    pub fn start(members: Members, slots: PacketSlots) -> Self {
        let channel = Channel::open(members, true);
        let last = channel.packet_flag()[0] as u32;
        // The flag's lowest bit picks the slot, so skipping zero means skipping one too.
        let flag = if last == u32::MAX { 2 } else { last + 1 };
        channel.packet_flag()[0] = flag as u64;
        Self { channel, slots, flag }
    }

    /// The start and the length of this program's part of `len` elements. The grid leaves no part empty.
    pub fn share<T: Element>(self, len: usize) -> (usize, usize) {
        let each = self.slots.capacity / size_of::<T>();
        let start = program_id() * each;
        (start, each.min(len - start))
    }

    /// Sends `data` and `call` to `member`.
    #[track_caller]
    pub fn send<T: Element>(self, member: usize, data: View<T>, call: u64) {
        let members = self.channel.members;
        let slot = self.slot(members.index).on(members.rank(member));
        for at in (0..data.len()).step_by(LANES) {
            slot.packets::<T>(data.len()).store::<LANES>(at, load(data.tile::<LANES>(at)), self.flag);
        }
        self.channel.post_unfenced(member, call);
        if self.flag % ERASE_PERIOD >= ERASE_PERIOD - 2 {
            for at in (packets_for::<T>(data.len())..slot.len()).step_by(256) {
                store_packets(slot.tile::<256>(at), 0, 0);
            }
        }
    }

    /// Waits for the tile at `at` of the `len` elements that `member` sends.
    #[track_caller]
    pub fn receive<T: Element>(self, member: usize, len: usize, at: usize) -> Tile<T, LANES> {
        self.slot(member).packets::<T>(len).watch::<LANES>(at, self.flag)
    }

    #[track_caller]
    fn slot(self, sender: usize) -> Symmetric<u64> {
        let (members, words) = (self.channel.members, packet_slot_words(self.slots.capacity));
        let number = slot_number(members.size, self.channel.number, sender, (self.flag % 2) as usize);
        let start = self.slots.start + number * words;
        members.words().slice(start..start + words)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use iris::Result;

    use super::*;
    use crate::collective::{Group, Groups, ReduceOp};

    /// Stands in for the rounds up to `flag`, on the first channel or on all.
    #[iris_kernel]
    fn skip_to(members: Members, flag: u32) {
        Channel::open(members, true).packet_flag()[0] = flag as u64;
    }

    fn skip(ctx: &Context, group: &Group, channels: usize, flag: u32) -> Result<()> {
        ctx.barrier()?;
        skip_to::launch(ctx, channels, group, flag)
    }

    /// Sums `count` elements `calls` times, with new values and another late rank each time.
    fn check_sums(ctx: &Context, group: &Group, count: usize, calls: std::ops::Range<usize>) -> Result<()> {
        let (data, size) = (ctx.zeros::<u32>(count)?, group.size());
        for call in calls {
            data.copy_from_slice(&Vec::from_iter((0..count).map(|index| (call + index) as u32)))?;
            std::thread::sleep(Duration::from_millis(u64::from(call % size == group.index())));
            group.all_reduce(&data, &data, ReduceOp::Sum)?;
            assert_eq!(
                data.to_vec()?,
                Vec::from_iter((0..count).map(|index| ((call + index) * size) as u32))
            );
        }
        Ok(())
    }

    /// The flags in the first channel's slots, each once.
    fn flags(ctx: &Context, group: &Group) -> Result<Vec<u32>> {
        ctx.barrier()?;
        let PacketSlots { start, capacity } = group.local.packet_slots();
        let end = start + slot_number(group.size(), 1, 0, 0) * packet_slot_words(capacity);
        let pairs = group.local.workspace.slice(start / 2..end / 2)?.to_vec()?;
        ctx.barrier()?;
        let flags = pairs.into_iter().flat_map(|pair| [(pair >> 32) as u32, (pair >> 96) as u32]);
        Ok(Vec::from_iter(std::collections::BTreeSet::from_iter(flags)))
    }

    /// The most elements that go as packets, and the grid for them.
    fn longest(group: &Group) -> (usize, usize) {
        let tuning = group.local.tuning;
        (tuning.max_packet_bytes / 4, tuning.packet_programs(tuning.max_packet_bytes))
    }

    #[iris::test(ranks = 3, devices = [reference, simt32])]
    fn the_flags_wrap_past_zero(ctx: &Context) -> Result<()> {
        let group = ctx.world_group()?;
        let (count, channels) = longest(&group);
        skip(ctx, &group, channels, u32::MAX - 3)?;
        check_sums(ctx, &group, count, 0..5)?;
        assert_eq!(flags(ctx, &group)?, [0, 2, 3]);
        Ok(())
    }

    #[iris::test(ranks = 3, devices = [reference, simt32])]
    fn a_long_round_leaves_no_flag_for_when_the_flags_come_round(ctx: &Context) -> Result<()> {
        let group = ctx.world_group()?;
        let count = longest(&group).0;
        check_sums(ctx, &group, count, 0..3)?;
        skip(ctx, &group, 1, ERASE_PERIOD - 5)?;
        check_sums(ctx, &group, 1, 3..5)?;
        assert_eq!(flags(ctx, &group)?, [0, 2, 3, ERASE_PERIOD - 4, ERASE_PERIOD - 3]);
        check_sums(ctx, &group, 1, 5..7)?;
        assert_eq!(flags(ctx, &group)?, [0, ERASE_PERIOD - 2, ERASE_PERIOD - 1]);

        // The next two rounds have the flags of the long ones above.
        skip(ctx, &group, 1, u32::MAX)?;
        check_sums(ctx, &group, count, 7..9)?;
        assert_eq!(flags(ctx, &group)?, [0, 2, 3]);
        Ok(())
    }
}
