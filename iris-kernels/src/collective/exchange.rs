//! The collectives that only move data, and the checks of their arguments.

use std::ops::Range;

use iris::log::entry;
use iris::prelude::*;
use iris::{AsSpan, Result};

use super::Group;
use super::arguments::{count_of, is_in_place, refusal, require_count};
use super::call::{Call, IS_IN_PLACE, Kind};
use super::catalog::Mover;
use super::local_exchange::Half;
use super::span::Data;

impl Group {
    /// Sets block `i` of every member's `dst` to member `i`'s `src`. In place, `src` is this member's block of `dst`.
    #[inline]
    #[track_caller]
    pub fn all_gather<T: Element>(&self, src: &impl AsSpan<T>, dst: &impl AsSpan<T>) -> Result<()> {
        self.all_gather_data(Data::of(src)?, Data::of(dst)?)
    }

    /// Sets block `i` of member `j`'s `dst` to block `j` of member `i`'s `src`. Both have a block for each member. In
    /// place, they are the same, and must be so on all members.
    #[inline]
    #[track_caller]
    pub fn all_to_all<T: Element>(&self, src: &impl AsSpan<T>, dst: &impl AsSpan<T>) -> Result<()> {
        self.all_to_all_data(Data::of(src)?, Data::of(dst)?)
    }

    /// [`all_to_all`](Self::all_to_all) with blocks of any lengths: `send_counts[j]` elements go to member `j`, and
    /// `receive_counts[i]` come from member `i`. Blocks follow each other from the start of a buffer, which may have room
    /// to spare. In place, the two lists must be equal.
    #[track_caller]
    pub fn all_to_all_v<T: Element>(
        &self,
        src: &impl AsSpan<T>,
        send_counts: &[usize],
        dst: &impl AsSpan<T>,
        receive_counts: &[usize],
    ) -> Result<()> {
        self.all_to_all_v_data(Data::of(src)?, send_counts, Data::of(dst)?, receive_counts)
    }

    /// Sets every member's `dst` to `root`'s `src`. The other members' `src` is not read, and may have any length. In
    /// place, they are the same.
    #[track_caller]
    pub fn broadcast<T: Element>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        root: Rank,
    ) -> Result<()> {
        self.broadcast_data(Data::of(src)?, Data::of(dst)?, root)
    }

    /// Sends `src` to the member `to`, which calls [`receive`](Self::receive) with as many elements. Later work on the
    /// stream waits until it has. The other members take no part.
    #[track_caller]
    pub fn send<T: Element>(&self, src: &impl AsSpan<T>, to: Rank) -> Result<()> {
        self.send_data(Data::of(src)?, to)
    }

    /// Fills `dst` with what the member `from` gives to [`send`](Self::send).
    #[track_caller]
    pub fn receive<T: Element>(&self, dst: &impl AsSpan<T>, from: Rank) -> Result<()> {
        self.receive_data(Data::of(dst)?, from)
    }

    /// Sends and receives at once, so that all members of a ring can send first. Neither half waits for the other. If
    /// `to` and `from` are one rank, that rank too must make this call, with this one for both. `src` and `dst` must not
    /// overlap.
    #[track_caller]
    pub fn send_receive<T: Element>(
        &self,
        src: &impl AsSpan<T>,
        to: Rank,
        dst: &impl AsSpan<T>,
        from: Rank,
    ) -> Result<()> {
        self.send_receive_data(Data::of(src)?, to, Data::of(dst)?, from)
    }

    #[entry(module = Collective, name = "all_gather", source = self.stream(), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_gather_data(&self, src: Data, dst: Data) -> Result<()> {
        let count = count_of("all_gather", src, dst, [1, self.size()])?;
        let in_place = is_in_place("all_gather", src, dst, self.index() * count)?;
        let Some(across) = &self.across else { return self.local.all_gather(src, dst, in_place) };
        self.local.copy(src, dst.slice(self.index() * count..(self.index() + 1) * count))?;
        across.start(&self.local, Call::new(Kind::AllGather, src.element, count))?.all_gather(dst, count)
    }

    #[entry(module = Collective, name = "all_to_all", source = self.stream(), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_to_all_data(&self, src: Data, dst: Data) -> Result<()> {
        let count = count_of("all_to_all", src, dst, [self.size(); 2])?;
        let in_place = is_in_place("all_to_all", src, dst, 0)?;
        let Some(across) = &self.across else { return self.local.all_to_all(src, dst, count, in_place) };
        let blocks = (0..self.size()).map(|place| place * count..(place + 1) * count);
        let blocks: Vec<_> = blocks.map(|block| [block.clone(), block]).collect();
        let call = Call::new(Kind::AllToAll, src.element, count).flagged(IS_IN_PLACE, in_place);
        across.start(&self.local, call)?.all_to_all(src, dst, &blocks, false)
    }

    #[entry(module = Collective, name = "all_to_all_v", source = self.stream(), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_to_all_v_data(
        &self,
        src: Data,
        send_counts: &[usize],
        dst: Data,
        receive_counts: &[usize],
    ) -> Result<()> {
        const NAME: &str = "all_to_all_v";
        self.check_counts("send", send_counts, src.len())?;
        self.check_counts("receive", receive_counts, dst.len())?;
        let [to_self, from_self] = [send_counts, receive_counts].map(|counts| counts[self.index()]);
        if to_self != from_self {
            return Err(refusal(
                NAME,
                format_args!("this rank sends itself {to_self} elements, but receives {from_self}"),
            ));
        }
        let in_place = is_in_place(NAME, src, dst, 0)?;
        if in_place && send_counts != receive_counts {
            return Err(refusal(NAME, format_args!("in place, the send and receive counts must be equal")));
        }
        let blocks =
            blocks_of(send_counts).zip(blocks_of(receive_counts)).map(|(send, receive)| [send, receive]);
        let Some(across) = &self.across else { return self.local.all_to_all_v(src, dst, blocks, in_place) };
        let session = across.start(&self.local, Call::named(NAME, src.element))?;
        session.all_to_all(src, dst, &blocks.collect::<Vec<_>>(), true)
    }

    #[entry(module = Collective, name = "broadcast", source = self.stream(), fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn broadcast_data(&self, src: Data, dst: Data, root: Rank) -> Result<()> {
        let place = self.place_of("broadcast", "root", root)?;
        require_count("broadcast", dst.len())?;
        if place == self.index() {
            count_of("broadcast", src, dst, [1, 1])?;
            is_in_place("broadcast", src, dst, 0)?;
        }
        let Some(across) = &self.across else { return self.local.broadcast(src, dst, place, root) };
        let call = Call::new(Kind::Broadcast, dst.element, dst.len()).rooted(root);
        across.start(&self.local, call)?.broadcast(src, dst, place)
    }

    #[entry(module = Collective, name = "send", source = self.stream(), fields(replica_groups = self.replica_groups()))]
    fn send_data(&self, src: Data, to: Rank) -> Result<()> {
        self.transfer("send", self.half("send", "receiver", src, to)?, None)
    }

    #[entry(module = Collective, name = "receive", source = self.stream(), fields(replica_groups = self.replica_groups()))]
    fn receive_data(&self, dst: Data, from: Rank) -> Result<()> {
        self.transfer("receive", None, self.half("receive", "sender", dst, from)?)
    }

    #[entry(module = Collective, name = "send_receive", source = self.stream(), fields(replica_groups = self.replica_groups()))]
    fn send_receive_data(&self, src: Data, to: Rank, dst: Data, from: Rank) -> Result<()> {
        const NAME: &str = "send_receive";
        if src.overlaps(dst) {
            return Err(refusal(NAME, format_args!("{src:?} and {dst:?} overlap")));
        }
        self.local.include(src.element, &[Mover::Transfer, Mover::Copy])?;
        if [to, from] == [self.ranks()[self.index()]; 2] {
            count_of(NAME, src, dst, [1, 1])?;
            return self.local.copy(src, dst);
        }
        self.transfer(NAME, self.half(NAME, "receiver", src, to)?, self.half(NAME, "sender", dst, from)?)
    }

    #[track_caller]
    fn transfer(&self, operation: &str, out: Half, back: Half) -> Result<()> {
        match &self.across {
            None => self.local.transfer(self.stream(), operation, out, back),
            Some(across) => across.transfer(&self.local, operation, out, back),
        }
    }

    fn half<'a>(&self, operation: &'static str, role: &str, data: Data<'a>, peer: Rank) -> Result<Half<'a>> {
        require_count(operation, data.len())?;
        match self.place_of(operation, role, peer)? {
            place if place == self.index() => Err(refusal(
                operation,
                format_args!("a rank can send to itself only in a `send_receive` from itself"),
            )),
            place => Ok(Some((data, place))),
        }
    }

    fn check_counts(&self, side: &str, counts: &[usize], room: usize) -> Result<()> {
        const NAME: &str = "all_to_all_v";
        if counts.len() != self.size() {
            return Err(refusal(
                NAME,
                format_args!("there are {} {side} counts for {} members", counts.len(), self.size()),
            ));
        }
        counts.iter().try_for_each(|&count| require_count(NAME, count))?;
        match counts.iter().sum::<usize>() {
            total if total <= room => Ok(()),
            total => Err(refusal(
                NAME,
                format_args!("the {side} counts add up to {total}, but their buffer has {room} elements"),
            )),
        }
    }
}

/// Blocks of these lengths, one after another.
fn blocks_of(counts: &[usize]) -> impl Iterator<Item = Range<usize>> + Clone {
    counts.iter().scan(0, |end, count| {
        *end += count;
        Some(*end - count..*end)
    })
}
