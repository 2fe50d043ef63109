//! The collectives that only move data, and the checks of their arguments.
//!
//! Each generic method only erases the element type, so that rustc compiles the rest once.

use std::ops::Range;

use iris::log::entry;
use iris::prelude::*;
use iris::{AsSpan, Result};

use super::Group;
use super::arguments::{block_len, check_count, check_same_len, is_in_place};
use super::call::{CallWord, IS_IN_PLACE, Kind};
use super::local_exchange::{CopyKernel, PeerTransfer};
use super::multi_host::Collective;
use super::span::DynSpan;
use crate::error::{bail, ensure};

impl Group {
    /// Sets block `i` of every member's `dst` to member `i`'s `src`. In place, `src` is this member's block of `dst`.
    #[inline]
    #[track_caller]
    pub fn all_gather<T: Element>(&self, src: &impl AsSpan<T>, dst: &impl AsSpan<T>) -> Result<()> {
        self.all_gather_dyn(DynSpan::of(src)?, DynSpan::of(dst)?)
    }

    /// Sets block `i` of member `j`'s `dst` to block `j` of member `i`'s `src`. Both have a block for each member. In
    /// place, `src` is `dst`, and then it must be so on all members.
    #[inline]
    #[track_caller]
    pub fn all_to_all<T: Element>(&self, src: &impl AsSpan<T>, dst: &impl AsSpan<T>) -> Result<()> {
        self.all_to_all_dyn(DynSpan::of(src)?, DynSpan::of(dst)?)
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
        self.all_to_all_v_dyn(DynSpan::of(src)?, send_counts, DynSpan::of(dst)?, receive_counts)
    }

    /// Sets every member's `dst` to `root`'s `src`. The other members' `src` is not read, and may have any length. In
    /// place, `src` is `dst`.
    #[track_caller]
    pub fn broadcast<T: Element>(
        &self,
        src: &impl AsSpan<T>,
        dst: &impl AsSpan<T>,
        root: Rank,
    ) -> Result<()> {
        self.broadcast_dyn(DynSpan::of(src)?, DynSpan::of(dst)?, root)
    }

    /// Sends `src` to the member `to`, which calls [`receive`](Self::receive) with as many elements. Later work on the
    /// stream waits until `to` has received them. The other members take no part.
    #[track_caller]
    pub fn send<T: Element>(&self, src: &impl AsSpan<T>, to: Rank) -> Result<()> {
        self.send_dyn(DynSpan::of(src)?, to)
    }

    /// Fills `dst` with what the member `from` gives to [`send`](Self::send).
    #[track_caller]
    pub fn receive<T: Element>(&self, dst: &impl AsSpan<T>, from: Rank) -> Result<()> {
        self.receive_dyn(DynSpan::of(dst)?, from)
    }

    /// Sends and receives at once, so that all members of a ring can send first. Neither half waits for the other. If
    /// `to` and `from` are one rank, that rank must also call `send_receive`, with this rank as both its peers. `src` and
    /// `dst` must not overlap.
    #[track_caller]
    pub fn send_receive<T: Element>(
        &self,
        src: &impl AsSpan<T>,
        to: Rank,
        dst: &impl AsSpan<T>,
        from: Rank,
    ) -> Result<()> {
        self.send_receive_dyn(DynSpan::of(src)?, to, DynSpan::of(dst)?, from)
    }

    #[entry(module = Collective, name = "all_gather", fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_gather_dyn(&self, src: DynSpan, dst: DynSpan) -> Result<()> {
        let count = block_len("all_gather", src, dst, [1, self.size()])?;
        let in_place = is_in_place("all_gather", src, dst, self.index() * count)?;
        let (local, call) = (&self.local, CallWord::new(Kind::AllGather, src.dtype, count));
        let Some(multi_host) = &self.multi_host else {
            return local.exchange_blocks("all_gather", [src, dst], count, 0, call, in_place);
        };
        local.copy(src, dst.slice(self.index() * count..(self.index() + 1) * count))?;
        multi_host.start(local, call)?.pipeline(Collective::AllGather, None, dst, count)
    }

    #[entry(module = Collective, name = "all_to_all", fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_to_all_dyn(&self, src: DynSpan, dst: DynSpan) -> Result<()> {
        let count = block_len("all_to_all", src, dst, [self.size(); 2])?;
        let (local, in_place) = (&self.local, is_in_place("all_to_all", src, dst, 0)?);
        let call = CallWord::new(Kind::AllToAll, src.dtype, count).with_flag(IS_IN_PLACE, in_place);
        let Some(multi_host) = &self.multi_host else {
            return local.exchange_blocks("all_to_all", [src, dst], count, count, call, in_place);
        };
        let counts = vec![count; self.size()];
        multi_host.start(local, call)?.all_to_all([src, dst], blocks(&counts, &counts).collect(), false)
    }

    #[entry(module = Collective, name = "all_to_all_v", fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn all_to_all_v_dyn(
        &self,
        src: DynSpan,
        send_counts: &[usize],
        dst: DynSpan,
        receive_counts: &[usize],
    ) -> Result<()> {
        const NAME: &str = "all_to_all_v";
        let size = self.size();
        for (side, counts, span) in [("send", send_counts, src), ("receive", receive_counts, dst)] {
            let (given, room) = (counts.len(), span.len());
            ensure!(given == size, NAME, "there are {given} {side} counts for {size} members");
            counts.iter().try_for_each(|&count| check_count(NAME, count))?;
            let sum = counts.iter().sum::<usize>();
            ensure!(
                sum <= room,
                NAME,
                "the {side} counts add up to {sum}, but their buffer has {room} elements"
            );
        }
        let [sent, received] = [send_counts, receive_counts].map(|counts| counts[self.index()]);
        ensure!(sent == received, NAME, "this rank sends itself {sent} elements, but receives {received}");
        let in_place = is_in_place(NAME, src, dst, 0)?;
        if in_place && send_counts != receive_counts {
            bail!(NAME, "in place, the send and receive counts must be equal");
        }
        let (local, blocks) = (&self.local, blocks(send_counts, receive_counts));
        let Some(multi_host) = &self.multi_host else {
            return local.all_to_all_v([src, dst], blocks, in_place);
        };
        let session = multi_host.start(local, CallWord::named(NAME, src.dtype))?;
        session.all_to_all([src, dst], blocks.collect(), true)
    }

    #[entry(module = Collective, name = "broadcast", fields(replica_groups = self.replica_groups(), in_place = src.overlaps(dst)))]
    fn broadcast_dyn(&self, src: DynSpan, dst: DynSpan, root: Rank) -> Result<()> {
        let index = self.index_of("broadcast", "root", root)?;
        check_count("broadcast", dst.len())?;
        if index == self.index() {
            check_same_len("broadcast", src, dst)?;
        }
        let Some(multi_host) = &self.multi_host else { return self.local.broadcast(src, dst, index, root) };
        let call = CallWord::new(Kind::Broadcast, dst.dtype, dst.len()).with_root(root);
        multi_host.start(&self.local, call)?.broadcast(src, dst, index)
    }

    #[entry(module = Collective, name = "send", fields(replica_groups = self.replica_groups()))]
    fn send_dyn(&self, src: DynSpan, to: Rank) -> Result<()> {
        self.transfer("send", self.one_way("send", src, to, true)?, None)
    }

    #[entry(module = Collective, name = "receive", fields(replica_groups = self.replica_groups()))]
    fn receive_dyn(&self, dst: DynSpan, from: Rank) -> Result<()> {
        self.transfer("receive", self.one_way("receive", dst, from, false)?, None)
    }

    #[entry(module = Collective, name = "send_receive", fields(replica_groups = self.replica_groups()))]
    fn send_receive_dyn(&self, src: DynSpan, to: Rank, dst: DynSpan, from: Rank) -> Result<()> {
        const NAME: &str = "send_receive";
        ensure!(!src.overlaps(dst), NAME, "{src:?} and {dst:?} overlap");
        self.local.bundle_copies(src.dtype, &[CopyKernel::Transfer, CopyKernel::WithinRank])?;
        if [to, from] == [self.ranks()[self.index()]; 2] {
            block_len(NAME, src, dst, [1, 1])?;
            return self.local.copy(src, dst);
        }
        let (send, receive) = (self.one_way(NAME, src, to, true)?, self.one_way(NAME, dst, from, false)?);
        if to == from {
            return self.transfer(NAME, PeerTransfer { src, sends: true, ..receive }, None);
        }
        self.transfer(NAME, send, Some(receive))
    }

    #[track_caller]
    fn transfer(&self, operation: &str, first: PeerTransfer, second: Option<PeerTransfer>) -> Result<()> {
        match &self.multi_host {
            None => self.local.transfer(self.stream(), operation, first, second),
            Some(multi_host) => multi_host.transfer(&self.local, operation, first, second),
        }
    }

    /// Checks the arguments of a transfer that either sends `span` to `peer` or receives it from `peer`.
    fn one_way<'a>(
        &self,
        name: &'static str,
        span: DynSpan<'a>,
        peer: Rank,
        sends: bool,
    ) -> Result<PeerTransfer<'a>> {
        check_count(name, span.len())?;
        let member = self.index_of(name, if sends { "receiver" } else { "sender" }, peer)?;
        ensure!(
            member != self.index(),
            name,
            "a rank can send to itself only in a `send_receive` from itself"
        );
        Ok(PeerTransfer { member, src: span, dst: span, sends, receives: !sends })
    }
}

/// For each member, the elements that go to it and those that come from it. Blocks follow each other with no gaps.
fn blocks(
    send_counts: &[usize],
    receive_counts: &[usize],
) -> impl Iterator<Item = [Range<usize>; 2]> + Clone {
    send_counts.iter().zip(receive_counts).scan([0, 0], |starts, (sent, received)| {
        let blocks = [starts[0]..starts[0] + sent, starts[1]..starts[1] + received];
        *starts = [blocks[0].end, blocks[1].end];
        Some(blocks)
    })
}
