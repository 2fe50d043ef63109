//! Gives every rank of a host each other's memory handle. Descriptors travel through the first of them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use super::link::{self, Link};
use super::{Operation, Turn, WorldError};
use crate::{Result, log};
use iris_base::Handle;

impl Turn<'_> {
    /// Calls `import` with each peer on this host and its handle, in order of rank, and returns when all there have done so.
    ///
    /// A barrier stands between each send and its receive, so no rank ever waits on a socket, and the descriptors
    /// in flight stay within the limit on open files.
    pub fn exchange(
        &mut self,
        own: Handle,
        mut import: impl FnMut(usize, Handle) -> Result<()>,
    ) -> Result<()> {
        let world = self.world;
        let (operation, ranks) = (Operation::new("share_heap"), world.health.control.ranks());
        let hub = world.host_ranks()[0];
        if world.rank != hub {
            self.send(world.rank, &own, hub)?;
        }
        self.barrier_on_host(operation)?;
        for owner in ranks.clone() {
            let mut received = None;
            if world.rank == hub {
                let handle = if owner == hub { &own } else { received.insert(self.receive(owner, owner)?) };
                for to in ranks.clone().filter(|&to| to != hub && to != owner) {
                    self.send(owner, handle, to)?;
                }
            }
            self.barrier_on_host(operation)?;
            if world.rank != hub && world.rank != owner {
                received = Some(self.receive(owner, hub)?);
            }
            if let Some(handle) = received {
                import(owner, handle).map_err(|error| world.fail(error))?;
            }
        }
        self.barrier_on_host(operation)
    }

    fn link(&self, peer: usize) -> &Link {
        &self.world.links[self.world.health.control.place(peer).unwrap_or(0).saturating_sub(1)]
    }

    fn send(&self, owner: usize, handle: &Handle, to: usize) -> Result<()> {
        let descriptor = handle.descriptor.as_ref().map(OwnedFd::as_fd);
        self.link(to).send(&handle.bytes, descriptor).map_err(|error| self.lost(to, error))?;
        log::debug!(self.world, World, "sent rank {to} the heap of rank {owner}: {}", describe(handle));
        Ok(())
    }

    fn receive(&self, owner: usize, from: usize) -> Result<Handle> {
        let (bytes, descriptor) = self.link(from).receive().map_err(|error| self.lost(from, error))?;
        let handle = Handle { bytes, descriptor };
        log::debug!(self.world, World, "received the heap of rank {owner}: {}", describe(&handle));
        Ok(handle)
    }

    fn lost(&self, peer: usize, error: io::Error) -> crate::Error {
        self.world.fail(match link::is_closed(&error) {
            true => WorldError::Died { rank: peer },
            false => WorldError::system("pass a heap's descriptor between ranks")(error),
        })
    }
}

fn describe(handle: &Handle) -> String {
    match &handle.descriptor {
        Some(descriptor) => format!("descriptor {}", descriptor.as_raw_fd()),
        None => format!("a handle of {} bytes", handle.bytes.len()),
    }
}
