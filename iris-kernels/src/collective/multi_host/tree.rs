//! The broadcast between hosts: chunks pass down a tree of hosts, each of which has one leader for all chunks.

use std::collections::VecDeque;

use iris::Result;

use super::{Session, Tag, WINDOW, chunks};
use crate::collective::span::DynSpan;

impl Session<'_> {
    #[track_caller]
    pub fn broadcast(&self, src: DynSpan, dst: DynSpan, root: usize) -> Result<()> {
        let (topology, (root_host, index)) = (self.topology, self.topology.locate(root));
        let (hosts, each) = (topology.hosts.len(), topology.chunk / dst.bytes_of(1));
        // A chain uses each link once, but takes a step for each host. It wins if there is a chunk for each host.
        let arity = if dst.len() / each >= hosts { 1 } else { 2 };
        // Nodes are numbered from the root's host.
        let node = (topology.host + hosts - root_host) % hosts;
        let leader_of = |node| if node == 0 { index } else { 0 };
        let rank_of = |node| topology.rank_at((root_host + node) % hosts, leader_of(node));
        let is_leader = self.local.index == leader_of(node);
        let parent = node.checked_sub(1).filter(|_| is_leader).map(|before| rank_of(before / arity));
        let children = (arity * node + 1..hosts).take(if is_leader { arity } else { 0 });

        let mut unrequested = chunks(dst.len(), each);
        let (mut arrivals, mut departures) = (VecDeque::new(), VecDeque::new());
        for range in chunks(dst.len(), each) {
            if let Some(parent) = parent {
                for later in unrequested.by_ref().take(WINDOW - arrivals.len()) {
                    arrivals.push_back(self.receive(dst.slice(later), parent, Tag::Data)?);
                }
                self.wait(arrivals.pop_front())?;
            }
            let from = if node == 0 && is_leader { src } else { dst }.slice(range.clone());
            for child in children.clone() {
                departures.push_back(self.send(from, rank_of(child), Tag::Data)?);
            }
            self.wait(departures.drain(..departures.len().saturating_sub(WINDOW)))?;
            self.broadcast_on_host(from, dst.slice(range), leader_of(node))?;
        }
        self.wait(departures)
    }
}
