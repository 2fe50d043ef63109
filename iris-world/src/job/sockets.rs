//! Tells a [`Job`](super::Job) the first cause of a failure, which the order of exits does not show: a rank
//! that has only heard of the failure may be the first to exit.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

use super::WorldError;
use super::launcher::JobId;
use super::link::FLAGS;

const PURPOSE: &str = "report";

/// A rank's end.
pub(super) struct Reporter(JobId);

impl Reporter {
    pub(super) fn new(job: JobId) -> Self {
        Self(job)
    }

    /// Never waits. Under another launcher nobody listens, and the report is lost.
    pub(super) fn send(&self, failure: &WorldError) {
        if let (Ok(socket), Ok(report)) = (socket(), postcard::to_stdvec(&(self.0, failure))) {
            let _ = net::sendto(socket, &report, SendFlags::NOSIGNAL, &self.0.address(PURPOSE));
        }
    }
}

/// The launcher's end.
#[derive(Debug)]
pub(super) struct Reports {
    job: JobId,
    socket: OwnedFd,
}

impl Reports {
    pub(super) fn listen(job: JobId) -> rustix::io::Result<Self> {
        let socket = socket()?;
        net::bind(&socket, &job.address(PURPOSE))?;
        Ok(Self { job, socket })
    }

    /// The earliest failure that this job's ranks have reported, if one has come.
    pub(super) fn first(&self) -> Option<WorldError> {
        let mut bytes = [0; 8192];
        let reports = std::iter::from_fn(|| {
            let (length, _) = net::recv(&self.socket, &mut bytes, RecvFlags::empty()).ok()?;
            Some(postcard::from_bytes::<(JobId, WorldError)>(&bytes[..length]))
        });
        // Bounded, so that a flood of strays cannot hold the launcher here.
        reports.take(1024).flatten().find(|(job, _)| *job == self.job).map(|(_, failure)| failure)
    }
}

fn socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, FLAGS, None)
}
