//! Gives each rank of a host the memory handles of the others. They travel through the host's first rank, the hub.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use iris_base::{Failure, Handle};
use iris_observe::log;
use rustix::process::{Resource, getrlimit};

use super::CollectiveGuard;
use crate::error::{Result, WorldError};
use crate::link::{self, Link};
use crate::operation::Operation;

/// The most handles that the hub sends to a rank between two barriers. Twice as many must fit a socket's buffer.
const MAX_BATCH: u64 = 16;

impl CollectiveGuard<'_> {
    /// Calls `import` with each peer of this host and its handle, in order of rank, and returns when all the host's
    /// ranks have done so. A barrier stands between each send and its receive, so no rank ever waits on a socket.
    pub fn exchange(
        &mut self,
        own: Handle,
        mut import: impl FnMut(usize, Handle) -> Result<()>,
    ) -> Result<()> {
        let (world, operation) = (self.world, Operation::new("share_heap"));
        let (rank, ranks, hub) = (world.rank, world.host_ranks(), world.host_ranks()[0]);
        if rank != hub {
            self.send(rank, &own, hub)?;
        }
        let proposal = if rank == hub { &[batch_size(ranks.len())][..] } else { &[] };
        let batch_size = self.all_gather_on_host(operation, proposal)?[0][0];
        for owners in ranks.chunks(batch_size.into()) {
            let mut handles = Vec::new();
            if rank == hub {
                handles = self.receive_all(owners)?;
                let own = owners.contains(&hub).then_some((hub, &own));
                for (owner, handle) in
                    own.into_iter().chain(handles.iter().map(|(owner, handle)| (*owner, handle)))
                {
                    ranks[1..]
                        .iter()
                        .filter(|&&to| to != owner)
                        .try_for_each(|&to| self.send(owner, handle, to))?;
                }
            }
            self.barrier_on_host(operation)?;
            if rank != hub {
                handles = self.receive_all(owners)?;
            }
            for (owner, handle) in handles {
                import(owner, handle).map_err(|error| world.fail(error))?;
            }
        }
        self.barrier_on_host(operation)
    }

    fn link(&self, peer: usize) -> &Link {
        &self.world.links[self.world.health.control.local_rank(peer).unwrap_or(0).saturating_sub(1)]
    }

    fn send(&self, owner: usize, handle: &Handle, to: usize) -> Result<()> {
        let descriptor = handle.descriptor.as_ref().map(OwnedFd::as_fd);
        self.link(to).send(&handle.bytes, descriptor).map_err(|error| self.link_failed(to, error))?;
        log::debug!(self.world, World, "sent rank {to} the heap of rank {owner}: {}", describe(handle));
        Ok(())
    }

    /// The handles of `owners`, except this rank's own. The hub gets each from its owner, and the others from the hub.
    fn receive_all(&self, owners: &[usize]) -> Result<Vec<(usize, Handle)>> {
        let (rank, hub) = (self.world.rank, self.world.host_ranks()[0]);
        let receive = |&owner: &usize| {
            let from = if rank == hub { owner } else { hub };
            let (bytes, descriptor) =
                self.link(from).receive().map_err(|error| self.link_failed(from, error))?;
            let handle = Handle { bytes, descriptor };
            log::debug!(self.world, World, "received the heap of rank {owner}: {}", describe(&handle));
            Ok((owner, handle))
        };
        owners.iter().filter(|&&owner| owner != rank).map(receive).collect()
    }

    fn link_failed(&self, peer: usize, error: io::Error) -> Failure {
        self.world.fail(match link::is_closed(&error) {
            true => WorldError::Died { rank: peer },
            false => WorldError::system("pass a heap's descriptor between ranks")(error),
        })
    }
}

/// How many owners' handles go out together. Linux counts all of a user's descriptors in flight against the sender's
/// limit on open files. So batches grow only where that limit is above the usual one, and use a part of the excess.
fn batch_size(ranks: usize) -> u8 {
    const USUAL_LIMIT: u64 = 1024;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (limit.saturating_sub(USUAL_LIMIT) / 4 / ranks as u64).clamp(1, MAX_BATCH) as u8
}

fn describe(handle: &Handle) -> String {
    match &handle.descriptor {
        Some(descriptor) => format!("descriptor {}", descriptor.as_raw_fd()),
        None => format!("a handle of {} bytes", handle.bytes.len()),
    }
}
