//! Tells ranks that wait in `init` of a rank that has exited with 0. That is no failure unless a peer needs it, and
//! only their [`Job`](super::Job) sees it, so the job leaves a notice for the peers to look for.

use rustix::net::{self, SocketAddrUnix};

use super::WorldError;
use super::launcher::JobId;
use super::link::Link;

/// The notice: a socket that listens for as long as this lives.
pub(super) struct Departure {
    _listener: Link,
}

impl Departure {
    /// If this fails, the peers wait for their deadline.
    pub(super) fn announce(job: JobId, rank: usize) -> Option<Self> {
        let listener = Link::unconnected().ok()?;
        net::bind(&listener, &address(job, rank)).ok()?;
        net::listen(&listener, libc::SOMAXCONN).ok()?;
        Some(Self { _listener: listener })
    }

    /// Fails if `rank`, which has not come to `init`, never will.
    pub(super) fn check(job: JobId, rank: usize) -> Result<(), WorldError> {
        let is_announced =
            |link: Link| net::connect(&link, &address(job, rank)).is_ok() && link.is_same_user();
        if Link::unconnected().is_ok_and(is_announced) {
            let reason =
                format!("rank {rank} exited with 0 before it reached init(), which every rank must call");
            return Err(WorldError::Start { reason });
        }
        Ok(())
    }
}

fn address(job: JobId, rank: usize) -> SocketAddrUnix {
    job.address(&format!("exited/{rank}"))
}
