//! The two things that a [`Job`](super::Job) and its ranks tell each other, over abstract sockets.
//!
//! A rank reports the world's first failure. The order of exits does not show it, because a rank that has only heard
//! of the failure may be the first to exit.
//!
//! The job announces each rank that has exited with 0. Only the job sees that, and it is no failure unless the peers
//! are still waiting for that rank in `init`.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use crate::error::WorldError;
use crate::ids::JobId;
use crate::link::{FLAGS, Link, MAX_MESSAGE};

const REPORTS: &str = "report";

/// The most datagrams that one look for a report reads, so that a flood of stray ones cannot hold the job up.
const MAX_DATAGRAMS: usize = 1024;

/// Tells `job` of the world's first failure, without waiting. Under another launcher nobody listens.
pub(crate) fn report_failure(job: JobId, failure: &WorldError) {
    if let (Ok(socket), Ok(report)) = (datagram_socket(), postcard::to_stdvec(&(job, failure))) {
        let _ = net::sendto(socket, &report, SendFlags::NOSIGNAL, &job.address(REPORTS));
    }
}

/// Fails if `job` has announced the exit of `rank`, which has not come to `init`.
pub(crate) fn check_not_exited(job: JobId, rank: usize) -> Result<(), WorldError> {
    let is_announced =
        |link: Link| net::connect(&link, &exit_address(job, rank)).is_ok() && link.is_same_user();
    if Link::unconnected().is_ok_and(is_announced) {
        let reason =
            format!("rank {rank} exited with 0 before it reached init(), which every rank must call");
        return Err(WorldError::Start { reason });
    }
    Ok(())
}

/// The job's side.
#[derive(Debug)]
pub(super) struct JobSockets {
    job: JobId,
    reports: OwnedFd,
    /// An announcement is a socket that listens.
    exits: Vec<Link>,
}

impl JobSockets {
    pub fn open(job: JobId) -> rustix::io::Result<Self> {
        let reports = datagram_socket()?;
        net::bind(&reports, &job.address(REPORTS))?;
        Ok(Self { job, reports, exits: Vec::new() })
    }

    /// The earliest failure that this job's ranks have reported since the last call.
    pub fn take_failure(&self) -> Option<WorldError> {
        let mut bytes = [0; MAX_MESSAGE];
        let reports = std::iter::from_fn(|| {
            let (length, _) = net::recv(&self.reports, &mut bytes, RecvFlags::empty()).ok()?;
            Some(postcard::from_bytes::<(JobId, WorldError)>(&bytes[..length]))
        });
        reports.take(MAX_DATAGRAMS).flatten().find(|(job, _)| *job == self.job).map(|(_, failure)| failure)
    }

    /// If this fails, the peers of `rank` wait until their deadline.
    pub fn announce_exit(&mut self, rank: usize) {
        self.exits.extend(Link::listen(&exit_address(self.job, rank)));
    }
}

fn exit_address(job: JobId, rank: usize) -> SocketAddrUnix {
    job.address(&format!("exited/{rank}"))
}

fn datagram_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)
}
