//! Reductions and gathers of any size between hosts, as a pipeline.
//!
//! The array is cut into *shards*, and each shard into one *piece* for each host. On each host, one member is the
//! shard's leader. A shard goes through three stages:
//!
//! 1. Each host reduces the shard into its leader, which sends every other host that host's piece.
//! 2. Each leader combines the copies of its own piece, and sends the result to the hosts that need it.
//! 3. Each leader broadcasts the shard to its host's other members.
//!
//! Each stage works on a *batch* of shards, which have different leaders where that is possible. A rank that waits in a
//! kernel may move messages only slowly, so both ends wait for a message at the same point of the pipeline.

use std::mem::replace;
use std::ops::Range;

use iris::Result;
use iris::network::Transfer;
use iris::prelude::Rank;

use super::{MAX_LEADERS, Session, Slot, Tag, Topology};
use crate::collective::local_reduce::Reduction;
use crate::collective::span::DynSpan;

/// Which collective the pipeline runs.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::collective) enum Collective {
    AllReduce,
    /// To the member at this index of the group.
    Reduce(usize),
    ReduceScatter,
    /// This member's own block of the destination is filled already.
    AllGather,
}

struct Pipeline<'a> {
    session: Session<'a>,
    topology: &'a Topology,
    collective: Collective,
    /// `None` in a gather, which skips the first stage.
    job: Option<Reduction<'a>>,
    dst: DynSpan<'a>,
    /// The root's host, and its index there.
    root: Option<(usize, usize)>,
    /// If set, each piece lies in one member's block, and that member is its leader. If not, a shard is contiguous.
    has_blocks: bool,
    /// The elements of a block, or else of the whole array.
    count: usize,
    /// The most elements of a piece.
    piece_len: usize,
}

/// A shard that this rank leads, between the first two stages.
struct ShardInFlight<'a> {
    shard: usize,
    /// This host's totals of its own piece.
    own: Option<DynSpan<'a>>,
    transfers: Vec<Transfer>,
}

impl Session<'_> {
    /// Runs `collective`. `count` is the elements of one member's block, or of the whole array if it has no blocks.
    #[track_caller]
    pub fn pipeline(
        self,
        collective: Collective,
        job: Option<&Reduction>,
        dst: DynSpan,
        count: usize,
    ) -> Result<()> {
        let (topology, job) = (self.topology, job.map(|job| self.drop_needless_scaling(job)).transpose()?);
        let root = if let Collective::Reduce(root) = collective { Some(topology.locate(root)) } else { None };
        let has_blocks = matches!(collective, Collective::ReduceScatter | Collective::AllGather);
        let element_bytes = job.map_or(dst, |job| self.slot(&job, 0).totals).bytes_of(1);
        let piece_len = topology.piece / element_bytes;
        Pipeline { session: self, topology, collective, job, dst, root, has_blocks, count, piece_len }.run()
    }
}

impl<'a> Pipeline<'a> {
    #[track_caller]
    fn run(&self) -> Result<()> {
        let shards = match self.has_blocks {
            true => self.count.div_ceil(self.piece_len) * self.topology.widest,
            false => self.count.div_ceil(self.piece_len * self.hosts()),
        };
        let batch = |number: usize| number * self.batch_len()..shards.min((number + 1) * self.batch_len());
        let (mut in_flight, mut results) = (Vec::new(), Vec::new());
        for step in 0..shards.div_ceil(self.batch_len()) + 2 {
            let (mut started, mut next_results) = (Vec::new(), Vec::new());
            for shard in batch(step) {
                started.extend(self.send_totals(shard)?);
            }
            for shard in replace(&mut in_flight, started) {
                self.send_results(shard, &mut next_results)?;
            }
            self.session.wait(replace(&mut results, next_results))?;
            for shard in step.checked_sub(2).map_or(0..0, batch) {
                self.broadcast_on_host(shard)?;
            }
        }
        Ok(())
    }

    /// The first stage. Returns `None` unless this rank leads the shard.
    #[track_caller]
    fn send_totals(&self, shard: usize) -> Result<Option<ShardInFlight<'a>>> {
        let (session, host) = (self.session, self.topology.host);
        let leader = self.leader(shard, host);
        let mut led =
            (leader == session.local.index).then(|| ShardInFlight { shard, own: None, transfers: vec![] });
        let Some(job) = &self.job else { return Ok(led) };
        let (slot, mut used) = (self.slot(job, shard), 0);
        if let Some(led) = &mut led {
            session.stream.synchronize()?;
            let len = self.piece(shard, host).len();
            for (nth, peer) in self.peers().enumerate().filter(|_| len > 0) {
                let inbox = slot.inbox.slice(nth * len..(nth + 1) * len);
                led.transfers.push(session.receive(inbox, self.leader_rank(shard, peer), Tag::Totals)?);
            }
        }
        for (hosts, run) in self.runs(shard) {
            let room = slot.totals.slice(used..used + run.len());
            let totals = session.reduce_on_host(job, job.src.slice(run.clone()), room, leader)?;
            used += run.len();
            let Some(led) = &mut led else { continue };
            // Each host starts with a different owner, so that they do not all send to the same one at once.
            for owner in hosts.clone().cycle().skip(host % hosts.len() + 1).take(hosts.len()) {
                let piece = self.piece(shard, owner);
                let piece = totals.slice(piece.start - run.start..piece.end - run.start);
                if piece.len() > 0 && owner == host {
                    led.own = Some(piece);
                } else if piece.len() > 0 {
                    led.transfers.push(session.send(piece, self.leader_rank(shard, owner), Tag::Totals)?);
                }
            }
        }
        Ok(led)
    }

    /// The second stage. Adds the messages that it starts to `started`.
    #[track_caller]
    fn send_results(&self, led: ShardInFlight, started: &mut Vec<Transfer>) -> Result<()> {
        let ShardInFlight { shard, own, transfers } = led;
        let (session, host) = (self.session, self.topology.host);
        session.wait(transfers)?;
        let needs_result = |host| self.root.map_or(self.is_for_all(), |root| root.0 == host);
        for peer in self.peers().filter(|&peer| needs_result(host) && !self.piece(shard, peer).is_empty()) {
            let piece = self.dst.slice(self.piece(shard, peer));
            started.push(session.receive(piece, self.leader_rank(shard, peer), Tag::Data)?);
        }

        let piece = self.piece(shard, host);
        if piece.is_empty() {
            return Ok(());
        }
        let result = match &self.job {
            _ if self.collective == Collective::ReduceScatter => {
                self.dst.slice(piece.start % self.count..piece.start % self.count + piece.len())
            }
            Some(job) if !needs_result(host) => self.slot(job, shard).result.slice(0..piece.len()),
            _ => self.dst.slice(piece),
        };
        if let Some((job, own)) = self.job.zip(own) {
            let parts = [own, self.slot(&job, shard).inbox.slice(0..(self.hosts() - 1) * own.len())];
            job.total_kernels().fold(&session, parts, result, job.method)?;
        }
        for peer in self.peers().filter(|&peer| needs_result(peer)) {
            started.push(session.send(result, self.leader_rank(shard, peer), Tag::Data)?);
        }
        Ok(())
    }

    /// The third stage.
    #[track_caller]
    fn broadcast_on_host(&self, shard: usize) -> Result<()> {
        if self.is_for_all() && self.session.local.size > 1 {
            for run in self.runs(shard).into_iter().map(|(_, run)| self.dst.slice(run)) {
                self.session.broadcast_on_host(run, run, self.leader(shard, self.topology.host))?;
            }
        }
        Ok(())
    }

    /// Whether every member gets the whole result.
    fn is_for_all(&self) -> bool {
        matches!(self.collective, Collective::AllReduce | Collective::AllGather)
    }

    /// How many shards a batch has. A root leads every shard on its host, so a `reduce` is limited by one leader's slots.
    fn batch_len(&self) -> usize {
        if self.root.is_some() {
            self.topology.shards_per_leader
        } else {
            self.topology.widest.min(MAX_LEADERS)
        }
    }

    /// Two shards of one batch have the same slot only if they have different leaders.
    fn slot(&self, job: &Reduction, shard: usize) -> Slot<'a> {
        let per_batch = self.topology.shards_per_leader;
        self.session.slot(job, shard / self.batch_len() % 2 * per_batch + shard % per_batch)
    }

    fn hosts(&self) -> usize {
        self.topology.hosts.len()
    }

    /// The other hosts, from the next one on.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        (self.topology.host + 1..self.hosts()).chain(0..self.topology.host)
    }

    /// The piece of `shard` that `host` reduces, or in a gather contributes, as elements of the whole array.
    fn piece(&self, shard: usize, host: usize) -> Range<usize> {
        if self.has_blocks {
            let Some(member) = self.topology.hosts[host].get(shard % self.topology.widest) else {
                return 0..0;
            };
            let (block, start) = (member * self.count, shard / self.topology.widest * self.piece_len);
            return block + start..block + self.count.min(start + self.piece_len);
        }
        let start = shard * self.piece_len * self.hosts();
        let len = (self.count - start).min(self.piece_len * self.hosts());
        let end_of = |hosts: usize| start + len.min(hosts * len.div_ceil(self.hosts()));
        end_of(host)..end_of(host + 1)
    }

    /// The shard as contiguous runs. Each is a range of hosts, and the elements of their pieces.
    fn runs(&self, shard: usize) -> Vec<(Range<usize>, Range<usize>)> {
        // A run's scaled sums are stored after its plain sums, so such a run cannot be cut into pieces afterwards.
        let has_scaled_sums = self.job.is_some_and(|job| job.method.has_scaled_sum);
        let each = if self.has_blocks || has_scaled_sums { 1 } else { self.hosts() };
        let run = |first| {
            (first..first + each, self.piece(shard, first).start..self.piece(shard, first + each - 1).end)
        };
        (0..self.hosts()).step_by(each).map(run).filter(|(_, run)| !run.is_empty()).collect()
    }

    /// The index of the shard's leader among the members of `host`.
    fn leader(&self, shard: usize, host: usize) -> usize {
        match self.root {
            Some((root_host, index)) if root_host == host => index,
            _ => shard % self.topology.widest % self.topology.hosts[host].len(),
        }
    }

    fn leader_rank(&self, shard: usize, host: usize) -> Rank {
        self.topology.rank_at(host, self.leader(shard, host))
    }
}
