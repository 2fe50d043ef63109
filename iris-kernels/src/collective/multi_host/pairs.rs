//! `all_to_all`, `send` and `receive` between hosts. Only one member needs each block, so it goes straight there.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::resume_unwind;
use std::thread;

use iris::Result;
use iris::network::Transfer;
use iris::prelude::Rank;

use super::{Header, MultiHost, Session, Tag, WINDOW};
use crate::collective::call::IS_RECEIVING;
use crate::collective::local::LocalGroup;
use crate::collective::local_exchange::{PeerTransfer, block_call};
use crate::collective::span::DynSpan;

/// What this rank sends to one member of another host, and receives from it.
#[derive(Clone, Copy)]
struct Pair<'a> {
    peer: Rank,
    src: DynSpan<'a>,
    dst: DynSpan<'a>,
    /// The call words, as in `Route::posted` and `Route::awaited`, unless the members have agreed on the lengths already.
    calls: Option<[u64; 2]>,
}

/// The messages that carry one chunk of a [`Pair`] in each direction.
#[derive(Default)]
struct ChunkInFlight {
    /// With a pair's first chunk: the peer's header, its rank, and the call word to check the header against.
    header: Option<(Transfer, Rank, u64)>,
    transfers: Vec<Transfer>,
}

/// Works through pairs with up to [`WINDOW`] chunks in flight. The peers must take their pairs in a matching order.
struct PairQueue<'a> {
    session: Session<'a>,
    /// The pairs that have chunks left to start.
    pairs: VecDeque<Pair<'a>>,
    /// How many bytes of the first pair have been started.
    offset: usize,
    in_flight: VecDeque<ChunkInFlight>,
    chunks_started: usize,
}

impl<'a> PairQueue<'a> {
    #[track_caller]
    fn start(session: Session<'a>, pairs: VecDeque<Pair<'a>>) -> Result<Self> {
        session.stream.synchronize()?;
        let mut queue = Self { session, pairs, offset: 0, in_flight: VecDeque::new(), chunks_started: 0 };
        queue.fill_window()?;
        Ok(queue)
    }

    #[track_caller]
    fn fill_window(&mut self) -> Result<()> {
        let (session, chunk_bytes) = (self.session, self.session.topology.chunk);
        while self.in_flight.len() < WINDOW
            && let Some(&Pair { peer, src, dst, calls }) = self.pairs.front()
        {
            let mut chunk = ChunkInFlight::default();
            if let Some([posted, awaited]) = calls.filter(|_| self.offset == 0) {
                let [arrival, departure] = session.exchange_headers(header(posted), peer, peer)?;
                chunk = ChunkInFlight { header: Some((arrival, peer, awaited)), transfers: vec![departure] };
            }
            let [mut from, into] = [src, dst].map(|span| {
                let element_at = |bytes: usize| span.len().min(bytes / span.bytes_of(1));
                span.slice(element_at(self.offset)..element_at(self.offset + chunk_bytes))
            });
            // In place, what arrives would overwrite what is being sent.
            if from.overlaps(into) {
                let start = self.chunks_started % WINDOW * chunk_bytes;
                let copy = session.staging.slice(start..start + from.bytes.len()).retyped(from.dtype);
                session.local.copy(from, copy)?;
                session.stream.synchronize()?;
                from = copy;
            }
            if into.len() > 0 {
                chunk.transfers.push(session.receive(into, peer, Tag::Data)?);
            }
            if from.len() > 0 {
                chunk.transfers.push(session.send(from, peer, Tag::Data)?);
            }
            self.in_flight.push_back(chunk);
            (self.chunks_started, self.offset) = (self.chunks_started + 1, self.offset + chunk_bytes);
            if self.offset >= src.bytes.len().max(dst.bytes.len()) {
                self.pairs.pop_front();
                self.offset = 0;
            }
        }
        Ok(())
    }

    #[track_caller]
    fn finish(mut self) -> Result<()> {
        while let Some(chunk) = self.in_flight.pop_front() {
            if let Some((arrival, peer, awaited)) = chunk.header {
                self.session.check_header(arrival, peer, header(awaited ^ IS_RECEIVING), header(awaited))?;
            }
            self.session.wait(chunk.transfers)?;
            self.fill_window()?;
        }
        Ok(())
    }
}

fn header(call: u64) -> Header {
    std::array::from_fn(|word| if word == 0 { call } else { 0 })
}

impl Session<'_> {
    /// `blocks` has, for each member, the elements that go to it and those that come from it. If `checks_lengths`, each
    /// pair of members first compares the lengths of its blocks.
    #[track_caller]
    pub fn all_to_all(
        &self,
        [src, dst]: [DynSpan; 2],
        blocks: Vec<[Range<usize>; 2]>,
        checks_lengths: bool,
    ) -> Result<()> {
        let (topology, in_place) = (self.topology, src.overlaps(dst));
        let local_members = &topology.hosts[topology.host];
        let local_blocks = local_members.iter().map(|&member| blocks[member].clone());
        self.on_host(|| self.local.all_to_all_v([src, dst], local_blocks, in_place))?;

        // In step `n`, each member is paired with the one whose index adds up to `n` with its own, modulo the size.
        let (size, own) = (blocks.len(), local_members[self.local.index]);
        let partners = (0..size).map(|step| (step + size - own) % size);
        let pairs = partners.filter(|&member| topology.local_index(member).is_none()).map(|member| {
            let [sent, received] = blocks[member].clone();
            let [posted, awaited] =
                [&sent, &received].map(|block| block_call(src.dtype, block.len(), in_place).0);
            let calls = checks_lengths.then_some([posted, awaited | IS_RECEIVING]);
            Pair { peer: topology.ranks[member], src: src.slice(sent), dst: dst.slice(received), calls }
        });
        PairQueue::start(*self, pairs.collect())?.finish()
    }
}

impl MultiHost {
    /// As [`LocalGroup::transfer`], with members on any host.
    #[track_caller]
    pub fn transfer<'a>(
        &'a self,
        local: &'a LocalGroup,
        operation: &str,
        first: PeerTransfer<'a>,
        second: Option<PeerTransfer<'a>>,
    ) -> Result<()> {
        let on_host =
            |it: PeerTransfer<'a>| Some(PeerTransfer { member: self.topology.local_index(it.member)?, ..it });
        let start = |it: PeerTransfer<'a>| {
            let (peer, calls, [sent, received]) = (self.topology.ranks[it.member], it.calls(), it.counts());
            let (src, dst) = (it.src.slice(0..sent), it.dst.slice(0..received));
            let pair = Pair { peer, src, dst, calls: Some(calls.map(|call| call.0)) };
            PairQueue::start(self.session(local, calls[0])?, [pair].into())
        };
        let Some(second) = second else {
            let Some(near) = on_host(first) else { return start(first)?.finish() };
            return local.transfer(&local.stream, operation, near, None);
        };
        match [first, second].map(|it| (on_host(it), it)) {
            [(Some(send), _), (Some(receive), _)] => {
                local.transfer(&local.stream, operation, send, Some(receive))
            }
            [(Some(near), _), (None, remote)] | [(None, remote), (Some(near), _)] => {
                self.second_stream.wait(&local.stream.record()?)?;
                local.transfer(&self.second_stream, operation, near, None)?;
                start(remote)?.finish()?;
                local.stream.wait(&self.second_stream.record()?)
            }
            [(None, send), (None, receive)] => {
                // Either peer may make its call only after the other's has ended. A half whose messages have all been
                // started needs nothing more from this thread. Otherwise each half needs a thread.
                let (receiving, mut sending) = (start(receive)?, start(send)?);
                if sending.pairs.is_empty() {
                    return receiving.finish().and_then(|()| sending.finish());
                }
                if receiving.pairs.is_empty() {
                    return sending.finish().and_then(|()| receiving.finish());
                }
                sending.session.stream = &self.second_stream;
                thread::scope(|scope| {
                    let (sent, received) = (scope.spawn(|| sending.finish()), receiving.finish());
                    received.and(sent.join().unwrap_or_else(|panic| resume_unwind(panic)))
                })
            }
        }
    }
}
