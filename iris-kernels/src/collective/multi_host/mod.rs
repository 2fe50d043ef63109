//! Groups that span hosts: kernels work within each host, and messages travel between hosts.
//!
//! The calling thread drives the messages, so a call returns only when this rank's messages are done. Every call of all
//! members starts with [`MultiHost::agree`], so that later messages have the lengths that both ends expect.
//!
//! For each part of the data, one member of each host is the *leader*: it sends and receives on its host's behalf.

mod doubling;
pub(crate) mod kernels;
mod overflow;
mod pairs;
mod pipeline;
mod tree;

use std::ops::Range;

use iris::network::{Network, Transfer};
use iris::prelude::*;
use iris::{DType, Result, WorldError};

use super::barrier::MAX_NUMBERS;
use super::call::CallWord;
use super::local::LocalGroup;
use super::local_reduce::Reduction;
use super::span::DynSpan;
use super::tuning::Tuning;
use overflow::FLAG_BYTES;
pub(super) use pipeline::Collective;

/// The most members of one host that are leaders at the same time.
const MAX_LEADERS: usize = 8;

/// The most chunks in flight in one direction.
const WINDOW: usize = 8;

/// Messages with the same sender, receiver and tag match in the order in which they were started.
#[derive(Clone, Copy)]
enum Tag {
    Headers,
    Totals,
    Data,
}

/// A call word, followed by the numbers of a named call.
type Header = [u64; 1 + MAX_NUMBERS];

/// Which members are on which host, and the sizes that follow from that. Only `host` differs between members.
pub(super) struct Topology {
    ranks: Vec<Rank>,
    /// For each host that has members, their indices in the group, ascending.
    pub hosts: Vec<Vec<usize>>,
    /// This rank's index in `hosts`.
    host: usize,
    /// The most members on one host.
    widest: usize,
    /// The most shards of one batch of the [`pipeline`] that have the same leader.
    shards_per_leader: usize,
    /// The bytes of a message that goes straight from one buffer to another.
    chunk: usize,
    /// The bytes of each shard that one host reduces.
    piece: usize,
}

impl Topology {
    /// `ranks` are ranks of this world, and include this one.
    pub fn of(ctx: &Context, ranks: &[Rank]) -> Result<Self> {
        let mut hosts = vec![Vec::new(); ctx.host_count()];
        for (member, rank) in ranks.iter().enumerate() {
            hosts[ctx.host_of(*rank)?].push(member);
        }
        let host = hosts[..ctx.host_index()].iter().filter(|members| !members.is_empty()).count();
        hosts.retain(|members| !members.is_empty());
        let widest = hosts.iter().map(Vec::len).max().unwrap_or(1);
        let is_even = hosts.iter().all(|members| members.len() == widest);
        let shards_per_leader = if is_even { 1 } else { widest.min(MAX_LEADERS) };
        let (chunk, budget) = Tuning::message_limits(ctx.device());
        let mut topology =
            Self { ranks: ranks.to_vec(), hosts, host, widest, shards_per_leader, chunk, piece: 0 };
        topology.piece = (budget / topology.pieces() / 128 * 128).clamp(128, chunk);
        Ok(topology)
    }

    /// The largest all-reduce that is faster by [`doubling`], which sends all the data in each of its steps. Two hosts
    /// need only one step.
    pub fn max_doubling_bytes(&self) -> usize {
        self.chunk / if self.hosts.len() == 2 { 8 } else { 64 }
    }

    /// The ranks of the members on this host.
    pub fn local_ranks(&self) -> Vec<Rank> {
        self.hosts[self.host].iter().map(|&member| self.ranks[member]).collect()
    }

    /// The size of the staging buffer. A group within one host has none.
    pub fn staging_bytes(&self) -> usize {
        if self.hosts.len() > 1 {
            (self.pieces() * self.piece).max(WINDOW * self.chunk) + FLAG_BYTES
        } else {
            0
        }
    }

    /// How many pieces the staging buffer holds: one widened shard, and a leader's [`Slot`]s for two batches.
    fn pieces(&self) -> usize {
        self.hosts.len() + 2 * self.shards_per_leader * (2 * self.hosts.len() + 1)
    }

    /// The rank of the member at `index` among those of `host`.
    fn rank_at(&self, host: usize, index: usize) -> Rank {
        self.ranks[self.hosts[host][index]]
    }

    /// The host of `member`, and its index among that host's members.
    fn locate(&self, member: usize) -> (usize, usize) {
        let find = |(host, members): (usize, &Vec<usize>)| Some((host, members.binary_search(&member).ok()?));
        self.hosts.iter().enumerate().find_map(find).expect("every member has a host")
    }

    /// The index of `member` among this host's members, if it is one of them.
    fn local_index(&self, member: usize) -> Option<usize> {
        self.hosts[self.host].binary_search(&member).ok()
    }
}

/// What a group that spans hosts has besides its [`LocalGroup`].
pub(super) struct MultiHost {
    pub topology: Topology,
    pub network: Network,
    pub staging: Buffer<u128>,
    /// Runs one half of a `send_receive`, while the group's stream runs the other.
    pub second_stream: Stream,
}

impl MultiHost {
    /// Prepares a call without comparing it among the members, as a point-to-point call must.
    fn session<'a>(&'a self, local: &'a LocalGroup, call: CallWord) -> Result<Session<'a>> {
        let Self { topology, network, .. } = self;
        let staging = DynSpan::of(&self.staging)?.retyped(DType::U8);
        Ok(Session { topology, network, staging, local, stream: &local.stream, call })
    }

    /// Returns once every member's stream has come here with the same `call`.
    #[track_caller]
    pub fn start<'a>(&'a self, local: &'a LocalGroup, call: CallWord) -> Result<Session<'a>> {
        self.agree(local, call, [0; MAX_NUMBERS])
    }

    /// As [`start`](Self::start), and compares `numbers` too. The members of each host agree, then the hosts' first
    /// members run a dissemination barrier, and then each releases its host's other members.
    #[track_caller]
    pub fn agree<'a>(
        &'a self,
        local: &'a LocalGroup,
        call: CallWord,
        numbers: [u64; MAX_NUMBERS],
    ) -> Result<Session<'a>> {
        let session = self.session(local, call)?;
        let (host, hosts) = (self.topology.host, self.topology.hosts.len());
        if local.size > 1 {
            session.on_host(|| local.agree(call, numbers, [0; 2]))?;
        }
        local.stream.synchronize()?;
        let header: Header = std::array::from_fn(|word| word.checked_sub(1).map_or(call.0, |at| numbers[at]));
        let distances = (0..hosts.next_power_of_two().ilog2()).map(|round| 1 << round);
        for distance in distances.filter(|_| local.index == 0) {
            let [to, from] =
                [distance, hosts - distance].map(|step| self.topology.rank_at((host + step) % hosts, 0));
            let [arrival, departure] = session.exchange_headers(header, to, from)?;
            session.check_header(arrival, from, header, header)?;
            session.wait([departure])?;
        }
        if local.size > 1 {
            session.on_host(|| local.agree(call, numbers, [0; 2]))?;
            local.stream.synchronize()?;
        }
        Ok(session)
    }
}

/// One call on a group that spans hosts.
#[derive(Clone, Copy)]
pub(super) struct Session<'a> {
    topology: &'a Topology,
    network: &'a Network,
    /// The staging buffer, as bytes.
    staging: DynSpan<'a>,
    local: &'a LocalGroup,
    stream: &'a Stream,
    /// Names the call in errors.
    call: CallWord,
}

/// The part of the staging buffer for one shard in flight. A total counts as one element, even if it has a scaled sum.
#[derive(Clone, Copy)]
struct Slot<'a> {
    /// This host's running totals: one piece for each host.
    totals: DynSpan<'a>,
    /// As much again, for the totals that arrive.
    inbox: DynSpan<'a>,
    /// One piece, in the result's type.
    result: DynSpan<'a>,
}

impl<'a> Session<'a> {
    /// Starts to receive a header from `from` and to send `header` to `to`. Returns the transfers in that order.
    fn exchange_headers(&self, header: Header, to: Rank, from: Rank) -> Result<[Transfer; 2]> {
        let (bytes, tag) = (header.map(u64::to_le_bytes), Tag::Headers as usize);
        let arrival = self.network.receive_bytes(size_of::<Header>(), from, tag)?;
        Ok([arrival, self.network.send_bytes(bytes.as_flattened(), to, tag)?])
    }

    /// Waits for a header, and fails the world unless it is `expected`. The error shows `own` as this rank's call.
    fn check_header(&self, arrival: Transfer, from: Rank, expected: Header, own: Header) -> Result<()> {
        let bytes = self.network.wait(arrival, &self.call)?;
        let theirs = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let Some((word, theirs)) = theirs.enumerate().find(|&(word, theirs)| theirs != expected[word]) else {
            return Ok(());
        };
        let mut sides = [(self.local_rank(self.local.index).index(), own[word]), (from.index(), theirs)];
        sides.sort();
        let (ranks, calls) = (sides.map(|side| side.0), sides.map(|side| CallWord(side.1).to_string()));
        Err(self.network.fail(WorldError::Disagreement { ranks, calls }))
    }

    /// Waits for the stream, and starts to send `span`.
    #[track_caller]
    fn send(&self, span: DynSpan, to: Rank, tag: Tag) -> Result<Transfer> {
        // SAFETY: a call borrows its buffers until it has waited for all its transfers, or the world has failed.
        unsafe { self.network.send(self.stream, span.bytes, to, tag as usize) }
    }

    /// Starts to receive into `span`, which no queued work may use.
    fn receive(&self, span: DynSpan, from: Rank, tag: Tag) -> Result<Transfer> {
        // SAFETY: a call borrows its buffers until it has waited for all its transfers, or the world has failed.
        unsafe { self.network.receive(self.stream, span.bytes, from, tag as usize) }
    }

    #[track_caller]
    fn wait(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result<()> {
        for transfer in transfers {
            self.network.wait(transfer, &self.call)?;
        }
        Ok(())
    }

    fn local_rank(&self, index: usize) -> Rank {
        self.topology.rank_at(self.topology.host, index)
    }

    fn slot(&self, job: &Reduction, index: usize) -> Slot<'a> {
        let (hosts, piece) = (self.topology.hosts.len(), self.topology.piece);
        let start = (hosts + index * (2 * hosts + 1)) * piece;
        let pieces =
            |range: Range<usize>| self.staging.slice(start + range.start * piece..start + range.end * piece);
        let totals =
            |range| pieces(range).retyped(job.total_kernels().accumulator()).grouped(job.method.width());
        let result = pieces(2 * hosts..2 * hosts + 1).retyped(job.src.dtype);
        Slot { totals: totals(0..hosts), inbox: totals(hosts..2 * hosts), result }
    }

    /// Reduces `part` over this host's members, into running totals that are not yet rounded or divided. Returns where
    /// the member at `leader` has them: in `room`, or in `part` itself if there is nothing to do.
    #[track_caller]
    fn reduce_on_host<'s>(
        &self,
        job: &Reduction,
        part: DynSpan<'s>,
        room: DynSpan<'s>,
        leader: usize,
    ) -> Result<DynSpan<'s>>
    where
        'a: 's,
    {
        let (room, is_alone, mut src) = (room.slice(0..part.len()), self.local.size == 1, part);
        if part.bytes.len() < room.bytes.len() {
            src = if is_alone { room } else { self.staging.slice(0..room.bytes.len()).retyped(room.dtype) };
            job.total_kernels().widen(self, part, src, job.method)?;
        }
        if is_alone {
            return Ok(src);
        }
        let job = Reduction { src, dst: room.retyped(room.dtype), ..job.of_totals() };
        self.on_host(|| self.local.reduce(&job, leader, self.local_rank(leader)))?;
        Ok(room)
    }

    /// Sets the `dst` of this host's members to the `src` of the one at `leader`.
    #[track_caller]
    fn broadcast_on_host(&self, src: DynSpan, dst: DynSpan, leader: usize) -> Result<()> {
        if self.local.size == 1 {
            return self.local.copy(src, dst);
        }
        self.on_host(|| self.local.broadcast(src, dst, leader, self.local_rank(leader)))
    }

    /// Runs `launch`, whose kernels wait for this host's other members, and keeps messages moving meanwhile.
    fn on_host(&self, launch: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        if self.local.size == 1 { launch() } else { self.network.with_progress(self.stream, launch) }
    }
}

/// `0..len` in ranges of at most `each`.
fn chunks(len: usize, each: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(each).map(move |start| start..len.min(start + each))
}
