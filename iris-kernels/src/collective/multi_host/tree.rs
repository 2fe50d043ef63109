//! The broadcast: chunks pass down a tree of hosts, in each of which one member carries them all.

use std::collections::VecDeque;

use iris::Result;

use super::{Lane, Session, WINDOW, chunks};
use crate::collective::span::Data;

impl Session<'_> {
    #[track_caller]
    pub fn broadcast(&self, src: Data, dst: Data, root: usize) -> Result<()> {
        let (spread, (roots, index)) = (self.spread, self.spread.locate(root));
        let (hosts, each) = (spread.hosts.len(), spread.chunk / dst.bytes_of(1));
        // A chain loads each link once, and takes a step for each host. That pays if there are as many chunks.
        let arity = if dst.len() / each >= hosts { 1 } else { 2 };
        // Nodes are numbered from the root's host.
        let node = (spread.host + hosts - roots) % hosts;
        let carrier_of = |node| if node == 0 { index } else { 0 };
        let rank_of = |node| spread.rank_at((roots + node) % hosts, carrier_of(node));
        let is_carrier = self.local.index == carrier_of(node);
        let parent = node.checked_sub(1).filter(|_| is_carrier).map(|before| rank_of(before / arity));
        let children = (arity * node + 1..hosts).take(if is_carrier { arity } else { 0 });

        let (mut ahead, mut arrivals, mut departures) =
            (chunks(dst.len(), each), VecDeque::new(), VecDeque::new());
        for range in chunks(dst.len(), each) {
            if let Some(parent) = parent {
                for later in ahead.by_ref().take(WINDOW - arrivals.len()) {
                    arrivals.push_back(self.receive(dst.slice(later), parent, Lane::Data)?);
                }
                self.wait(arrivals.pop_front())?;
            }
            let from = if node == 0 && is_carrier { src } else { dst }.slice(range.clone());
            for child in children.clone() {
                departures.push_back(self.send(from, rank_of(child), Lane::Data)?);
            }
            self.wait(departures.drain(..departures.len().saturating_sub(WINDOW)))?;
            self.share(from, dst.slice(range), carrier_of(node))?;
        }
        self.wait(departures)
    }
}
