//! How the ranks of an MPI communicator learn who shares a host with whom.

use std::fs;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use iris_base::Deadline;
use iris_ir::abi::MAX_WORLD_SIZE;
use iris_observe::log::Origin;
use serde::{Deserialize, Serialize};

use super::mpi::{Communicator, Duplicate};
use super::{Fabric, Memory};
use crate::deadline::warn_if_due;
use crate::error::WorldError;
use crate::hosts::Hosts;
use crate::ids::{JobId, PROTOCOL, random_id};
use crate::operation::clip;

/// The room for one serialised [`RankInfo`].
const INFO_BYTES: usize = 160;

/// What each rank tells all the others. The version stays first, whatever else changes.
#[derive(Serialize, Deserialize)]
struct RankInfo<'a> {
    version: &'a str,
    host: &'a str,
    /// Ranks can meet over an abstract socket only if they agree in this.
    machine: JobId,
    /// A random number. Rank 0's becomes the world's id.
    world_id: u64,
}

/// What a rank knows of its world after the exchange over MPI. It has yet to meet the other ranks of its host.
pub(crate) struct MpiWorld {
    pub world_id: u64,
    pub rank: usize,
    pub hosts: Arc<Hosts>,
    /// None if there is only one host after all.
    pub fabric: Option<Arc<Fabric>>,
}

impl MpiWorld {
    /// Joins all the ranks that the launcher started.
    pub fn of_launcher(timeout: Duration) -> Result<Self, WorldError> {
        Self::new(Communicator::duplicate_world(timeout)?, timeout)
    }

    /// Joins the ranks of the communicator that is being duplicated.
    pub fn new(mut duplicate: Duplicate, timeout: Duration) -> Result<Self, WorldError> {
        let deadline = &mut Deadline::after(timeout);
        let communicator = wait(deadline, || duplicate.poll())?;
        let refuse = |reason| WorldError::Start { reason };
        let (rank, size) = communicator.rank_and_size()?;
        if size > MAX_WORLD_SIZE {
            return Err(refuse(format!("there are {size}, and a world may have {MAX_WORLD_SIZE}")));
        }
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        let own =
            RankInfo { version: PROTOCOL, host: clip(&host, 64), machine: machine(), world_id: random_id() };
        // After a timeout MPI may still use these buffers, so they must leak.
        let [mut encoded, mut all] = [1, size].map(|count| ManuallyDrop::new(vec![0; count * INFO_BYTES]));
        postcard::to_slice(&own, &mut encoded).expect("the name was clipped to fit");
        // SAFETY: the sizes fit, and neither is freed before the request has ended.
        let mut request = unsafe { communicator.all_gather(encoded.bytes(), all.bytes()) }?;
        wait(deadline, || request.poll())?;
        let [_, all] = [encoded, all].map(ManuallyDrop::into_inner);

        let versions: Vec<&str> =
            all.chunks(INFO_BYTES).map(|info| postcard::from_bytes(info).unwrap_or("?")).collect();
        if let Some(other) = versions.iter().position(|version| *version != versions[0]) {
            let (first, theirs) = (versions[0], versions[other]);
            return Err(refuse(format!("rank 0 has Iris {first}, but rank {other} has Iris {theirs}")));
        }
        let infos: Result<Vec<RankInfo>, _> = all.chunks(INFO_BYTES).map(postcard::from_bytes).collect();
        let infos = infos.map_err(|_| refuse("they have different builds of Iris".into()))?;
        let hosts = Arc::new(Hosts::of(infos.iter().map(|info| (info.host.into(), info.machine)))?);
        let fabric = (hosts.count() > 1).then(|| Fabric::new(communicator, hosts.clone(), rank, timeout));
        Ok(Self { world_id: infos[0].world_id, rank, hosts, fabric: fabric.transpose()? })
    }
}

/// Tells apart two machines of the same name, and containers that have their own networks.
fn machine() -> JobId {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    JobId::new(&format!("{boot} {}", network.display()))
}

fn wait<T>(
    deadline: &mut Deadline,
    poll: impl FnMut() -> Result<Option<T>, WorldError>,
) -> Result<T, WorldError> {
    super::wait(poll, |_| {
        if deadline.has_passed(Duration::ZERO) {
            let reason = format!(
                "some rank did not reach init() within {}, or its host cannot be reached (IRIS_TIMEOUT sets the limit)",
                humantime::format_duration(deadline.timeout())
            );
            return Err(WorldError::Start { reason });
        }
        warn_if_due(deadline, Origin::UNKNOWN, || "every rank to reach init()");
        Ok(())
    })
}
