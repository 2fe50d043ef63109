//! The all-reduce of little data, in the fewest steps: hosts swap their totals in pairs, at distances that double.

use iris::Result;

use super::{Lane, Session, chunks};
use crate::collective::local_reduce::Reduction;
use crate::collective::span::Data;

impl Session<'_> {
    #[track_caller]
    pub fn all_reduce_by_doubling(&self, job: &Reduction) -> Result<()> {
        let job = &self.lighten(job)?;
        let slot = self.slot(job, 0)?;
        for range in chunks(job.src.len(), slot.totals.len()) {
            let [room, inbox] = [slot.totals, slot.inbox].map(|data| data.slice(0..range.len()));
            let (totals, results) =
                (self.total(job, job.src.slice(range.clone()), room, 0)?, job.dst.slice(range));
            if self.local.index == 0 {
                self.double(job, totals, [room, inbox], results)?;
            }
            self.share(results, results, 0)?;
        }
        Ok(())
    }

    /// The hosts past the last power of two hand their totals to a partner, and get the results back from it.
    #[track_caller]
    fn double<'d>(
        &self,
        job: &Reduction,
        mut totals: Data<'d>,
        [room, inbox]: [Data<'d>; 2],
        results: Data,
    ) -> Result<()> {
        let (host, hosts) = (self.spread.host, self.spread.hosts.len());
        let (paired, leader) = (1 << hosts.ilog2(), |host| self.spread.rank_at(host, 0));
        if host >= paired {
            self.wait([self.send(totals, leader(host - paired), Lane::Totals)?])?;
            return self.wait([self.receive(results, leader(host - paired), Lane::Data)?]);
        }
        let spare = Some(host + paired).filter(|&spare| spare < hosts);
        let partners = (0..paired.ilog2()).map(|round| host ^ 1 << round);
        for partner in spare.into_iter().chain(partners) {
            self.stream.synchronize()?;
            let arrival = self.receive(inbox, leader(partner), Lane::Totals)?;
            let departure = (partner < paired).then(|| self.send(totals, leader(partner), Lane::Totals));
            self.wait([arrival].into_iter().chain(departure.transpose()?))?;
            // Both put the lower host's first, and so get the same bits.
            let parts = if host < partner { [totals, inbox] } else { [inbox, totals] };
            if partner == host ^ (paired / 2) {
                job.folder().fold(self.local, parts, results, self.spread.ranks.len(), job.method)?;
            } else {
                job.of_totals().folder().fold(self.local, parts, room, 1, job.method.running())?;
                totals = room;
            }
        }
        self.wait(spare.map(|spare| self.send(results, leader(spare), Lane::Data)).transpose()?)
    }
}
