//! The collective call of the hosts' leaders, in which they compare their operations and gather their hosts' payloads.
//!
//! It is Bruck's all-gather with a large radix. Up to 32 hosts it takes one round, in which each leader hears from every
//! other and so knows who is missing. Up to 1,024 hosts it takes two.

use std::sync::Arc;

use super::wait::{Purpose, Waiter};
use crate::error::{Result, WorldError};
use crate::fabric::{Fabric, tag};
use crate::health::Health;
use crate::operation::{MAX_ENCODED, Operation};

const RADIX: usize = 32;

/// The part of a stream barrier that the hosts' leaders run between hosts. It may outlive the world.
pub struct LeaderBarrier {
    pub(crate) health: Arc<Health>,
    pub(crate) fabric: Arc<Fabric>,
}

impl LeaderBarrier {
    /// Returns when every host's leader has come here.
    pub fn wait(&self) -> Result<()> {
        let (Self { health, fabric }, operation) = (self, Operation::new("stream.barrier"));
        let waiter = Waiter { health, fabric, operation: &operation, purpose: Purpose::Transfer };
        gather(waiter, operation, Vec::new(), tag::STREAM_BARRIER)
            .map(drop)
            .map_err(|error| health.fail(error))
    }
}

/// Returns when every leader has come here with the same `operation`, and gives each one's `block`, by host.
pub(crate) fn gather_among_leaders(
    health: &Health,
    fabric: &Fabric,
    operation: Operation,
    block: Vec<u8>,
    has_deadline: bool,
) -> Result<Vec<Vec<u8>>> {
    let waiter =
        Waiter { health, fabric, operation: &operation, purpose: Purpose::Collective { has_deadline } };
    gather(waiter, operation, block, tag::COLLECTIVE).map_err(|error| health.fail(error))
}

fn gather(waiter: Waiter, operation: Operation, block: Vec<u8>, tag: usize) -> Result<Vec<Vec<u8>>> {
    let Fabric { hosts, rank, .. } = waiter.fabric;
    let (own, count) = (waiter.fabric.host(), hosts.count());
    let mut buffer = [0; MAX_ENCODED];
    let encoded = operation.encode(&mut buffer);
    // The blocks of this host and of the hosts after it, in a ring.
    let mut blocks = vec![block];
    while blocks.len() < count {
        let round = round(blocks.len(), count);
        let send = |(distance, taken): (usize, usize)| {
            let parts = [encoded].into_iter().chain(blocks[..taken].iter().map(Vec::as_slice));
            waiter.fabric.send(join(parts), hosts.leader((own + count - distance) % count), tag)
        };
        let sends = round.clone().map(send).collect::<Result<Vec<_>, _>>()?;
        for (distance, _) in round {
            let from = hosts.leader((own + distance) % count);
            let message = waiter.receive(from, tag)?;
            let mut parts = split(&message);
            let theirs = parts.next().unwrap_or_default();
            if theirs != encoded {
                let sides = [(*rank, operation.to_string()), (from, Operation::describe(theirs))];
                return Err(WorldError::mismatch(waiter.fabric.calls(), sides).into());
            }
            blocks.extend(parts.map(<[u8]>::to_vec));
        }
        sends.into_iter().try_for_each(|send| waiter.finish(send).map(drop))?;
    }
    blocks.rotate_right(own);
    Ok(blocks)
}

/// For a host that has `held` of `count` blocks: how far away each partner is, and how many blocks pass between them.
fn round(held: usize, count: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (held..count).step_by(held).take(RADIX - 1).map(move |distance| (distance, held.min(count - distance)))
}

/// Concatenates `parts`, each after its length.
pub(crate) fn join<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut joined = Vec::new();
    for part in parts {
        joined.extend_from_slice(&part.len().to_le_bytes());
        joined.extend_from_slice(part);
    }
    joined
}

/// The parts that were [`join`]ed.
pub(crate) fn split(mut joined: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = joined.split_first_chunk()?;
        let (part, rest) = rest.split_at_checked(usize::from_le_bytes(*length))?;
        joined = rest;
        Some(part)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_hosts_gathers_every_block_once() {
        for (count, rounds) in [(2, 1), (32, 1), (33, 2), (100, 2), (1024, 2), (1025, 3), (16_384, 3)] {
            // Each host's blocks are these, counted from itself.
            let mut blocks = vec![0];
            for _ in 0..rounds {
                assert!(blocks.len() < count);
                for (distance, taken) in round(blocks.len(), count) {
                    let theirs: Vec<_> = blocks[..taken].iter().map(|block| block + distance).collect();
                    blocks.extend(theirs);
                }
            }
            assert!(blocks.into_iter().eq(0..count), "{count} hosts");
        }
    }
}
