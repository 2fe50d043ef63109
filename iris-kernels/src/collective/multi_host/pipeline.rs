//! Reductions and gathers of any size, as a pipeline of shards.
//!
//! A shard has a piece for each host, and on each host one member carries it. It goes through three stages:
//!
//! 1. Each host reduces the shard into its carrier, which sends every other host that host's piece.
//! 2. Each carrier combines the pieces that it got, and sends the result to those that need it.
//! 3. Each carrier gives its host's other members what it has.
//!
//! A wave of shards, with different carriers, is in each stage at once. A rank that waits in a kernel may move
//! messages only slowly. So both ends wait for a message at the same point of the pipeline.

use std::ops::Range;

use iris::Result;
use iris::network::Transfer;
use iris::prelude::Rank;

use super::{Lane, MAX_RAILS, Session, Slot};
use crate::collective::local_reduce::Reduction;
use crate::collective::span::Data;

/// How the whole array is cut into pieces.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    /// A shard is consecutive elements.
    Even,
    /// A piece is part of a member's block, and that member carries it on its host.
    ByMember,
}

/// Who gets a piece of the result, besides the carrier that has it.
#[derive(Clone, Copy, PartialEq)]
enum Receivers {
    Nobody,
    Everyone,
    Root { host: usize, index: usize },
}

struct Pipeline<'a> {
    session: &'a Session<'a>,
    /// A gather has none, and starts at the second stage.
    reduction: Option<&'a Reduction<'a>>,
    dst: Data<'a>,
    cut: Cut,
    receivers: Receivers,
    /// Of the array under [`Cut::Even`], and otherwise of a block.
    count: usize,
    /// The most elements of a piece.
    piece: usize,
}

/// A shard that this rank carries, between the first two stages.
struct Carried<'a> {
    shard: usize,
    /// This host's totals of its own piece.
    own: Option<Data<'a>>,
    transfers: Vec<Transfer>,
}

impl Session<'_> {
    #[track_caller]
    pub fn all_reduce(&self, job: &Reduction) -> Result<()> {
        self.run(Some(job), job.dst, job.src.len(), Cut::Even, Receivers::Everyone)
    }

    #[track_caller]
    pub fn reduce(&self, job: &Reduction, root: usize) -> Result<()> {
        let (host, index) = self.spread.locate(root);
        self.run(Some(job), job.dst, job.src.len(), Cut::Even, Receivers::Root { host, index })
    }

    #[track_caller]
    pub fn reduce_scatter(&self, job: &Reduction) -> Result<()> {
        self.run(Some(job), job.dst, job.dst.len(), Cut::ByMember, Receivers::Nobody)
    }

    /// This member's own block of `dst` is filled already.
    #[track_caller]
    pub fn all_gather(&self, dst: Data, count: usize) -> Result<()> {
        self.run(None, dst, count, Cut::ByMember, Receivers::Everyone)
    }

    #[track_caller]
    fn run(
        &self,
        reduction: Option<&Reduction>,
        dst: Data,
        count: usize,
        cut: Cut,
        receivers: Receivers,
    ) -> Result<()> {
        let reduction = reduction.map(|job| self.lighten(job)).transpose()?;
        let reduction = reduction.as_ref();
        let bytes_of_total =
            |job: &Reduction| job.of_totals().folder().element().bytes() as usize * job.method.width();
        let piece = self.spread.piece / reduction.map_or(dst.bytes_of(1), bytes_of_total);
        Pipeline { session: self, reduction, dst, cut, receivers, count, piece }.run()
    }
}

impl<'a> Pipeline<'a> {
    #[track_caller]
    fn run(&self) -> Result<()> {
        let spread = self.session.spread;
        let shards = match self.cut {
            Cut::Even => self.count.div_ceil(self.piece * self.hosts()),
            Cut::ByMember => self.count.div_ceil(self.piece) * spread.widest,
        };
        let wave = |number: usize| number * self.width()..shards.min((number + 1) * self.width());
        let (mut carried, mut results) = (Vec::new(), Vec::new());
        for step in 0..shards.div_ceil(self.width()) + 2 {
            let mut started = Vec::new();
            for shard in wave(step) {
                started.extend(self.send_totals(shard)?);
            }
            let mut finished = Vec::new();
            for shard in std::mem::replace(&mut carried, started) {
                self.send_results(shard, &mut finished)?;
            }
            self.session.wait(std::mem::replace(&mut results, finished))?;
            for shard in step.checked_sub(2).map_or(0..0, wave) {
                self.share(shard)?;
            }
        }
        Ok(())
    }

    /// The first stage.
    #[track_caller]
    fn send_totals(&self, shard: usize) -> Result<Option<Carried<'a>>> {
        let (session, host) = (self.session, self.session.spread.host);
        let carrier = self.carrier(shard, host);
        let mut carried =
            (carrier == session.local.index).then(|| Carried { shard, own: None, transfers: Vec::new() });
        let Some(job) = self.reduction else { return Ok(carried) };
        let (slot, mut used) = (self.slot(job, shard)?, 0);
        if let Some(carried) = &mut carried {
            session.stream.synchronize()?;
            let len = self.piece(shard, host).len();
            for (nth, peer) in self.peers().enumerate().filter(|_| len > 0) {
                let inbox = slot.inbox.slice(nth * len..(nth + 1) * len);
                carried.transfers.push(session.receive(inbox, self.rank(shard, peer), Lane::Totals)?);
            }
        }
        for (hosts, run) in self.runs(shard) {
            let room = slot.totals.slice(used..used + run.len());
            let totals = session.total(job, job.src.slice(run.clone()), room, carrier)?;
            used += run.len();
            let Some(carried) = &mut carried else { continue };
            // Each host starts with another, so that not all send to the same at once.
            for owner in hosts.clone().cycle().skip(host % hosts.len() + 1).take(hosts.len()) {
                let piece = self.piece(shard, owner);
                let piece = totals.slice(piece.start - run.start..piece.end - run.start);
                match piece.len() {
                    0 => {}
                    _ if owner == host => carried.own = Some(piece),
                    _ => {
                        carried.transfers.push(session.send(piece, self.rank(shard, owner), Lane::Totals)?)
                    }
                }
            }
        }
        Ok(carried)
    }

    /// The second stage.
    #[track_caller]
    fn send_results(
        &self,
        Carried { shard, own, transfers }: Carried,
        started: &mut Vec<Transfer>,
    ) -> Result<()> {
        let (session, host) = (self.session, self.session.spread.host);
        session.wait(transfers)?;
        let is_wanted_on = |wanted| match self.receivers {
            Receivers::Root { host, .. } => host == wanted,
            receivers => receivers == Receivers::Everyone,
        };
        for peer in self.peers().filter(|&peer| is_wanted_on(host) && !self.piece(shard, peer).is_empty()) {
            started.push(session.receive(
                self.dst.slice(self.piece(shard, peer)),
                self.rank(shard, peer),
                Lane::Data,
            )?);
        }

        let piece = self.piece(shard, host);
        if piece.is_empty() {
            return Ok(());
        }
        let result = match (self.reduction, self.receivers) {
            (_, Receivers::Nobody) => {
                self.dst.slice(piece.start % self.count..piece.start % self.count + piece.len())
            }
            (Some(job), _) if !is_wanted_on(host) => self.slot(job, shard)?.result.slice(0..piece.len()),
            _ => self.dst.slice(piece),
        };
        if let Some((job, own)) = self.reduction.zip(own) {
            let others = self.slot(job, shard)?.inbox.slice(0..(self.hosts() - 1) * own.len());
            job.folder().fold(
                session.local,
                [own, others],
                result,
                session.spread.ranks.len(),
                job.method,
            )?;
        }
        for peer in self.peers().filter(|&peer| is_wanted_on(peer)) {
            started.push(session.send(result, self.rank(shard, peer), Lane::Data)?);
        }
        Ok(())
    }

    /// The third stage.
    #[track_caller]
    fn share(&self, shard: usize) -> Result<()> {
        if self.receivers == Receivers::Everyone && self.session.local.size > 1 {
            for (_, run) in self.runs(shard) {
                let run = self.dst.slice(run);
                self.session.share(run, run, self.carrier(shard, self.session.spread.host))?;
            }
        }
        Ok(())
    }

    /// The shards of a wave. A root carries all of them on its host.
    fn width(&self) -> usize {
        let spread = self.session.spread;
        if matches!(self.receivers, Receivers::Root { .. }) {
            spread.load
        } else {
            spread.widest.min(MAX_RAILS)
        }
    }

    /// Shards of one wave share a slot only if they have different carriers.
    fn slot(&self, job: &Reduction, shard: usize) -> Result<Slot<'a>> {
        let load = self.session.spread.load;
        self.session.slot(job, shard / self.width() % 2 * load + shard % load)
    }

    fn hosts(&self) -> usize {
        self.session.spread.hosts.len()
    }

    /// The other hosts, from the next one on.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (host, hosts) = (self.session.spread.host, self.hosts());
        (host + 1..hosts).chain(0..host)
    }

    /// The elements of the whole array that `host` reduces, or has, of `shard`.
    fn piece(&self, shard: usize, host: usize) -> Range<usize> {
        let spread = self.session.spread;
        match self.cut {
            Cut::Even => {
                let start = shard * self.piece * self.hosts();
                let len = (self.count - start).min(self.piece * self.hosts());
                let end_of = |hosts: usize| start + len.min(hosts * len.div_ceil(self.hosts()));
                end_of(host)..end_of(host + 1)
            }
            Cut::ByMember => spread.hosts[host].get(shard % spread.widest).map_or(0..0, |place| {
                let (block, start) = (place * self.count, shard / spread.widest * self.piece);
                block + start..block + self.count.min(start + self.piece)
            }),
        }
    }

    /// The shard as runs of consecutive elements, each with the hosts whose pieces it has.
    fn runs(&self, shard: usize) -> Vec<(Range<usize>, Range<usize>)> {
        // Scaled sums follow the other totals of their run, so such a run cannot be cut into pieces afterwards.
        let has_scaled_sums = self.reduction.is_some_and(|job| job.method.has_scaled_sum);
        let each = if self.cut == Cut::Even && !has_scaled_sums { self.hosts() } else { 1 };
        let run = |first| {
            (first..first + each, self.piece(shard, first).start..self.piece(shard, first + each - 1).end)
        };
        (0..self.hosts()).step_by(each).map(run).filter(|(_, run)| !run.is_empty()).collect()
    }

    /// The index among the members of `host` of the one that carries `shard`.
    fn carrier(&self, shard: usize, host: usize) -> usize {
        let spread = self.session.spread;
        match self.receivers {
            Receivers::Root { host: roots, index } if roots == host => index,
            _ => shard % spread.widest % spread.hosts[host].len(),
        }
    }

    fn rank(&self, shard: usize, host: usize) -> Rank {
        self.session.spread.rank_at(host, self.carrier(shard, host))
    }
}
