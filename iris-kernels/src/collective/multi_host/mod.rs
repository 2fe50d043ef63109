//! Groups that span hosts: kernels within each host, and messages between them.
//!
//! The host's thread drives the messages, so a call returns when this rank's part of them is done. Every call of all
//! members starts with [`Across::agree`], so that later messages have the lengths that both ends expect.

mod doubling;
mod kernels;
mod overflow;
mod pairs;
mod pipeline;
mod tree;

use iris::network::{Network, Transfer};
use iris::prelude::*;
use iris::{Result, WorldError};

pub(super) use kernels::{flag_outliers, fold, widen};

use super::Algorithm;
use super::barrier::MAX_NUMBERS;
use super::call::Call;
use super::local::Local;
use super::local_reduce::Reduction;
use super::span::Data;
use super::tuning::Tuning;
use overflow::FLAG_BYTES;

/// The most members of a host that carry data at once.
const MAX_RAILS: usize = 8;

/// The most chunks that are on their way in one direction.
const WINDOW: usize = 8;

/// Messages match in their order only within one of these.
#[derive(Clone, Copy)]
enum Lane {
    Headers,
    Totals,
    Data,
}

/// A call, and the numbers of a named one.
type Header = [u64; 1 + MAX_NUMBERS];

/// Where a group's members are, and the sizes that follow from that. It is the same on all of them, but for `host`.
pub(super) struct Spread {
    ranks: Vec<Rank>,
    /// The places in the group of each host's members, ascending.
    hosts: Vec<Vec<usize>>,
    /// This rank's.
    host: usize,
    /// The members of the fullest host.
    widest: usize,
    /// The most shards of a wave that one member carries.
    load: usize,
    /// The bytes of a chunk that goes straight from one buffer to another.
    chunk: usize,
    /// The bytes that one host reduces of each shard.
    piece: usize,
}

/// What a group that spans hosts has besides its [`Local`] part.
pub(super) struct Across {
    spread: Spread,
    network: Network,
    staging: Buffer<u128>,
    /// For the second half of a `send_receive`.
    aside: Stream,
}

/// One call on such a group.
#[derive(Clone, Copy)]
pub(super) struct Session<'a> {
    across: &'a Across,
    spread: &'a Spread,
    local: &'a Local,
    stream: &'a Stream,
    call: Call,
}

impl Spread {
    /// `ranks` are of this world, and have this rank.
    pub fn of(ctx: &Context, ranks: &[Rank]) -> Result<Self> {
        let mut hosts = vec![Vec::new(); ctx.host_count()];
        for (place, rank) in ranks.iter().enumerate() {
            hosts[ctx.host_of(*rank)?].push(place);
        }
        let host = hosts[..ctx.host_index()].iter().filter(|places| !places.is_empty()).count();
        hosts.retain(|places| !places.is_empty());
        let widest = hosts.iter().map(Vec::len).max().unwrap_or(1);
        let load = if hosts.iter().all(|places| places.len() == widest) { 1 } else { widest.min(MAX_RAILS) };
        let (chunk, budget) = Tuning::messages(ctx.device());
        let mut spread = Self { ranks: ranks.to_vec(), hosts, host, widest, load, chunk, piece: 0 };
        spread.piece = (budget / spread.pieces() / 128 * 128).clamp(128, chunk);
        Ok(spread)
    }

    pub fn spans_hosts(&self) -> bool {
        self.hosts.len() > 1
    }

    /// The members on this rank's host.
    pub fn neighbours(&self) -> Vec<Rank> {
        self.hosts[self.host].iter().map(|&place| self.ranks[place]).collect()
    }

    pub fn staging_bytes(&self) -> usize {
        if self.spans_hosts() {
            (self.pieces() * self.piece).max(WINDOW * self.chunk) + FLAG_BYTES
        } else {
            0
        }
    }

    /// How many pieces the staging buffer holds: a widened shard, and a member's [`Slot`]s for two waves.
    fn pieces(&self) -> usize {
        self.hosts.len() + 2 * self.load * (2 * self.hosts.len() + 1)
    }

    /// The rank of the member at `index` among those of `host`.
    fn rank_at(&self, host: usize, index: usize) -> Rank {
        self.ranks[self.hosts[host][index]]
    }

    /// The host of the member at `place`, and its index there.
    fn locate(&self, place: usize) -> (usize, usize) {
        let find = |(host, places): (usize, &Vec<usize>)| Some((host, places.binary_search(&place).ok()?));
        self.hosts.iter().enumerate().find_map(find).expect("every member has a host")
    }

    /// The index on this host of the member at `place`, if it is here.
    fn neighbour(&self, place: usize) -> Option<usize> {
        self.hosts[self.host].binary_search(&place).ok()
    }
}

impl Across {
    pub fn new(ctx: &Context, spread: Spread, network: Network, staging: Buffer<u128>) -> Result<Self> {
        Ok(Self { spread, network, staging, aside: ctx.new_stream()? })
    }

    pub fn hosts(&self) -> usize {
        self.spread.hosts.len()
    }

    pub fn algorithm_for(&self, bytes: usize) -> Algorithm {
        // Doubling sends everything once in each of its steps, of which two hosts need only one.
        let most = self.spread.chunk / if self.hosts() == 2 { 8 } else { 64 };
        if bytes <= most { Algorithm::OneShot } else { Algorithm::TwoShot }
    }

    /// For a call that not all members make.
    pub fn session<'a>(&'a self, local: &'a Local, call: Call) -> Session<'a> {
        Session { across: self, spread: &self.spread, local, stream: &local.stream, call }
    }

    /// Returns once every member's stream has come here with the same `call`.
    #[track_caller]
    pub fn start<'a>(&'a self, local: &'a Local, call: Call) -> Result<Session<'a>> {
        self.agree(local, call, [0; MAX_NUMBERS])
    }

    /// [`start`](Self::start), with numbers. The members of each host compare, and then their first ones, in rounds in
    /// which each hears, by way of another, of twice as many hosts.
    #[track_caller]
    pub fn agree<'a>(
        &'a self,
        local: &'a Local,
        call: Call,
        numbers: [u64; MAX_NUMBERS],
    ) -> Result<Session<'a>> {
        let (session, Spread { host, hosts, .. }) = (self.session(local, call), &self.spread);
        if local.size > 1 {
            session.with_progress(|| local.agree(call, numbers, [0; 2]))?;
        }
        local.stream.synchronize()?;
        let header: Header = std::array::from_fn(|word| word.checked_sub(1).map_or(call.0, |at| numbers[at]));
        let distances = (0..hosts.len().next_power_of_two().ilog2()).map(|round| 1 << round);
        for distance in distances.filter(|_| local.index == 0) {
            let [to, from] = [distance, hosts.len() - distance].map(|step| (host + step) % hosts.len());
            let [to, from] = [to, from].map(|host| self.spread.rank_at(host, 0));
            let [arrival, departure] = session.start_headers(header, to, from)?;
            session.compare(arrival, from, header, header)?;
            session.wait([departure])?;
        }
        if local.size > 1 {
            session.with_progress(|| local.agree(call, numbers, [0; 2]))?;
            local.stream.synchronize()?;
        }
        Ok(session)
    }
}

/// The room for one shard on its way. An element is one total, however many accumulators that takes.
#[derive(Clone, Copy)]
struct Slot<'a> {
    /// This host's running totals: a piece for each host.
    totals: Data<'a>,
    /// As much again, for what arrives.
    inbox: Data<'a>,
    /// One piece, in the result's type.
    result: Data<'a>,
}

impl<'a> Session<'a> {
    fn start_headers(&self, header: Header, to: Rank, from: Rank) -> Result<[Transfer; 2]> {
        let (network, lane) = (&self.across.network, Lane::Headers as usize);
        let arrival = network.receive_bytes(size_of::<Header>(), from, lane)?;
        Ok([arrival, network.send_bytes(header.map(u64::to_le_bytes).as_flattened(), to, lane)?])
    }

    /// Ends the world unless the header that arrives is `expected`. The error gives `own` for this side.
    fn compare(&self, arrival: Transfer, from: Rank, expected: Header, own: Header) -> Result<()> {
        let bytes = self.across.network.wait(arrival, &self.call)?;
        let theirs = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let Some((word, theirs)) = theirs.enumerate().find(|&(word, theirs)| theirs != expected[word]) else {
            return Ok(());
        };
        let mut sides =
            [(self.spread.rank_at(self.spread.host, self.local.index), own[word]), (from, theirs)];
        sides.sort_by_key(|side| side.0.index());
        let (ranks, calls) = (sides.map(|side| side.0.index()), sides.map(|side| Call::describe(side.1)));
        Err(self.across.network.fail(WorldError::Disagreement { ranks, calls }))
    }

    /// It first waits for the stream.
    #[track_caller]
    fn send(&self, data: Data, to: Rank, lane: Lane) -> Result<Transfer> {
        // SAFETY: a call waits for each of its transfers while it still borrows the buffers, unless the world fails.
        unsafe { self.across.network.send(self.stream, data.bytes, to, lane as usize) }
    }

    /// Nothing that is still queued may use `into`.
    fn receive(&self, into: Data, from: Rank, lane: Lane) -> Result<Transfer> {
        // SAFETY: a call waits for each of its transfers while it still borrows the buffers, unless the world fails.
        unsafe { self.across.network.receive(self.stream, into.bytes, from, lane as usize) }
    }

    #[track_caller]
    fn wait(&self, transfers: impl IntoIterator<Item = Transfer>) -> Result<()> {
        for transfer in transfers {
            self.across.network.wait(transfer, &self.call)?;
        }
        Ok(())
    }

    /// `count` pieces of the staging buffer, from `first` on, as bytes.
    fn staged(&self, first: usize, count: usize) -> Result<Data<'a>> {
        Ok(self.staging()?.slice(first * self.spread.piece..(first + count) * self.spread.piece))
    }

    fn staging(&self) -> Result<Data<'a>> {
        Ok(Data::of(&self.across.staging)?.retyped(u8::SCALAR))
    }

    fn slot(&self, job: &Reduction, index: usize) -> Result<Slot<'a>> {
        let (hosts, accumulator) = (self.spread.hosts.len(), job.of_totals().folder().element());
        let width = job.method.width();
        let first = hosts + index * (2 * hosts + 1);
        Ok(Slot {
            totals: self.staged(first, hosts)?.retyped(accumulator).grouped(width),
            inbox: self.staged(first + hosts, hosts)?.retyped(accumulator).grouped(width),
            result: self.staged(first + 2 * hosts, 1)?.retyped(job.element()),
        })
    }

    /// Combines `part` of every member of this host into running totals, which are not rounded or divided yet. Gives
    /// where the member at `carrier` has them: in `room`, unless `part` itself will do.
    #[track_caller]
    fn total<'d>(&self, job: &Reduction, part: Data<'d>, room: Data<'d>, carrier: usize) -> Result<Data<'d>> {
        let room = room.slice(0..part.len());
        let is_narrow = part.bytes.len() < room.bytes.len();
        if self.local.size == 1 {
            return if is_narrow {
                job.folder().widen(self.local, part, room, job.method).map(|()| room)
            } else {
                Ok(part)
            };
        }
        let widened =
            self.staged(0, self.spread.hosts.len())?.slice(0..room.bytes.len()).retyped(room.element);
        if is_narrow {
            job.folder().widen(self.local, part, widened, job.method)?;
        }
        let (src, dst) = (if is_narrow { widened } else { part }, room.retyped(room.element));
        let job = Reduction { src, dst, ..job.of_totals() };
        self.with_progress(|| {
            self.local.reduce(&job, carrier, self.spread.rank_at(self.spread.host, carrier))
        })?;
        Ok(room)
    }

    /// Gives every member of this host what the one at `carrier` has in `src`.
    #[track_caller]
    fn share(&self, src: Data, dst: Data, carrier: usize) -> Result<()> {
        if self.local.size == 1 {
            return self.local.copy(src, dst);
        }
        let root = self.spread.rank_at(self.spread.host, carrier);
        self.with_progress(|| self.local.broadcast(src, dst, carrier, root))
    }

    /// Every call that waits for this host's other members goes through here.
    fn with_progress(&self, call: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        if self.local.size == 1 { call() } else { self.across.network.with_progress(self.stream, call) }
    }
}

/// `0..len` in ranges of at most `each`.
fn chunks(len: usize, each: usize) -> impl Iterator<Item = std::ops::Range<usize>> + Clone {
    (0..len).step_by(each).map(move |start| start..len.min(start + each))
}
