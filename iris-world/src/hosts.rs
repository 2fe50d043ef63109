//! Which rank is on which host.

use std::collections::HashMap;
use std::hash::Hash;

use iris_ir::abi::MAX_RANKS;

use crate::error::WorldError;

/// The hosts of a world, numbered by their lowest ranks. A host's ranks need not follow each other.
#[derive(Debug)]
pub struct Hosts {
    /// Indexed by rank.
    host_of: Vec<usize>,
    hosts: Vec<Host>,
}

#[derive(Debug)]
struct Host {
    name: String,
    /// Ascending. The first is the host's leader, which acts for it in collective calls between hosts.
    ranks: Vec<usize>,
}

impl Hosts {
    /// The hosts of a world that has only one.
    pub(crate) fn one(world_size: usize) -> Self {
        let ranks = (0..world_size).collect();
        Self { host_of: vec![0; world_size], hosts: vec![Host { name: String::new(), ranks }] }
    }

    /// Groups the ranks by their host's name and by a key, which tells apart hosts of the same name.
    pub(crate) fn of<K: Hash + Eq>(ranks: impl Iterator<Item = (String, K)>) -> Result<Self, WorldError> {
        let (mut numbers, mut host_of, mut hosts) = (HashMap::new(), Vec::new(), Vec::new());
        for (rank, identity) in ranks.enumerate() {
            let host = *numbers.entry(identity).or_insert_with_key(|(name, _): &(String, K)| {
                hosts.push(Host { name: name.clone(), ranks: Vec::new() });
                hosts.len() - 1
            });
            hosts[host].ranks.push(rank);
            host_of.push(host);
        }
        if let Some(Host { name, ranks }) = hosts.iter().find(|host| host.ranks.len() > MAX_RANKS) {
            let reason = format!("host {name} has {} ranks, and a host may have {MAX_RANKS}", ranks.len());
            return Err(WorldError::Start { reason });
        }
        Ok(Self { host_of, hosts })
    }

    /// The number of hosts.
    pub fn count(&self) -> usize {
        self.hosts.len()
    }

    /// The number of ranks on all hosts.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.host_of.len()
    }

    /// The number of `rank`'s host.
    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    pub(crate) fn name(&self, host: usize) -> &str {
        &self.hosts[host].name
    }

    pub(crate) fn ranks(&self, host: usize) -> &[usize] {
        &self.hosts[host].ranks
    }

    pub(crate) fn leader(&self, host: usize) -> usize {
        self.ranks(host)[0]
    }

    /// The ranks of `rank`'s host.
    pub(crate) fn host_ranks(&self, rank: usize) -> &[usize] {
        self.ranks(self.host_of(rank))
    }

    /// Fails unless `peer` is in the world, and on the host of `own`.
    pub fn require_same_host(&self, own: usize, peer: usize) -> Result<(), WorldError> {
        match self.host_of.get(peer) {
            None => Err(WorldError::NoSuchRank { rank: peer, world_size: self.world_size() }),
            Some(&host) if host == self.host_of(own) => Ok(()),
            Some(&host) => Err(WorldError::OnAnotherHost { rank: peer, host: self.name(host).into() }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_dealt_out_to_many_hosts_find_each_other() {
        let hosts = Hosts::of((0..8192).map(|rank| (format!("node{}", rank % 1024), ()))).unwrap();
        assert_eq!((hosts.count(), hosts.name(hosts.host_of(5000))), (1024, "node904"));
        assert_eq!(hosts.host_ranks(5000), [904, 1928, 2952, 3976, 5000, 6024, 7048, 8072]);
    }

    #[test]
    fn a_name_alone_does_not_make_a_host() {
        let hosts = Hosts::of([1, 2, 1].into_iter().map(|machine| ("localhost".into(), machine))).unwrap();
        assert_eq!((hosts.host_ranks(0), hosts.host_ranks(1)), (&[0, 2][..], &[1][..]));
    }

    #[test]
    fn a_crowded_host_is_named() {
        let error =
            Hosts::of((0..258).map(|rank| (if rank == 0 { "a" } else { "b" }.into(), ()))).unwrap_err();
        assert!(error.to_string().ends_with("host b has 257 ranks, and a host may have 256"), "{error}");
    }
}
