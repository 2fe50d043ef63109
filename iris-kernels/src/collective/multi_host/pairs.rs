//! Data that only one member needs goes straight to it: `all_to_all`, `send` and `receive`.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::resume_unwind;
use std::thread;

use iris::Result;
use iris::network::Transfer;
use iris::prelude::Rank;

use super::{Across, Header, Lane, Session, WINDOW};
use crate::collective::call::{Call, IS_RECEIVING, Kind};
use crate::collective::local::Local;
use crate::collective::local_exchange::{Half, varied_call};
use crate::collective::span::Data;

/// What goes to one member of another host, and what comes from it.
#[derive(Clone, Copy)]
struct Pair<'a> {
    peer: Rank,
    out: Data<'a>,
    back: Data<'a>,
    /// The call to post, and this side of the one that the peer is to post. None if the lengths are agreed on.
    calls: Option<[Call; 2]>,
}

/// One chunk of a pair in each direction, on its way.
struct Step {
    header: Option<(Transfer, Rank, Call)>,
    transfers: Vec<Transfer>,
}

/// Pairs, in an order in which their peers take them too, with a [`WINDOW`] of steps started.
struct Flow<'a> {
    session: Session<'a>,
    pairs: VecDeque<Pair<'a>>,
    /// The bytes of the first pair that have been started.
    done: usize,
    steps: VecDeque<Step>,
    started: usize,
}

impl<'a> Flow<'a> {
    #[track_caller]
    fn start(session: Session<'a>, pairs: impl IntoIterator<Item = Pair<'a>>) -> Result<Self> {
        session.stream.synchronize()?;
        let mut flow =
            Self { session, pairs: pairs.into_iter().collect(), done: 0, steps: VecDeque::new(), started: 0 };
        flow.fill()?;
        Ok(flow)
    }

    #[track_caller]
    fn fill(&mut self) -> Result<()> {
        let (session, chunk) = (self.session, self.session.spread.chunk);
        while let Some(&Pair { peer, out, back, calls }) =
            self.pairs.front().filter(|_| self.steps.len() < WINDOW)
        {
            let mut step = Step { header: None, transfers: Vec::new() };
            if let Some([posted, awaited]) = calls.filter(|_| self.done == 0) {
                let [arrival, departure] = session.start_headers(header(posted), peer, peer)?;
                step.header = Some((arrival, peer, awaited));
                step.transfers.push(departure);
            }
            let [mut from, into] = [out, back].map(|data| {
                let end_at = |bytes: usize| data.len().min(bytes / data.bytes_of(1));
                data.slice(end_at(self.done)..end_at(self.done + chunk))
            });
            if from.overlaps(into) {
                let room = self.started % WINDOW * chunk;
                let room = session.staging()?.slice(room..room + from.bytes.len()).retyped(from.element);
                session.local.copy(from, room)?;
                session.stream.synchronize()?;
                from = room;
            }
            if into.len() > 0 {
                step.transfers.push(session.receive(into, peer, Lane::Data)?);
            }
            if from.len() > 0 {
                step.transfers.push(session.send(from, peer, Lane::Data)?);
            }
            self.steps.push_back(step);
            (self.started, self.done) = (self.started + 1, self.done + chunk);
            if self.done >= out.bytes.len().max(back.bytes.len()) {
                self.pairs.pop_front();
                self.done = 0;
            }
        }
        Ok(())
    }

    /// Whether its peers need nothing more of this rank than that MPI runs.
    fn is_all_started(&self) -> bool {
        self.pairs.is_empty()
    }

    #[track_caller]
    fn finish(mut self) -> Result<()> {
        while let Some(step) = self.steps.pop_front() {
            if let Some((arrival, peer, awaited)) = step.header {
                self.session.compare(
                    arrival,
                    peer,
                    header(Call(awaited.0 ^ IS_RECEIVING)),
                    header(awaited),
                )?;
            }
            self.session.wait(step.transfers)?;
            self.fill()?;
        }
        Ok(())
    }
}

fn header(call: Call) -> Header {
    std::array::from_fn(|word| if word == 0 { call.0 } else { 0 })
}

impl Session<'_> {
    /// `blocks` has, for each member, the elements that go to it and those that come from it. Unless `is_varied`, the
    /// members have agreed on their lengths.
    #[track_caller]
    pub fn all_to_all(
        &self,
        src: Data,
        dst: Data,
        blocks: &[[Range<usize>; 2]],
        is_varied: bool,
    ) -> Result<()> {
        let (spread, in_place) = (self.spread, src.overlaps(dst));
        let neighbours = &spread.hosts[spread.host];
        let near = neighbours.iter().map(|&place| blocks[place].clone());
        self.with_progress(|| self.local.all_to_all_v(src, dst, near, in_place))?;

        // In each turn the members whose places add up to its number are a pair.
        let (size, own) = (blocks.len(), neighbours[self.local.index]);
        let partners = (0..size).map(|turn| (turn + size - own) % size);
        let pairs = partners.filter(|&place| spread.neighbour(place).is_none()).map(|place| {
            let [out, back] = blocks[place].clone();
            let [posted, awaited] = [out.len(), back.len()].map(|count| varied_call(src, count, in_place));
            let calls = is_varied.then_some([posted, awaited.with(IS_RECEIVING)]);
            Pair { peer: spread.ranks[place], out: src.slice(out), back: dst.slice(back), calls }
        });
        Flow::start(*self, pairs)?.finish()
    }
}

impl Across {
    /// Sends, receives, or both, with members anywhere.
    #[track_caller]
    pub fn transfer(&self, local: &Local, operation: &str, out: Half, back: Half) -> Result<()> {
        let [near_out, near_back] = [out, back].map(|half| Some((half?.0, self.spread.neighbour(half?.1)?)));
        let (far_out, far_back) = (out.filter(|_| near_out.is_none()), back.filter(|_| near_back.is_none()));
        let start =
            |stream, (pair, call)| Flow::start(Session { stream, ..self.session(local, call) }, [pair]);
        match (far_out, far_back) {
            (None, None) => local.transfer(&local.stream, operation, near_out, near_back),
            (Some((_, to)), Some((_, from))) if to != from => {
                let [sending, receiving] = [self.pair(out, None), self.pair(None, back)];
                let (receiving, mut sending) =
                    (start(&local.stream, receiving)?, start(&local.stream, sending)?);
                if sending.is_all_started() {
                    return receiving.finish().and_then(|()| sending.finish());
                }
                if receiving.is_all_started() {
                    return sending.finish().and_then(|()| receiving.finish());
                }
                // Either peer may come only once the other has finished.
                sending.session.stream = &self.aside;
                thread::scope(|scope| {
                    let (sent, received) = (scope.spawn(|| sending.finish()), receiving.finish());
                    received.and(sent.join().unwrap_or_else(|panic| resume_unwind(panic)))
                })
            }
            _ if near_out.or(near_back).is_none() => start(&local.stream, self.pair(out, back))?.finish(),
            _ => {
                self.aside.wait(&local.stream.record()?)?;
                local.transfer(&self.aside, operation, near_out, near_back)?;
                start(&local.stream, self.pair(far_out, far_back))?.finish()?;
                local.stream.wait(&self.aside.record()?)
            }
        }
    }

    /// One or both halves with the same member, and the call by which errors name them.
    fn pair<'a>(&self, out: Half<'a>, back: Half<'a>) -> (Pair<'a>, Call) {
        let (any, place) = out.or(back).expect("there is a half");
        let kind = if out.and(back).is_some() { Kind::Swap } else { Kind::Transfer };
        let call = |half: Half| half.map(|(data, _)| Call::new(kind, data.element, data.len()));
        let (sending, receiving) = (call(out), call(back).map(|call| call.with(IS_RECEIVING)));
        let calls = sending.or(receiving).zip(receiving.or(sending)).map(<[Call; 2]>::from);
        let [out, back] = [out, back].map(|half| half.map_or(any.slice(0..0), |half| half.0));
        (Pair { peer: self.spread.ranks[place], out, back, calls }, calls.expect("there is a half")[0])
    }
}
