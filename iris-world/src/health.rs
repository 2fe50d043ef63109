//! A rank's first failure, and how it spreads to the rank's device, its peers, the other hosts and the launcher.

use std::sync::{Arc, Once, OnceLock};

use iris_base::{Failure, FirstFailure};
use iris_observe::log::{self, Origin};
use parking_lot::Mutex;

use crate::control::Control;
use crate::device::Device;
use crate::error::{Result, WorldError};
use crate::fabric::Fabric;
use crate::hang::{Activity, HangReport, Statement};
use crate::ids::JobId;
use crate::job;
use crate::operation::clip;

/// The most bytes of an error's message that reach the peers.
const MAX_MESSAGE: usize = 3000;

/// Decides whether this rank may go on. The first failure is kept, stops this rank's kernels, and reaches every peer.
pub(crate) struct Health {
    pub rank: usize,
    pub origin: Origin,
    pub control: Arc<Control>,
    /// `None` if the world has one host.
    pub fabric: Option<Arc<Fabric>>,
    /// The job whose launcher may be listening for the first failure.
    pub job: Option<JobId>,
    /// The device opens after the ranks have met, so that they hear of it if it cannot.
    pub device: OnceLock<Box<dyn Device>>,
    pub first_failure: Arc<FirstFailure>,
    /// Tells the peers of the first failure. No call returns the failure before that is done.
    pub publication: Once,
    /// Whether the rank has made its statement about a timeout, which is its last. Locked while it writes any.
    pub has_answered: Mutex<bool>,
}

impl Health {
    pub fn device(&self) -> Option<&dyn Device> {
        self.device.get().map(|device| &**device)
    }

    /// Fails if this rank or any other has failed. For a call that returns the failure to the application.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.first_cause().map_or(Ok(()), |cause| Err(self.fail(cause)))
    }

    /// As [`check`](Self::check), but the failure does not count as returned. For Iris's own threads.
    #[inline]
    pub fn first_cause(&self) -> Option<Failure> {
        let failure =
            self.first_failure.get().cloned().or_else(|| Some(self.control.first_failure()?.into()));
        failure.map(|failure| self.end(failure))
    }

    /// Ends the world if another host has said that it failed.
    pub fn poll_hosts(&self) {
        if let Some(failure) = self.fabric.as_ref().and_then(|fabric| fabric.poll_notices()) {
            self.end(failure.into());
        }
    }

    /// Ends the world if one of this rank's kernels has faulted.
    pub fn poll_device(&self) {
        self.device().inspect(|device| device.poll());
        if let Some(failure) = self.first_failure.get() {
            self.end(failure.clone());
        }
    }

    /// As [`end`](Self::end), for a call that returns the failure to the application.
    #[cold]
    pub fn fail(&self, error: impl Into<Failure>) -> Failure {
        self.first_failure.mark_returned();
        self.end(error.into())
    }

    /// Ends the world with `error` unless it has ended already, and returns this rank's first failure.
    #[cold]
    pub fn end(&self, error: Failure) -> Failure {
        // Other threads of this rank block here, so none gets the error and ends the process before the peers know.
        // If a subscriber panics in here, the next caller tries again.
        self.publication.call_once_force(|_| {
            let device = self.device().inspect(|device| device.poll());
            let (cause, is_first) = self.publish(self.first_failure.get().unwrap_or(&error).clone());
            let cause = self.first_failure.report(cause);
            device.inspect(|device| device.abort(cause.clone()));
            if self.control.has_timed_out() {
                let has_finished = self.control.status(self.rank).has_finished();
                let activity = || device.map_or(Activity::OnHost, Activity::of);
                self.make_statement(Some(if has_finished { Activity::Left } else { activity() }));
                if is_first {
                    // Gathered even with logs off, so that the peers answer before this rank's exit can disturb them.
                    let report = HangReport::gather(&self.control, self.rank);
                    log::error!(self.origin, World, "{report}");
                }
            }
        });
        self.first_failure.report(error).clone()
    }

    /// Tells the peers of this rank's last calls and, after a timeout, of what it was doing.
    pub fn make_statement(&self, activity: Option<Activity>) {
        let mut has_answered = self.has_answered.lock();
        if !*has_answered {
            *has_answered = activity.is_some();
            Statement::publish(&self.control, self.rank, self.device(), activity);
        }
    }

    /// Offers `error` to the peers. Returns what this rank should report, and whether it is the world's first failure.
    fn publish(&self, error: Failure) -> (Failure, bool) {
        let (own, for_peers) = (error.downcast_ref::<WorldError>(), self.as_peers_see(&error));
        // The device is asked too, since the application may have turned a kernel's timeout into an error of its own.
        let timed_out = matches!(own, Some(WorldError::Timeout { .. } | WorldError::Silent { .. }))
            || self.device().is_some_and(Device::has_timed_out);
        let is_first = self.control.publish_failure(self.rank, &for_peers, timed_out);
        if let Some(fabric) = &self.fabric {
            fabric.fail(&for_peers, is_first);
        }
        if is_first {
            self.job.inspect(|&job| job::report_failure(job, &for_peers));
            log::error!(self.origin, World, "{error}");
            return (error, true);
        }
        // What this rank saw of its peers may only follow from the first failure. An error of its own does not.
        let first = own.filter(|own| own.names_its_ranks()).and_then(|_| self.control.first_failure());
        (first.map_or(error, Into::into), false)
    }

    fn as_peers_see(&self, error: &Failure) -> WorldError {
        match error.downcast_ref() {
            Some(WorldError::Panicked { rank, message }) => {
                WorldError::Panicked { rank: *rank, message: clip(message, MAX_MESSAGE).into() }
            }
            Some(failure) if failure.names_its_ranks() => failure.clone(),
            _ if let Some(device) = self.device().filter(|device| device.is_interruption(error))
                && let Some(wait) = device.abandoned_wait()
                && let Some(rank) = self.control.first_to_leave() =>
            {
                let site =
                    format!("kernel `{}` at {}:{}", wait.kernel, wait.location.file, wait.location.line);
                WorldError::left(rank, self.rank, clip(&site, MAX_MESSAGE))
            }
            _ => WorldError::Failed { rank: self.rank, cause: clip(&error.to_string(), MAX_MESSAGE).into() },
        }
    }
}
