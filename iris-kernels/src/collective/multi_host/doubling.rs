//! The all-reduce of little data between hosts, by recursive doubling: hosts swap their totals in pairs, at distances
//! that double. Each host's first member is its leader.

use iris::Result;

use super::{Session, Tag, chunks};
use crate::collective::local_reduce::Reduction;
use crate::collective::span::DynSpan;

impl Session<'_> {
    #[track_caller]
    pub fn all_reduce_by_doubling(&self, job: &Reduction) -> Result<()> {
        let job = &self.drop_needless_scaling(job)?;
        let slot = self.slot(job, 0);
        for range in chunks(job.src.len(), slot.totals.len()) {
            let [room, inbox] = [slot.totals, slot.inbox].map(|span| span.slice(0..range.len()));
            let totals = self.reduce_on_host(job, job.src.slice(range.clone()), room, 0)?;
            let results = job.dst.slice(range);
            if self.local.index == 0 {
                self.double(job, totals, [room, inbox], results)?;
            }
            self.broadcast_on_host(results, results, 0)?;
        }
        Ok(())
    }

    /// The leader's part. A host past the last power of two hands its totals to a partner, which sends the results
    /// back.
    #[track_caller]
    fn double<'d>(
        &self,
        job: &Reduction,
        mut totals: DynSpan<'d>,
        [room, inbox]: [DynSpan<'d>; 2],
        results: DynSpan,
    ) -> Result<()> {
        let (host, hosts) = (self.topology.host, self.topology.hosts.len());
        let (paired, leader) = (1 << hosts.ilog2(), |host| self.topology.rank_at(host, 0));
        if host >= paired {
            self.wait([self.send(totals, leader(host - paired), Tag::Totals)?])?;
            return self.wait([self.receive(results, leader(host - paired), Tag::Data)?]);
        }
        let spare = Some(host + paired).filter(|&spare| spare < hosts);
        let partners = (0..paired.ilog2()).map(|round| host ^ 1 << round);
        for partner in spare.into_iter().chain(partners) {
            self.stream.synchronize()?;
            let arrival = self.receive(inbox, leader(partner), Tag::Totals)?;
            let departure = (partner < paired).then(|| self.send(totals, leader(partner), Tag::Totals));
            self.wait([arrival].into_iter().chain(departure.transpose()?))?;
            // Both partners put the lower host's totals first, so that they get the same bits.
            let parts = if host < partner { [totals, inbox] } else { [inbox, totals] };
            if partner == host ^ (paired / 2) {
                job.total_kernels().fold(self, parts, results, job.method)?;
            } else {
                job.of_totals().total_kernels().fold(self, parts, room, job.method.running())?;
                totals = room;
            }
        }
        self.wait(spare.map(|spare| self.send(results, leader(spare), Tag::Data)).transpose()?)
    }
}
