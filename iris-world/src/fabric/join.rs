//! How the ranks of an MPI communicator learn who shares a host with whom.

use std::fs;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use iris_ir::abi::MAX_WORLD_SIZE;
use serde::{Deserialize, Serialize};

use super::Fabric;
use super::message::Memory;
use super::mpi::{Communicator, Duplicate};
use super::wait::pause;
use crate::WorldError;
use crate::deadline::Deadline;
use crate::hosts::Hosts;
use crate::launcher::JobId;
use crate::log::Origin;
use crate::operation::clip;
use crate::random_id;
use crate::rendezvous::PROTOCOL;

/// The room for one serialised [`Card`].
const CARD_BYTES: usize = 160;

/// What each rank tells all the others. The version stays first, whatever else changes.
#[derive(Serialize, Deserialize)]
struct Card<'a> {
    version: &'a str,
    host: &'a str,
    /// Ranks can meet over an abstract socket only if they agree in this.
    machine: JobId,
    /// Rank 0's becomes the world's.
    world_id: u64,
}

/// A rank that knows all hosts, and has yet to meet the others of its own.
pub(crate) struct Joined {
    pub world_id: u64,
    pub rank: usize,
    pub hosts: Arc<Hosts>,
    /// None if there is only one host after all.
    pub fabric: Option<Arc<Fabric>>,
}

impl Joined {
    /// Among all ranks that the launcher started.
    pub fn world(timeout: Duration) -> Result<Self, WorldError> {
        Self::new(Communicator::of_world(timeout)?, timeout)
    }

    pub fn new(mut duplicate: Duplicate, timeout: Duration) -> Result<Self, WorldError> {
        let mut deadline = Deadline::after(timeout);
        let communicator = wait(&mut deadline, timeout, || duplicate.poll())?;
        Self::exchange_cards(communicator, &mut deadline, timeout)
    }

    fn exchange_cards(
        communicator: Communicator,
        deadline: &mut Deadline,
        timeout: Duration,
    ) -> Result<Self, WorldError> {
        let refuse = |reason| WorldError::Start { reason };
        let (rank, size) = communicator.place()?;
        if size > MAX_WORLD_SIZE {
            return Err(refuse(format!("there are {size}, and a world may have {MAX_WORLD_SIZE}")));
        }
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        let own =
            Card { version: PROTOCOL, host: clip(&host, 64), machine: machine(), world_id: random_id() };
        // On a timeout MPI still has them.
        let [mut encoded, mut all] = [1, size].map(|cards| ManuallyDrop::new(vec![0; cards * CARD_BYTES]));
        postcard::to_slice(&own, &mut encoded).expect("the name was clipped to fit");
        // SAFETY: the sizes fit, and neither is freed before the request has ended.
        let mut request = unsafe { communicator.all_gather(encoded.bytes(), all.bytes()) }?;
        wait(deadline, timeout, || request.poll())?;
        let [_, all] = [encoded, all].map(ManuallyDrop::into_inner);

        let versions: Vec<&str> =
            all.chunks(CARD_BYTES).map(|card| postcard::from_bytes(card).unwrap_or("?")).collect();
        if let Some(other) = versions.iter().position(|version| *version != versions[0]) {
            let (first, theirs) = (versions[0], versions[other]);
            return Err(refuse(format!("rank 0 has Iris {first}, but rank {other} has Iris {theirs}")));
        }
        let cards: Result<Vec<Card>, _> = all.chunks(CARD_BYTES).map(postcard::from_bytes).collect();
        let cards = cards.map_err(|_| refuse("they have different builds of Iris".into()))?;
        let hosts = Arc::new(Hosts::of(cards.iter().map(|card| (card.host.into(), card.machine)))?);
        let fabric = (hosts.count() > 1).then(|| Fabric::new(communicator, hosts.clone(), rank, timeout));
        Ok(Self { world_id: cards[0].world_id, rank, hosts, fabric: fabric.transpose()? })
    }
}

/// Tells apart machines, and containers with a network of their own, that have one name.
fn machine() -> JobId {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    JobId::new(&format!("{boot} {}", network.display()))
}

fn wait<T>(
    deadline: &mut Deadline,
    timeout: Duration,
    mut poll: impl FnMut() -> Result<Option<T>, WorldError>,
) -> Result<T, WorldError> {
    loop {
        if let Some(outcome) = poll()? {
            return Ok(outcome);
        }
        if deadline.has_passed(Duration::ZERO) {
            let reason = format!(
                "some rank did not reach init() within {}, or its host cannot be reached (IRIS_TIMEOUT sets the limit)",
                humantime::format_duration(timeout)
            );
            return Err(WorldError::Start { reason });
        }
        deadline.warn_if_due(Origin::UNKNOWN, || "every rank to reach init()");
        pause(deadline.waited());
    }
}
